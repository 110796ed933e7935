"""What classification and the decorator cost, beside their peers."""

import asyncio
import gc
import logging
import statistics
import tracemalloc

import aioretry
import backoff
import grpc
import stamina
import tenacity
from google.api_core.retry import AsyncRetry, if_exception_type

import anew
from anew import RetryableError, retrying
from benchmarks.timing import added, header, interleave, repeat, table, verdict


def upstream_style(error):
    """TensorFlow Federated's rules in its manner: a new set for each question, and no look at payloads."""
    if isinstance(error, RetryableError):
        return True
    if isinstance(error, grpc.RpcError):
        return error.code() in grpc_codes()
    return absl_retryable(error)


def grpc_codes():
    return {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.FAILED_PRECONDITION}


def absl_codes():
    return {14, 9}


def absl_retryable(error):
    return (
        hasattr(error, "status")
        and hasattr(error.status, "code_int")
        and error.status.code_int() in absl_codes()
    )


def rpc_error(code, *trailers):
    return grpc.aio.AioRpcError(
        grpc.StatusCode[code], grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), "down"
    )


def asking(function, value, count):
    async def batch():
        for _ in range(count):
            function(value)

    return batch


async def classification(count=2000):
    errors = {"gRPC, retryable": rpc_error("UNAVAILABLE"), "gRPC, not": rpc_error("NOT_FOUND")}
    try:
        from pybind11_abseil import status

        errors["absl, retryable"] = status.BuildStatusNotOk(status.StatusCode.UNAVAILABLE, "down")
        errors["absl, not"] = status.BuildStatusNotOk(status.StatusCode.NOT_FOUND, "gone")
    except ImportError:
        print("\nabsl is left out: it needs `pip install --no-deps ortools`")
    errors |= {"unrelated": KeyError(), "RetryableError": RetryableError()}
    print(f"\n{'is_retryable':24}{'anew':>10}{'upstream style':>18}   ratio")
    ratios = {}
    for kind, error in errors.items():
        assert anew.is_retryable(error) == upstream_style(error)
        functions = {"loop": id, "anew": anew.is_retryable, "upstream": upstream_style}
        batches = {name: asking(function, error, count) for name, function in functions.items()}

        async def loop():
            for _ in range(count):
                pass

        cost = added(await interleave(batches | {"loop": loop}, 60), "loop", count)
        ratios[kind] = cost["anew"] / cost["upstream"]
        print(f"  {kind:22}{cost['anew'] * 1e9:7.0f} ns{cost['upstream'] * 1e9:15.0f} ns{ratios[kind]:8.2f}")
    for which in ("retryable", "not"):
        chosen = [
            ratio for kind, ratio in ratios.items() if kind.endswith(f", {which}") or kind == "unrelated"
        ]
        verdict(
            f"geometric mean of gRPC and absl ({which}) and unrelated", statistics.geometric_mean(chosen), 0.5
        )


def decorators(wait):
    """Each library with five attempts, a doubling schedule from `wait`, and its defaults otherwise."""
    return {
        "anew": retrying(wait=wait),
        "google-api-core": AsyncRetry(
            if_exception_type(RetryableError), initial=wait, maximum=wait * 50, timeout=1e6
        ),
        "aioretry": aioretry.retry(lambda info: (info.fails >= 5, wait * 2 ** (info.fails - 1))),
        "backoff": backoff.on_exception(backoff.expo, RetryableError, max_tries=5, factor=wait),
        "stamina": stamina.retry(
            on=RetryableError,
            attempts=5,
            timeout=None,
            wait_initial=wait,
            wait_max=wait * 50,
            wait_jitter=wait,
        ),
        "tenacity": tenacity.retry(
            retry=tenacity.retry_if_exception_type(RetryableError),
            stop=tenacity.stop_after_attempt(5),
            wait=tenacity.wait_exponential(wait),
        ),
    }


async def succeed(value):
    return value


async def compare(title, functions, count=500, rounds=60):
    batches = {name: repeat(function, count) for name, function in {"bare": succeed, **functions}.items()}
    cost = added(await interleave(batches, rounds), "bare", count)
    table(title, cost)
    return cost


def flaky():
    """Fails every other time."""
    fail = False

    async def call(value):
        nonlocal fail
        fail = not fail
        if fail:
            raise RetryableError("down")
        return value

    return call


async def first_try():
    cost = await compare(
        "First-try success, over a bare await", {n: d(succeed) for n, d in decorators(0.1).items()}
    )
    verdict("anew / best peer", cost.pop("anew") / min(cost.values()), 0.5)


async def one_retry():
    async def by_hand(value, call=flaky()):
        while True:
            try:
                return await call(value)
            except RetryableError:
                await asyncio.sleep(0)

    functions = {name: decorate(flaky()) for name, decorate in decorators(0).items()}
    functions["aioretry (does not yield to the loop)"] = functions.pop("aioretry")
    cost = await compare(
        "One retry with no wait, logging off", {"hand-written loop": by_hand, **functions}, 200
    )
    verdict("anew / backoff", cost["anew"] / cost["backoff"], 0.5)
    verdict("anew / google-api-core", cost["anew"] / cost["google-api-core"], 1)


async def with_timeout():
    async def plain(value):
        async with asyncio.timeout(30):
            return await succeed(value)

    def sweeping(function):  # Lets the event loop drop the cancelled timers, as a real program would.
        async def batch():
            await repeat(function, 300)()
            await asyncio.sleep(0)

        return batch

    functions = {"bare": succeed, "anew": retrying(timeout=30)(succeed), "asyncio.timeout": plain}
    cost = added(await interleave({name: sweeping(f) for name, f in functions.items()}, 100), "bare", 300)
    table("Success with timeout=, over a bare await", cost)
    verdict("anew / asyncio.timeout", cost["anew"] / cost["asyncio.timeout"], 1.5)


async def waiting_memory(count=5000):
    async def fail(value):
        raise RetryableError("down")

    async def by_hand(value):
        while True:
            try:
                return await fail(value)
            except RetryableError:
                pass
            await asyncio.sleep(1e4)

    functions = {name: decorate(fail) for name, decorate in decorators(1e4).items()}
    functions["anew, budget=None"] = retrying(wait=1e4, budget=None)(fail)
    size = {}
    for name, function in {"hand-written loop": by_hand, **functions}.items():
        gc.collect()
        tracemalloc.start()
        tasks = [asyncio.create_task(function(1)) for _ in range(count)]
        await asyncio.sleep(0.05)
        gc.collect()
        size[name] = tracemalloc.get_traced_memory()[0] / count
        tracemalloc.stop()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        del tasks
    table(
        f"Memory of a call that waits to retry, {count:,} at once (most are held by anew's budget)",
        size,
        "B",
        1,
    )
    best = min(value for name, value in size.items() if not name.startswith(("anew", "hand")))
    verdict("anew / best peer", size["anew"] / best, 1)
    verdict("anew, not held / best peer", size["anew, budget=None"] / best, 1)


async def main():
    header()
    logging.disable()
    stamina.instrumentation.set_on_retry_hooks([])
    for measure in (classification, first_try, one_retry, with_timeout, waiting_memory):
        await measure()


if __name__ == "__main__":
    asyncio.run(main())
