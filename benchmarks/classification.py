"""What `is_retryable` and `is_transient` cost, beside predicates written by hand."""

import asyncio
import errno
import importlib
import statistics
from itertools import repeat

import grpc

from anew import RetryableError, is_retryable, is_transient
from benchmarks.timing import added, header, interleave, verdict

COUNT, ROUNDS = 2000, 40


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
    if hasattr(error, "status") and hasattr(error.status, "code_int"):
        return error.status.code_int() in absl_codes()
    return False


def rpc_error(code):
    return grpc.aio.AioRpcError(grpc.StatusCode[code], grpc.aio.Metadata(), grpc.aio.Metadata(), "down")


def installed(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"  ({name} is not installed, and is left out)")


async def compare(label, ours, theirs, error):
    """Print one row, and return the ratio."""
    assert ours(error) == theirs(error), label

    def asking(predicate):
        async def batch():
            for value in repeat(error, COUNT):
                predicate(value)

        return batch

    async def loop():
        for _ in repeat(error, COUNT):
            pass

    batches = {"loop": loop, "ours": asking(ours), "theirs": asking(theirs)}
    cost = added(await interleave(batches, ROUNDS), "loop", COUNT)
    ratio = cost["ours"] / cost["theirs"]
    print(f"  {label:36}{cost['ours'] * 1e9:7.0f} ns{cost['theirs'] * 1e9:13.0f} ns{ratio:8.2f}")
    return ratio


async def retryable():
    print(f"\n{'is_retryable':38}{'anew':>10}{'upstream style':>16}   ratio")
    errors = {"gRPC, retryable": rpc_error("UNAVAILABLE"), "gRPC, not": rpc_error("NOT_FOUND")}
    if absl := installed("pybind11_abseil.status"):  # From `pip install --no-deps ortools`.
        errors["absl, retryable"] = absl.BuildStatusNotOk(absl.StatusCode.UNAVAILABLE, "down")
        errors["absl, not"] = absl.BuildStatusNotOk(absl.StatusCode.NOT_FOUND, "gone")
    errors |= {"unrelated": KeyError(), "RetryableError": RetryableError()}
    ratios = {label: await compare(label, is_retryable, upstream_style, e) for label, e in errors.items()}
    del ratios["RetryableError"]  # Upstream's answer is one isinstance, and ours also looks for a mark.
    verdict("geometric mean of gRPC, absl and unrelated", statistics.geometric_mean(ratios.values()), 0.5)


def by_hand(classes, with_code=(), code=None, codes=frozenset({408, 429, 502, 503, 504, 529})):
    """The usual predicate, which looks at neither the method, nor certificates, nor DNS."""
    return lambda error: isinstance(error, classes) or (isinstance(error, with_code) and code(error) in codes)


async def raised(call):
    try:
        await call
    except Exception as error:
        return error


async def http_errors(url):
    """Errors of real requests, since `is_transient` reads their causes and tracebacks."""
    if httpx := installed("httpx"):
        async with httpx.AsyncClient(trust_env=False) as client:

            async def fetch(path):
                (await client.get(url + path)).raise_for_status()

            hand = by_hand(httpx.TransportError, httpx.HTTPStatusError, lambda e: e.response.status_code)
            for path in ("503", "404", "reset"):
                yield f"httpx, {path}", hand, await raised(fetch(path))
    if aiohttp := installed("aiohttp"):
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            hand = by_hand(aiohttp.ClientConnectionError, aiohttp.ClientResponseError, lambda e: e.status)
            for path in ("503", "reset"):
                yield f"aiohttp, {path}", hand, await raised(session.get(url + path))
    if requests := installed("requests"):
        with requests.Session() as session:
            session.trust_env = False
            hand = by_hand(requests.ConnectionError, requests.HTTPError, lambda e: e.response.status_code)
            for path in ("503", "reset"):
                call = asyncio.to_thread(lambda path: session.get(url + path).raise_for_status(), path)
                yield f"requests, {path}", hand, await raised(call)
    for name, kind in ("openai", "AsyncOpenAI"), ("anthropic", "AsyncAnthropic"):
        if sdk := installed(name):
            transport = sdk.DefaultAsyncHttpxClient(trust_env=False)
            async with getattr(sdk, kind)(
                base_url=url, api_key="x", max_retries=0, http_client=transport
            ) as api:
                hand = by_hand(sdk.APIConnectionError, sdk.APIStatusError, lambda e: e.status_code)
                yield f"{name}, 429", hand, await raised(api.post("429", cast_to=object))


def other_errors():
    hand = by_hand(
        (ConnectionError, TimeoutError), grpc.RpcError, lambda e: e.code(), [grpc.StatusCode.UNAVAILABLE]
    )
    yield "ConnectionResetError", hand, OSError(errno.ECONNRESET, "reset")
    yield "gRPC, UNAVAILABLE", hand, rpc_error("UNAVAILABLE")
    yield "unrelated", hand, KeyError()
    conflicts = {"40001", "40P01"}
    if asyncpg := installed("asyncpg"):
        hand = by_hand((), asyncpg.PostgresError, lambda e: e.sqlstate, conflicts)
        yield "asyncpg, 40001", hand, asyncpg.SerializationError()
    if psycopg := installed("psycopg"):
        error = psycopg.errors.SerializationFailure()
        yield "psycopg, 40001", by_hand((), psycopg.Error, lambda e: e.sqlstate, conflicts), error
        if exc := installed("sqlalchemy.exc"):
            hand = by_hand((), exc.DBAPIError, lambda e: e.orig.sqlstate, conflicts)
            yield "SQLAlchemy, 40001", hand, exc.OperationalError("COMMIT", {}, error)
    if redis := installed("redis"):
        yield (
            "redis-py, closed",
            by_hand((redis.ConnectionError, redis.TimeoutError)),
            redis.ConnectionError(),
        )


async def answer(reader, writer):
    """Answers with the status that the path names, or hangs up."""
    status = (await reader.readuntil(b"\r\n\r\n")).split()[1].strip(b"/")
    if status.isdigit():
        writer.write(b"HTTP/1.1 %s No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)
    writer.close()


async def transient():
    print(f"\n{'is_transient':38}{'anew':>10}{'isinstance':>16}   ratio")
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        rows = [row async for row in http_errors(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/")]
    for label, hand, error in [*rows, *other_errors()]:
        await compare(label, is_transient, hand, error)


async def main():
    header()
    await retryable()
    await transient()


if __name__ == "__main__":
    asyncio.run(main())
