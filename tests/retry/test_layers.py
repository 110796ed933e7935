import asyncio
import contextlib
from functools import partial

import pytest

from anew import Budget, RetryableError, retrying
from tests.support.flaky import Flaky, note
from tests.support.forms import FORMS
from tests.support.virtual import now, on_asyncio, on_both


@FORMS
@pytest.mark.parametrize("options", [{}, {"timeout": 100}])
@on_both
async def test_three_layers_add(form, options):
    flaky, policy, outer = Flaky(), retrying(**options), []

    async def top():
        outer.append(1)
        await form(policy, lambda: policy.call(flaky))

    for rounds in (1, 2):
        with pytest.raises(RetryableError):
            await policy.call(top)
        assert (flaky.calls, len(outer)) == (29 * rounds, 5 * rounds)


@on_both
async def test_stacked_decorators_add():
    flaky = Flaky()

    @retrying
    @retrying
    @retrying
    async def fetch():
        await flaky()

    with pytest.raises(RetryableError):
        await fetch()
    assert flaky.calls == 28  # They share one budget, which finds the last retry futile.


@pytest.mark.parametrize(("how", "calls"), [("task", 13), ("group", 13), ("translated", 13), ("hidden", 25)])
@on_asyncio
async def test_layers_add_however_the_error_travels(how, calls):
    flaky = Flaky()
    inner = retrying(flaky)

    @retrying
    async def outer():
        if how == "task":
            await asyncio.create_task(inner())
        elif how == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(inner())
        elif how == "translated":
            try:
                await inner()
            except RetryableError:
                raise RetryableError("in other words") from None
        else:
            await asyncio.gather(inner(), return_exceptions=True)
            raise RetryableError

    with pytest.raises((RetryableError, ExceptionGroup)):
        await outer()
    assert flaky.calls == calls


@on_both
async def test_a_success_restores_retries_and_other_operations_keep_theirs():
    outcomes, repair = iter("fffff" + "s" + "ffs"), Flaky(0)

    @retrying
    async def work():
        if next(outcomes) == "f":
            raise RetryableError

    @retrying
    async def round_():
        repair.failures = repair.calls + 2
        await retrying().call(repair)
        await work()
        await work()

    await round_()
    assert next(outcomes, None) is None and repair.calls == 6


@on_both
async def test_a_failed_item_does_not_cost_the_next_its_retries():
    flaky = Flaky()

    @retrying(timeout=100)
    async def batch():
        for _ in range(3):
            with contextlib.suppress(RetryableError):
                await retrying().call(flaky)

    await batch()
    assert flaky.calls == 15


class RateLimit(Exception):
    pass


@on_both
async def test_an_error_that_the_inner_layer_does_not_handle_is_no_give_up():
    errors = iter([RateLimit(), OSError(), RateLimit()])
    flaky = Flaky(3, lambda: next(errors))
    assert await retrying(on=OSError)(retrying(on=RateLimit)(flaky))() == "ok" and flaky.calls == 4


@on_both
async def test_the_limit_lasts_for_four_outer_attempts():
    flaky, tries = Flaky(), []

    @retrying(attempts=12)
    async def supervisor():
        before = flaky.calls
        try:
            await retrying().call(flaky)
        finally:
            tries.append(flaky.calls - before)

    with pytest.raises(RetryableError):
        await supervisor()
    assert tries == [5, 2, 2, 2, 2, 5, 2, 2, 2, 2, 5, 2]


async def poll_as_block(ready, vm):
    async for attempt in retrying():
        async with attempt:
            await ready(vm)


class Machine:
    def __init__(self, ready, vm):
        self.ready, self.vm = ready, vm

    def __eq__(self, other):
        return self.vm == other.vm

    async def poll(self):
        await self.ready(self.vm)


WAYS_TO_PASS = {
    "argument": lambda ready, vm: retrying().call(ready, vm),
    "keyword": lambda ready, vm: retrying().call(ready, vm=vm),
    "lambda": lambda ready, vm: retrying().call(lambda: ready(vm)),
    "default": lambda ready, vm: retrying().call(lambda vm=vm: ready(vm)),
    "partial": lambda ready, vm: retrying().call(partial(ready, vm)),
    "method": lambda ready, vm: retrying().call(Machine(ready, vm).poll),
    "block": poll_as_block,
}


@pytest.mark.parametrize("way", WAYS_TO_PASS)
@pytest.mark.parametrize(("names", "calls"), [("abcde", 25), ("aaaaa", 13), ("ababa", 16)])
@on_both
async def test_other_arguments_are_another_operation_and_equal_ones_are_not(way, names, calls):
    flaky, names = Flaky(), list(names)
    with pytest.raises(RetryableError):
        await retrying().call(lambda: WAYS_TO_PASS[way](flaky, {"name": names.pop()}))
    assert flaky.calls == calls


@on_both
async def test_a_counter_in_a_closure_does_not_make_another_operation():
    calls = 0

    @retrying
    async def inner():
        nonlocal calls
        calls += 1
        raise RetryableError

    with pytest.raises(RetryableError):
        await retrying().call(lambda: inner())
    assert calls == 13


@on_both
async def test_arguments_that_cannot_be_compared_get_plain_retries():
    class Array:
        def __eq__(self, other):
            raise ValueError("ambiguous")

    flaky = Flaky()
    with pytest.raises(RetryableError):
        await retrying().call(lambda: retrying().call(flaky, Array()))
    assert flaky.calls == 25


@on_both
async def test_a_success_with_other_arguments_does_not_lift_the_limit():
    dead = Flaky()

    @retrying
    async def get(key):
        return key or await dead()

    @retrying
    async def both():
        await get("alive")
        await get(None)

    with pytest.raises(RetryableError) as caught:
        await both()
    assert dead.calls == 13 and "An inner layer had given up too" in note(caught.value)


@pytest.mark.parametrize(("outer", "inner"), [({"budget": None}, {}), ({}, {"budget": None})])
@on_both
async def test_without_a_budget_layers_retry_plainly(outer, inner):
    flaky = Flaky()
    with pytest.raises(RetryableError):
        await retrying(**outer)(retrying(**inner)(flaky))()
    assert flaky.calls == 25


@on_asyncio
async def test_a_give_up_does_not_outlive_the_outer_call():
    """Tasks that the attempts started make the same call after the outer call has ended."""
    flaky, tasks = Flaky(), []

    async def later():
        await asyncio.sleep(60)
        await retrying().call(flaky)

    @retrying(attempts=2)
    async def outer():
        tasks.append(asyncio.create_task(later()))
        await retrying().call(flaky)

    await asyncio.gather(outer(), return_exceptions=True)
    await asyncio.gather(*tasks, return_exceptions=True)
    assert flaky.calls == 5 + 2 + 5 + 5


@on_asyncio
async def test_an_outer_layer_remembers_a_hundred_give_ups():
    flaky = Flaky()

    @retrying(attempts=2)
    async def batch():
        inner = retrying(attempts=3)
        calls = (inner.replace(budget=Budget()).call(flaky, n) for n in range(101))
        raise ExceptionGroup("", await asyncio.gather(*calls, return_exceptions=True))

    with pytest.raises(ExceptionGroup):
        await batch()
    assert flaky.calls == 303 + 200 + 3


@on_asyncio
async def test_a_call_that_had_no_time_to_retry_has_not_used_its_retries():
    flaky, delays = Flaky(2), [0.95, 0]

    @retrying(attempts=2, attempt_timeout=1)
    async def job():
        await asyncio.sleep(delays.pop(0))
        return await retrying().call(flaky)

    assert await job() == "ok"


@pytest.mark.parametrize("options", [{}, {"attempts": 3}, {"attempts": None, "timeout": 60, "wait": 1}])
@on_both
async def test_a_service_that_is_started_again_is_waited_for(options):
    starts = []

    @retrying(**options)
    async def wait_for_port():
        if (
            len(starts) < 2 or now() < starts[-1] + 0.2
        ):  # The first start crashes, and the next takes a moment.
            raise RetryableError

    @retrying
    async def start():
        starts.append(now())
        await wait_for_port()

    await start()
    assert len(starts) == 2 and now() - starts[1] < 15
