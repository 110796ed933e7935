import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from anew import RetryableError, retrying
from tests.support.flaky import Flaky, converts, hangs
from tests.support.forms import FORMS, every_form
from tests.support.virtual import now, on_asyncio, on_both

ANYTHING = retrying(on=lambda error: True)


async def converts_in_child():
    async with asyncio.TaskGroup() as group:
        group.create_task(converts())


async def converts_in_child_while_body_waits():
    async with asyncio.TaskGroup() as group:
        group.create_task(converts())
        await asyncio.sleep(100)


async def wraps():
    try:
        await converts()
    except RetryableError as error:
        raise RetryableError from error


async def converts_deep_down():
    async with asyncio.TaskGroup() as group:
        group.create_task(wraps())
        group.create_task(converts_in_child())


def counted(body, calls):
    async def attempt():
        calls.append(now())
        await body()

    return attempt


@FORMS
@pytest.mark.parametrize(
    "body", [hangs, converts, converts_in_child, converts_deep_down, converts_in_child_while_body_waits]
)
@pytest.mark.parametrize("options", [{}, {"timeout": 50}, {"attempt_timeout": 1}])
@on_asyncio
async def test_cancellation_wins(form, body, options):
    calls = []
    task = asyncio.create_task(form(retrying(on=lambda error: True, **options), counted(body, calls)))
    asyncio.get_running_loop().call_later(1, task.cancel)  # In the same instant as attempt_timeout.
    await asyncio.wait([task])
    assert task.cancelled() and len(calls) == 1


@FORMS
@pytest.mark.parametrize("body", [hangs, converts])
@on_asyncio
async def test_wait_for_times_out_after_one_attempt(form, body):
    calls = []
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(form(ANYTHING, counted(body, calls)), 1)
    assert len(calls) == 1


@FORMS
@pytest.mark.parametrize("body", [hangs, converts])
@on_both
async def test_a_cancel_scope_ends_the_retries(form, body):
    calls = []
    with anyio.move_on_after(1) as scope:
        await form(ANYTHING, counted(body, calls))
    assert scope.cancelled_caught and len(calls) == 1


@on_asyncio
async def test_an_attempt_that_swallows_its_cancellation_is_not_retried():
    async def swallows():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(100)
        raise RetryableError

    calls = []
    with pytest.raises((TimeoutError, RetryableError)):
        await asyncio.wait_for(ANYTHING.call(counted(swallows, calls)), 1)
    assert len(calls) == 1


@on_both
async def test_cancellation_ends_a_wait():
    flaky = Flaky()
    with anyio.move_on_after(1):
        await retrying(wait=10).call(flaky)
    assert (flaky.calls, now()) == (1, 1)


@FORMS
@on_asyncio
async def test_retries_work_in_the_clean_up_of_a_cancelled_task(form):
    results = []

    async def worker():
        try:
            await asyncio.sleep(100)
        finally:
            results.append(await form(retrying(), Flaky(2)))
            results.append(await form(retrying(attempt_timeout=5), Flaky(2)))

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(worker(), 1)
    assert results == ["ok", "ok"]


@FORMS
@pytest.mark.parametrize("body_takes", [0, 5])
@pytest.mark.parametrize("translated", [False, True])
@on_asyncio
async def test_retries_work_around_a_task_group_whose_child_failed(form, body_takes, translated):
    flaky = Flaky(3, takes=1)

    async def fan_out():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(flaky())
                if body_takes:
                    await asyncio.sleep(body_takes)
        except ExceptionGroup as errors:
            raise RetryableError if translated else errors  # noqa: B904

    await form(retrying(), fan_out)
    assert flaky.calls == 4 and asyncio.current_task().cancelling() == 0


@on_asyncio
async def test_an_attempts_own_timeout_is_an_ordinary_error():
    flaky = Flaky(0, takes=5)

    async def impatient():
        async with asyncio.timeout(1 if flaky.calls < 2 else None):
            return await flaky()

    assert await retrying(on=TimeoutError).call(impatient) == "ok"


@on_asyncio
async def test_a_hook_cannot_swallow_a_cancellation():
    flaky = Flaky()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(retrying(hooks=lambda event: wraps()).call(flaky), 1)
    assert flaky.calls == 1


async def fails_beside_a_clean_up(kind, body_waits, calls, clean_up):
    async def fails():
        await asyncio.sleep(1)
        raise RetryableError

    async def sibling():
        try:
            await asyncio.sleep(100)
        finally:
            with anyio.CancelScope(shield=True):
                await clean_up()

    calls.append(now())
    async with asyncio.TaskGroup() if kind == "asyncio" else anyio.create_task_group() as group:
        for child in (fails, sibling):
            group.create_task(child()) if kind == "asyncio" else group.start_soon(child)
        if body_waits:
            await asyncio.sleep(100)


@every_form
@pytest.mark.parametrize("kind", ["asyncio", "anyio"])
@pytest.mark.parametrize("body_waits", [False, True])
@pytest.mark.parametrize("limit", ["asyncio", "anyio", "anew"])
@on_asyncio
async def test_a_timeout_that_lands_while_a_failed_group_cleans_up_wins(form, kind, body_waits, limit):
    async def clean_up():
        if limit != "anyio":
            return await asyncio.sleep(2)
        # A cancelled scope keeps the loop busy, so the virtual clock stands still.
        for turn in range(20):
            await asyncio.sleep(0)
            if turn == 10:
                scope.cancel()

    calls, policy = [], retrying(timeout=2 if limit == "anew" else None)
    with contextlib.nullcontext() if limit == "anyio" else pytest.raises(TimeoutError):
        with anyio.CancelScope() as scope:
            async with asyncio.timeout(2 if limit == "asyncio" else None):
                await form(policy, lambda: fails_beside_a_clean_up(kind, body_waits, calls, clean_up))
    assert len(calls) == 1 and scope.cancelled_caught == (limit == "anyio")


@on_asyncio
async def test_two_layers_take_back_a_task_groups_leak_only_once():
    calls = []
    inner = retrying(attempts=1)(
        lambda: fails_beside_a_clean_up("asyncio", False, calls, anyio.lowlevel.checkpoint)
    )

    async def middle():
        try:
            await inner()
        finally:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(100)

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(retrying().call(middle), 5)
    assert len(calls) == 1


def test_a_timeout_cancels_no_task_of_a_loop_that_has_moved_to_another_thread():
    wait = retrying(timeout=0.01)(asyncio.sleep)
    entered, release = threading.Event(), threading.Event()

    async def bystander():
        entered.set()
        release.wait()  # It is its loop's current task all the while.
        await asyncio.sleep(0.05)
        return "unharmed"

    with contextlib.closing(asyncio.new_event_loop()) as moved, ThreadPoolExecutor(1) as pool:
        moved.run_until_complete(wait(0))
        innocent = pool.submit(moved.run_until_complete, bystander())
        entered.wait()
        try:
            with pytest.raises(TimeoutError):
                asyncio.run(wait(2))
        finally:
            release.set()
        assert innocent.result() == "unharmed"


@every_form
@on_asyncio
async def test_a_timeout_inside_httpx_is_an_ordinary_error(form):
    """httpx times out with a cancel scope, which anyio before 4.7 left in the task's count."""
    flaky = Flaky(0, takes=5)

    async def impatient():
        with anyio.fail_after(1 if flaky.calls < 2 else None), anyio.CancelScope():
            return await flaky()

    assert await form(retrying(on=TimeoutError), impatient) == "ok"
