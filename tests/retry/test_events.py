import dataclasses
import json
import threading

import anyio
import pytest

from anew import Breaker, BreakerOpenError, RetryableError, add_hook, retrying
from anew.testing import instant
from tests.support.flaky import GIVE_UP, RECOVERY, Flaky, summary
from tests.support.forms import FORMS
from tests.support.virtual import now, on_both


@FORMS
@on_both
async def test_every_form_emits_the_same_events(form):
    events = []
    policy = retrying(hooks=events.append, attempts=3, jitter=None)
    await form(policy, Flaky(0))
    await form(policy, Flaky(2))
    with pytest.raises(RetryableError) as caught:
        await form(policy, Flaky())
    assert summary(events) == RECOVERY + GIVE_UP and events[-1].error is caught.value
    assert [(e.wait, round(e.elapsed, 6)) for e in events[:3]] == [(0.1, 0), (0.2, 0.1), (0, 0.3)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].wait = 0


@on_both
async def test_async_hooks_finish_first_and_a_failing_one_changes_nothing(caplog):
    flaky = Flaky()

    async def refresh(event):
        await anyio.sleep(2)
        flaky.failures = 0

    assert await retrying(hooks=[lambda event: 1 / 0, refresh]).call(flaky) == "ok"
    assert flaky.waits == [2] and "a hook failed" in caplog.text


@on_both
async def test_instant_skips_waits_but_keeps_the_deadlines_verdict():
    flaky = Flaky()
    with instant(), pytest.raises(RetryableError):
        await retrying(attempts=None, timeout=1000, wait=1, max_wait=1, jitter=None).call(flaky)
    assert (flaky.calls, now()) == (1000, 0)


@on_both
async def test_instant_carries_no_breaker_state_out_or_in():
    policy = retrying(breaker=Breaker(failures=2))
    for _ in range(2):
        with instant():
            for expected in (RetryableError, BreakerOpenError):
                with pytest.raises(expected):
                    await policy.call(Flaky())
    assert await policy.call(Flaky(1)) == "ok"


@on_both
async def test_a_hook_of_the_process_hears_every_policy_until_it_is_removed():
    events, made_before = [], retrying()(Flaky(1))
    remove, remove_twin = add_hook(events.append), add_hook(events.append)
    try:
        remove_twin()
        remove_twin()
        await made_before("secret", key="secret too")
    finally:
        remove()
    await retrying().call(Flaky(1))
    assert summary(events) == [("retry", 1, "backoff"), ("recovered", 2, None)]
    assert (events[0].args, events[0].kwargs) == (("secret",), {"key": "secret too"})
    assert "secret" not in repr(events)


@on_both
async def test_asdict_gives_plain_data_whatever_the_error_and_the_arguments():
    class Uncopyable(RetryableError):
        def __init__(self, *, response):
            super().__init__()

    events, lock = [], threading.Lock()
    await retrying(hooks=events.append, jitter=None).call(Flaky(1, Uncopyable(response=1)), lock, key=lock)
    assert json.loads(json.dumps(dataclasses.asdict(events[0]))) == {
        "kind": "retry",
        "operation": "tests.support.flaky.Flaky",
        "attempt": 1,
        "wait": 0.1,
        "elapsed": 0,
        "reason": "backoff",
        "error_label": "Uncopyable",
        "origin": None,
    }
    assert (events[0].args, events[0].kwargs) == ((lock,), {"key": lock})
