"""Cancelling the current task at a set time."""

from asyncio import CancelledError

from anew.retry.timing import clock
from anew.retry.timing.cancellation import was_cancelled
from anew.retry.timing.runtime import LONGEST_WAIT, Task, current_task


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
    __slots__ = ("_cancels", "_task", "_timer", "has_rung")

    def __init__(self, task: Task, seconds: float) -> None:
        self._task, self._cancels = task, task.cancelling()
        self.has_rung = False
        loop = task.get_loop()
        when = loop.time() + (seconds if seconds < LONGEST_WAIT else LONGEST_WAIT)
        self._timer = loop.call_at(when, self._ring)

    def _ring(self) -> None:
        self.has_rung = True
        self._task.cancel()

    def stop(self, error: BaseException | None) -> bool:
        """Whether `error` comes of this alarm, and of no other cancellation."""
        self._timer.cancel()
        if not self.has_rung:
            return False
        self._task.uncancel()
        is_failure = isinstance(error, Exception | CancelledError)
        return is_failure and not was_cancelled(self._task, self._cancels, error)


Alarm = _TrioAlarm | _AsyncioAlarm
