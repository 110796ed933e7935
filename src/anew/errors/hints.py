"""What an error says about trying again: overload, and a server's delay or refusal."""

import re
from functools import reduce
from typing import Any, NamedTuple

from grpc import StatusCode

from anew.errors.chain import related
from anew.errors.messages import load_messages
from anew.errors.retry_after import delay_in, seconds_in
from anew.errors.sources import (
    GRPC,
    SOURCES,
    UNKNOWN,
    VOUCHED,
    payload_of,
    rpc_behind,
    source_of,
    status_of,
    symptom_of,
)

PUSHBACK_KEY = "grpc-retry-pushback-ms"
RETRY_INFO_KEY = "type.googleapis.com/google.rpc.RetryInfo"


class Advice(NamedTuple):
    """What an error says about the next attempt, whether or not it is one to retry."""

    timed_out: bool = False
    throttled: bool = False
    delay: float | None = None  # The seconds that the server asks us to wait. None where it refuses.
    refused: bool = False
    restarts_schedule: bool = False  # gRFC A6 says so of gRPC's pushback, and nobody of other hints.


NO_ADVICE = Advice()
_REFUSED = Advice(refused=True)
_BY_CODE = {
    StatusCode.DEADLINE_EXCEEDED: Advice(timed_out=True),
    StatusCode.RESOURCE_EXHAUSTED: Advice(throttled=True),
}


def advice_of(error: Any) -> Advice:
    """What `error`, its explicit causes and the members of a group say together. It never raises.

    The longest delay counts, and a refusal overrides it. An error that says nothing gives `NO_ADVICE` itself.
    """
    try:
        source = SOURCES[type(error)]
    except KeyError:
        source = source_of(type(error))
    try:
        if error.__cause__ is None and not source.group:
            if source is UNKNOWN or (source is VOUCHED and error.retry_after is None):
                return _own_advice(error) if hasattr(error, "status") else NO_ADVICE
            return _own_advice(error)
        return reduce(_combine, map(_own_advice, related(error, contexts=False)))
    except Exception:
        return NO_ADVICE


def has_retry_hint(error: object) -> bool:
    """Whether the server named a time after which to try again. A refusal is not such a hint.

    Like every predicate, it judges the error itself. `caused_by(has_retry_hint)` looks at its causes.
    """
    leaves = related(error, causes=False, contexts=False) if isinstance(error, BaseException) else [error]
    return reduce(_combine, map(_own_advice, leaves)).delay is not None


def _combine(one: Advice, other: Advice) -> Advice:
    if one is NO_ADVICE or other is NO_ADVICE:
        return other if one is NO_ADVICE else one
    refused = one.refused or other.refused
    longest = _REFUSED if refused else max(one, other, key=lambda a: -1 if a.delay is None else a.delay)
    return longest._replace(
        timed_out=one.timed_out or other.timed_out, throttled=one.throttled or other.throttled
    )


def _own_advice(error: Any) -> Advice:
    advice = NO_ADVICE
    try:
        source = source_of(type(error))
        if source is GRPC and not error.trailing_metadata():  # The usual RPC error needs no Status.
            return _BY_CODE.get(error.code(), NO_ADVICE)
        if status := status_of(error):
            advice = _combine(_BY_CODE.get(status.code, NO_ADVICE), _pushback(error))
            advice = _combine(advice, payload_of(status, RETRY_INFO_KEY, _retry_info) or NO_ADVICE)
        if source.symptom:
            symptom = symptom_of(error)
            delay = None if symptom.headers is None else delay_in(symptom.headers)
            if symptom.timed_out or symptom.throttled or delay is not None:
                advice = _combine(advice, Advice(symptom.timed_out, symptom.throttled, delay))
        # A subclass may have set the attribute itself, to anything.
        if source.vouched and (delay := seconds_in(error.retry_after)) is not None:
            advice = _combine(advice, Advice(delay=delay))
    except Exception:
        pass
    return advice


def _pushback(error: object) -> Advice:
    rpc = rpc_behind(error)
    values = [value for key, value in (rpc and rpc.trailing_metadata()) or () if key == PUSHBACK_KEY]
    if not values:
        return NO_ADVICE
    # gRFC A6: a negative or unreadable value means "do not retry".
    readable = len(values) == 1 and re.fullmatch(r"\s*\+?[0-9]{1,19}\s*", str(values[0]))
    return Advice(delay=int(values[0]) / 1000, restarts_schedule=True) if readable else _REFUSED


def _retry_info(data: bytes) -> Advice:
    info = load_messages().RetryInfo.FromString(data)
    if not info.HasField("retry_delay"):
        return NO_ADVICE
    delay: float = info.retry_delay.seconds + info.retry_delay.nanos / 1e9
    return Advice(delay=delay) if delay >= 0 else _REFUSED
