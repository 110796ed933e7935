import asyncio
import dataclasses
import functools
import gc
import pickle
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import anyio
import pytest

from anew import Budget, DebuggerError, RetryableError, Status, StatusError, make_coordination_error, retrying
from tests.support.flaky import Flaky, note
from tests.support.forms import every_form
from tests.support.virtual import on_asyncio, on_both


@on_both
async def test_a_call_recovers_with_its_arguments():
    seen = []

    @retrying
    async def fetch(key, *, flag):
        """Doc."""
        seen.append((key, flag))
        if len(seen) < 3:
            raise RetryableError
        return key

    assert await fetch("k", flag=1) == "k" and seen == [("k", 1)] * 3
    assert (fetch.__name__, fetch.__doc__) == ("fetch", "Doc.")


@on_both
async def test_the_last_error_is_raised_as_itself_with_one_note():
    error = RetryableError("boom\nforged line")
    error.add_note("the user's")
    for _ in range(3):
        with pytest.raises(RetryableError) as caught:
            await retrying(jitter=None).call(Flaky(error=error))
    assert caught.value is error and error.__context__ is None
    theirs, ours = pickle.loads(pickle.dumps(error)).__notes__
    assert theirs == "the user's" and "after 5 attempts in 1.50 s: no attempts were left" in ours
    assert "Earlier errors include: RetryableError." in ours and "boom" not in ours


@on_both
async def test_a_traceback_has_one_frame_of_ours():
    with pytest.raises(RetryableError) as caught:
        await retrying().call(Flaky())
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][1:] == ["retried", "__call__"]


@on_both
async def test_other_errors_pass_untouched():
    flaky = Flaky(error=KeyError)
    with pytest.raises(KeyError) as caught:
        await retrying().call(flaky)
    assert flaky.calls == 1 and not vars(caught.value)


@on_both
async def test_a_frozen_exception_gets_its_note():
    @dataclasses.dataclass(frozen=True)
    class Frozen(RetryableError):
        pass

    with pytest.raises(Frozen) as caught:
        await retrying().call(Flaky(error=Frozen))
    assert "5 attempts" in note(caught.value)


@pytest.mark.parametrize("on", [None, "UNAVAILABLE"])
@on_both
async def test_a_coordination_verdict_is_tried_once_and_an_unavailable_session_again(on):
    policy = retrying(on=on) if on else retrying()
    verdict = Flaky(error=StatusError(make_coordination_error(Status("UNAVAILABLE"))))
    with pytest.raises(StatusError):
        await policy.call(verdict)
    assert verdict.calls == 1
    assert await policy.call(Flaky(2, DebuggerError("DEBUGGER_ONLINE_SESSION_UNAVAILABLE"))) == "ok"


@on_both
async def test_a_group_is_retried_when_every_leaf_would_be():
    policy = retrying(on=(OSError, KeyError))
    assert (
        await policy.call(Flaky(1, ExceptionGroup("", [OSError(), ExceptionGroup("", [KeyError()])]))) == "ok"
    )
    with pytest.raises(ExceptionGroup):
        await policy.call(Flaky(1, ExceptionGroup("", [OSError(), ValueError()])))


@on_asyncio
async def test_endless_attempts_keep_no_chain_and_no_frames():
    class Held:
        pass

    held = []

    @retrying(attempts=None, budget=None)
    async def fail():
        local = Held()
        held.append(weakref.ref(local))
        raise RetryableError(len(held)) if len(held) <= 5000 else KeyError

    gc.disable()
    try:
        task = asyncio.create_task(fail())
        await asyncio.sleep(1)
        assert held and not any(ref() for ref in held)
    finally:
        gc.enable()
    with pytest.raises(KeyError) as caught:
        await task
    assert caught.value.__context__ is None and "5001 attempts" in note(caught.value)
    assert len(note(caught.value)) < 500


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@on_both
async def test_every_kind_of_async_callable_is_retried():
    flaky = Flaky()

    async def plain(*args):
        return await flaky()

    class Client:
        method = retrying(plain)
        static = retrying(staticmethod(plain))
        cls = retrying(classmethod(plain))
        raw = plain

    kinds = [functools.partial(plain, 1), lambda: plain(), flaky, passing(plain), Client().raw]
    for retried in [*map(retrying(), kinds), Client().method, Client().static, Client.cls]:
        flaky.failures = flaky.calls + 2
        assert await retried() == "ok"


def blocking():
    return 1


@pytest.mark.parametrize("function", [blocking, passing(blocking), functools.partial(blocking)])
def test_a_plain_def_is_refused(function):
    with pytest.raises(TypeError, match=r"is not async.*asyncio\.to_thread"):
        retrying()(function)


@pytest.mark.parametrize("options", [{}, {"hedge_after": 0}, {"timeout": 9}])
@on_both
async def test_a_sync_callable_is_not_run_again(options):
    function = mock.Mock(return_value=1)
    with pytest.raises(TypeError, match="await"):
        await retrying(on=Exception, **options).call(function)
    assert function.call_count == 1


@on_both
async def test_a_wait_of_zero_lets_other_tasks_run():
    flaky = Flaky()

    async def mend():
        flaky.failures = 0

    async with anyio.create_task_group() as group:
        group.start_soon(mend)
        assert await retrying(wait=0).call(flaky) == "ok"


def test_one_policy_and_budget_serve_many_threads_and_backends():
    policy = retrying(wait=0.01, attempts=10, budget=Budget())

    async def many():
        results = []

        async def one():
            results.append(await policy.call(Flaky(1, takes=0.001)))

        async with anyio.create_task_group() as group:
            for _ in range(300):
                group.start_soon(one)
        return results

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(lambda backend: anyio.run(many, backend=backend), ["asyncio", "trio"] * 2))
    assert outcomes == [["ok"] * 300] * 4


@every_form
@on_both
async def test_an_error_keeps_its_context_when_the_call_is_made_in_an_except_block(form):
    async def fails():
        try:
            raise KeyError
        except KeyError:
            raise ValueError  # noqa: B904

    try:
        raise OSError
    except OSError:
        with pytest.raises(ValueError) as caught:
            await form(retrying(), fails)
    assert type(caught.value.__context__) is KeyError
