"""What a call keeps alive, and what survives being copied."""

import asyncio
import contextlib
import copy
import gc
import pickle
import subprocess
import sys
import weakref
from unittest import mock

import cloudpickle
import grpc
import pytest

from anew import Breaker, BreakerOpenError, Budget, NotReadyError, RetryableError, caused_by, retrying
from anew.retry.operation import operation_of
from anew.retry.scope import current
from anew.retry.timing import clock
from tests.support.flaky import Flaky, note
from tests.support.forms import as_call, as_hedged, every_form
from tests.support.virtual import VirtualLoop, on_asyncio, run_asyncio


class Held:
    pass


@pytest.fixture
def no_collector(caplog):
    caplog.set_level("CRITICAL", "anew")  # The captured records would hold their arguments.
    gc.collect()
    gc.disable()
    yield
    gc.enable()


async def outlives_its_call(form, policy, steps):
    """Whether an object that only the attempts refer to is still there after the call."""

    async def call(held, steps):
        async def body():
            step = steps.pop(0) if len(steps) > 1 else steps[0]
            await asyncio.sleep(100 if step == "hang" else 0.01)
            if isinstance(step, type):
                raise step(held)
            return held

        with contextlib.suppress(Exception):
            await form(policy, body)

    reference = weakref.ref(held := Held())
    pending, held = call(held, list(steps)), None
    await pending
    await asyncio.sleep(0.01)
    return reference() is not None


@every_form
@pytest.mark.parametrize(
    "options", [{}, {"timeout": 50}, {"attempt_timeout": 1}, {"breaker": Breaker(3)}, {"hooks": id}]
)
@pytest.mark.parametrize("steps", [["ok"], [RetryableError, "ok"], [RetryableError], [KeyError], ["hang"]])
@on_asyncio
async def test_a_call_that_has_ended_keeps_nothing_alive(no_collector, form, options, steps):
    assert not await outlives_its_call(form, retrying(**copy.deepcopy(options)), steps)


@pytest.mark.parametrize("form", [as_call, as_hedged])
@on_asyncio
async def test_nor_do_polls_hedges_and_layers(no_collector, form):
    assert not await outlives_its_call(form, retrying(until=lambda held: False), ["ok"])
    assert not await outlives_its_call(as_call, retrying(hedge_after=1), ["hang", "ok"])

    async def nested(policy, body):
        await policy.call(form, policy, body)

    assert not await outlives_its_call(nested, retrying(), [RetryableError])


@pytest.mark.parametrize("overlap", [0, 2.5])
@on_asyncio
async def test_a_task_that_starts_its_successor_does_not_chain_scopes(overlap):
    depths, done = [], asyncio.Event()

    @retrying(timeout=60)
    async def tick():
        await asyncio.sleep(1)
        depth, scope = 0, current.get()
        while scope:
            depth, scope = depth + 1, scope.parent
        depths.append(depth)
        asyncio.create_task(tick()) if len(depths) < 100 else done.set()
        await asyncio.sleep(overlap)

    await tick()
    await done.wait()
    assert max(depths) <= 25


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@on_asyncio
async def test_a_copy_has_the_same_options_and_starts_fresh(clone):
    breaker = Breaker(failures=3, cooldown=60)
    policy = retrying(on=(caused_by(OSError), 14), attempts=4, timeout=9, budget=Budget(), breaker=breaker)
    with pytest.raises(OSError):
        await policy.call(Flaky(error=OSError))
    assert (breaker.state, clone(breaker).state, repr(clone(policy))) == ("open", "closed", repr(policy))
    assert await clone(policy).call(Flaky(2, OSError)) == "ok"
    with pytest.raises(BreakerOpenError):
        await policy.call(Flaky(0))
    assert clone(NotReadyError([1])).result == [1]


WORKER = """
import asyncio, pickle, sys
call, hedged, plain, stream, manager = pickle.load(sys.stdin.buffer)
async def main():
    async with manager([]) as value:
        print(await call([]), await hedged([]), plain([]), [item async for item in stream([])], value)
asyncio.run(main())
"""


def test_decorated_functions_run_in_another_process():
    policy = retrying(wait=0, breaker=Breaker())

    def plain(tries):
        tries.append(1)
        if len(tries) < 3:
            raise RetryableError
        return len(tries)

    async def call(tries):
        return plain(tries)

    async def stream(tries):
        yield plain(tries)

    functions = policy(call), policy.replace(hedge_after=9)(call), policy.blocking(plain), policy(stream)
    data = cloudpickle.dumps((*functions, policy(contextlib.asynccontextmanager(stream))))
    done = subprocess.run([sys.executable, "-c", WORKER], input=data, capture_output=True)
    assert done.stdout.decode().strip() == "3 3 3 [3] 3", done.stderr.decode()


@on_asyncio
async def test_an_error_that_was_given_up_on_unpickles_without_anew():
    with pytest.raises(OSError) as caught:
        await retrying(on=OSError).call(Flaky(error=OSError), lambda: "no pickle takes this")
    data = pickle.dumps(caught.value)
    assert b"anew.retry" not in data and "5 attempts" in note(pickle.loads(data))


def test_each_function_that_runs_in_a_thread_is_an_operation_of_its_own():
    def first(): ...
    def second(): ...
    def helper(function):
        return lambda: asyncio.to_thread(function)

    operations = [operation_of(asyncio.to_thread, (f,)) for f in (first, second, len, print, first)]
    assert len(set(operations)) == 4 and operations[0] is operation_of(first)
    assert operation_of(helper(first)) is not operation_of(helper(second))


@pytest.mark.parametrize("decorated", [False, True])
async def test_events_name_the_function_that_runs_in_a_thread(decorated):
    events = []
    policy = retrying(on=OSError, attempts=1, hooks=events.append)
    with pytest.raises(OSError):
        await (policy(asyncio.to_thread)(open, "") if decorated else policy.call(asyncio.to_thread, open, ""))
    assert events[0].operation.endswith("io.open")


async def test_a_stubs_operation_belongs_to_its_channel_and_ends_with_it():
    operations, channels = [], []
    for _ in range(20):
        async with grpc.aio.insecure_channel("127.0.0.1:1") as channel:
            get, again, put = map(channel.unary_unary, ["/a/Get", "/a/Get", "/a/Put"])
            assert operation_of(get) is operation_of(again) is not operation_of(put)
            operations.append(operation_of(get))
            channels.append(weakref.ref(channel))
    gc.collect()
    assert len(set(operations)) == 20 and channels[0]() is None


def test_calls_that_have_ended_leave_no_timer():
    async def main():
        for _ in range(50):
            await retrying(timeout=3600).call(asyncio.sleep, 0)
            await retrying(timeout=0.002).call(asyncio.sleep, 0.001)
        return [timer for timer in asyncio.get_running_loop()._scheduled if not timer.cancelled()]

    assert run_asyncio(main, VirtualLoop) == []


async def lone_call_waits(policy):
    """The waits of a call that times out twenty times. Alone in its budget, it is never held."""
    flaky = Flaky(20, TimeoutError)
    await policy.replace(attempts=None, wait=0).call(flaky)
    return set(flaky.waits)


@on_asyncio
async def test_a_loop_that_is_left_between_attempts_leaves_the_budget():
    policy = retrying(on=TimeoutError, budget=Budget())
    async for attempt in policy:
        async with attempt:
            raise TimeoutError
        break
    assert await lone_call_waits(policy) == {0}


@pytest.mark.parametrize("collects", [False, True])
def test_calls_on_a_closed_event_loop_hold_up_nobody_and_are_freed(no_collector, collects):
    policy, alive = retrying(on=TimeoutError, budget=Budget()), weakref.WeakSet()

    async def start():
        for _ in range(30):
            alive.add(held := Held())
            asyncio.create_task(policy.call(Flaky(error=TimeoutError), held))
        await asyncio.sleep(0.15)

    loop = VirtualLoop()
    loop.set_exception_handler(lambda *_: None)
    with mock.patch.object(clock, "now", loop.time):
        loop.run_until_complete(start())
    loop.close()
    assert len(alive) == 30
    if collects:
        gc.collect()
        assert not alive
    assert run_asyncio(lambda: lone_call_waits(policy)) == {0}


def test_compiled_functions_are_operations_of_their_own():
    class Compiled:
        """Like those of Cython, mypyc and Nuitka, which are all of one class."""

        def __init__(self, function):
            self.__code__, self.__name__, self.__module__ = function.__code__, function.__name__, None

    one, other, again = (operation_of(Compiled(f)) for f in (as_call, as_hedged, as_call))
    assert one is again and (one.name, other.name) == ("forms.as_call", "forms.as_hedged")
