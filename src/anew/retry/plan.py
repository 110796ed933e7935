"""A policy's options, applied to one operation."""

from math import inf
from typing import Any, Final

from anew.retry.gates.budget import Budget
from anew.retry.gates.gate import Gate
from anew.retry.operation import Operation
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
