"""Cancelling the current task at a set time."""

import threading
import weakref
from asyncio import AbstractEventLoop, CancelledError
from collections.abc import Callable
from contextvars import Context
from typing import Any

from anew.retry import clock
from anew.retry.cancellation import was_cancelled
from anew.retry.runtime import Task, current_task


def start_alarm(seconds: float) -> "Alarm":
    task = current_task()
    return _TrioAlarm(seconds) if task is None else _AsyncioAlarm(task, seconds)


class _TrioAlarm:
    def __init__(self, seconds: float) -> None:
        import anyio

        self._scope = anyio.move_on_after(seconds)
        self._scope.__enter__()
        self._due = clock.now() + seconds

    @property
    def has_rung(self) -> bool:
        return clock.now() >= self._due  # Only trio's own thread may ask the scope.

    def stop(self, error: BaseException | None) -> bool:
        details = (None, None, None) if error is None else (type(error), error, error.__traceback__)
        caught = self._scope.__exit__(*details)
        return self._scope.cancel_called and bool(caught or isinstance(error, Exception))


class _AsyncioAlarm:
    __slots__ = ("_batch", "_cancels", "_task", "_timer", "has_rung")

    def __init__(self, task: Task, seconds: float) -> None:
        self._task, self._cancels = task, task.cancelling()
        self._timer: Any = None
        self.has_rung = False
        loop, batch = task.get_loop(), _thread.batch()
        when = loop.time() + seconds
        if batch is None or batch.loop is not loop or batch.due > when:
            batch = _Batch(loop, when - seconds / 2)
        self._batch = batch.alarms
        self._batch[self] = when

    def set_timer(self, when: float) -> None:
        self._timer = self._task.get_loop().call_at(when, self._ring)

    def _ring(self) -> None:
        self.has_rung = True
        self._task.cancel()

    def stop(self, error: BaseException | None) -> bool:
        """Whether `error` comes of this alarm, and of no other cancellation."""
        if self._timer is None:
            del self._batch[self]
            return False
        self._timer.cancel()
        if not self.has_rung:
            return False
        self._task.uncancel()
        is_failure = isinstance(error, Exception | CancelledError)
        return is_failure and not was_cancelled(self._task, self._cancels, error)


class _Batch:
    """Alarms that share one timer, which gives those that are left their own before any is due.

    Most attempts end long before their timeout, and a timer is a third of what the timeout costs them.
    """

    def __init__(self, loop: AbstractEventLoop, due: float) -> None:
        self.loop: AbstractEventLoop | None = loop
        self.due = due
        self.alarms: dict[_AsyncioAlarm, float] = {}
        loop.call_at(due, self._hand_out, context=Context())  # It must not keep a caller's context alive.
        _thread.batch = weakref.ref(self)  # Only the timer holds it, so that it goes with its loop.

    def _hand_out(self) -> None:
        self.loop = None
        for alarm, when in self.alarms.items():
            alarm.set_timer(when)
        self.alarms.clear()


class _Thread(threading.local):
    batch: Callable[[], _Batch | None] = type(None)  # A weak reference to the thread's latest batch.


_thread = _Thread()

Alarm = _TrioAlarm | _AsyncioAlarm
