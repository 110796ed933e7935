"""Finding arguments that a failed attempt may have half spent."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

_PLAIN = frozenset({str, bytes, int, float, bool, type(None), list, tuple, dict})


def has_one_shot_input(function: Any, args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
    """Whether an argument other than `self` is an iterator or an open file."""
    if isinstance(function, partial):
        return has_one_shot_input(function.func, (*function.args, *args), {**function.keywords, **kwargs})
    position = 0
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) not in _PLAIN and _is_one_shot(value) and (position or not _takes_self(function)):
            return True
        position += 1  # noqa: SIM113 - enumerate() doubles the cost of this function
    return False


def _is_one_shot(value: object) -> bool:
    if callable(value):  # A class, or a mock, which claims every method.
        return False
    kind = type(value)
    if hasattr(kind, "__next__") or hasattr(kind, "__anext__"):
        return True
    # Files that only wrap an iterator: tempfile's, anyio's, and the body of a request or a response.
    if hasattr(kind, "read"):
        return hasattr(kind, "seek") or hasattr(kind, "readline")
    return kind.__module__ == "tempfile" and hasattr(value, "read")


def _takes_self(function: Any) -> bool:
    try:
        return next(iter(inspect.signature(function).parameters), None) == "self"
    except (TypeError, ValueError):
        return False
