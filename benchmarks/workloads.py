"""The workloads that the default budget is held to. Tests play them at a smaller `scale`."""

from math import inf

from benchmarks.services import (
    RefusedError,
    ThrottledError,
    all_of,
    dead_host,
    failing,
    flaky,
    goes_to_dead_host,
    outage,
    rate_limit,
    slow_tail,
    stall,
)
from benchmarks.traffic import Goal, Workload, arriving, at_once, bursts, steady, workers

HANG = {"fails_in": 60}
WAIT_1_S = {"attempt_timeout": 1}


def scaled(scale):
    return lambda count: round(count * scale)


def timeouts(seconds, **times):
    return lambda: outage(seconds, TimeoutError, **times)


def ordinary(scale):
    n = scaled(scale)

    def fails(times):
        return lambda: failing(lambda job, attempt, elapsed: attempt <= times)

    yield Workload("10,000 at once meet a 200 ms blip", at_once(n(10_000)), lambda: outage(0.2))
    yield Workload("1,000 meet it, and a success takes 2 s", at_once(n(1000)), lambda: outage(0.2, takes=2))
    yield Workload(
        "1,000 meet it, and then 70% get a final error",
        at_once(n(1000)),
        lambda: all_of(outage(0.2, takes=0), flaky(0.7, RefusedError)),
    )
    yield Workload(
        "500 connections that last a minute meet it",
        at_once(n(500)),
        lambda: outage(0.2, takes=60),
        options={"attempts": None},
    )
    yield Workload("2,000 at once, each fails three times", at_once(n(2000)), fails(3))
    yield Workload("500 a second, each fails four times", steady(n(500), 10), fails(4))
    yield Workload(
        "300 jobs get 8 polls; the last 100 are ready after 2 s",
        at_once(n(300)),
        lambda: failing(lambda job, attempt, elapsed: job < n(200) or elapsed < 2),
        options={"attempts": 8},
        counts=lambda job: job.number >= n(200),
    )
    yield Workload(
        "500 pollers each need 10 polls, 0.5 s apart",
        at_once(n(500)),
        fails(9),
        options={"attempts": None, "wait": 0.5, "max_wait": 0.5},
    )
    for share in (0.3, 0.7, 0.9):
        yield Workload(
            f"{share:.0%} of attempts fail at random", steady(n(1000), 10), lambda share=share: flaky(share)
        )
    for share in (0.25, 0.6):
        yield Workload(
            f"{share:.0%} go to a dead host; the rest, which fail 30%",
            steady(n(1000), 10),
            lambda share=share: all_of(dead_host(share, takes=0), flaky(0.3)),
            counts=lambda job, share=share: not goes_to_dead_host(job.number, share),
        )
    yield Workload(
        "A loop: 40 items fail for good; the rest, which fail twice",
        workers(1, 200),
        lambda: failing(lambda job, attempt, elapsed: job < 40 or attempt <= 2),
        counts=lambda job: job.number >= 40,
    )
    for seconds in (1, 3):
        yield Workload(
            f"An outage of {seconds} s at 1,000 a second",
            steady(n(1000), 6),
            lambda seconds=seconds: outage(seconds),
        )
    yield Workload(
        "After a 5 s outage only retries succeed: 15 s later",
        steady(n(200), 25),
        lambda: failing(lambda job, attempt, elapsed: elapsed < 5 or attempt == 1),
        counts=lambda job: job.began >= 20,
    )
    yield Workload(
        "Bursts of 200: one fails for good; the rest, which fail three times",
        bursts(n(200), 30, 4),
        lambda: failing(lambda job, attempt, elapsed: elapsed < 30 or attempt <= 3),
        counts=lambda job: job.began >= 29,
    )
    yield Workload("A 60 s outage at 500 a second", steady(n(500), 60), lambda: outage(inf), Goal(load=1.1))
    yield Workload(
        "The same outage, over 100 clients",
        steady(n(500), 60),
        lambda: outage(inf),
        Goal(load=1.4),
        clients=n(100),
    )


def overload(scale):
    n = scaled(scale)
    yield Workload("5,000 at once time out for 200 ms", at_once(n(5000)), timeouts(0.2))
    yield Workload(
        "1,000 do, and a success takes 2 s", at_once(n(1000)), timeouts(0.2, takes=2), Goal(99, p99=10)
    )
    for name, traffic in [
        ("at 1,000 a second", steady(n(1000), 10)),
        ("with 20 workers", workers(20, n(10_000))),
    ]:
        yield Workload(
            f"30% of attempts time out, {name}", traffic, lambda: flaky(0.3, TimeoutError), Goal(98.5)
        )
    yield Workload(
        "A 2 s stall; 1,000 of 1,500 a second; callers wait 0.25 s: after 20 s",
        steady(n(1000), 25),
        lambda: stall(2, n(1500)),
        Goal(98),
        {"attempt_timeout": 0.25},
        counts=lambda job: job.began >= 20,
    )
    for name, clients in [
        ("A 3 s stall; 300 of 400 a second; callers wait 1 s: after 60 s", 1),
        ("The same stall, over 100 clients", n(100)),
    ]:
        yield Workload(
            name,
            steady(n(300), 70),
            lambda: stall(3, n(400)),
            Goal(98),
            WAIT_1_S,
            clients,
            lambda job: job.began >= 60,
        )
    yield Workload(
        "2,000 at once against a limit of 100 a second",
        at_once(n(2000)),
        lambda: rate_limit(n(100)),
        Goal(99, p99=25),
    )
    yield Workload("300 at once against 5 a second", at_once(300), lambda: rate_limit(5), Goal(98, p99=90))
    yield Workload("60 at once against 1 a second", at_once(60), lambda: rate_limit(1), Goal(98, p99=120))
    yield Workload(
        "50 workers against 20 a second", workers(50, n(2000)), lambda: rate_limit(20), Goal(98, p99=6)
    )
    yield Workload(
        "The same workers, with calls of 50 ms",
        workers(50, 2000),
        lambda: rate_limit(20, takes=0.05),
        Goal(75, p99=20),
    )
    yield Workload(
        "1,000 a second against 100 a second, for good",
        steady(n(1000), 15),
        lambda: rate_limit(n(100)),
        Goal(load=1.4, p99=4),
    )
    for name, clients, load in [
        ("Timeouts for 20 s at 500 a second", 1, 1.1),
        ("The same timeouts, over 100 clients", n(100), 1.4),
    ]:
        yield Workload(name, steady(n(500), 20), timeouts(inf), Goal(load=load, p99=5), clients=clients)


def awkward(scale):
    """Timeouts and throttling where holding retries back could lose work. It may cost time instead."""
    n = scaled(scale)
    yield Workload(
        "4 workers meet a 20 s hang; callers wait 1 s",
        workers(4, 400),
        timeouts(20, **HANG),
        Goal(p99=10),
        WAIT_1_S,
    )
    yield Workload(
        "A 3 s hang at 300 a second; callers wait 1 s",
        steady(n(300), 10),
        timeouts(3, **HANG),
        options=WAIT_1_S,
    )
    yield Workload("Timeouts for 3 s at 1,000 a second", steady(n(1000), 6), timeouts(3))
    for name, traffic in [("A loop", workers(1, 200)), ("A batch of 200", at_once(200))]:
        yield Workload(
            f"{name} is throttled with Retry-After: 1", traffic, lambda: rate_limit(50, retry_after=1)
        )
    yield Workload(
        "2,000 share a pool of connections, against 100 a second",
        at_once(n(2000)),
        lambda: all_of(stall(0, n(700)), rate_limit(n(100))),
        Goal(98, p99=25),
    )
    yield Workload(
        "1,000 calls of 2 s at once, against 50 a second",
        at_once(n(1000)),
        lambda: rate_limit(n(50), takes=2),
        Goal(98, p99=30),
    )
    yield Workload(
        "1,000 at once swamp a server of 200 a second; callers wait 1 s",
        at_once(n(1000)),
        lambda: stall(0, n(200)),
        Goal(98, p99=15),
        WAIT_1_S,
    )
    yield Workload(
        "500 connections that last a minute time out for 200 ms",
        at_once(n(500)),
        timeouts(0.2, takes=60),
        Goal(p99=62),
        {"attempts": None},
    )
    for name, seconds, options, goal in [
        ("50 ms, with attempts=2", 0.05, {"attempts": 2}, Goal()),
        ("0.6 s, with timeout=1", 0.6, {"timeout": 1}, Goal()),
        ("1.2 s", 1.2, {}, Goal(p99=4)),
        ("30 s, with attempts=None", 30, {"attempts": None}, Goal(p99=45)),
        ("good", inf, {}, Goal(p99=4)),
    ]:
        yield Workload(
            f"1,000 at once time out for {name}", at_once(n(1000)), timeouts(seconds), goal, options
        )
    yield Workload(
        "500 at once each time out twice",
        at_once(n(500)),
        lambda: failing(lambda job, attempt, elapsed: attempt <= 2, TimeoutError),
        Goal(p99=25),
    )
    yield Workload(
        "Bursts of 200: one times out for good; the rest, which do for 200 ms",
        bursts(n(200), 30, 4),
        lambda: failing(lambda job, attempt, elapsed: elapsed < 29 or (elapsed + 1) % 30 < 1.2, TimeoutError),
        counts=lambda job: job.began >= 29,
    )
    yield Workload(
        "20% of attempts time out, and 40% fail",
        steady(n(1000), 10),
        lambda: all_of(flaky(0.2, TimeoutError, takes=0), flaky(0.5)),
    )
    yield Workload(
        "Half of all attempts hang; callers wait 1 s",
        steady(n(500), 20),
        lambda: flaky(0.5, **HANG),
        options=WAIT_1_S,
    )
    yield Workload(
        "Half of the attempts of 20 workers are throttled",
        workers(20, 2000),
        lambda: flaky(0.5, ThrottledError),
        Goal(p99=30),
    )
    yield Workload(
        "25% go to a host that hangs; the rest, which hang 5%",
        steady(n(500), 20),
        lambda: all_of(dead_host(0.25, takes=0, **HANG), flaky(0.05, **HANG)),
        Goal(p99=8),
        WAIT_1_S,
        counts=lambda job: not goes_to_dead_host(job.number, 0.25),
    )


def neighbours(scale):
    """Calls to one destination that anew cannot tell apart, some of which will never succeed."""
    yield Workload(
        "5 jobs a second are polled by error; 90% never finish; the rest, which need 3 polls",
        steady(5, 1200 * scale),
        lambda: all_of(dead_host(0.9, takes=0), failing(lambda job, attempt, elapsed: attempt < 3)),
        counts=lambda job: not goes_to_dead_host(job.number, 0.9),
    )
    yield Workload(
        "10 calls hang for good, with attempts=None; 20 later ones, which time out once",
        arriving(lambda: [0] * 10 + [120] * 20),
        lambda: failing(lambda job, attempt, elapsed: job < 10 or attempt == 1, TimeoutError, fails_in=5),
        Goal(p99=36),
        {"attempts": None, "timeout": 600},
        counts=lambda job: job.number >= 10,
    )


def hedging(scale):
    traffic, options = steady(round(1000 * scale), 10), {"hedge_after": 0.02}
    yield Workload(
        "5% of attempts take 500 ms", traffic, lambda: slow_tail(0.05), Goal(100, 1.1, 0.05), options
    )
    yield Workload("Every attempt takes 500 ms", traffic, lambda: slow_tail(1), Goal(100, 1.15), options)


TABLES = {
    "Ordinary failures": ordinary,
    "Timeouts and throttling": overload,
    "Where rationing could do harm": awkward,
    "Beside calls that never succeed": neighbours,
    "Hedging after 20 ms": hedging,
}


def by_name(scale=1):
    return {workload.name: workload for table in TABLES.values() for workload in table(scale)}
