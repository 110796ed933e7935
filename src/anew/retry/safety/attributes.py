"""Reading an object's attributes without running any of its code."""

import os
from functools import lru_cache
from types import FunctionType
from typing import Any

from anew.retry.safety import captures

_FIELD_TYPES = ("member_descriptor", "_tuplegetter")  # Of a slot, and of a named tuple's field.
_STANDARD_LIBRARY = os.path.dirname(os.__file__)

# The methods that show where a wrapper, such as a progress bar or an upload, keeps what it wraps.
_UNWRAPS = ("__iter__", "__aiter__", "__getattr__")


def stored(owner: object, names: frozenset[str]) -> list[object]:
    """Those of these attributes that are simply stored. No property and no loader of an ORM is run."""
    state = getattr(owner, "__dict__", {})
    found = list(map(state.get, state.keys() & names))
    kind: Any = owner if issubclass(type(owner), type) else type(owner)
    for name in _stored_by_class(kind, names):
        found.append(getattr(owner, name, None))
    return found


@lru_cache(maxsize=1024)
def _stored_by_class(kind: type, names: frozenset[str]) -> list[str]:
    held = {name: type(value) for name in names for value in _definitions(kind, name)[:1]}
    return [name for name, of in held.items() if of.__name__ in _FIELD_TYPES or not hasattr(of, "__get__")]


@lru_cache(maxsize=1024)
def names_through(kind: type, names: frozenset[str], follows_all: bool = False) -> frozenset[str]:
    """These names, and those in the properties and the methods of `kind` that they name, however indirectly.

    Unless it `follows_all`, a library's methods are left out, which lead to its sockets and its logs.
    """
    pending = list(names)
    found = set(names)
    while pending:
        for definition in _definitions(kind, pending.pop()):
            function = _function_in(definition)
            if function and (follows_all or is_users(function) or type(definition) is not FunctionType):
                more = captures.usage_of(function.__code__).attributes - found
                found |= more
                pending += more
    return frozenset(found)


@lru_cache(maxsize=1024)
def names_of_wrapped(kind: type) -> frozenset[str]:
    if hasattr(kind, "keys"):  # It is a view, as Flask's headers are of the whole request.
        return frozenset()
    own = [each for name in _UNWRAPS for each in _definitions(kind, name)[:1] if type(each) is FunctionType]
    own += [each for each in _definitions(kind, "read") if type(each) is FunctionType and is_users(each)]
    return frozenset().union(*(captures.usage_of(each.__code__).attributes for each in own))


def is_users(function: FunctionType) -> bool:
    path = function.__code__.co_filename
    return not ("-packages" in path or path.startswith((_STANDARD_LIBRARY, "<frozen")))


def _definitions(kind: type, name: str) -> list[Any]:
    return [vars(base)[name] for base in kind.__mro__ if name in vars(base)]


def _function_in(definition: Any) -> FunctionType | None:
    """The function of a method or a property, beneath its decorators."""
    for _ in range(10):
        kind = type(definition)
        if kind is property:
            definition = definition.fget
        elif kind is classmethod or kind is staticmethod:
            definition = definition.__func__
        elif kind.__name__ in ("reify", "under_cached_property"):  # aiohttp's cached property.
            definition = definition.wrapped
        elif kind is FunctionType and "__wrapped__" in vars(definition):
            definition = vars(definition)["__wrapped__"]
    return definition if type(definition) is FunctionType else None
