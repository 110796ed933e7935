import anyio
import pytest

from anew import RetryableError, retrying, time_left
from tests.support.flaky import Flaky, note
from tests.support.virtual import on_both


@on_both
async def test_each_task_counts_its_own_attempts():
    policy, numbers = retrying(), {}

    async def work(index):
        async for attempt in policy:
            async with attempt:
                numbers.setdefault(index, []).append(attempt.number)
                await anyio.sleep(0.01)
                if attempt.number <= index % 3:
                    raise RetryableError

    async with anyio.create_task_group() as group:
        for index in range(100):
            group.start_soon(work, index)
    assert numbers == {index: [1, 2, 3][: index % 3 + 1] for index in range(100)}


@on_both
async def test_leaving_the_loop_early_leaves_no_timer():
    async for attempt in retrying(timeout=1):
        async with attempt:
            break
    await anyio.sleep(2)
    assert time_left() is None


@on_both
async def test_a_loop_without_async_with_is_refused():
    with pytest.raises(RuntimeError, match="async with attempt"):
        async for _ in retrying():
            pass


@on_both
async def test_one_policy_can_be_entered_inside_itself():
    policy = retrying(timeout=5)
    async with policy:
        await anyio.sleep(1)
        async with policy:
            assert time_left() == 4
        assert time_left() == 4
    assert time_left() is None


@on_both
async def test_an_error_that_met_no_retry_says_how_to_get_one():
    with pytest.raises(RetryableError) as caught:
        async with retrying():
            await Flaky()()
    assert "async for attempt in" in note(caught.value)
    with pytest.raises(RetryableError) as caught:
        async with retrying() as retry:
            await retry.call(Flaky())
    assert "5 attempts" in note(caught.value)
    with pytest.raises(KeyError) as caught:
        async with retrying():
            raise KeyError
    assert not hasattr(caught.value, "__notes__")


@on_both
async def test_the_sync_spellings_of_other_libraries_name_the_right_one():
    with pytest.raises(TypeError, match=r"policy\.blocking"):
        iter(retrying())
    with pytest.raises(TypeError, match="async with attempt"):
        async for attempt in retrying():
            with attempt:
                pass
