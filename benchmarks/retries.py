"""What a retry costs with the errors that users raise, and the import: python -m benchmarks.retries"""

import asyncio
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import backoff
import grpc
import httpx
from google.api_core.retry import AsyncRetry, if_exception_type

from anew import RetryableError, is_transient, retrying
from benchmarks.overhead import compare
from benchmarks.timing import header, table, verdict

URL = "https://shop.test/items/7?page=2"
REQUEST = httpx.Client().build_request("GET", URL)
HEADERS = {
    "date": "Mon, 04 Jan 2027 12:00:00 GMT",
    "server": "nginx",
    "content-type": "text/html",
    "x-id": "7",
}


def status_error(status):
    response = httpx.Response(status, headers=HEADERS, content=b"busy", request=REQUEST)
    return partial(httpx.HTTPStatusError, "busy", request=REQUEST, response=response)


def rpc_error():
    return grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, grpc.aio.Metadata(), grpc.aio.Metadata(), "down")


# What makes the error, anew's `on`, and the target beside backoff.
ERRORS = {
    "an httpx 503": (status_error(503), {"on": is_transient}, 1),
    "an httpx 429": (status_error(429), {"on": is_transient}, 1),
    "an httpx ReadError": (partial(httpx.ReadError, "reset", request=REQUEST), {"on": is_transient}, 1),
    "an AioRpcError": (rpc_error, {}, 1),
    "a RetryableError": (partial(RetryableError, "down"), {}, 0.5),
}


def flaky(make_error=RetryableError):
    """Fails every other time. A class makes the error, so that its parts are not among the call's inputs."""
    fail, error = False, type("Error", (), {"__new__": lambda _: make_error()})

    async def call(url):
        nonlocal fail
        fail = not fail
        if fail:
            raise error()
        return url

    return call


def with_a_url(call, count):
    async def batch():
        for _ in range(count):
            await call(URL)

    return batch


async def one_retry(name, logged):
    async def by_hand(value):
        while True:
            try:
                return await call(value)
            except kind:
                await asyncio.sleep(0)

    make_error, options, target = ERRORS[name]
    kind, call = type(make_error()), flaky(make_error)
    functions = {
        "anew": retrying(wait=0, **options)(flaky(make_error)),
        "backoff": backoff.on_exception(backoff.expo, kind, max_tries=5, factor=0)(flaky(make_error)),
        "google-api-core": AsyncRetry(if_exception_type(kind), initial=0, maximum=0)(flaky(make_error)),
        "hand-written loop": by_hand,
    }
    cost = await compare(
        f"One retry of {name} with no wait, logging {logged}", functions, 200, 40, with_a_url
    )
    verdict("anew / backoff", cost["anew"] / cost["backoff"], target)


def imports(rounds=15):
    """Beyond the start of Python, and with bytecode cached, as it is once a package is installed."""
    samples = {name: [] for name in ("sys", "anew", "stamina")}
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        for _ in range(rounds):
            for name, times in samples.items():
                began = time.perf_counter()
                subprocess.run([sys.executable, "-c", f"import {name}"], env=environment, check=True)
                times.append(time.perf_counter() - began)
    bare = statistics.median(samples.pop("sys"))
    cost = {name: statistics.median(times) - bare for name, times in samples.items()}
    table("The import", cost, "ms", 1e3)
    verdict("anew / stamina", cost["anew"] / cost["stamina"], 1.5)


async def main():
    header()
    for logged, level in ("at its default", logging.NOTSET), ("off", logging.CRITICAL):
        logging.disable(level)
        with open(os.devnull, "w") as nowhere:
            logging.lastResort = logging.StreamHandler(nowhere)
            for name in ERRORS:
                await one_retry(name, logged)
    imports()


if __name__ == "__main__":
    asyncio.run(main())
