import asyncio

import anyio
import pytest

from anew import Breaker, BreakerOpenError, RetryableError, retrying
from tests.retry.test_cancellation import FORMS, converts
from tests.support.flaky import Flaky, note
from tests.support.virtual import on_asyncio, on_both


async def opened():
    policy = retrying(attempts=1, breaker=Breaker(failures=1, cooldown=5))
    with pytest.raises(RetryableError):
        await policy.call(Flaky())
    await asyncio.sleep(5)
    return policy


@FORMS
@on_both
async def test_a_breaker_opens_refuses_and_closes(form):
    flaky, policy = Flaky(4), retrying(on=Exception, breaker=Breaker(failures=3, cooldown=5))
    with pytest.raises(RetryableError) as caught:
        await form(policy, flaky)
    assert flaky.calls == 3 and "breaker is open" in note(caught.value)
    for expected, calls, pause in [
        (BreakerOpenError, 3, 5),
        (RetryableError, 4, 4),
        (BreakerOpenError, 4, 1.001),
    ]:
        with pytest.raises(expected):
            await form(policy, flaky)
        assert flaky.calls == calls
        await anyio.sleep(pause)
    assert [await form(policy, flaky), await form(policy, Flaky(2))] == ["ok", "ok"]


@on_both
async def test_only_accepted_failures_in_a_row_count():
    policy = retrying(breaker=Breaker(failures=2))
    for _ in range(5):
        with pytest.raises(KeyError):
            await policy.call(Flaky(error=KeyError))
    assert [await policy.call(Flaky(1)) for _ in range(5)] == ["ok"] * 5


@on_asyncio
async def test_one_probe_among_a_thousand_callers():
    policy, flaky = await opened(), Flaky(0, takes=1)
    results = await asyncio.gather(*(policy.call(flaky) for _ in range(1000)), return_exceptions=True)
    assert flaky.calls == 1 and sum(isinstance(result, BreakerOpenError) for result in results) == 999


@FORMS
@pytest.mark.parametrize("ending", ["cancelled", "converted"])
@on_asyncio
async def test_a_probe_without_an_answer_makes_way_for_another(form, ending):
    policy = await opened()

    async def probe():
        try:
            await asyncio.sleep(100)
        finally:
            if ending == "converted":
                raise KeyError

    with pytest.raises((TimeoutError, KeyError)):
        await asyncio.wait_for(form(policy, probe), 1)
    assert await policy.call(Flaky(0)) == "ok"


@on_asyncio
async def test_calls_that_wait_when_it_opens_get_their_own_error():
    policy = retrying(breaker=Breaker())
    errors = await asyncio.gather(*(policy.call(Flaky(takes=1)) for _ in range(20)), return_exceptions=True)
    assert {type(error) for error in errors} == {RetryableError}


@on_asyncio
async def test_layers_that_share_a_breaker_share_its_probe():
    policy, flaky = await opened(), Flaky(0)
    assert await policy.call(lambda: policy.call(flaky)) == "ok"
    assert await asyncio.gather(policy.call(Flaky(0, takes=1)), policy.call(flaky)) == ["ok", "ok"]


@on_asyncio
async def test_a_probe_that_hangs_is_replaced():
    policy = await opened()
    hung = asyncio.create_task(policy.call(Flaky(0, takes=1000)))
    await asyncio.sleep(5.1)
    assert await policy.call(Flaky(0)) == "ok" and hung.cancel()


@pytest.mark.parametrize("hedge_after", [None, 9])
@on_both
async def test_a_cancelled_probe_whose_clean_up_raises_is_released(hedge_after):
    breaker = Breaker(failures=1, cooldown=0)
    policy = retrying(attempts=1, breaker=breaker, hedge_after=hedge_after)
    with pytest.raises(RetryableError):
        await policy.call(Flaky())
    with anyio.move_on_after(1):
        await policy.call(converts)
    assert await policy.call(Flaky(0)) == "ok"


@on_asyncio
async def test_retries_that_wake_together_keep_their_own_errors():
    policy = retrying(wait=2, jitter=None, attempts=2, breaker=Breaker(failures=1, cooldown=1))
    errors = await asyncio.gather(*(policy.call(Flaky(takes=1)) for _ in range(5)), return_exceptions=True)
    assert {type(error) for error in errors} == {RetryableError}
