"""Telling a cancelled attempt from a failed one, when both raise an ordinary exception."""

import asyncio
import sys
from asyncio import CancelledError
from traceback import walk_tb
from typing import Any

from anew.errors.chain import related
from anew.retry.timing.runtime import Task

# Before Python 3.13, a TaskGroup whose child fails after the block's body has ended cancels its
# own task and never takes that back (python/cpython#116720).
_TASK_GROUP_LEAKS = sys.version_info < (3, 13)


def was_cancelled(task: Task, before: int, error: BaseException | None) -> bool:
    """Whether `task` was cancelled since its `cancelling()` count stood at `before`."""
    while _TASK_GROUP_LEAKS and error is not None and task.cancelling() > before:
        if _take_back_leak(error, task):
            break
        # Not the members of a group, which come from other tasks. Python keeps contexts free of loops.
        error = error.__context__
    return task.cancelling() > before


async def raise_if_behind(error: BaseException, task: Task | None, before: int) -> bool:
    """Raise the cancellation behind `error`. True if there may have been one, but it cannot be told."""
    if task is None:
        from anyio.lowlevel import checkpoint_if_cancelled

        await checkpoint_if_cancelled()
    elif was_cancelled(task, before, error):
        await _restore(error)
        return True
    return False


async def _restore(error: BaseException) -> None:
    """Raise the cancellation that an attempt turned into `error`.

    Returns if the only sign of one is the task's count and that may be the leak of a TaskGroup whose
    error the attempt handled itself. The caller then stops, but does not end a task that nobody cancelled.
    """
    # A cancelled anyio scope cancels again at the next await, and catches only the errors that it made.
    try:
        await asyncio.sleep(0)
    except CancelledError as pending:
        if not pending.args:  # Since Python 3.13 a failed TaskGroup repeats it, without the scope's message.
            await asyncio.sleep(0)
        raise
    behind = related(error)
    for other in behind:
        if isinstance(other, CancelledError):
            raise CancelledError(*other.args) from error
    # A task group that is already failing drops a cancellation without a trace.
    if not _TASK_GROUP_LEAKS or any(isinstance(other, BaseExceptionGroup) for other in behind):
        raise CancelledError from error


def _take_back_leak(error: BaseException, task: Task) -> bool:
    """If `error` is from a TaskGroup that left `task` looking cancelled, do what Python 3.13 does."""
    if not isinstance(error, BaseExceptionGroup) or error.__traceback__ is None:
        return False
    *_, (raiser, _) = walk_tb(error.__traceback__)
    state = raiser.f_locals if raiser.f_globals is vars(asyncio.taskgroups) else {}
    group: Any = state.get("self")
    if group is None or state["et"] is not None or group._parent_task not in (task, None):
        return False
    leaked, group._parent_cancel_requested = group._parent_cancel_requested, False
    if leaked:
        task.uncancel()
    return bool(leaked)
