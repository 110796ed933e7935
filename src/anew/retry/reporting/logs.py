"""The log: the first few events of an operation, and then counts.

An error's text may hold a password, so at INFO and above an error is its type and its code.
"""

import logging
import threading
from collections import Counter
from contextlib import suppress
from contextvars import Context
from logging import DEBUG, ERROR, INFO, WARNING
from typing import Any

from anew.errors.reading import Reading
from anew.errors.sources import read_own, status_of
from anew.retry.reporting.events import Event, EventKind, Reason
from anew.retry.timing import clock
from anew.retry.timing.runtime import current_task

_FEW = 5
_PERIOD = 5.0
_MOST_OPERATIONS = 4096
_RETRY, _HEDGE = EventKind.RETRY, Reason.HEDGE  # On Python 3.11, an enum's member is slow to read.

# For each sort of event: its level, and what follows the operation's name.
_SORTS = {
    "retries": (WARNING, "attempt {attempt} failed with {error}; retrying after {wait:.3f} s ({reason})"),
    "give-ups": (WARNING, "gave up after attempt {attempt} ({reason}): {error}"),
    "recoveries": (INFO, "recovered on attempt {attempt} after {elapsed:.3f} s"),
    "hedges": (INFO, "attempt {attempt} is slow; starting another beside it"),
    "failed callbacks": (ERROR, ""),
    "unknown outcomes": (WARNING, ""),
    "limits": (WARNING, ""),
    "polls": (DEBUG, "not ready after attempt {attempt} ({reason})"),
}


class _Logger(logging.LoggerAdapter[logging.Logger]):
    """The `anew` logger, but a handler or a filter that raises changes no call's outcome."""

    def __init__(self) -> None:
        super().__init__(logging.getLogger("anew"))
        vars(self)["isEnabledFor"] = self.logger.isEnabledFor  # Each retry asks, so spare it a call.

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        options["stacklevel"] = 2
        with suppress(Exception):
            self.logger.log(level, msg, *args, **options)


logger = _Logger()


class _Period:
    """What one operation has logged since its period began, and what it has left out."""

    def __init__(self, began: float, shown: Counter[str]) -> None:
        self.began = began
        self.shown = shown
        self.left_out: Counter[str] = Counter()
        self.last_error = ""


_periods: dict[str, _Period] = {}
_lock = threading.RLock()  # A finaliser that retries can interrupt the thread that holds it.


def label(error: BaseException, reading: Reading | None = None) -> str:
    """An error's type and code."""
    code = (reading or read_own(error)).code
    return type(error).__name__ if code is None else f"{type(error).__name__}({code})"


def _describe(error: BaseException) -> str:
    """An error with its text, as one short line in which a server cannot forge another."""
    try:
        status = status_of(error) if error.__dict__ else None
        text = str(error) if status is None else f"{status.code.name}: {status.message}"
    except Exception:
        text = ""
    if len(text) > 200:
        text = text[:200] + "..."
    if not text.isprintable():
        text = repr(text)[1:-1]
    return f"{type(error).__name__}({text})"


def sort_of(kind: EventKind, reason: Reason | None, *, polling: bool) -> str:
    if polling:
        return "polls"
    if kind is _RETRY:
        return "hedges" if reason is _HEDGE else "retries"
    return "give-ups" if kind is EventKind.GAVE_UP else "recoveries"


def is_shown(operation: str, sort: str, error: str | None) -> bool:
    """Whether an event gets a line above DEBUG. If it does not, it is counted for the summary."""
    level = _SORTS[sort][0]
    return level > DEBUG and logger.isEnabledFor(level) and _is_among_first(operation, sort, error)


def log(event: Event, sort: str, *, shown: bool) -> None:
    if shown:
        _write(_SORTS[sort][0], event, sort, event.error_label)
    if logger.isEnabledFor(DEBUG) and not (shown and event.error is None):
        _write(DEBUG, event, sort, None if event.error is None else _describe(event.error))


def log_callback_error(operation: str, callback: str, error: Exception) -> None:
    """The call's own error, whose text may hold secrets, can be behind this one and is left out."""
    if _is_among_first(operation, "failed callbacks", None):
        error.__suppress_context__ = True
        details = error if error.__cause__ is None else None
        logger.error("%s: %s failed with %s", operation, callback, label(error), exc_info=details)


def log_unknown_outcome(method: str) -> None:
    if _is_among_first(method, "unknown outcomes", None):
        logger.warning("%s: the outcome of a once-only call is unknown; its error has the key", method)


def log_limit(operation: str, origin: str | None, change: str) -> None:
    """A budget or a breaker has begun or ceased to hold calls back."""
    if _is_among_first(operation, "limits", None):
        logger.warning("%s: %s", _subject(operation, origin), change)


def _subject(operation: str, origin: str | None) -> str:
    return operation if origin is None or origin in operation else f"{operation} at {origin}"


def start_afresh() -> None:
    """Write what has been left out, and log each operation's next events in full."""
    with _lock:
        ended = list(_periods.items())
        _periods.clear()
    for operation, period in ended:
        _summarise(operation, period)


def _write(level: int, event: Event, sort: str, error: str | None) -> None:
    fields = {
        "kind": event.kind.value,
        "operation": event.operation,
        "origin": event.origin,
        "attempt": event.attempt,
        "error": error,
        "wait": event.wait,
        "elapsed": event.elapsed,
        "reason": event.reason and event.reason.value,
    }
    extra = {f"anew_{name}": value for name, value in fields.items()}
    logger.log(
        level,
        "%s: %s",
        _subject(event.operation, event.origin),
        _SORTS[sort][1].format_map(fields),
        extra=extra,
    )


def _is_among_first(operation: str, sort: str, error: str | None) -> bool:
    now = clock.now()
    period = _periods.get(operation)
    if period is not None and not 0 <= now - period.began < _PERIOD:
        _end_period(operation, period)
    elif period is None and len(_periods) >= _MOST_OPERATIONS:
        start_afresh()
    with _lock:
        period = _periods.get(operation) or _periods.setdefault(operation, _Period(now, Counter()))
        if period.shown[sort] < _FEW:
            period.shown[sort] += 1
            return True
        # The last summary of a burst has no later event to write it. Only asyncio has a timer to spare.
        if not period.left_out and (task := current_task()):
            left = period.began + _PERIOD - now
            task.get_loop().call_later(left, _end_period, operation, period, context=Context())
        period.left_out[sort] += 1
        period.last_error = error or period.last_error
    return False


def _end_period(operation: str, period: _Period) -> None:
    """An operation stays on summaries for as long as its periods have something to sum up."""
    with _lock:
        if _periods.get(operation) is not period:
            return
        del _periods[operation]
        if period.left_out and 0 <= (now := clock.now()) - period.began < 2 * _PERIOD:
            _periods[operation] = _Period(now, period.shown)
    _summarise(operation, period)


def _summarise(operation: str, period: _Period) -> None:
    if period.left_out:
        counts = ", ".join(f"{sort}: {count:,} more" for sort, count in period.left_out.items())
        last = period.last_error and f"; the last error was {period.last_error}"
        extra = {"anew_kind": "summary", "anew_operation": operation, "anew_counts": dict(period.left_out)}
        logger.log(
            max(_SORTS[sort][0] for sort in period.left_out), "%s: %s%s", operation, counts, last, extra=extra
        )
