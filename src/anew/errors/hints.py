"""What a server says about retrying: gRPC's pushback trailer and `google.rpc.RetryInfo`."""

import re

from anew.errors.messages import load_messages
from anew.errors.sources import payload_of, reader_for, rpc_behind

PUSHBACK_KEY = "grpc-retry-pushback-ms"
RETRY_INFO_KEY = "type.googleapis.com/google.rpc.RetryInfo"
REFUSAL = -1.0


def has_retry_hint(error: object) -> bool:
    """Whether the server named a time after which to try again. A refusal is not such a hint."""
    hint = retry_hint(error)
    return hint is not None and hint >= 0


def retry_hint(error: object) -> float | None:
    """The seconds that the server asks us to wait, `REFUSAL`, or `None` if it said nothing."""
    try:
        if reader_for(type(error)) or hasattr(error, "status"):
            hints = [_pushback(error), payload_of(error, RETRY_INFO_KEY, _retry_delay)]
        elif isinstance(error, BaseExceptionGroup):
            hints = list(map(retry_hint, error.exceptions))
        else:
            return None
    except Exception:
        return None
    return REFUSAL if REFUSAL in hints else max((hint for hint in hints if hint is not None), default=None)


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
