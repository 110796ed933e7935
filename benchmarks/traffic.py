"""Offering a workload's calls to a service, and measuring what becomes of them."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf

from anew import RetryableError, retrying
from anew.retry import schedule
from anew.retry.timing import clock
from benchmarks.services import Backend, RefusedError, ThrottledError
from tests.support.virtual import VirtualLoop, run_asyncio


@dataclass(frozen=True)
class Job:
    number: int
    began: float
    ended: float
    answered: bool


@dataclass(frozen=True)
class Result:
    every_job: list[Job]
    jobs: list[Job]  # Those that the workload counts.
    arrivals: list[float]  # When each attempt reached the service.

    @property
    def load(self):
        return len(self.arrivals) / len(self.every_job)

    @property
    def success(self):
        return 100 * sum(job.answered for job in self.jobs) / len(self.jobs)

    @property
    def p99(self):
        return sorted(job.ended - job.began for job in self.jobs)[len(self.jobs) * 99 // 100]

    def __str__(self):
        return f"{self.success:6.1f}% {self.load:5.2f}x {self.p99:7.3f} s"


@dataclass(frozen=True)
class Goal:
    """What the budget must reach, besides the successes of plain retries, less 1.5 points."""

    success: float = 0
    load: float = inf
    p99: float | None = None  # By default, a second more than with plain retries.

    def is_met(self, result, plain):
        return (
            result.success >= max(self.success, plain.success - 1.5)
            and result.load <= self.load
            and result.p99 <= (self.p99 or plain.p99 + 1)
        )


@dataclass(frozen=True)
class Workload:
    name: str
    traffic: Callable  # Awaits `call(job)` for each job.
    service: Callable  # Makes a fresh service.
    goal: Goal = Goal()
    options: dict = field(default_factory=dict)
    clients: int = 1
    counts: Callable = lambda job: True


def arriving(times):
    """Calls start at these times, whatever becomes of the earlier ones."""

    async def offer(call):
        began = clock.now()
        async with asyncio.TaskGroup() as group:
            for job, at in enumerate(times()):
                if began + at > clock.now():
                    await asyncio.sleep(began + at - clock.now())
                group.create_task(call(job))

    return offer


def at_once(count):
    return arriving(lambda: [0] * count)


def steady(per_second, seconds):
    return arriving(lambda: (job / per_second for job in range(round(per_second * seconds))))


def bursts(count, every, times):
    return arriving(lambda: (job // count * every for job in range(count * times)))


def workers(count, jobs):
    """Each worker starts its next call when its last has ended."""

    async def offer(call):
        async def work():
            for job in waiting:
                await call(job)

        waiting = iter(range(jobs))
        await asyncio.gather(*(work() for _ in range(count)))

    return offer


async def offer(workload, clients, failures):
    """What became of each call. Each goes through one of `clients`, and may raise one of `failures`."""
    jobs, start, choose = [], clock.now(), random.Random(0).choice

    async def call(number):
        began, answered = clock.now(), True
        try:
            await choose(clients)(number)
        except RefusedError:
            pass
        except failures:
            answered = False
        jobs.append(Job(number, began - start, clock.now() - start, answered))

    await workload.traffic(call)
    return jobs


def result(workload, jobs, arrivals):
    return Result(jobs, [job for job in jobs if workload.counts(job)], arrivals)


def simulate(workload, **options):
    """Play a workload through the decorator, on a virtual clock."""
    backend, failures = Backend(workload.service()), (RetryableError, TimeoutError, ThrottledError)
    policy = retrying(on=failures, **workload.options, **options)

    def client():
        async def work(job):
            await backend.serve(job)

        work.__code__ = work.__code__.replace()  # A default budget belongs to a function's code.
        return policy(work)

    schedule._random.seed(0)  # For the jitter.
    clients = [client() for _ in range(workload.clients)]
    return result(
        workload, run_asyncio(lambda: offer(workload, clients, failures), VirtualLoop), backend.arrivals
    )
