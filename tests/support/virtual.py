"""Running async tests on a clock that jumps to the next timer."""

import asyncio
import functools
import heapq
import inspect
import itertools
import selectors
from unittest import mock

import pytest

from anew.retry.timing import clock

use_uvloop = use_eager_tasks = False


def now():
    return clock.now()


class _JumpingSelector(selectors.DefaultSelector):
    time = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task waits, and no timer is set"
        self.time += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.time


def _virtual_uvloop():
    import uvloop

    class Loop(uvloop.Loop):
        """uvloop does not say when it is idle, so time moves after a run of turns with nothing to do."""

        _now, _turns = 0.0, 0

        def __init__(self):
            super().__init__()
            self._timers, self._order = [], itertools.count()
            self.call_soon(self._turn)

        def time(self):
            return self._now

        def call_soon(self, callback, *args, context=None):
            if callback != self._turn:
                self._turns = 0
            return super().call_soon(callback, *args, context=context)

        def call_later(self, delay, callback, *args, context=None):
            return self.call_at(self._now + delay, callback, *args, context=context)

        def call_at(self, when, callback, *args, context=None):
            handle = asyncio.Handle(callback, args, self, context)
            heapq.heappush(self._timers, (when, next(self._order), handle))
            self._turns = 0
            return handle

        def _turn(self):
            self._turns += 1
            while self._timers and (self._timers[0][2].cancelled() or self._timers[0][0] <= self._now):
                handle = heapq.heappop(self._timers)[2]
                if not handle.cancelled():
                    handle._run()
                    self._turns = 0
            if self._timers and self._turns > 30:
                self._now = self._timers[0][0]
            self.call_soon(self._turn)

    return Loop()


def eagerly(loop):
    loop.set_task_factory(asyncio.eager_task_factory)
    return loop


def run_asyncio(main, factory=None):
    with asyncio.Runner(loop_factory=factory or (_virtual_uvloop if use_uvloop else VirtualLoop)) as runner:
        if use_eager_tasks:
            eagerly(runner.get_loop())
        with mock.patch.object(clock, "now", runner.get_loop().time):
            return runner.run(main())


def run_trio(main):
    import trio.testing

    jumping = trio.testing.MockClock(autojump_threshold=0)
    with mock.patch.object(clock, "now", jumping.current_time):
        return trio.run(main, clock=jumping)


def on_asyncio(test):
    @functools.wraps(test)
    def run(**fixtures):
        run_asyncio(functools.partial(test, **fixtures))

    return run


def on_both(test):
    """Run on asyncio and on trio."""

    @functools.wraps(test)
    def run(runner, **fixtures):
        runner(functools.partial(test, **fixtures))

    extra = inspect.Parameter("runner", inspect.Parameter.KEYWORD_ONLY)
    run.__signature__ = inspect.Signature([*inspect.signature(test).parameters.values(), extra])
    return pytest.mark.parametrize("runner", [run_asyncio, run_trio], ids=["asyncio", "trio"])(run)
