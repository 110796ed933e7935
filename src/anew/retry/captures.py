"""The variables that a function or a block reads from around it, which are arguments in all but name.

They are found in the bytecode, after a failure only.
"""

import dis
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from math import inf
from types import CodeType, FunctionType, TracebackType
from typing import Literal, NamedTuple

_VARIABLES = ("FAST", "DEREF", "CLOSURE", "GLOBAL", "NAME")
_READING_METHODS = ("read", "iter", "aiter", "chunks")
_FIELD_TYPES = ("member_descriptor", "_tuplegetter")  # Of a slot, and of a named tuple's field.


class Capture(NamedTuple):
    variable: object  # Its value, or None if the code assigns it, as it would a counter.
    used: object  # What the code hands on or reads from: the variable, an attribute of it, or None.


class _Step(NamedTuple):
    action: Literal["load", "store", "attribute", "other"]
    name: str = ""


class _Read(NamedTuple):
    name: str
    attributes: tuple[str, ...]
    assigned: bool
    advanced: bool  # Whether it goes straight into next() or anext().


def field(owner: object, name: str, default: object = None) -> object:
    """An attribute that is simply stored. Not getattr(), which would run a property or an ORM's loader."""
    state = getattr(owner, "__dict__", {})
    if name in state:
        return state[name]
    is_stored = type(getattr(type(owner), name, None)).__name__ in _FIELD_TYPES
    return getattr(owner, name, default) if is_stored else default


def is_lambda(function: FunctionType) -> bool:
    return function.__code__.co_name == "<lambda>"


def of_function(function: FunctionType) -> list[Capture]:
    """What a function closes over. A lambda is a call in waiting, so its globals and defaults count too."""
    code, names = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            names[name] = cell.cell_contents
    outer: Mapping[str, object] = {}
    if is_lambda(function):
        parameters = code.co_varnames[: code.co_argcount]
        outer = function.__globals__
        names |= dict.fromkeys(parameters) | (function.__kwdefaults__ or {})
        names |= zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
    return [_resolve(read, names, outer) for read in _reads(code, 0, inf)]


def of_block(first_line: int, traceback: TracebackType) -> list[Capture]:
    """What the block that is now exiting reads, from its first line on. A `next(x)` is meant to advance."""
    frame = traceback.tb_frame
    reads = _reads(frame.f_code, first_line, _last_line(frame.f_code, traceback.tb_lasti, frame.f_lasti))
    names = frame.f_locals
    return [_resolve(read, names, frame.f_globals) for read in reads if not read.advanced]


@lru_cache(maxsize=512)
def _last_line(code: CodeType, failed_at: int, exiting_at: int) -> int:
    """The end of an `async with` body, which is the code that its exception handler covers."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handler = max((entry.target for entry in entries if entry.target <= exiting_at), default=None)
    body = [range(entry.start, entry.end) for entry in entries if entry.target == handler]
    return max(
        last or 0
        for index, (_, last, _, _) in enumerate(code.co_positions())
        if 2 * index == failed_at or any(2 * index in part for part in body)
    )


def _resolve(read: _Read, names: Mapping[str, object], outer: Mapping[str, object]) -> Capture:
    used = names[read.name] if read.name in names else outer.get(read.name)
    variable = None if read.assigned else used
    for attribute in read.attributes:
        owner, used = used, field(used, attribute, read)
        if used is read:  # A method or a property.
            return Capture(variable, owner if attribute.startswith(_READING_METHODS) else None)
    return Capture(variable, used)


@lru_cache(maxsize=512)
def _reads(code: CodeType, first_line: int, last_line: float) -> tuple[_Read, ...]:
    """The variables that these lines load before they have assigned them."""
    steps = [
        step
        for instruction in dis.get_instructions(code)
        if instruction.positions and first_line <= (instruction.positions.lineno or 0) <= last_line
        for step in _steps(instruction)
    ]
    first_use = {step.name: step.action for step in reversed(steps) if step.action in ("load", "store")}
    return tuple(
        _Read(
            step.name,
            tuple(later.name for later in takewhile(lambda s: s.action == "attribute", steps[index + 1 :])),
            _Step("store", step.name) in steps,
            steps[index - 1] in (_Step("load", "next"), _Step("load", "anext")),
        )
        for index, step in enumerate(steps)
        if step.action == "load" and first_use[step.name] == "load"
    )


def _steps(instruction: dis.Instruction) -> list[_Step]:
    verb, _, kind = instruction.opname.partition("_")
    if verb in ("LOAD", "STORE") and kind.startswith(_VARIABLES):
        # Since Python 3.13 one instruction can handle two variables, as in STORE_FAST_LOAD_FAST.
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        loads = verb == "LOAD", "LOAD" in kind
        return [_Step("load" if load else "store", name) for load, name in zip(loads, names, strict=False)]
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return [_Step("attribute", instruction.argval)]
    return [] if instruction.opname in ("PUSH_NULL", "EXTENDED_ARG") else [_Step("other")]
