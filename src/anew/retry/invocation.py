"""One call as its caller made it: the facts that stay the same through all of its attempts."""

from collections.abc import Mapping, Sequence
from typing import Any

from anew.retry import cancellation, effects, inputs
from anew.retry.captures import Capture
from anew.retry.events import Reason
from anew.retry.failure import Failure
from anew.retry.identity import Identity
from anew.retry.plan import Plan
from anew.retry.runtime import Task, trio_checkpoint_if_cancelled
from anew.retry.scope import current, nearest_deadline


class Invocation:
    """`task` is the asyncio task, if any, and `cancels` was its `cancelling()` count at `started`."""

    __slots__ = ("args", "cancels", "kwargs", "own_deadline", "plan", "started", "task")

    def __init__(
        self,
        plan: Plan,
        started: float,
        task: Task | None,
        cancels: int,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        deadline: float | None,
    ) -> None:
        self.plan = plan
        self.started = started
        self.task = task
        self.cancels = cancels
        self.args = args
        self.kwargs = kwargs
        self.own_deadline = started + plan.options.timeout if deadline is None else deadline

    def deadline(self) -> float:
        """The nearer of its own deadline and the inherited one."""
        scope = current.get()
        return self.own_deadline if scope is None else min(self.own_deadline, nearest_deadline(scope))

    def identity(self, captures: Sequence[Capture]) -> Identity:
        operation, function = self.plan.operation, self.plan.function
        if function is None and not self.args:  # A block has shown its variables only once it has failed.
            return Identity(operation, [capture.variable for capture in captures] or None)
        keywords = [part for name in sorted(self.kwargs) for part in (name, self.kwargs[name])]
        return Identity(operation, [function, *self.args, *keywords])

    def bar(self, failure: Failure, has_history: bool) -> Reason | None:
        """Why the attempt must not be repeated, whatever its error."""
        function = self.plan.function
        if failure.bar is not None or self.plan.options.idempotent:
            return failure.bar
        if failure.sent_once or (has_history and effects.is_attached(failure.error, self.started)):
            return Reason.SEND_ONCE
        if function is not None:
            spent = inputs.has_spent_input(function, self.args, self.kwargs)
        else:
            spent = inputs.has_spent_capture(failure.captures)
        return Reason.SPENT_INPUT if spent else None

    async def is_cancelled(self, error: Exception) -> bool:
        """Raise the cancellation behind `error`. True if there may have been one, but it cannot be told."""
        if self.task is None:
            if not self.plan.blocking:
                await trio_checkpoint_if_cancelled()
            return False
        if not cancellation.was_cancelled(self.task, self.cancels, error):
            return False
        await cancellation.restore(error)
        return True
