"""HTTP's `Retry-After`, in each of its forms."""

import re
import time
from datetime import UTC, timedelta
from numbers import Real
from typing import Any

_NUMBER = re.compile(r"\s*\+?([0-9]+\.?[0-9]*|\.[0-9]+)\s*")
_LONGEST_VALUE = 200
_FOREVER = 1e10  # Three centuries. A longer delay is cut to this, which timers and protobuf can still hold.


def delay_in(headers: Any) -> float | None:
    """The seconds that a response's headers ask for, or `None` if they name no time that can be read."""
    milliseconds = _number(headers.get("retry-after-ms") or "")
    if milliseconds is not None:
        return milliseconds / 1000
    value = headers.get("retry-after")
    return _parse(value, headers.get("date")) if value else None


def seconds_in(value: object) -> float | None:
    """The seconds in a number, a `timedelta` or a header's text. A time that has passed is 0."""
    if value is None or isinstance(value, str):
        return _parse(value) if value else None
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"retry_after takes seconds, a timedelta or a Retry-After header, not {value!r}")
    if value != value:
        raise ValueError("retry_after is NaN; give seconds, or None to use the policy's own wait")
    return 0.0 if value < 0 else float(value) if value < _FOREVER else _FOREVER


def _parse(value: str, sent: str | None = None) -> float | None:
    if (seconds := _number(value)) is not None:
        return seconds
    if (then := _timestamp(value)) is None:
        return None
    # A date is measured from the response's own Date, so that it does not matter whose clock is wrong.
    return max(0.0, then - (_timestamp(sent or "") or time.time()))


def _number(value: str) -> float | None:
    """Clients join a repeated header with commas. The longest of its values counts."""
    parts = value.split(",")
    if len(value) > _LONGEST_VALUE or not all(map(_NUMBER.fullmatch, parts)):
        return None
    return min(max(map(float, parts)), _FOREVER)


def _timestamp(value: str) -> float | None:
    from email.utils import parsedate_to_datetime  # Slow to import, and few servers send a date.

    try:
        date = parsedate_to_datetime(value[:_LONGEST_VALUE])
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()  # The asctime form has no zone, and means GMT.
