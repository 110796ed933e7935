"""The seam between asyncio, trio and plain threads. Where there is no asyncio task, anyio does the work.

asyncio is used directly because an anyio cancel scope also cancels every later `await`, and so
would cut short the `finally: await conn.close()` of plain asyncio code.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Any, Protocol, Self

from anew.retry.timing import clock

Task = asyncio.Task[Any]

# When a call began, its asyncio task if it has one, and that task's `cancelling()` count at the time.
Start = tuple[float, Task | None, int]

LONGEST_WAIT = 1e8  # uvloop and threading refuse infinity.

if sys.version_info >= (3, 12):
    running_task = asyncio.current_task
else:
    _running: dict[object, Task] = asyncio.tasks._current_tasks  # type: ignore[attr-defined]

    def running_task() -> Task | None:
        # Python 3.11's own function makes a getpid() system call, which costs more than the rest of a
        # first try. A running loop also installs one of its methods as its thread's generator hook.
        try:
            return _running[sys.get_asyncgen_hooks()[0].__self__]  # type: ignore[union-attr]
        except (AttributeError, KeyError):
            return asyncio.current_task()


def current_task() -> Task | None:
    """This thread's asyncio task, or `None`. `running_task()` is quicker, but may raise `RuntimeError`."""
    try:
        return running_task()
    except RuntimeError:
        return None


def start_now() -> Start:
    task = current_task()
    return clock.now(), task, task.cancelling() if task else 0


class Signal(Protocol):
    """A flag that one call waits for and any thread may set."""

    def set(self) -> None: ...

    async def wait(self, seconds: float) -> bool:
        """Wait at most `seconds`, and say whether the flag is set."""


class LoopSignal:
    """A `Signal` for a task on asyncio or trio."""

    __slots__ = ("__weakref__", "_call_soon", "_is_set", "_thread", "_wake")

    def __init__(self) -> None:
        self._is_set = False
        self._thread = threading.get_ident()
        self._wake: Callable[[], object] | None = None
        self._call_soon: Callable[[Callable[[], None]], object]
        if task := current_task():
            self._call_soon = task.get_loop().call_soon_threadsafe
        else:
            self._call_soon = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon

    def set(self) -> None:
        self._is_set = True
        with suppress(RuntimeError):  # The waiter's event loop has closed.
            if threading.get_ident() == self._thread:
                self._interrupt()
            else:
                self._call_soon(self._interrupt)

    def _interrupt(self) -> None:
        wake, self._wake = self._wake, None
        if wake:
            wake()

    async def wait(self, seconds: float) -> bool:
        if self._is_set:
            return True
        if task := current_task():
            future = task.get_loop().create_future()
            self._wake = lambda: None if future.done() else future.set_result(None)
            timer = task.get_loop().call_later(min(seconds, LONGEST_WAIT), self._interrupt, context=Context())
            try:
                await future
            finally:
                timer.cancel()
        else:
            import anyio

            with anyio.move_on_after(seconds) as scope:
                self._wake = scope.cancel
                await anyio.sleep_forever()
        return self._is_set


class _ThreadSignal:
    def __init__(self) -> None:
        self._queue: SimpleQueue[bool] = SimpleQueue()  # Unlike an Event, it is safe in a finalizer.

    def set(self) -> None:
        self._queue.put(True)

    async def wait(self, seconds: float) -> bool:
        try:
            return self._queue.get(timeout=max(0.0, min(seconds, LONGEST_WAIT)))
        except Empty:
            return False


class Runtime:
    """How a call waits. A sleep of zero still lets other tasks run, and delivers a cancellation."""

    def __init__(self, sleep: Callable[[float], Awaitable[None]], signal: Callable[[], Signal]) -> None:
        self.sleep = sleep
        self.signal = signal


def _trio_sleep(seconds: float) -> Awaitable[None]:
    import anyio

    return anyio.sleep(seconds)


async def _thread_sleep(seconds: float) -> None:
    if seconds:
        time.sleep(seconds)


ASYNCIO = Runtime(asyncio.sleep, LoopSignal)
TRIO = Runtime(_trio_sleep, LoopSignal)
THREAD = Runtime(_thread_sleep, _ThreadSignal)  # Its coroutines block, and never yield.


class Tasks:
    """Tasks that are cancelled and awaited when the block ends. They must not raise."""

    _group: Any

    async def __aenter__(self) -> Self:
        self._cancels: dict[int, Callable[[], object]] = {}
        if current_task():
            self._group = asyncio.TaskGroup()
        else:
            import anyio

            self._group = anyio.create_task_group()
        await self._group.__aenter__()
        return self

    def start(self, number: int, function: Callable[[int], Coroutine[Any, Any, None]]) -> None:
        """Run `function(number)`. Under an eager task factory it begins before this returns."""
        if isinstance(self._group, asyncio.TaskGroup):
            self._cancels[number] = self._group.create_task(function(number)).cancel
            return
        import anyio

        scope = anyio.CancelScope()

        async def run() -> None:
            with scope:
                await function(number)

        self._cancels[number] = scope.cancel
        self._group.start_soon(run)

    def cancel(self, number: int) -> None:
        if cancel := self._cancels.pop(number, None):
            cancel()

    async def __aexit__(self, *_: object) -> None:
        for number in list(self._cancels):
            self.cancel(number)
        # The group is not told of the block's exception, which it would wrap in an exception group.
        await self._group.__aexit__(None, None, None)
