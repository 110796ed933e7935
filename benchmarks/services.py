"""Services in trouble. Each is `async def serve(job, elapsed)`: one attempt at a numbered job."""

import asyncio
import random
from collections import Counter
from http.client import HTTPMessage
from urllib.error import HTTPError

from anew import RetryableError
from anew.retry.timing import clock

QUICK = 0.005


class RefusedError(Exception):
    """An answer that is not worth a retry."""


class ThrottledError(HTTPError):
    def __init__(self, retry_after=None):
        headers = HTTPMessage()
        if retry_after:
            headers["Retry-After"] = str(retry_after)
        super().__init__("/work", 429, "Too Many Requests", headers, None)
        self.close()  # It has no body, and newer Pythons warn of one that is left open.


class Backend:
    """Runs a service, whose time starts at the first attempt, and notes when each attempt arrives."""

    def __init__(self, service):
        self.arrivals, self._service, self._began = [], service, None

    async def serve(self, job):
        now = clock.now()
        self._began = now if self._began is None else self._began
        self.arrivals.append(now - self._began)
        await self._service(job, now - self._began)


def failing(when, error=RetryableError, takes=QUICK, fails_in=QUICK):
    """Raises `error` if `when(job, attempt, elapsed)`. Attempts count from 1."""
    attempts = Counter()

    async def serve(job, elapsed):
        attempts[job] += 1
        if when(job, attempts[job], elapsed):
            await asyncio.sleep(fails_in)
            raise error()
        await asyncio.sleep(takes)

    return serve


def outage(seconds, error=RetryableError, **times):
    return failing(lambda job, attempt, elapsed: elapsed < seconds, error, **times)


def flaky(share, error=RetryableError, **times):
    chance = random.Random(f"{share} {error}").random
    return failing(lambda *_: chance() < share, error, **times)


def dead_host(share, error=RetryableError, **times):
    """Every attempt fails, for a share of the jobs."""
    return failing(lambda job, *_: goes_to_dead_host(job, share), error, **times)


def goes_to_dead_host(job, share):
    return random.Random(job).random() < share


def all_of(*services):
    """An attempt must get through each of them."""

    async def serve(job, elapsed):
        for service in services:
            await service(job, elapsed)

    return serve


def slow_tail(share):
    chance = random.Random(0).random

    async def serve(job, elapsed):
        await asyncio.sleep(0.5 if chance() < share else 0.002)

    return serve


def rate_limit(per_second, retry_after=None, **times):
    """A token bucket that holds a second's worth."""
    tokens, filled = per_second, 0.0

    def is_empty(job, attempt, elapsed):
        nonlocal tokens, filled
        tokens, filled = min(per_second, tokens + (elapsed - filled) * per_second), elapsed
        empty = tokens < 1
        tokens -= not empty
        return empty

    return failing(is_empty, lambda: ThrottledError(retry_after), **times)


def stall(seconds, per_second):
    """First in, first out. It starts late, and still does the work of callers who have left."""
    free = seconds

    async def serve(job, elapsed):
        nonlocal free
        free = max(free, elapsed) + 1 / per_second
        await asyncio.sleep(free - elapsed)

    return serve
