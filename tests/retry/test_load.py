"""The load scenarios of `benchmarks.load`, small and on a virtual clock."""

import asyncio
import random

import pytest

from anew import RetryableError, retrying
from tests.support.flaky import Flaky, note
from tests.support.virtual import VirtualLoop, now, on_asyncio, run_asyncio


def simulate(count, interval, fails, takes=lambda: 0.005, **options):
    """Success rate, load and sorted latencies of calls that each make their policy inline."""
    attempts, latencies = 0, []

    async def backend():
        nonlocal attempts
        attempts += 1
        failing = fails()
        await asyncio.sleep(takes())
        if failing:
            raise RetryableError

    async def call(at):
        await asyncio.sleep(at)
        try:
            await retrying(**options).call(lambda: backend())
            return True
        except RetryableError:
            return False
        finally:
            latencies.append(now() - at)

    async def main():
        return await asyncio.gather(*(call(index * interval) for index in range(count)))

    return sum(run_asyncio(main, VirtualLoop)) / count, attempts / count, sorted(latencies)


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("ERROR", "anew")


@pytest.mark.parametrize(
    ("count", "takes", "blip"),
    [(1000, 0.005, 0.2), (10_000, 0.05, 0.2), (1000, 0.005, 0.5)],
)
def test_a_blip_fails_nobody(count, takes, blip):
    success, load, _ = simulate(count, 0, lambda: now() < blip, lambda: takes)
    assert success >= 0.999 and load < 2.2


def test_a_long_queue_drains_even_after_its_schedule_has_ended():
    """Failures are quick and successes slow, so the doublings take longer than the schedule."""
    assert simulate(3000, 0, lambda: now() < 0.2, lambda: 0.005 if now() < 0.2 else 0.2)[0] >= 0.999


def test_an_outage_is_not_multiplied_and_fails_no_later_than_without_a_budget():
    success, load, latencies = simulate(5000, 0.001, lambda: True)
    assert success == 0 and load <= 1.05 and latencies[-1] <= 1.5 * 1.2 + 5 * 0.005


def test_a_service_that_mostly_fails_keeps_nobody_queueing():
    _, load, latencies = simulate(5000, 0.001, lambda r=random.Random(1): r.random() < 0.8)
    assert load < 1.2 and latencies[-1] < 3


def test_random_failures_are_retried():
    assert simulate(3000, 0.001, lambda r=random.Random(1): r.random() < 0.3)[0] >= 0.99


def test_a_lone_call_keeps_all_its_attempts():
    assert simulate(60, 60, lambda: now() % 60 < 0.3)[0] == 1
    assert simulate(60, 60, lambda: True)[1] == 5


def test_hedging_cuts_the_tail_cheaply():
    _, load, latencies = simulate(
        3000,
        0.001,
        lambda: False,
        lambda r=random.Random(1): 0.5 if r.random() < 0.05 else 0.002,
        hedge_after=0.02,
    )
    assert load <= 1.1 and latencies[2970] <= 0.05


def test_hedging_adds_little_when_everything_is_slow():
    assert simulate(3000, 0.001, lambda: False, lambda: 0.5, hedge_after=0.02)[1] <= 1.2


def untidy(function):
    async def wrapper(*args):
        return await function(*args)

    return wrapper


@on_asyncio
async def test_one_failing_function_does_not_spend_anothers_budget():
    policy, flaky = retrying(wait=0), Flaky(4)

    @policy
    @untidy
    async def down():
        raise RetryableError

    @policy
    @untidy
    async def unrelated():
        return await flaky()

    errors = await asyncio.gather(*(down() for _ in range(200)), return_exceptions=True)
    assert "budget" in note(errors[-1]) and await unrelated() == "ok"


@on_asyncio
async def test_a_blocks_place_in_the_code_owns_its_budget():
    flaky = Flaky()

    async def block():
        async for attempt in retrying(wait=0):
            async with attempt:
                await flaky()

    await asyncio.gather(*(block() for _ in range(500)), return_exceptions=True)
    assert flaky.calls == 600


@on_asyncio
async def test_endless_attempts_without_a_wait_go_at_the_budgets_pace():
    assert await retrying(attempts=None, wait=0).call(Flaky(200)) == "ok"
    assert now() == pytest.approx(10, rel=0.2)
