import asyncio
import itertools
from functools import partial

import anyio
import backoff
import pytest

from anew import Breaker, NotReadyError, RetryableError, retrying
from tests.support.flaky import Flaky, note
from tests.support.forms import as_block, as_call, as_generator, as_hedged, as_manager, as_stream
from tests.support.virtual import now, on_asyncio, on_both

calls = pytest.mark.parametrize("form", [as_call, as_hedged])


def counter():
    polls = itertools.count(1)

    async def poll():
        return next(polls)

    return poll


@calls
@on_both
async def test_polling_follows_the_schedule_and_is_no_failure(form, caplog):
    caplog.set_level("INFO")
    events, breaker = [], Breaker(failures=1)
    policy = retrying(until=lambda n: n == 4, jitter=None, hooks=events.append, breaker=breaker)
    assert await form(policy, counter()) == 4 and now() == pytest.approx(0.7)
    assert [(e.kind, e.reason, e.error) for e in events] == [
        *[("retry", "not_ready", None)] * 3,
        ("recovered", None, None),
    ]
    with pytest.raises(NotReadyError):
        await form(policy.replace(attempts=2), counter())
    assert breaker.state == "closed" and not caplog.records
    assert (events[-1].kind, events[-1].reason) == ("gave_up", "attempts")


@calls
@pytest.mark.parametrize(
    ("options", "last", "why"),
    [({}, 5, "no attempts"), ({"attempts": None, "timeout": 1, "jitter": None}, 4, "deadline")],
)
@on_both
async def test_when_they_run_out_the_error_has_the_last_result(form, options, last, why):
    with pytest.raises(NotReadyError) as caught:
        await form(retrying(until=lambda n: False, on=Exception, **options), counter())
    assert caught.value.result == last and why in note(caught.value)


@on_both
async def test_errors_between_polls_are_retried():
    flaky, poll = Flaky(2), counter()

    async def job():
        await flaky()
        return await poll()

    assert await retrying(until=lambda n: n == 3).call(job) == 3 and flaky.calls == 5


@on_asyncio
async def test_many_pollers_and_outer_layers_take_no_polls_away():
    policy = retrying(until=lambda n: n > 5)
    errors = await asyncio.gather(*(policy.call(counter()) for _ in range(300)), return_exceptions=True)
    assert {error.result for error in errors} == {5}
    with pytest.raises(NotReadyError) as caught:
        await retrying(on=NotReadyError).call(policy.replace(until=lambda n: False).call, counter())
    assert caught.value.result == 25


@on_both
async def test_a_runtime_wait_is_given_the_result():
    policy = retrying(
        until=lambda n: n == 3, wait=partial(backoff.runtime, value=lambda n: 10 * n), jitter=None
    )
    assert await policy.call(counter()) == 3 and now() == 30


@calls
@pytest.mark.parametrize("until", [lambda n: anyio.sleep(0), lambda n: n.bit_length, lambda n: n["done"]])
@on_both
async def test_a_predicate_that_is_wrong_raises(form, until):
    poll = counter()
    with pytest.raises(TypeError):
        await form(retrying(until=until, on=Exception), poll)
    assert await poll() == 2


@on_asyncio
async def test_a_poll_that_swallows_its_cancellation_is_the_last():
    polls = []

    async def poll():
        polls.append(1)
        try:
            await asyncio.sleep(5)
        except asyncio.CancelledError:
            return False

    with pytest.raises((TimeoutError, NotReadyError)):
        await asyncio.wait_for(retrying(until=bool).call(poll), 1)
    assert len(polls) == 1


@on_both
async def test_it_is_for_calls():
    policy = retrying(until=bool, on=RetryableError)
    for form in (as_block, as_stream, as_generator, as_manager):
        with pytest.raises(ValueError, match="until"):
            await form(policy, counter())
    with pytest.raises(ValueError, match="until"):
        async with policy:
            pass


@on_asyncio
async def test_a_servers_delay_does_not_slow_the_polls_after_it():
    flaky = Flaky(1, RetryableError(retry_after=30))
    await retrying(until=lambda _: flaky.calls == 4, wait=0.5, jitter=None).call(flaky)
    assert flaky.waits == [30, 0.5, 1]
