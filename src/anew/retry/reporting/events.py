"""What hooks are told."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any


class EventKind(StrEnum):
    __module__ = "anew"

    RETRY = "retry"
    RECOVERED = "recovered"
    GAVE_UP = "gave_up"


class Reason(StrEnum):
    """What timed a retry, or why the retries stopped."""

    __module__ = "anew"

    BACKOFF = "backoff"
    HINT = "hint"
    HEDGE = "hedge"
    NOT_READY = "not_ready"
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
    UNSAFE_REQUEST = "unsafe_request"
    SPENT_INPUT = "spent_input"
    CALLBACK = "callback"
    CANCELLED = "cancelled"


class _Objects:
    """The call's own objects. They are not dataclass fields, which `asdict()` would try to copy."""

    error: Exception | None
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True, init=False)
class Event(_Objects):
    """A retry, a success after retries, or the end of the retries.

    `attempt` counts the attempts started so far. `wait` and `elapsed` are seconds. `error_label` is the
    error's type and code, and `origin` the scheme, host and port that the error or the arguments show.
    `error`, `args` and `kwargs` are the call's own and may hold secrets, so they stay out of `repr()`
    and `dataclasses.asdict()`.
    """

    __module__ = "anew"

    kind: EventKind
    operation: str
    attempt: int
    wait: float
    elapsed: float
    reason: Reason | None
    error_label: str | None
    origin: str | None

    def __init__(
        self,
        kind: EventKind,
        operation: str,
        attempt: int,
        error: Exception | None,
        wait: float,
        elapsed: float,
        reason: Reason | None,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
        error_label: str | None = None,
        origin: str | None = None,
    ) -> None:
        vars(self).update(
            kind=kind, operation=operation, attempt=attempt, error=error, wait=wait, elapsed=elapsed,
            reason=reason, args=args, kwargs=kwargs or {}, error_label=error_label, origin=origin,
        )  # fmt: skip


Hook = Callable[[Event], object]

# The hooks of every policy. The tuple is replaced and never changed, so reading it needs no lock.
process_hooks: tuple[Hook, ...] = ()
_added: dict[object, Hook] = {}
_lock = threading.Lock()


def add_hook(hook: Hook) -> Callable[[], None]:
    """Give `hook` the events of every policy in this process. Returns a function that removes it."""
    if not callable(hook):
        raise TypeError(f"add_hook takes a callable that takes an Event, not {hook!r}")
    key = object()
    _set_hook(key, hook)
    return partial(_set_hook, key, None)


def _set_hook(key: object, hook: Hook | None) -> None:
    global process_hooks
    with _lock:
        if hook is None:
            _added.pop(key, None)
        else:
            _added[key] = hook
        process_hooks = tuple(_added.values())
