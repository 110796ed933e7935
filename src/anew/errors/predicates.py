"""The predicates for `on`. None of them raises."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from anew.errors.reading import Doubt, Reading
from anew.errors.retryable import COORDINATION_MARK, DETAILS_KEY, RETRYABLE_CODES
from anew.errors.sources import SOURCES, read_own, source_of

_NAMES, _NUMBERS = frozenset(RETRYABLE_CODES), tuple(RETRYABLE_CODES.values())


def is_retryable(error: Any) -> bool:
    """Whether `error` is a `RetryableError` or has a retryable code, and is no coordination error.

    An exception group is retryable when all of its leaves are.
    """
    try:
        source = SOURCES[type(error)]
    except KeyError:
        source = source_of(type(error))
    # The usual errors are judged without a full reading, which takes several times as long.
    try:
        if source.only_absl:
            status = getattr(error, "status", None)
            if status is None or status.code_int() not in _NUMBERS:
                return False
            if not getattr(status, "AllPayloads", tuple)():
                return True
        elif source.only_grpc:
            if error.code()._name_ not in _NAMES:
                return False
            trailers = error.trailing_metadata()
            if type(trailers).__name__ == "Metadata" and DETAILS_KEY not in trailers:
                return True
            for key, value in trailers or ():
                if key == DETAILS_KEY and COORDINATION_MARK in value:
                    break
            else:
                return True
        elif source.vouched and not (source.get_status or hasattr(error, "status")):
            return True
    except Exception:
        if source.only_absl:  # Its `status` is something else, such as an HTTP status.
            return False
    return read_own(error).retryable


def is_transient(error: Any) -> bool:
    """Whether the same call may well succeed later: a connection error, a timeout, a 503, a deadlock.

    It also accepts what `is_retryable` does, except FAILED_PRECONDITION. It says yes only where the
    error shows that the step had no effect or is safe to repeat, unless the policy has `idempotent=True`.

    An exception group is transient when all of its leaves are.
    """
    question = _question.get()
    reading = question.reading if question is not None and question.error is error else read_own(error)
    if reading.doubt is None or not reading.transient:
        return reading.transient
    return question is not None and question.allows(reading.doubt)


def has_retry_hint(error: object) -> bool:
    """Whether the server named a time after which to try again. A refusal is not such a hint.

    Like every predicate, it judges the error itself. `caused_by(has_retry_hint)` looks at its causes.
    """
    return read_own(error).delay is not None


class Question:
    """A policy's question to its `on` predicate, which `is_transient` can see however it is wrapped.

    So `is_transient` need not read the error again, knows of `idempotent=True`, and can say why it refuses.
    """

    __slots__ = ("_idempotent", "doubt", "error", "reading")

    def __init__(self, error: BaseException, reading: Reading, idempotent: bool) -> None:
        self.error, self.reading, self._idempotent = error, reading, idempotent
        self.doubt: Doubt | None = None  # Why `is_transient` has said no to a passing fault.

    def put_to(self, predicate: Callable[[Any], bool]) -> bool:
        token = _question.set(self)
        try:
            return predicate(self.error)
        finally:
            _question.reset(token)

    def allows(self, doubt: Doubt) -> bool:
        if not self._idempotent:
            self.doubt = doubt
        return self._idempotent


_question: ContextVar[Question | None] = ContextVar("anew.question", default=None)
