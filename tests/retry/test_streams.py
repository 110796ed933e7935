import contextlib
import inspect

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anew import RetryableError, retrying, time_left
from tests.support.flaky import Flaky, note
from tests.support.virtual import now, on_both, run_asyncio


@on_both
async def test_a_generator_is_retried_only_until_its_first_item():
    flaky, seen = Flaky(2), []

    @retrying
    async def items():
        await flaky()
        yield 1
        raise RetryableError

    assert inspect.isasyncgenfunction(items)
    with pytest.raises(RetryableError) as caught:
        async for item in items():
            seen.append(item)
    assert (seen, flaky.calls) == ([1], 3) and "policy.stream" in note(caught.value)


@given(st.lists(st.integers(0, 4), max_size=20))
def test_a_resumed_stream_misses_and_repeats_nothing(failures_before):
    """Up to four failures come before each item, so this also needs progress to reset the count."""
    failures = list(failures_before)

    async def source(last):
        for index in range(0 if last is None else last + 1, len(failures)):
            if failures[index]:
                failures[index] -= 1
                raise RetryableError
            yield index

    async def main():
        return [item async for item in retrying(budget=None).stream(source)]

    assert run_asyncio(main) == list(range(len(failures)))


@on_both
async def test_a_stream_without_progress_runs_out_of_attempts():
    opened = []

    async def source(last):
        opened.append(last)
        if last is None:
            yield 0
        raise RetryableError

    with pytest.raises(RetryableError):
        [item async for item in retrying().stream(source)]
    assert opened == [None, 0, 0, 0, 0]


@on_both
async def test_attempt_timeout_bounds_only_the_first_item_and_is_not_inherited():
    delays = iter([5, 0])

    @retrying(attempt_timeout=1)
    async def items():
        await anyio.sleep(next(delays))
        yield time_left()
        await anyio.sleep(5)
        yield "late"

    assert [item async for item in items()] == [None, "late"]


@on_both
async def test_no_timeout_is_open_while_the_consumer_runs():
    @retrying(timeout=1)
    async def items():
        yield time_left()
        yield "too late"

    stream = items()
    assert await anext(stream) == 1
    await anyio.sleep(5)
    assert (time_left(), now()) == (None, 5)
    with pytest.raises(TimeoutError):
        await anext(stream)


@on_both
async def test_closing_a_stream_closes_its_source():
    closed = []

    async def source():
        try:
            yield 1
        finally:
            closed.append(True)

    async def connect(last):
        return source()

    async with contextlib.aclosing(retrying().stream(connect)) as stream:
        assert await anext(stream) == 1
    assert closed == [True]


@on_both
async def test_values_and_errors_are_sent_into_the_generator():
    flaky, log = Flaky(1), []

    @retrying
    async def transaction():
        await flaky()
        try:
            log.append((yield "connection"))
        except RetryableError:
            log.append("rollback")
            raise

    with pytest.raises(RetryableError) as caught:
        async with contextlib.asynccontextmanager(transaction)():
            raise RetryableError
    assert not hasattr(caught.value, "__notes__")
    stream = transaction()
    await anext(stream)
    with pytest.raises(StopAsyncIteration):
        await stream.asend("value")
    assert (log, flaky.calls) == (["rollback", "value"], 3)


@on_both
async def test_a_generator_with_one_shot_input_is_not_restarted():
    @retrying
    async def relay(items):
        next(items)
        yield await Flaky()()

    with pytest.raises(RetryableError) as caught:
        await anext(relay(iter([1, 2])))
    assert "half spent" in note(caught.value)
