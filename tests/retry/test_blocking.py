import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from anew import Breaker, BreakerOpenError, NotReadyError, RetryableError, add_hook, retrying, time_left
from anew.testing import instant
from tests.support.flaky import note
from tests.support.service import Note, Stub

QUICK = retrying(wait=0.001)


def failing(times, error=RetryableError):
    def function(*args):
        calls.append(time.perf_counter())
        if len(calls) <= times:
            raise error
        return len(calls)

    function.calls = calls = []
    return function


def test_a_plain_function_is_retried_after_real_waits():
    function = failing(2)
    retried = retrying(wait=0.02, jitter=None).blocking(function)
    assert retried() == 3 and retried.__name__ == "function"
    assert function.calls[2] - function.calls[0] >= 0.059


def test_methods_and_polling():
    class Client:
        method = QUICK.blocking(failing(1))
        static = QUICK.blocking(staticmethod(failing(2)))

    assert (Client().method(), Client.static()) == (2, 3)
    assert QUICK.replace(until=lambda n: n == 3).blocking(failing(1))() == 3
    with pytest.raises(NotReadyError):
        QUICK.replace(until=lambda n: False).blocking(failing(0))()


def test_a_timeout_only_stops_the_next_attempt():
    def slow(fail):
        assert 0 < time_left() <= 0.2
        time.sleep(time_left() + 0.001)
        if fail:
            raise RetryableError
        return "late"

    retried = retrying(timeout=0.2, wait=0).blocking(slow)
    assert retried(False) == "late"
    with pytest.raises(RetryableError) as caught:
        retried(True)
    assert "after 1 attempt" in note(caught.value)
    with pytest.raises(TimeoutError):
        retrying(timeout=0).blocking(slow)(False)


def test_layers_spent_input_and_the_breaker_apply():
    dead = failing(999)
    with instant(), pytest.raises(RetryableError):
        QUICK.blocking(QUICK.blocking(QUICK.blocking(dead)))()
    assert len(dead.calls) == 29
    with pytest.raises(RetryableError):
        QUICK.blocking(failing(1))({"rows": iter([1])})
    guarded = QUICK.replace(breaker=Breaker(2)).blocking(failing(999))
    for expected in (RetryableError, BreakerOpenError):
        with pytest.raises(expected):
            guarded()


def test_threads_queue_for_one_budget_and_all_finish():
    retried = retrying(on=TimeoutError, wait=0.01).blocking(lambda function: function())
    with ThreadPoolExecutor(40) as pool:
        assert set(pool.map(retried, [failing(1, TimeoutError) for _ in range(80)])) == {2}


def test_an_interrupt_is_not_retried():
    interrupted = failing(1, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        QUICK.replace(on=BaseException).blocking(interrupted)()
    assert len(interrupted.calls) == 1


def test_an_interrupt_frees_the_probe():
    policy = retrying(on=BaseException, attempts=1, breaker=Breaker(1, cooldown=0))
    for error in (RetryableError, KeyboardInterrupt):
        with pytest.raises(error):
            policy.blocking(failing(1, error))()
    assert policy.blocking(failing(0))() == 1


def test_stop_iteration_passes_as_itself():
    with pytest.raises(StopIteration):
        QUICK.replace(on=Exception).blocking(failing(9, StopIteration))()


async def test_a_sync_stub(serve):
    server = await serve()
    server.fail("UNAVAILABLE", "UNAVAILABLE")
    with grpc.insecure_channel(server.address) as channel:
        assert await asyncio.to_thread(QUICK.blocking(Stub(channel).Get), Note(number=1)) == Note(number=1)
        with pytest.raises(TypeError, match="stream"):
            QUICK.blocking(Stub(channel).List)
    assert server.calls == 3


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    "function", [asyncio.sleep, generator, async_generator, contextlib.contextmanager(generator), 3]
)
def test_what_is_not_a_plain_function_is_refused(function):
    with pytest.raises(TypeError, match="plain function"):
        QUICK.blocking(function)


def test_an_awaitable_result_is_refused():
    with pytest.raises(TypeError, match="awaitable"):
        QUICK.replace(on=Exception).blocking(lambda: asyncio.sleep(0))()


@pytest.mark.parametrize("option", [{"attempt_timeout": 1}, {"hedge_after": 1}, {"hooks": asyncio.sleep}])
def test_options_that_need_an_event_loop_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        retrying(**option).blocking(failing(0))


def test_an_async_hook_of_the_process_is_logged_and_changes_nothing(caplog):
    remove = add_hook(lambda event: asyncio.sleep(1))
    try:
        assert QUICK.blocking(failing(1))() == 2
    finally:
        remove()
    assert "cannot await" in caplog.text
