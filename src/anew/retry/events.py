"""What hooks and the log are told."""

import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum

from anew.errors.sources import reader_for, status_of
from anew.retry import cancellation
from anew.retry.runtime import current_task

logger = logging.getLogger("anew")


class EventKind(StrEnum):
    RETRY = "retry"
    RECOVERED = "recovered"
    GAVE_UP = "gave_up"


class Reason(StrEnum):
    """What timed a retry, or why the retries stopped."""

    BACKOFF = "backoff"
    HINT = "hint"
    HEDGE = "hedge"
    BUDGET = "budget"
    CONNECTION = "connection"
    ATTEMPTS = "attempts"
    SCHEDULE = "schedule"
    DEADLINE = "deadline"
    TIMEOUT = "timeout"
    NOT_RETRYABLE = "not_retryable"
    REFUSED = "refused"
    SEND_ONCE = "send_once"
    LAYERS = "layers"
    BREAKER = "breaker"
    COMMITTED = "committed"
    SPENT_INPUT = "spent_input"
    CALLBACK = "callback"
    CANCELLED = "cancelled"


@dataclass(frozen=True, slots=True)
class Event:
    """A retry, a success after retries, or the end of the retries.

    `attempt` counts the attempts started so far. `wait` and `elapsed` are seconds.
    """

    kind: EventKind
    operation: str
    attempt: int
    error: Exception | None
    wait: float
    elapsed: float
    reason: Reason | None


Hook = Callable[[Event], object]


def describe(error: BaseException) -> str:
    """An error as one short line, in which a server's text cannot forge another."""
    try:
        status = status_of(error) if reader_for(type(error)) else None
        text = str(error) if status is None else f"{status.code.name}: {status.message}"
    except Exception:
        text = ""
    if len(text) > 200:
        text = text[:200] + "..."
    if not text.isprintable():
        text = repr(text)[1:-1]
    return f"{type(error).__name__}({text})"


def log(level: int, event: Event) -> None:
    error = describe(event.error) if event.error is not None else None
    extra = {
        "anew_kind": event.kind.value,
        "anew_operation": event.operation,
        "anew_attempt": event.attempt,
        "anew_error": error,
        "anew_wait": event.wait,
        "anew_elapsed": event.elapsed,
        "anew_reason": event.reason and event.reason.value,
    }
    if event.kind is EventKind.RECOVERED:
        template = "%(anew_operation)s: recovered on attempt %(anew_attempt)d after %(anew_elapsed).3f s"
    elif event.kind is EventKind.GAVE_UP:
        template = (
            "%(anew_operation)s: gave up after attempt %(anew_attempt)d (%(anew_reason)s): %(anew_error)s"
        )
    elif error is None:
        template = "%(anew_operation)s: attempt %(anew_attempt)d is slow; starting another beside it"
    else:
        template = (
            "%(anew_operation)s: attempt %(anew_attempt)d failed with %(anew_error)s; "
            "retrying after %(anew_wait).3f s (%(anew_reason)s)"
        )
    logger.log(level, template, extra, extra=extra)


async def call_hooks(hooks: Iterable[Hook], event: Event) -> None:
    """Call each hook in turn. One that fails is logged."""
    task = current_task()
    cancels = task.cancelling() if task else 0
    for hook in hooks:
        try:
            result = hook(event)
            if result is not None and inspect.isawaitable(result):
                await result
        except Exception as error:
            logger.exception("%s: a hook failed", event.operation)
            if task and cancellation.was_cancelled(task, cancels, error):
                cancellation.restore(error)
