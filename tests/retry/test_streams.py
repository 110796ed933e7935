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


@pytest.mark.parametrize("replays_none", [True, False])
@on_both
async def test_a_none_item_does_not_start_a_stream_again(replays_none):
    opened = []

    async def source(last):
        opened.append(last)
        items = [None, 1, 2, None, None, 3, None]
        for index in range(0 if last is None else items.index(last) + 1, len(items)):
            if (index, len(opened)) in [(1, 1), (4, 2), (5, 3)]:
                raise RetryableError
            if replays_none or items[index] or (index, len(opened)) in [(0, 1), (3, 2), (6, 4)]:
                yield items[index]

    expected = [None, 1, 2, None, None, 3, None] if replays_none else [None, 1, 2, None, 3, None]
    assert [item async for item in retrying().stream(source)] == expected and opened == [None, None, 2, 2]


def transaction(order, log, flaky, **options):
    async def body():
        await flaky()
        try:
            yield "connection"
        except Exception as error:
            await anyio.sleep(1)
            log.append("rollback")
            if not isinstance(error, FileExistsError):
                raise
        else:
            await anyio.sleep(1)
            log.append("commit")

    policy, manager = retrying(**options), contextlib.asynccontextmanager
    if order == "above":
        return policy(manager(body))()
    return manager(policy(body) if order == "below" else retrying(attempts=1)(policy(body)))()


@pytest.mark.parametrize("order", ["above", "below", "below another"])
@pytest.mark.parametrize("options", [{}, {"timeout": 2}, {"attempt_timeout": 2}])
@pytest.mark.parametrize("error", [None, RetryableError(), FileExistsError()])
@on_both
async def test_a_context_managers_entry_is_retried_and_its_exit_always_runs(order, options, error):
    flaky, log = Flaky(2), []
    with pytest.raises(RetryableError) if isinstance(error, RetryableError) else contextlib.nullcontext():
        async with transaction(order, log, flaky, **options) as value:
            log.append(value)
            await anyio.sleep(5)
            assert time_left() is None
            if error:
                raise error
    assert (log, flaky.calls) == (["connection", "rollback" if error else "commit"], 3)
    assert not hasattr(error, "__notes__")


@on_both
async def test_an_error_thrown_after_the_timeout_reaches_the_generator():
    @retrying(timeout=1)
    async def items():
        try:
            yield 1
        except KeyError:
            yield "handled"

    async with contextlib.aclosing(items()) as stream:
        await anext(stream)
        await anyio.sleep(5)
        assert await stream.athrow(KeyError()) == "handled"


@on_both
async def test_something_that_is_not_a_stream_is_not_opened_again():
    opened = []
    with pytest.raises(TypeError):
        await anext(retrying(on=Exception).stream(lambda last: opened.append(1) or [1]))
    assert opened == [1]


@on_both
async def test_a_manager_that_is_cancelled_just_after_its_entry_is_exited():
    async def hook(event):
        await anyio.sleep(100 * (event.kind == "recovered"))

    flaky, log = Flaky(1), []

    @retrying(hooks=hook)
    @contextlib.asynccontextmanager
    async def manager():
        await flaky()
        try:
            yield
        except anyio.get_cancelled_exc_class():
            log.append("exited")
            raise

    with anyio.move_on_after(1):
        async with manager():
            log.append("body")
    assert log == ["exited"]


def relayed(function):
    async def relay():
        async with contextlib.aclosing(function()) as items:
            async for item in items:
                yield item

    return relay


@pytest.mark.parametrize(
    "between", [relayed, lambda function: relayed(retrying(timeout=1)(relayed(function)))]
)
@pytest.mark.parametrize("body", [0.9, 5])
@on_both
async def test_a_managers_exit_has_no_time_limit_whatever_is_between_the_decorators(between, body):
    log = []

    @contextlib.asynccontextmanager
    @between
    @retrying(timeout=1)
    async def transaction():
        yield
        await anyio.sleep(5)
        log.append("commit")

    async with transaction():
        await anyio.sleep(body)
    assert log == ["commit"]


@pytest.mark.parametrize("at_entry", [True, False])
@on_both
async def test_a_stream_that_a_manager_reads_keeps_its_timeout(at_entry):
    @retrying(timeout=1)
    async def slow():
        yield
        await anyio.sleep(5)

    @contextlib.asynccontextmanager
    async def manager():
        _ = at_entry and [item async for item in slow()]
        yield
        _ = [item async for item in slow()]

    with pytest.raises(TimeoutError):
        async with manager():
            assert not at_entry
    assert now() == 1
