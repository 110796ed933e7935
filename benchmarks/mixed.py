"""Seeded workloads with several destinations, some of them sick: `python -m benchmarks.mixed [seeds]`.

The calls to the healthy ones must do as well as in a plain loop. Both meet the same failures.
"""

import asyncio
import logging
import random
import sys
from collections import Counter
from dataclasses import dataclass

import httpx

from anew import is_transient, retrying
from anew.retry import schedule
from anew.retry.timing import clock
from benchmarks.traffic import Workload, at_once, offer, result, steady, workers
from tests.support.virtual import VirtualLoop, run_asyncio

FAULTS = ["refused", "timeout", 429, 502, 503, 504]
SHOWN_BY = ["origin", "credential", "url", "instance", "per"]


@dataclass(frozen=True)
class Destination:
    fault: object
    share: float  # Of attempts that fail.
    takes: float
    per_second: float | None = None  # It answers 429 past this rate.

    @property
    def is_healthy(self):
        return self.share < 1 and self.per_second is None


class World:
    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        self.shown_by = rng.choice(SHOWN_BY)
        self.options = rng.choice(
            [{}, {}, {"timeout": 10}, {"attempts": None, "timeout": 20}, {"attempts": 3}]
        )
        self.destinations = [
            Destination(
                rng.choice(FAULTS), rng.choice([0.02, 0.05, 0.1, 0.2]), rng.choice([0.005, 0.05, 0.5])
            )
            for _ in range(rng.choice([1, 3, 10]))
        ]
        healthy = len(self.destinations)
        for _ in range(rng.choice([1, 2, 5])):
            sick = Destination(rng.choice(FAULTS), 1, rng.choice([0.005, 0.05, 2]))
            self.destinations.append(rng.choice([sick, sick, Destination(429, 0, 0.02, per_second=2)]))
        sick_share = rng.choice([0.1, 0.5, 0.9])
        self.routes = [
            rng.randrange(healthy, len(self.destinations))
            if rng.random() < sick_share
            else rng.randrange(healthy)
            for _ in range(400)
        ]
        traffic = rng.choice([at_once(400), workers(8, 400), workers(50, 400), steady(5, 80), steady(100, 4)])
        self.workload = Workload(
            str(seed), traffic, None, counts=lambda job: self.destinations[self.routes[job.number]].is_healthy
        )

    def __str__(self):
        return f"seed {self.seed}: told apart by {self.shown_by}, {self.options}"

    def error(self, fault, index):
        if self.shown_by not in ("origin", "credential"):  # As from a driver that names no request.
            return TimeoutError() if fault in ("timeout", 429, 504) else ConnectionRefusedError()
        host, key = (index, 0) if self.shown_by == "origin" else (0, index)
        request = httpx.Request("GET", f"http://h{host}.test/", headers={"Authorization": f"dummy-{key}"})
        if isinstance(fault, str):
            return (httpx.ConnectError if fault == "refused" else httpx.ReadTimeout)("", request=request)
        return httpx.HTTPStatusError("", request=request, response=httpx.Response(fault))

    def play(self, decorate):
        attempts, free = Counter(), Counter()

        async def serve(job):
            index = self.routes[job]
            to, now = self.destinations[index], clock.now()
            attempts[job] += 1
            fails = random.Random(f"{job} {attempts[job]}").random() < to.share
            if to.per_second and not (fails := now < free[index]):
                free[index] = now + 1 / to.per_second
            await asyncio.sleep(to.takes)
            if fails:
                raise self.error(to.fault, index)

        class Client:
            @decorate
            async def call(self, job):
                await serve(job)

        clients = [Client() for _ in self.destinations]
        by_job, by_url = decorate(serve), decorate(lambda url, job: serve(job))
        call = {
            "url": lambda job: by_url(f"db://h{self.routes[job]}.test/{job}", job),
            "instance": lambda job: clients[self.routes[job]].call(job),
        }.get(self.shown_by, by_job)
        schedule._random.seed(0)
        jobs = run_asyncio(lambda: offer(self.workload, [call], (OSError, httpx.HTTPError)), VirtualLoop)
        return result(self.workload, jobs, list(attempts.elements()))

    def compare(self):
        """What the healthy destinations' calls came to in a plain loop, and under the default budget."""
        per = {"per": lambda job: self.routes[job]} if self.shown_by == "per" else {}
        policy = retrying(on=is_transient, **self.options, **per)

        def ours(function):
            function.__code__ = function.__code__.replace()  # A fresh budget.
            return policy(function)

        return self.play(lambda function: plain_loop(function, **self.options)), self.play(ours)


def plain_loop(function, attempts=5, timeout=None):
    async def call(*args):
        made, wait = 0, 0.1
        async with asyncio.timeout(timeout):
            while True:
                try:
                    return await function(*args)
                except (OSError, httpx.HTTPError):
                    if (made := made + 1) == attempts:
                        raise
                await asyncio.sleep(wait)
                wait = min(2 * wait, 5)

    return call


def is_no_worse(plain, ours):
    """No call is lost that the loop completes, and the p99 latency is within half as much again, and 1 s."""
    lost = {job.number for job in ours.jobs if not job.answered} - {
        job.number for job in plain.jobs if not job.answered
    }
    return not lost and ours.p99 <= 1.5 * plain.p99 + 1


def main(seeds):
    logging.disable()
    missed = 0
    for world in map(World, range(seeds)):
        plain, ours = world.compare()
        if not is_no_worse(plain, ours):
            missed += 1
            print(f"{world}: {ours}, beside {plain}", flush=True)
    print(f"{missed} of {seeds} workloads did worse than a plain loop")
    return missed > 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1000))
