"""Telling a cancelled attempt from a failed one on asyncio, when both raise an ordinary exception."""

import sys
from asyncio import CancelledError

from anew.errors.chain import related
from anew.retry.runtime import Task

# Before Python 3.13, a TaskGroup whose child fails after the block's body has ended cancels its
# own task and never takes that back (python/cpython#116720).
_TASK_GROUP_LEAKS = sys.version_info < (3, 13)


def was_cancelled(task: Task, before: int, error: Exception) -> bool:
    """Whether `task` was cancelled since its `cancelling()` count stood at `before`."""
    if _TASK_GROUP_LEAKS and task.cancelling() > before and any(_leaked(e, before) for e in related(error)):
        task.uncancel()
    return task.cancelling() > before


def restore(error: Exception) -> None:
    """Raise the cancellation that an attempt turned into `error`.

    Returns if the only sign of one is the task's count, which may be the leak of a TaskGroup
    whose error the attempt handled itself.
    """
    for other in related(error):
        if isinstance(other, CancelledError):
            raise CancelledError(*other.args) from error  # anyio knows its own by their message.
    if not _TASK_GROUP_LEAKS:
        raise CancelledError from error


def stems_from_cancellation(error: BaseException) -> bool:
    """Whether a cancellation, other than one that a timeout owned up to, is behind `error`."""
    behind = list(related(error))
    timeouts = {id(other.__context__) for other in behind if isinstance(other, TimeoutError)}
    return any(isinstance(other, CancelledError) and id(other) not in timeouts for other in behind)


def _leaked(group: BaseException, before: int) -> bool:
    if not isinstance(group, BaseExceptionGroup):
        return False
    # In the clean-up of a cancelled task, every error has that cancellation as its context.
    body_was_cancelled = not before and isinstance(group.__context__, CancelledError)
    return not (body_was_cancelled or stems_from_cancellation(group.exceptions[0]))
