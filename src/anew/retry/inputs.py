"""Finding input that a failed attempt may have half spent: an iterator or an open file, however wrapped."""

import inspect
import io
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from enum import Enum, auto
from functools import lru_cache, partial
from types import FunctionType
from typing import Any

from anew.errors.readers.table import find
from anew.retry import captures

# The search of each argument goes level by level, and stops at these bounds, so that large JSON is cheap.
_DEPTH = 6
_MOST_IN_A_CONTAINER = 100
_MOST_CONTAINERS = 100

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_COLLECTIONS = (list, tuple, set, frozenset)
_MEANT_TO_ADVANCE = (itertools.cycle, itertools.count, itertools.repeat)

# The classes in which HTTP clients keep a request's body, by top-level package.
_REQUEST_PARTS = dict.fromkeys(
    [
        "httpx.Request",
        "httpx.SyncByteStream",
        "httpx.AsyncByteStream",
        "httpx.FileField",
        "httpx2.Request",
        "httpx2.SyncByteStream",
        "httpx2.AsyncByteStream",
        "httpx2.FileField",
        "aiohttp.FormData",
        "aiohttp.Payload",
        "requests.Request",
        "requests.PreparedRequest",
        "urllib.Request",
    ],
    True,
)


class _Kind(Enum):
    ONE_SHOT = auto()
    CONTAINER = auto()
    OTHER = auto()


def has_spent_input(function: Any, args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
    """Whether the call has such input. A method's `self` is not input."""
    if type(function) is FunctionType:
        if captures.is_lambda(function) and has_spent_capture(captures.of_function(function)):
            return True
    elif isinstance(function, partial):
        return has_spent_input(function.func, (*function.args, *args), function.keywords | dict(kwargs))
    if kwargs and any(map(holds_one_shot, kwargs.values())):
        return True
    if _SCALARS.issuperset(map(type, args)):
        return False
    return any(map(holds_one_shot, args[1:])) or (holds_one_shot(args[0]) and not _takes_self(function))


def has_spent_capture(found: Iterable[captures.Capture]) -> bool:
    return any(holds_one_shot(capture.used, start=1) for capture in found)


def holds_one_shot(value: object, start: int = 0) -> bool:
    """`start` is how deep `value` itself lies, where 0 is an argument."""
    level, room = [value], _MOST_CONTAINERS
    try:
        for depth in range(start, _DEPTH + 1):
            below: list[object] = []
            for item in level:
                kind = None if type(item) in _SCALARS else _kind(type(item))
                if kind is _Kind.ONE_SHOT and not _is_log(item, depth):
                    return True
                if kind is _Kind.CONTAINER and room > 0:
                    room -= 1
                    below += itertools.islice(_contents(item), _MOST_IN_A_CONTAINER)
            if not (level := below):
                break
    except Exception:  # Another thread has changed a container, say. That must not replace the call's error.
        pass
    return False


def _find_kind(kind: type) -> _Kind:
    if issubclass(kind, (dict, *_COLLECTIONS, partial, FunctionType)) or find(_REQUEST_PARTS, kind):
        return _Kind.CONTAINER
    # A class or a mock is callable, and a mock claims every method.
    if issubclass(kind, _MEANT_TO_ADVANCE) or any("__call__" in vars(base) for base in kind.__mro__):
        return _Kind.OTHER
    if hasattr(kind, "__next__") or hasattr(kind, "__anext__") or _is_file(kind):
        return _Kind.ONE_SHOT
    if hasattr(kind, "read") and hasattr(kind, "readline"):  # The body of a request or a response.
        return _Kind.ONE_SHOT
    return _Kind.CONTAINER if is_dataclass(kind) else _Kind.OTHER


_kind: Callable[[type], _Kind] = lru_cache(maxsize=1024)(_find_kind)


def _contents(value: Any) -> Iterable[object]:
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, FunctionType):  # What a `def` or a callback closes over is its own affair.
        is_call = captures.is_lambda(value) and value.__code__.co_argcount == len(value.__defaults__ or ())
        return [capture.used for capture in captures.of_function(value)] if is_call else ()
    if is_dataclass(value):  # Its cursors and generators are more likely a program's context than input.
        fields = (captures.field(value, name) for name in value.__dataclass_fields__)
        return [field for field in fields if _is_file(type(field))]
    return getattr(value, "__dict__", {}).values()


def _is_file(kind: type) -> bool:
    """tempfile's wrapper has a file's methods only on its instances."""
    is_temporary = kind.__module__ == "tempfile" and hasattr(kind, "__iter__")
    return is_temporary or (hasattr(kind, "read") and hasattr(kind, "seek"))


def _is_log(value: object, depth: int) -> bool:
    """A file that is passed as an argument of its own is more likely the call's half-written output."""
    if value is sys.stdout or value is sys.stderr:
        return True
    return depth > 0 and isinstance(value, io.TextIOBase) and not value.closed and not value.readable()


def _takes_self(function: Any) -> bool:
    try:
        return next(iter(inspect.signature(function).parameters), None) == "self"
    except (TypeError, ValueError):
        return False
