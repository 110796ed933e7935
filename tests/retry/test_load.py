"""The workloads of `benchmarks.load` at a small scale, and whose budget a call spends."""

import asyncio

import pytest

from anew import RetryableError, retrying
from anew.retry.state import RunState
from benchmarks.mixed import World, is_no_worse
from benchmarks.traffic import simulate
from benchmarks.workloads import by_name
from tests.support.flaky import Flaky, note
from tests.support.virtual import now, on_asyncio

SMALL = by_name(0.05)

# A bucket of ten, or a proof of sixteen calls, is no longer small beside a twentieth of these.
LARGER = by_name(0.2)
NEED_MORE = ("60 s outage at", "20 s at 500", "Every attempt", "swamp", "Timeouts for 3", "host that hangs")


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("ERROR", "anew")


@pytest.mark.parametrize("name", SMALL)
def test_the_default_budget_meets_its_goal(name):
    workload = (LARGER if any(part in name for part in NEED_MORE) else SMALL)[name]
    ours, goal = simulate(workload), workload.goal
    plain = simulate(workload, budget=None)
    assert goal.is_met(ours, plain), f"{ours}, beside {plain}"


@pytest.mark.parametrize("seed", range(12))
def test_sick_destinations_cost_the_healthy_ones_nothing(seed):
    plain, ours = (world := World(seed)).compare()
    assert plain.jobs and is_no_worse(plain, ours), f"{world}: {ours}, beside {plain}"


def test_those_workloads_do_suffer_under_one_shared_budget(monkeypatch):
    monkeypatch.setattr(RunState, "place", lambda run: None)
    monkeypatch.setattr(RunState, "address", lambda run: None)
    assert not all(is_no_worse(*World(seed).compare()) for seed in range(12))


def untidy(function):
    async def wrapper(*args):
        return await function(*args)

    return wrapper


@on_asyncio
async def test_one_failing_function_does_not_spend_anothers_budget():
    policy, flaky = retrying(), Flaky(4)

    @policy
    @untidy
    async def down():
        raise RetryableError

    @policy
    @untidy
    async def unrelated():
        return await flaky()

    for _ in range(2):
        errors = await asyncio.gather(*(down() for _ in range(50)), return_exceptions=True)
    *_, result = await asyncio.gather(down(), unrelated(), return_exceptions=True)
    assert "budget" in note(errors[-1]) and result == "ok"


@on_asyncio
async def test_a_blocks_place_in_the_code_owns_its_budget():
    flaky = Flaky()

    async def block():
        async for attempt in retrying():
            async with attempt:
                await flaky()

    for _ in range(2):
        await asyncio.gather(*(block() for _ in range(50)), return_exceptions=True)
    assert 50 * 5 + 50 < flaky.calls < 50 * 5 + 60  # Of the second lot, only probes are retried.


@on_asyncio
async def test_a_lone_call_is_never_held():
    assert await retrying(on=TimeoutError, attempts=None, wait=0).call(Flaky(200, TimeoutError)) == "ok"
    assert now() == 0
