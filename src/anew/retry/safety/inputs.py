"""Finding a file or an iterator among the inputs of a failed attempt, and telling whether it has moved."""

import dis
import inspect
import io
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache, partial
from types import (
    AsyncGeneratorType,
    BuiltinMethodType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
)
from typing import Any

from anew.errors.readers.table import find
from anew.retry.safety import captures
from anew.retry.safety.captures import Captures

# The search of each input goes level by level, and stops at these bounds, so that large JSON is cheap.
_DEPTH = 7
_MOST_IN_A_CONTAINER = 100
_MOST_CONTAINERS = 100

_INERT = frozenset({str, bytes, int, float, bool, type(None), type, ModuleType})
_COLLECTIONS = (list, tuple, set, frozenset)
_MEANT_TO_ADVANCE = (itertools.cycle, itertools.count, itertools.repeat)
_FIELD_TYPES = ("member_descriptor", "_tuplegetter")  # Of a slot, and of a named tuple's field.

# The classes in which HTTP clients keep a request's body, by top-level package.
_REQUEST_PARTS = dict.fromkeys(
    [
        *(
            f"{package}.{name}"
            for package in ("httpx", "httpx2")
            for name in ("Request", "SyncByteStream", "AsyncByteStream", "FileField")
        ),
        "aiohttp.FormData",
        "aiohttp.Payload",
        "requests.Request",
        "requests.PreparedRequest",
        "urllib.Request",
    ],
    True,
)


class _Kind(Enum):
    SOURCE = auto()  # A file, a stream or an iterator.
    COLLECTION = auto()
    CALLABLE = auto()
    REQUEST = auto()  # All of its attributes are searched.
    OBJECT = auto()  # The attributes that the code names are searched.
    PLAIN = auto()


# On Python 3.11, reading a member from its enum is as slow as a call.
_SOURCE, _COLLECTION, _CALLABLE, _REQUEST, _OBJECT, _PLAIN = _Kind


def of_call(
    function: Any, args: tuple[object, ...], kwargs: Mapping[str, object], *, moved_only: bool = True
) -> bool:
    """Whether a call has spent input. Without `moved_only`, input that it has yet to touch counts too."""
    while type(function) is partial:
        function, args, kwargs = function.func, function.args + args, function.keywords | dict(kwargs)
    search = _Search(moved_only)
    try:
        inputs = search.open_call(function, args)
    except Exception:
        return True
    return search.finds(inputs) or (bool(kwargs) and search.finds(kwargs.values()))


def of_block(found: Captures | None, *, moved_only: bool = True) -> bool:
    """The same for a block. One whose variables cannot be seen may have any input."""
    return found is None or _Search(moved_only, found.attributes).finds(found.inputs)


class _Search:
    __slots__ = ("_moved_only", "_names")

    def __init__(self, moved_only: bool, names: frozenset[str] = frozenset()) -> None:
        self._moved_only = moved_only
        self._names = names  # The attributes that the code, as far as it has been seen, uses.

    def finds(self, inputs: Iterable[object]) -> bool:
        try:
            for value in inputs:
                if type(value) not in _INERT and self._is_or_holds_spent(value):
                    return True
        except Exception:  # Another thread has changed a container, say.
            return True
        return "stdin" in self._names

    def open_call(self, function: Any, args: tuple[object, ...] = ()) -> list[object]:
        """The arguments, and what the function takes from around it and from its `self`."""
        while type(function) is not FunctionType or "__wrapped__" in function.__dict__:
            if isinstance(function, MethodType):
                function, args = function.__func__, (function.__self__, *args)
            elif "__wrapped__" in getattr(function, "__dict__", ()):
                function = inspect.unwrap(function, stop=inspect.ismethod)
            elif type(method := _method(type(function), "__call__")) is FunctionType:
                function, args = method, (function, *args)
            else:  # A built-in or a compiled function.
                return [getattr(function, "__self__", None), *args]
        usage = captures.usage_of(function.__code__)
        around = captures.values_of(function, usage.uses)
        self._names = self._names | usage.attributes if self._names else usage.attributes
        if usage.takes_self and args:
            kind: Any = type(args[0])
            self._names |= _names_through_methods(kind, usage.attributes)
            if isinstance(args[0], io.IOBase) or not (
                hasattr(kind, "__anext__") or hasattr(kind, "__next__")
            ):
                return [*args, *around]
            return [*_stored(args[0], self._names), *args[1:], *around]  # An iterator's own step.
        return [*args, *around]

    def _is_or_holds_spent(self, value: object) -> bool:
        level, room = [value], _MOST_CONTAINERS
        for _ in range(_DEPTH):
            below: list[object] = []
            for item in level:
                if type(item) in _INERT or (kind := _kind(type(item))) is _PLAIN:
                    continue
                if kind is _SOURCE:
                    if (inner := _wrapped_files(item)) is None and self._is_spent(item):
                        return True
                    below += inner or ()
                elif room > 0:
                    room -= 1
                    below += itertools.islice(self._contents(item, kind), _MOST_IN_A_CONTAINER)
            if not (level := below):
                break
        return False

    def _contents(self, value: Any, kind: _Kind) -> Iterable[object]:
        if kind is _COLLECTION:
            return dict.values(value) if isinstance(value, dict) else value
        if kind is _REQUEST:
            return getattr(value, "__dict__", {}).values()
        if kind is _OBJECT:
            own: Any = type(value)
            iterated = _names_to_iterate(own)
            found = _stored(value, self._names | iterated if iterated else self._names)
            if hasattr(own, "__dataclass_fields__"):  # Its files go where it goes, named or not.
                found += filter(_is_file, _stored(value, frozenset(own.__dataclass_fields__)))
            return found
        if isinstance(value, partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, FunctionType) and "<" not in value.__qualname__:
            return ()  # Only a lambda or a nested function is made for the call.
        return self.open_call(value)

    def _is_spent(self, source: Any) -> bool:
        if _is_log(source) or _is_conversation(source, self._names):
            return False
        return not (self._moved_only and _is_untouched(source))


def _find_kind(kind: type) -> _Kind:
    if find(_REQUEST_PARTS, kind):
        return _REQUEST
    if issubclass(kind, (dict, *_COLLECTIONS)):
        return _COLLECTION
    if issubclass(kind, partial | FunctionType | MethodType | BuiltinMethodType):
        return _CALLABLE
    if issubclass(kind, (*_MEANT_TO_ADVANCE, type, ModuleType)) or find(
        {"unittest.NonCallableMock": True}, kind
    ):
        return _PLAIN  # A mock claims every method.
    is_file = hasattr(kind, "read") and (hasattr(kind, "seek") or hasattr(kind, "readline"))
    return _SOURCE if is_file or hasattr(kind, "__next__") or hasattr(kind, "__anext__") else _OBJECT


_kind: Callable[[type], _Kind] = lru_cache(maxsize=1024)(_find_kind)


def _stored(owner: object, names: frozenset[str]) -> list[object]:
    """Those of these attributes that are simply stored. No property and no loader of an ORM is run."""
    state, kind = getattr(owner, "__dict__", {}), type(owner)
    found = list(map(state.get, state.keys() & names))
    for name in _stored_by_class(kind, names):  # type: ignore[arg-type]
        found.append(getattr(owner, name, None))
    return found


@lru_cache(maxsize=1024)
def _stored_by_class(kind: type, names: frozenset[str]) -> list[str]:
    held = {name: type(_method(kind, name)) for name in names}
    return [
        name
        for name, of in held.items()
        if of.__name__ in _FIELD_TYPES or not (of in _INERT or hasattr(of, "__get__"))
    ]


def _method(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _names_in_method(kind: type, name: str) -> frozenset[str]:
    method: Any = _method(kind, name)
    method = inspect.unwrap(getattr(method, "fget", method))  # A property, too.
    return captures.usage_of(method.__code__).attributes if type(method) is FunctionType else frozenset()


@lru_cache(maxsize=1024)
def _names_through_methods(kind: type, names: frozenset[str]) -> frozenset[str]:
    """These names, and those in the methods that they name, however indirectly."""
    while more := frozenset().union(*(_names_in_method(kind, name) for name in names)) - names:
        names |= more
    return names


@lru_cache(maxsize=1024)
def _names_to_iterate(kind: type) -> frozenset[str]:
    """Where a wrapper, such as a progress bar or an upload, keeps what it wraps."""
    return _names_in_method(kind, "__iter__") | _names_in_method(kind, "__aiter__")


def _is_file(value: object) -> bool:
    """Wrappers that hand on every attribute, as tempfile's does, show it only by their `__iter__`."""
    kind: Any = type(value)
    return hasattr(kind, "seek") or (hasattr(kind, "__getattr__") and bool(_names_to_iterate(kind)))


def _wrapped_files(source: Any) -> list[object] | None:
    """The files by which a source that cannot tell its own position is judged, or `None`."""
    if find({"django.HttpRequest": True}, type(source)):  # It keeps the body or the files that it has read.
        state = vars(source)
        is_whole = not state.get("_read_started") or "_body" in state or "_files" in state
        is_whole = is_whole or getattr(state.get("_stream"), "limit", None) == 0  # It has no body.
        return [state.get("_files")] if is_whole else None
    if isinstance(source, io.IOBase) or not hasattr(source, "seek"):
        return None
    return [value for value in getattr(source, "__dict__", {}).values() if _is_file(value)] or None


def _is_untouched(source: Any) -> bool:
    if isinstance(source, GeneratorType):
        return inspect.getgeneratorstate(source) == inspect.GEN_CREATED
    if isinstance(source, AsyncGeneratorType):
        frame = source.ag_frame
        if sys.version_info >= (3, 12):
            return inspect.getasyncgenstate(source) == inspect.AGEN_CREATED
        return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["RETURN_GENERATOR"]
    tell = getattr(source, "tell", None)
    try:
        return callable(tell) and not inspect.iscoroutinefunction(tell) and tell() == 0
    except (OSError, ValueError):  # A pipe, or a file that has been closed.
        return False


def _is_log(source: object) -> bool:
    if source is sys.stdout or source is sys.stderr or source is sys.__stdout__ or source is sys.__stderr__:
        return True
    is_written = isinstance(source, io.TextIOWrapper) and not source.closed and not source.readable()
    return is_written and str(getattr(source, "name", "")).lower().endswith(".log")


def _is_conversation(source: Any, names: frozenset[str]) -> bool:
    """Whether the code first asks for what it reads, as from a cursor, a socket or a serial port."""
    if hasattr(source, "execute"):
        return bool(names & {"execute", "executemany"})
    if find({"asyncio.StreamReader": True}, type(source)):
        return "drain" in names
    if "write" not in names or not hasattr(source, "write"):
        return False
    if not isinstance(source, io.IOBase):
        return not hasattr(source, "seek")
    return not source.closed and source.readable() and source.writable() and not source.seekable()
