"""What an error says about trying again: overload, and a server's delay or refusal."""

import re
from typing import NamedTuple

from grpc import StatusCode

from anew.errors.messages import load_messages
from anew.errors.sources import payload_of, reader_for, rpc_behind, status_of

PUSHBACK_KEY = "grpc-retry-pushback-ms"
RETRY_INFO_KEY = "type.googleapis.com/google.rpc.RetryInfo"
REFUSAL = -1.0


class Advice(NamedTuple):
    """What an error says about the next attempt, whether or not it is one to retry."""

    timed_out: bool = False
    throttled: bool = False
    delay: float | None = None  # The seconds that the server asks us to wait. None where it refuses.
    refused: bool = False
    restarts_schedule: bool = False  # gRFC A6 says so of gRPC's pushback, and nobody of other hints.


NO_ADVICE = Advice()


def advice_of(error: object) -> Advice:
    """Never raises, and returns `NO_ADVICE` itself for an error that says nothing."""
    try:
        if reader_for(type(error)) or hasattr(error, "status"):
            status, pushback = status_of(error), _pushback(error)
            code = status and status.code
            hints = [pushback, payload_of(status, RETRY_INFO_KEY, _retry_delay)]
            refused = REFUSAL in hints
            delay = None if refused else max((hint for hint in hints if hint is not None), default=None)
            advice = Advice(
                code is StatusCode.DEADLINE_EXCEEDED,
                code is StatusCode.RESOURCE_EXHAUSTED,
                delay,
                refused,
                delay is not None and delay == pushback,
            )
        elif isinstance(error, BaseExceptionGroup):
            parts = list(map(advice_of, error.exceptions))
            refused = any(part.refused for part in parts)
            longest = max(parts, key=lambda part: -1 if part.delay is None else part.delay)
            advice = Advice(
                any(part.timed_out for part in parts),
                any(part.throttled for part in parts),
                None if refused else longest.delay,
                refused,
                not refused and longest.restarts_schedule,
            )
        else:
            return Advice(timed_out=True) if isinstance(error, TimeoutError) else NO_ADVICE
    except Exception:
        return NO_ADVICE
    return NO_ADVICE if advice == NO_ADVICE else advice


def has_retry_hint(error: object) -> bool:
    """Whether the server named a time after which to try again. A refusal is not such a hint."""
    return advice_of(error).delay is not None


def retry_hint(error: object) -> float | None:
    """The seconds that the server asks us to wait, `REFUSAL`, or `None` if it said nothing."""
    advice = advice_of(error)
    return REFUSAL if advice.refused else advice.delay


def _pushback(error: object) -> float | None:
    rpc = rpc_behind(error)
    values = [value for key, value in (rpc and rpc.trailing_metadata()) or () if key == PUSHBACK_KEY]
    if not values:
        return None
    # gRFC A6: a negative or unreadable value means "do not retry".
    readable = len(values) == 1 and re.fullmatch(r"\s*\+?[0-9]{1,19}\s*", str(values[0]))
    return int(values[0]) / 1000 if readable else REFUSAL


def _retry_delay(data: bytes) -> float | None:
    messages = load_messages()
    info = messages.RetryInfo.FromString(data)
    if not info.HasField("retry_delay"):
        return None
    delay: float = info.retry_delay.seconds + info.retry_delay.nanos / 1e9
    return delay if delay >= 0 else REFUSAL
