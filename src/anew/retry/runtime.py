"""The seam between asyncio and trio. Where there is no asyncio task, anyio does the work.

asyncio is used directly because an anyio cancel scope also cancels every later `await`, and so
would cut short the `finally: await conn.close()` of plain asyncio code.
"""

import asyncio
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from math import inf
from typing import Any

Task = asyncio.Task[Any]

if sys.version_info >= (3, 12):

    def current_task() -> Task | None:
        try:
            return asyncio.current_task()
        except RuntimeError:
            return None

else:
    _running: dict[object, Task] = asyncio.tasks._current_tasks  # type: ignore[attr-defined]
    _thread = threading.local()

    def current_task() -> Task | None:
        # Python 3.11's own function makes a getpid() system call, which costs more than the
        # rest of a first try together.
        try:
            return _running[_thread.loop]
        except (AttributeError, KeyError):
            _thread.loop = asyncio._get_running_loop()
            return _running.get(_thread.loop)


@types.coroutine
def next_turn() -> Generator[None, None, None]:
    """`asyncio.sleep(0)`, without its coroutine around the yield."""
    yield


def trio_sleep(seconds: float) -> Awaitable[None]:
    import anyio

    return anyio.sleep(seconds)


def trio_is_cancelled() -> bool:
    import anyio

    return anyio.current_effective_deadline() == -inf


class Alarm:
    """Cancels the current task after a time, unless it is stopped first."""

    __slots__ = ("_cancels", "_rang", "_task", "_timer")
    _timer: Any

    def __init__(self, seconds: float) -> None:
        self._task = task = current_task()
        if task is None:
            import anyio

            self._timer = anyio.move_on_after(seconds)
            self._timer.__enter__()
        else:
            self._rang = False
            self._cancels = task.cancelling()
            loop = task.get_loop()
            self._timer = loop.call_at(loop.time() + seconds, self._ring, task)

    def _ring(self, task: Task) -> None:
        self._rang = True
        task.cancel()

    def has_rung(self) -> bool:
        return bool(self._timer.cancel_called) if self._task is None else self._rang

    def stop(self, error: BaseException | None) -> bool:
        """Whether `error` comes of this alarm, and of no other cancellation."""
        if self._task is None:
            details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
            caught = self._timer.__exit__(*details)
            return bool(
                self._timer.cancel_called and error is not None and (caught or isinstance(error, Exception))
            )
        self._timer.cancel()
        return (
            self._rang
            and self._task.uncancel() <= self._cancels
            and isinstance(error, Exception | asyncio.CancelledError)
        )


class Signal:
    """A flag that one task waits for and any thread may set."""

    __slots__ = ("_call_soon", "_thread", "_wake", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._thread = threading.get_ident()
        self._wake: Callable[[], object] | None = None
        self._call_soon: Callable[[Callable[[], None]], object]
        if task := current_task():
            self._call_soon = task.get_loop().call_soon_threadsafe
        else:
            self._call_soon = sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon

    def set(self) -> None:
        self.is_set = True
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
        """Wait at most `seconds`, and say whether the flag is set."""
        if self.is_set:
            return True
        if task := current_task():
            future = task.get_loop().create_future()
            self._wake = lambda: None if future.done() else future.set_result(None)
            timer = task.get_loop().call_later(min(seconds, 1e8), self._interrupt)  # uvloop refuses infinity.
            try:
                await future
            finally:
                timer.cancel()
        else:
            import anyio

            with anyio.move_on_after(seconds) as scope:
                self._wake = scope.cancel
                await anyio.sleep_forever()
        return self.is_set


class Tasks:
    """Tasks that are cancelled and awaited when the block ends. They must not raise."""

    _group: Any

    async def __aenter__(self) -> "Tasks":
        self._started: list[Task] = []
        if current_task():
            self._group = asyncio.TaskGroup()
        else:
            import anyio

            self._group = anyio.create_task_group()
        await self._group.__aenter__()
        return self

    def start(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if isinstance(self._group, asyncio.TaskGroup):
            self._started = [task for task in self._started if not task.done()]
            self._started.append(self._group.create_task(function()))
        else:
            self._group.start_soon(function)

    async def __aexit__(self, *_: object) -> None:
        for task in self._started:
            task.cancel()
        if not isinstance(self._group, asyncio.TaskGroup):
            self._group.cancel_scope.cancel()
        # The group is not told of the block's exception, which it would wrap in an exception group.
        await self._group.__aexit__(None, None, None)


class Runtime:
    """How a call waits: on asyncio, on trio, or by blocking its thread."""

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)

    def signal(self) -> Signal:
        return Signal()
