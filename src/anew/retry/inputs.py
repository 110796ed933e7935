"""Finding input that a failed attempt may have half spent: an iterator or an open file, however wrapped."""

import inspect
import io
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from functools import lru_cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any

from anew.errors.readers.table import find
from anew.retry import captures

# The search goes level by level, and stops at these bounds, so that a large JSON argument stays cheap.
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


def has_spent_input(function: Any, args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
    """Whether the call has such input. A method's `self` is not input."""
    if isinstance(function, partial):
        return has_spent_input(function.func, (*function.args, *args), function.keywords | dict(kwargs))
    if type(function) is FunctionType and captures.is_lambda(function) and any_one_shot([function]):
        return True
    if kwargs and any_one_shot(kwargs.values()):
        return True
    if _SCALARS.issuperset(map(type, args)):
        return False
    return any_one_shot(args[1:]) or (any_one_shot(args[:1]) and not _takes_self(function))


def any_one_shot(values: Iterable[object]) -> bool:
    level, room = list(values), _MOST_CONTAINERS
    for depth in range(_DEPTH + 1):
        below: list[object] = []
        for value in level:
            if type(value) in _SCALARS:
                continue
            kind = _kind(type(value))
            if kind == "one-shot" and not (depth and _is_output(value)):
                return True
            if kind == "container" and room > 0:
                room -= 1
                below += itertools.islice(_contents(value), _MOST_IN_A_CONTAINER)
        level = below
        if not level:
            break
    return False


def _find_kind(kind: type) -> str:
    if issubclass(kind, (dict, *_COLLECTIONS, SimpleNamespace, partial, FunctionType)):
        return "container"
    if find(_REQUEST_PARTS, kind):
        return "container"
    # A class or a mock is callable, and a mock claims every method.
    if issubclass(kind, _MEANT_TO_ADVANCE) or any("__call__" in vars(base) for base in kind.__mro__):
        return "other"
    if hasattr(kind, "__next__") or hasattr(kind, "__anext__"):
        return "one-shot"
    # Files that only wrap an iterator: anyio's, tempfile's, and the body of a request or a response.
    if hasattr(kind, "read") and (hasattr(kind, "seek") or hasattr(kind, "readline")):
        return "one-shot"
    if kind.__module__ == "tempfile" and hasattr(kind, "__iter__"):
        return "one-shot"
    return "container" if is_dataclass(kind) else "other"


_kind: Callable[[type], str] = lru_cache(maxsize=1024)(_find_kind)


def _contents(value: Any) -> Iterable[object]:
    if isinstance(value, dict):
        return dict.values(value)
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, FunctionType):  # What a `def` closes over is its own affair.
        return [capture.used for capture in captures.of_function(value)] if captures.is_lambda(value) else ()
    if is_dataclass(value):
        return [getattr(value, name, None) for name in value.__dataclass_fields__]
    return getattr(value, "__dict__", {}).values()


def _is_output(value: object) -> bool:
    """Whether this is a log in a settings object, say, and not something that is sent."""
    return isinstance(value, io.IOBase) and not value.closed and not value.readable()


def _takes_self(function: Any) -> bool:
    try:
        return next(iter(inspect.signature(function).parameters), None) == "self"
    except (TypeError, ValueError):
        return False
