"""Searching the inputs of a failed attempt for a file or an iterator that it may have spent."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any

from anew.errors.readers.table import find
from anew.retry.safety import attributes, captures, sources
from anew.retry.safety.captures import Captures

# The search of each input goes level by level, and stops at these bounds, so that large JSON is cheap.
_DEPTH = 7
_MOST_IN_A_CONTAINER = 100
_MOST_CONTAINERS = 100

_INERT = frozenset({str, bytes, int, float, bool, type(None), type})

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
    PROXY = auto()  # Flask's `request` and its like, which claim every method.
    MOCK = auto()  # So does this.


# On Python 3.11, reading a member from its enum is as slow as a call.
_SOURCE, _COLLECTION, _CALLABLE, _REQUEST, _OBJECT, _PROXY, _MOCK = _Kind


def of_call(
    function: Any,
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    error: BaseException | None = None,
    *,
    moved_only: bool = True,
) -> bool:
    """Whether a call that raised `error` has spent input. Unless `moved_only`, untouched input counts."""
    while type(function) is partial:
        function, args, kwargs = function.func, function.args + args, function.keywords | dict(kwargs)
    search = _Search(moved_only)
    try:
        args, around = search.open_call(function, args, error, is_retried=True)
        return search.finds((*args, *kwargs.values()) if kwargs else args, around)
    except Exception:  # Another thread has changed a container, say.
        return True


def of_block(found: Captures | None, *, moved_only: bool = True) -> bool:
    """The same for a block. One whose variables cannot be seen may have any input."""
    try:
        return found is None or _Search(moved_only, found.attributes).finds((), found.inputs)
    except Exception:
        return True


class _Search:
    __slots__ = ("_moved_only", "_names")

    def __init__(self, moved_only: bool, names: frozenset[str] = frozenset()) -> None:
        self._moved_only = moved_only
        self._names = names  # The attributes that the code, as far as it has been seen, uses.

    def finds(self, arguments: tuple[object, ...], around: list[object]) -> bool:
        """A function that is found may name attributes of what was searched before it, hence the rounds."""
        while True:
            names = self._names
            for is_argument, values in (True, arguments), (False, around):
                for value in values:
                    if type(value) not in _INERT and self._is_or_holds_spent(value, is_argument):
                        return True
            if len(self._names) == len(names):
                return False

    def open_call(
        self, function: Any, args: tuple[Any, ...] = (), error: Any = None, *, is_retried: bool = False
    ) -> tuple[tuple[object, ...], list[object]]:
        """The arguments but `self`, and what the function takes from around it and from its `self`."""
        while type(function) is not FunctionType or "__wrapped__" in function.__dict__:
            if type(function) is MethodType:
                function, args = function.__func__, (function.__self__, *args)
            elif "__wrapped__" in getattr(function, "__dict__", ()):
                function = inspect.unwrap(function, stop=inspect.ismethod)
            elif type(type(function).__call__) is FunctionType:
                function, args = type(function).__call__, (function, *args)
            else:  # A built-in or a compiled function.
                return args, [getattr(function, "__self__", None)]
        usage = captures.usage_of(code := function.__code__, error and _failed_at(code, error))
        # A lambda is a call in waiting, so even what it gives to next() is an argument.
        is_call = is_retried and code.co_name == "<lambda>" and "next" in code.co_names
        around = captures.values_of(function, usage.constants if is_call else usage.uses)
        names = usage.attributes
        if usage.takes_self and args:
            owner, args = args[0], args[1:]
            kind: Any = owner if issubclass(type(owner), type) else type(owner)
            names = attributes.names_through(kind, names, is_retried and not attributes.is_users(function))
            # The retried function may be an iterator's own step.
            around += attributes.stored(owner, names) if is_retried or kind is owner else [owner]
        self._names = self._names | names if self._names else names
        return args, around

    def _is_or_holds_spent(self, value: object, is_argument: bool) -> bool:
        level, room = [value], _MOST_CONTAINERS
        for _ in range(_DEPTH):
            below: list[object] = []
            for item in level:
                if type(item) in _INERT:
                    continue
                if (kind := _kind(type(item))) is _SOURCE:
                    if (files := sources.files_within(item)) is not None:
                        below += files
                    elif self._is_spent(item, is_argument and item is value):
                        return True
                elif room > 0:
                    room -= 1
                    below += itertools.islice(self._contents(item, kind), _MOST_IN_A_CONTAINER)
            if not (level := below):
                break
        return False

    def _is_spent(self, source: object, is_argument: bool) -> bool:
        is_input = sources.is_input(source, self._names, is_argument=is_argument)
        return is_input and not (self._moved_only and sources.is_untouched(source))

    def _contents(self, value: Any, kind: _Kind) -> Iterable[object]:
        own: Any = type(value)
        if kind is _COLLECTION:
            return dict.values(value) if issubclass(own, dict) else value
        if kind is _OBJECT:
            names = attributes.names_through(own, self._names)
            if len(names) > len(self._names):
                self._names = names
            wrapped = attributes.names_of_wrapped(own)
            found = attributes.stored(value, names | wrapped if wrapped else names)
            if fields := getattr(own, "__dataclass_fields__", None):  # Its files go where it goes.
                found += filter(sources.is_file, attributes.stored(value, frozenset(fields)))
            return found
        if kind is _CALLABLE:
            return self._contents_of_callable(value)
        if kind is _REQUEST:
            return getattr(value, "__dict__", {}).values()
        return [value._get_current_object()] if kind is _PROXY and value else ()

    def _contents_of_callable(self, value: Any) -> Iterable[object]:
        if isinstance(value, partial):
            return value.func, *value.args, *value.keywords.values()
        function = inspect.unwrap(getattr(value, "__func__", value))
        if type(function) is FunctionType and not attributes.is_users(function):
            return [getattr(value, "__self__", None)]
        args, around = self.open_call(value)
        # Only a method, a lambda or a nested function holds anything for this call.
        return () if type(value) is FunctionType and "<" not in value.__qualname__ else (*args, *around)


def _failed_at(code: CodeType, error: BaseException) -> int | None:
    """Where the function was when it raised `error`, or when a timeout cancelled it."""
    cause = error.__cause__
    for entry in (error.__traceback__, cause and not isinstance(cause, Exception) and cause.__traceback__):
        while entry:
            if entry.tb_frame.f_code is code:
                return entry.tb_lasti
            entry = entry.tb_next
    return None


def _find_kind(kind: type) -> _Kind:
    if find(_REQUEST_PARTS, kind):
        return _REQUEST
    if issubclass(kind, dict | list | tuple | set | frozenset):
        return _COLLECTION
    if issubclass(kind, partial | FunctionType | MethodType | BuiltinMethodType):
        return _CALLABLE
    if stand_in := find({"werkzeug.LocalProxy": _PROXY, "unittest.NonCallableMock": _MOCK}, kind):
        return stand_in
    return _SOURCE if sources.is_source(kind) else _OBJECT


_kind: Callable[[type], _Kind] = lru_cache(maxsize=1024)(_find_kind)
