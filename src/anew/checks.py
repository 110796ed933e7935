"""Checks on options, whose errors name the option."""

from datetime import timedelta
from numbers import Integral, Real

Duration = float | timedelta


def seconds(name: str, value: object) -> float:
    """A time that is zero or more, in seconds."""
    if type(value) is not float and type(value) is not int:
        if isinstance(value, timedelta):
            value = value.total_seconds()
        elif isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number of seconds or a timedelta, not {value!r}")
    result = float(value)
    if not result >= 0:
        raise ValueError(f"{name} must be zero or more seconds, not {value!r}")
    return result


def count(name: str, value: object, least: int = 1) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be a whole number, not {value!r}")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value
