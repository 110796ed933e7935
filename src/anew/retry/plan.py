"""A policy's options, applied to one operation."""

import inspect
from collections.abc import Hashable, Mapping
from functools import partial
from math import inf
from types import MethodType
from typing import Any, Final

from anew.retry.gates.budget import Budget
from anew.retry.gates.destination import instance_key, origin_among
from anew.retry.gates.gate import Gate
from anew.retry.gates.identity import Identity
from anew.retry.operation import Operation, is_runner
from anew.retry.options import Default, Options

_OWN_BUDGET: Final = Default.BUDGET
_NO_BUDGET = Budget()  # It is never among a plan's gates, so it is never listening.


class Plan:
    """What is the same for every call of a decorated function or an RPC method. Never changed."""

    __slots__ = ("blocking", "budget", "function", "gates", "is_timed", "operation", "options")

    def __init__(
        self, options: Options, operation: Operation, function: Any = None, blocking: bool = False
    ) -> None:
        self.options = options
        self.operation = operation
        self.function = function  # None for a block or an RPC.
        self.blocking = blocking
        self.is_timed = options.timeout < inf or options.attempt_timeout < inf
        budget = operation.budget if options.budget is _OWN_BUDGET else options.budget
        self.budget = _NO_BUDGET if budget is None else budget
        self.gates: tuple[Gate, ...] = () if budget is None else (budget,)
        if options.breaker is not None:
            self.gates = (options.breaker, *self.gates)

    @property
    def name(self) -> str:
        return self.options.name or self.operation.name

    @property
    def infers_destinations(self) -> bool:
        """Not where the user has said, with `per` or a `Budget`, which calls belong together."""
        return self.options.per is None and self.options.budget is _OWN_BUDGET

    def shared_circuit(self) -> Hashable:
        """Which of a breaker's counts its calls use, where `per` does not say."""
        return None

    def identity_of(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Identity:
        keywords = [part for name in sorted(kwargs) for part in (name, kwargs[name])]
        return Identity(self.operation, [self.function, *args, *keywords])

    def place_of(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable:
        """What a call's arguments show of where it goes, or `None`. It raises what `per` raises."""
        if (per := self.options.per) is not None:
            hash(place := per(*args, **kwargs))
            return place
        function: Any = self.function
        if function is None or not self.infers_destinations:
            return None
        while isinstance(function, partial):
            args, kwargs, function = function.args + args, function.keywords | dict(kwargs), function.func
        if origin := origin_among((*args, *kwargs.values())):
            return origin
        if is_runner(function):
            function, args = next(filter(callable, args), None), ()
        if isinstance(function, MethodType):
            return instance_key(function.__self__)
        if not args:
            return None
        code = getattr(
            inspect.unwrap(function) if hasattr(function, "__wrapped__") else function, "__code__", None
        )
        return instance_key(args[0]) if code and code.co_varnames[:1] == ("self",) else None
