import asyncio
import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import anyio
import pytest

from anew import RetryableError, retrying, time_left
from tests.support.flaky import Flaky, converts, hangs, note, rpc_error
from tests.support.forms import FORMS
from tests.support.virtual import now, on_asyncio, on_both


@FORMS
@on_asyncio
async def test_a_timeout_lets_async_clean_up_finish(form):
    closed = []

    async def attempt():
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(0.01)
            closed.append(now())

    with pytest.raises(TimeoutError, match=r"timeout of 0\.05 s"):
        await form(retrying(timeout=0.05), attempt)
    assert closed == [pytest.approx(0.06)] and asyncio.current_task().cancelling() == 0


async def rpc_meets_the_deadline():
    await anyio.sleep(time_left() - 0.001)
    raise rpc_error("DEADLINE_EXCEEDED")


@FORMS
@pytest.mark.parametrize("body", [hangs, converts, rpc_meets_the_deadline])
@on_both
async def test_a_deadline_that_cuts_an_attempt_raises_timeout_error(form, body):
    with pytest.raises(TimeoutError):
        await form(retrying(timeout=1, on=Exception), body)
    assert now() == pytest.approx(1, abs=0.002)


@FORMS
@on_both
async def test_no_wait_passes_the_deadline(form):
    with pytest.raises(RetryableError) as caught:
        await form(retrying(timeout=0.5, jitter=None), Flaky())
    assert now() == pytest.approx(0.3) and "deadline" in note(caught.value)


@FORMS
@on_both
async def test_an_attempt_that_is_cut_off_is_retried_whatever_on_says(form):
    flaky = Flaky(0, takes=5)
    with pytest.raises(TimeoutError, match="attempt_timeout") as caught:
        await form(retrying(on=KeyError, attempt_timeout=1, wait=0), flaky)
    assert flaky.waits == [1] * 4 and "5 attempts" in note(caught.value)


@FORMS
@on_both
async def test_no_attempt_starts_once_the_time_is_up(form):
    flaky = Flaky(0)
    with pytest.raises(TimeoutError):
        await form(retrying(timeout=0), flaky)
    assert flaky.calls == 0


@on_both
async def test_deadlines_nest():
    async def left():
        return time_left()

    assert time_left() is None
    async with retrying(timeout=5) as retry:
        await anyio.sleep(1)
        assert await retry.call(left) == await retrying(timeout=60).call(left) == 4
        assert await retrying(attempt_timeout=2).call(left) == 2
        with pytest.raises(RetryableError):
            await retrying(wait=4.5, jitter=None).call(Flaky())
    assert (time_left(), now()) == (None, 1)


@on_both
async def test_an_outer_timeout_is_not_retried_by_an_inner_policy():
    flaky = Flaky(takes=5)
    with pytest.raises(TimeoutError):
        async with retrying(timeout=1):
            await retrying(on=Exception, attempt_timeout=1).call(flaky)
    assert (flaky.calls, now()) == (1, 1)


@on_asyncio
async def test_a_deadline_ends_with_its_block():
    async def background():
        before = time_left()
        await asyncio.sleep(0.6)
        return before, time_left(), await retrying(wait=3).call(Flaky(2))

    async with retrying(timeout=1):
        task = asyncio.create_task(background())
        await asyncio.sleep(0.5)
    assert await task == (1, None, "ok")


@on_both
async def test_a_slow_hook_does_not_pass_the_deadline():
    async def hook(event):
        if event.kind == "retry":
            await anyio.sleep(100)

    with pytest.raises(RetryableError):
        await retrying(timeout=1, hooks=hook).call(Flaky())
    assert now() <= 1


@on_asyncio
async def test_many_timeouts_of_any_length_each_ring_on_time():
    rng = random.Random(0)

    async def lateness(begins, timeout, takes):
        await asyncio.sleep(begins)
        with contextlib.suppress(TimeoutError):
            await retrying(timeout=timeout).call(asyncio.sleep, takes)
        return now() - begins - min(timeout, takes)

    times = [[10 ** rng.uniform(-3, 2) for _ in range(3)] for _ in range(500)]
    assert await asyncio.gather(*(lateness(*three) for three in times)) == pytest.approx([0] * 500, abs=1e-6)


@FORMS
async def test_a_wait_that_ends_late_gives_the_last_error(form):
    def stall(event):
        asyncio.get_running_loop().call_soon(time.sleep, 0.06)

    with pytest.raises(RetryableError):
        await form(retrying(timeout=0.05, wait=0.001, hooks=stall), Flaky())


@on_both
async def test_a_worker_thread_can_read_the_deadline():
    async with retrying(timeout=5):
        left = copy_context()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(left.run, time_left).result() == 5
