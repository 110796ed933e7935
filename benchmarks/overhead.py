"""What the decorator costs, beside its peers."""

import asyncio
import gc
import logging
import time
import tracemalloc
from importlib import import_module

import aioretry
import backoff
import stamina
import tenacity
from google.api_core.retry import AsyncRetry, Retry, if_exception_type

from anew import RetryableError, retrying
from benchmarks.timing import added, header, interleave, repeat, table, verdict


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


def asking(function, value, count):
    async def batch():
        for _ in range(count):
            function(value)

    return batch


async def compare(title, functions, count=500, rounds=60, batch=repeat):
    batches = {name: batch(function, count) for name, function in {"bare": succeed, **functions}.items()}
    cost = added(await interleave(batches, rounds), "bare", count)
    table(title, cost)
    return cost


def against_the_best(cost, target):
    verdict("anew / best peer", cost.pop("anew") / min(cost.values()), target)


def in_fresh_tasks(call, count):
    async def batch():
        await asyncio.gather(*map(call, range(count)))

    return batch


async def first_try():
    functions = {name: decorate(succeed) for name, decorate in decorators(0.1).items()}
    against_the_best(await compare("First-try success, over a bare await", functions), 0.5)
    await compare("The same, from a fresh task for each call", functions, 100, 200, in_fresh_tasks)


async def first_try_with_a_scope():
    """This comes last, since the process cannot go back."""
    import_module("anew.grpc")
    functions = {name: decorate(succeed) for name, decorate in decorators(0.1).items()}
    against_the_best(await compare("First-try success once anew.grpc is imported", functions), 1.1)


async def first_poll():
    polls = {
        "anew": retrying(until=bool),
        "backoff": backoff.on_predicate(backoff.expo, max_tries=5),
        "tenacity": tenacity.retry(retry=tenacity.retry_if_not_result(bool)),
    }
    functions = {name: decorate(succeed) for name, decorate in polls.items()}
    against_the_best(await compare("A first poll that is ready", functions), 0.5)


async def blocking(count=500):
    def plain(value):
        return value

    peers = decorators(0.1) | {"anew": retrying().blocking, "google-api-core": Retry(), "bare": lambda f: f}
    del peers["aioretry"]
    batches = {name: asking(decorate(plain), 1, count) for name, decorate in peers.items()}
    cost = added(await interleave(batches, 60), "bare", count)
    table("First-try success of a blocking function", cost)
    against_the_best(cost, 0.5)


async def with_timeout():
    async def plain(value):
        async with asyncio.timeout(30):
            return await succeed(value)

    def sweeping(function, count):  # Lets the event loop drop the cancelled timers, as a real program would.
        async def batch():
            await repeat(function, count)()
            await asyncio.sleep(0)

        return batch

    functions = {"anew": retrying(timeout=30)(succeed), "asyncio.timeout": plain}
    cost = await compare("Success with timeout=, over a bare await", functions, 300, 100, sweeping)
    verdict("anew / asyncio.timeout", cost["anew"] / cost["asyncio.timeout"], 1.2)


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
    table(f"Memory of a call that waits to retry, {count:,} at once", size, "B", 1)
    del size["hand-written loop"]
    against_the_best(size, 1)


async def all_fail_at_once(count=100_000):
    async def fails_once(state):
        await asyncio.sleep(0)
        if not state:
            state.append(1)
            raise RetryableError

    def batch(decorate):
        async def run(call=decorate(fails_once)):
            await asyncio.gather(*(call([]) for _ in range(count)))

        return run

    contenders = {
        "anew": retrying(),
        "budget=None": retrying(budget=None),
        "backoff": decorators(0.1)["backoff"],
    }
    samples = await interleave({name: batch(d) for name, d in contenders.items()}, 3, time.process_time)
    cost = {name: sorted(times)[1] / count for name, times in samples.items()}
    table(f"CPU for each task when {count:,} fail at once and are retried", cost, "µs", 1e6)
    verdict("anew / budget=None", cost["anew"] / cost["budget=None"], 1.3)


async def main():
    header()
    logging.disable()
    stamina.instrumentation.set_on_retry_hooks([])
    for measure in (
        first_try,
        first_poll,
        blocking,
        with_timeout,
        waiting_memory,
        all_fail_at_once,
        first_try_with_a_scope,
    ):
        await measure()


if __name__ == "__main__":
    asyncio.run(main())
