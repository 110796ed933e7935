import asyncio
import contextlib

import pytest

from anew import RetryableError, retrying
from tests.retry.test_cancellation import FORMS
from tests.support.flaky import Flaky
from tests.support.virtual import on_asyncio, on_both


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
        assert (flaky.calls, len(outer)) == (13 * rounds, 5 * rounds)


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
    assert flaky.calls == 13


@pytest.mark.parametrize(("how", "calls"), [("task", 9), ("group", 9), ("translated", 9), ("hidden", 25)])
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
