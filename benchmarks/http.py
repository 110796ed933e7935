"""`gather` over 2,000 real HTTP calls to an API that allows 100 a second, with anew and with tenacity."""

import argparse
import asyncio
import logging
import time

import aiohttp
import tenacity
from aiohttp import web

from anew import is_transient, retrying
from benchmarks.timing import header

RATE = 100


class Api:
    """A token bucket that holds one second's requests. The others get a 429."""

    def __init__(self, headers):
        self.headers, self.tokens, self.then, self.requests = headers, RATE, time.monotonic(), 0

    async def answer(self, request):
        now = time.monotonic()
        self.tokens, self.then = min(RATE, self.tokens + (now - self.then) * RATE), now
        self.requests += 1
        if self.tokens < 1:
            return web.Response(status=429, headers=self.headers)
        self.tokens -= 1
        return web.Response(text="ok")


def contenders():
    def with_tenacity(stop, wait):
        return tenacity.retry(retry=tenacity.retry_if_exception(is_transient), stop=stop, wait=wait)

    five = tenacity.stop_after_attempt(5)
    return {
        "anew, 5 attempts (its defaults)": retrying(on=is_transient),
        "anew, 10 attempts": retrying(on=is_transient, attempts=10),
        "tenacity, 5 attempts, the same waits": with_tenacity(five, tenacity.wait_random_exponential(0.1, 5)),
        "tenacity, 5 attempts, waits from 1 s": with_tenacity(five, tenacity.wait_random_exponential(1, 60)),
        "tenacity, no limit, waits from 1 s": with_tenacity(
            tenacity.stop_never, tenacity.wait_random_exponential(1, 60)
        ),
    }


async def measure(decorate, headers, calls):
    api = Api(headers)
    runner = web.ServerRunner(web.Server(api.answer, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        @decorate
        async def get(number):
            async with session.get(f"{url}/{number}") as response:
                return await response.text()

        began = time.monotonic()
        results = await asyncio.gather(*map(get, range(calls)), return_exceptions=True)
        seconds = time.monotonic() - began
    await runner.cleanup()
    return results.count("ok"), api.requests, seconds


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=2000)
    calls = parser.parse_args().calls
    header()
    logging.disable()
    for title, headers in ("429 alone", {}), ("429 with Retry-After: 1", {"Retry-After": "1"}):
        print(f"\n{title:42}{'completed':>10}{'requests':>10}{'seconds':>9}")
        for name, decorate in contenders().items():
            if not headers or name.startswith("anew"):  # tenacity does not read the header.
                done, requests, seconds = await measure(decorate, headers, calls)
                print(f"  {name:40}{done:10,}{requests:10,}{seconds:9.1f}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
