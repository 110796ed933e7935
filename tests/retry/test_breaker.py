import asyncio
import pickle

import anyio
import grpc
import pytest

from anew import Breaker, BreakerOpenError, RetryableError, retrying
from tests.support.flaky import Flaky, converts, note, rpc_error
from tests.support.forms import FORMS, every_form
from tests.support.virtual import now, on_asyncio, on_both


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
    assert policy._options.breaker.state == "half_open"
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


async def rpc_deadline():
    raise rpc_error("DEADLINE_EXCEEDED")


@every_form
@pytest.mark.parametrize("how", ["timeout", "attempt_timeout", "outer timeout", "rpc deadline"])
@on_both
async def test_a_hang_is_a_failure(form, how):
    breaker, hung = Breaker(failures=3, cooldown=60), Flaky(0, takes=100)
    policy = retrying(attempts=1, breaker=breaker, **({how: 1} if " " not in how else {}))
    for expected in [(TimeoutError, grpc.RpcError)] * 3 + [BreakerOpenError]:
        with pytest.raises(expected):
            async with retrying(timeout=1 if how == "outer timeout" else None):
                await form(policy, rpc_deadline if how == "rpc deadline" else hung)
    assert breaker.state == "open"


@on_both
async def test_any_answer_starts_the_count_again():
    breaker = Breaker(failures=2)
    for error in [RetryableError, KeyError, RetryableError, KeyError, RetryableError, RetryableError]:
        assert breaker.state == "closed"
        with pytest.raises(error):
            await retrying(attempts=1, breaker=breaker).call(Flaky(error=error))
    assert breaker.state == "open"


@on_both
async def test_a_cancelled_call_and_one_that_never_started_are_no_evidence():
    breaker = Breaker(failures=1)
    with anyio.move_on_after(1):
        await retrying(breaker=breaker).call(Flaky(takes=5))
    with pytest.raises(TimeoutError):
        await retrying(breaker=breaker, timeout=0).call(Flaky())
    assert breaker.state == "closed"


@on_both
async def test_its_state_its_error_and_its_log(caplog):
    breaker = Breaker(failures=1, cooldown=5)
    policy = retrying(on=OSError, attempts=1, breaker=breaker)
    with pytest.raises(OSError):
        await policy.call(Flaky(error=ConnectionResetError("secret")))
    await anyio.sleep(2)
    with pytest.raises(BreakerOpenError, match=r"after ConnectionResetError.* in 3\.0 s"):
        await policy.call(Flaky(0))
    assert breaker.state == "open"
    await anyio.sleep(3)
    assert breaker.state == "half_open"
    with pytest.raises(OSError):
        await policy.call(Flaky(error=OSError))
    assert breaker.state == "open"
    await anyio.sleep(5)
    await policy.call(Flaky(0))
    assert breaker.state == "closed" and "secret" not in caplog.text
    assert [line for line in caplog.messages if "Breaker(" in line] == [
        f"tests.support.flaky.Flaky: {breaker!r} has opened after ConnectionResetError",
        f"tests.support.flaky.Flaky: {breaker!r} has closed, since its probe was answered",
    ]


@on_asyncio
async def test_a_slow_probe_closes_it_even_after_it_was_replaced():
    policy = await opened()
    slow = asyncio.create_task(policy.call(Flaky(0, takes=7)))
    await asyncio.sleep(4.9)
    with pytest.raises(BreakerOpenError):
        await policy.call(Flaky(0))
    await asyncio.sleep(0.2)
    second = asyncio.create_task(policy.call(Flaky(0, takes=7)))
    await slow
    assert await policy.call(Flaky(0)) == await second == "ok"


@on_asyncio
async def test_attempts_from_before_it_opened_neither_close_it_nor_extend_the_cooldown():
    breaker = Breaker(failures=1, cooldown=5)
    policy = retrying(attempts=1, breaker=breaker)
    calls = [Flaky(takes=1), Flaky(0, takes=2), Flaky(takes=3)]
    await asyncio.gather(*map(policy.call, calls), return_exceptions=True)
    await asyncio.sleep(2.9)
    assert breaker.state == "open"
    await asyncio.sleep(0.2)
    assert breaker.state == "half_open"


@on_asyncio
async def test_a_retry_that_is_due_after_the_cooldown_is_the_probe_and_a_probe_is_not_hedged():
    flaky, breaker = Flaky(1, takes=3), Breaker(failures=1, cooldown=1)
    assert await retrying(wait=1, jitter=None, breaker=breaker).call(flaky) == "ok"
    assert breaker.state == "closed"
    policy, slow = await opened(), Flaky(0, takes=3)
    assert await policy.replace(attempts=5, hedge_after=1).call(slow) == "ok" and slow.calls == 1
    assert await policy.replace(attempts=5, hedge_after=2).call(slow) == "ok" and slow.calls == 3


@on_both
async def test_a_retry_gives_up_at_once_if_it_would_meet_an_open_breaker():
    with pytest.raises(RetryableError):
        await retrying(wait=4, jitter=None, breaker=Breaker(failures=1)).call(Flaky())
    assert now() == 0


@pytest.mark.parametrize("option", [{"failures": 0}, {"cooldown": -1}])
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} "):
        Breaker(**option)
    assert repr(Breaker()) == "Breaker(failures=5, cooldown=5.0)"


@on_asyncio
async def test_a_probe_that_has_ended_is_forgotten():
    breaker = Breaker(failures=1, cooldown=5)
    policy = retrying(attempts=1, breaker=breaker)
    for body in (Flaky(), Flaky(), Flaky(takes=9)):
        with pytest.raises((RetryableError, TimeoutError)):
            await asyncio.wait_for(policy.call(body), 1)
        assert not breaker._circuits[None].probes
        await asyncio.sleep(5)


@on_asyncio
async def test_a_cancelled_probe_does_not_shorten_the_cooldown_that_another_began():
    policy = await opened()
    hung = asyncio.create_task(policy.call(Flaky(takes=100)))
    await asyncio.sleep(6)
    with pytest.raises(RetryableError):
        await policy.call(Flaky())
    hung.cancel()
    await asyncio.wait([hung])
    with pytest.raises(BreakerOpenError):
        await policy.call(Flaky(0))


@on_asyncio
async def test_the_error_says_when_the_next_probe_is_due():
    policy = retrying(attempts=1, breaker=Breaker(failures=1, cooldown=5))
    with pytest.raises(RetryableError):
        await policy.call(Flaky())
    await asyncio.sleep(2)
    with pytest.raises(BreakerOpenError) as caught:
        await policy.call(Flaky(0))
    assert caught.value.retry_after == pickle.loads(pickle.dumps(caught.value)).retry_after == 3
    await asyncio.sleep(caught.value.retry_after)
    assert await policy.call(Flaky(0)) == "ok"
