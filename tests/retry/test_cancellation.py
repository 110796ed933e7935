import asyncio
import contextlib

import anyio
import pytest

from anew import RetryableError, retrying
from tests.support.flaky import Flaky
from tests.support.virtual import now, on_asyncio, on_both

ANYTHING = retrying(on=lambda error: True)


async def hangs():
    await anyio.sleep(100)


async def converts():
    try:
        await anyio.sleep(100)
    finally:
        raise RetryableError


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


async def as_call(policy, body):
    return await policy.call(body)


async def as_block(policy, body):
    async for attempt in policy:
        async with attempt:
            return await body()


async def as_stream(policy, body):
    async def items(last):
        yield await body()

    return [item async for item in policy.stream(items)][0]


FORMS = pytest.mark.parametrize("form", [as_call, as_block, as_stream])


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
