import asyncio

import anyio
import pytest

from anew import RetryableError, retrying
from tests.support.flaky import Flaky, note, pushback, rpc_error
from tests.support.virtual import now, on_asyncio, on_both


class Script:
    """Attempt n takes `steps[n][0]` seconds, then raises or returns `steps[n][1]`."""

    def __init__(self, *steps):
        self.steps, self.started, self.running = list(steps), [], 0

    async def __call__(self):
        takes, outcome = self.steps.pop(0)
        self.started.append(round(now(), 3))
        self.running += 1
        try:
            await anyio.sleep(takes)
        finally:
            self.running -= 1
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


POLICY = retrying(hedge_after=1, attempts=3, jitter=None)


@pytest.mark.parametrize(
    ("steps", "started", "ends"),
    [
        ([(0.5, "won")], [0], 0.5),
        ([(9, "lost"), (0.5, "won")], [0, 1], 1.5),
        ([(9, "won"), (9, "lost"), (9, "lost")], [0, 1, 2], 9),
        ([(0.5, RetryableError()), (0.1, "won")], [0, 0.6], 0.7),
        ([(9, "lost"), (0.2, RetryableError()), (1, "won")], [0, 1, 1.3], 2.3),
        ([(9, "lost"), (0.2, pushback("3000")), (1, "won")], [0, 1, 4.2], 5.2),
        ([(1.5, RetryableError()), (0.2, pushback("3000")), (1, "won")], [0, 1, 4.2], 5.2),
        ([(9, "won"), (0.2, pushback("-1"))], [0, 1], 9),
    ],
)
@on_both
async def test_the_first_success_wins(steps, started, ends):
    script = Script(*steps)
    assert await POLICY.call(script) == "won"
    assert (script.started, script.running, now()) == (started, 0, pytest.approx(ends))


@on_both
async def test_a_fatal_error_ends_the_race():
    script = Script((9, "lost"), (0.5, KeyError()))
    with pytest.raises(KeyError):
        await POLICY.call(script)
    assert (script.running, now()) == (0, 1.5)


@on_both
async def test_when_all_fail_the_last_error_is_raised():
    last = RetryableError("last")
    with pytest.raises(RetryableError) as caught:
        await POLICY.call(Script((9, last), (2, RetryableError()), (2, RetryableError())))
    assert caught.value is last and "3 attempts" in note(last)


@on_both
async def test_a_timeout_or_a_cancellation_ends_every_attempt():
    script = Script(*[(9, "lost")] * 6)
    with pytest.raises(TimeoutError):
        await retrying(hedge_after=1, timeout=2.5).call(script)
    with anyio.move_on_after(2.5):
        await POLICY.call(script)
    assert (len(script.started), script.running, now()) == (6, 0, 5)


@on_asyncio
async def test_a_losers_async_clean_up_is_awaited():
    delays, closed = iter([9, 0]), []

    async def attempt():
        try:
            await asyncio.sleep(next(delays))
        finally:
            await asyncio.sleep(0.1)
            closed.append(True)

    await POLICY.call(attempt)
    assert closed == [True, True]


@on_both
async def test_blocks_and_streams_cannot_hedge():
    async def items(last):
        yield

    for misuse in (lambda: aiter(POLICY), lambda: POLICY(items), lambda: POLICY.stream(items)):
        with pytest.raises(ValueError, match="hedge_after"):
            misuse()
    async with POLICY as retry:
        assert await retry.call(Flaky(1)) == "ok"


@on_both
async def test_a_slow_hook_does_not_hold_up_the_winner():
    async def hook(event):
        await anyio.sleep(100 if event.kind == "retry" else 0)

    assert await retrying(hedge_after=1, hooks=hook).call(Script((2, "won"))) == "won" and now() == 2


@on_both
async def test_attempts_bound_the_hedges_also_across_races():
    script = Script((1.5, RetryableError()), (0.6, RetryableError()), (9, "won"), (9, "lost"), (9, "never"))
    assert await retrying(hedge_after=1, attempts=4, wait=5, jitter=None).call(script) == "won"
    assert script.started == [0, 1, 6.6, 7.6]


@on_both
async def test_a_refusal_holds_when_the_other_attempt_fails_later():
    script = Script((3, RetryableError()), (0.2, pushback("-1")), (0, "never"))
    with pytest.raises(RetryableError) as caught:
        await POLICY.call(script)
    assert len(script.started) == 2 and "asked not to be retried" in note(caught.value)


@on_asyncio
async def test_a_success_beats_a_fatal_error_of_the_same_moment():
    release, outcomes = asyncio.Event(), [KeyError(), "won"]

    async def attempt():
        outcome = outcomes.pop(0)
        if not outcomes:
            asyncio.get_running_loop().call_soon(release.set)
        await release.wait()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    assert await POLICY.call(attempt) == "won"


@on_asyncio
async def test_a_cancellation_from_within_an_attempt_ends_the_call():
    async def attempt():
        raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await POLICY.call(attempt)


@on_both
async def test_each_hedge_is_an_event():
    events = []
    await POLICY.replace(hooks=events.append).call(Script((9, "lost"), (0.5, "won")))
    assert [(e.kind, e.attempt, e.reason) for e in events] == [("retry", 1, "hedge"), ("recovered", 2, None)]


@on_both
async def test_every_attempt_and_event_has_the_arguments():
    seen, events = [], []

    async def slow(*args, **kwargs):
        seen.append((args, kwargs))
        await anyio.sleep(1.5)

    await POLICY.replace(hooks=events.append).call(slow, 1, key=2)
    assert seen == [(event.args, event.kwargs) for event in events] == [((1,), {"key": 2})] * 2
    assert events[0].wait == 0


@on_both
async def test_a_delay_of_zero_starts_all_attempts_at_once():
    script = Script((9, "won"), (9, "lost"), (9, "lost"))
    await POLICY.replace(hedge_after=0).call(script)
    assert script.started == pytest.approx([0] * 3, abs=0.005)


@on_both
async def test_the_note_has_the_errors_of_other_attempts():
    with pytest.raises(RetryableError) as caught:
        await POLICY.replace(attempts=2).call(Script((9, RetryableError()), (1, rpc_error())))
    assert "AioRpcError(UNAVAILABLE)" in note(caught.value)


@on_asyncio
async def test_hedging_works_in_the_clean_up_of_a_cancelled_task():
    asyncio.current_task().cancel()
    with pytest.raises(asyncio.CancelledError):
        await asyncio.sleep(1)
    assert await POLICY.call(Flaky(2)) == "ok"


@on_asyncio
async def test_no_attempt_starts_once_the_caller_is_cancelled():
    script = Script((1, "lost"))
    task = asyncio.create_task(POLICY.call(script))
    await asyncio.sleep(0)
    task.cancel()
    started = list(script.started)
    await asyncio.wait([task])
    assert task.cancelled() and script.started == started
