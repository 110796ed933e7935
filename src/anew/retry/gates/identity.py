"""Telling whether two calls are the same operation with the same arguments."""

import inspect
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType

from anew.retry.safety import captures

_DEPTH = 3


class Identity:
    """An operation and its inputs. Without inputs it matches every call of the operation."""

    __slots__ = ("_inputs", "_operation")

    def __init__(self, operation: object, inputs: Iterable[object] | None) -> None:
        self._operation = operation
        self._inputs = None if inputs is None else _comparable(inputs, _DEPTH)

    def matches(self, other: "Identity") -> bool:
        if self._operation is not other._operation:
            return False
        try:
            return self._inputs is None or other._inputs is None or self._inputs == other._inputs
        except Exception:  # Arrays and data frames refuse to be equal or unequal.
            return False


def _comparable(values: Iterable[object], depth: int) -> list[object]:
    """Each attempt makes its lambdas and partials anew, so they are compared by what they hold."""
    found: list[object] = []
    for value in values:
        parts: list[object] = []
        if isinstance(value, partial):
            parts, value = [value.func, *value.args, *value.keywords.values()], partial
        elif isinstance(value, MethodType):
            parts, value = [value.__func__, value.__self__], MethodType
        elif isinstance(value, FunctionType) and isinstance(inner := inspect.unwrap(value), FunctionType):
            parts, value = (
                captures.values_of(inner, captures.usage_of(inner.__code__).constants),
                inner.__code__,
            )
        found += [value, *_comparable(parts if depth else (), depth - 1)]
    return found
