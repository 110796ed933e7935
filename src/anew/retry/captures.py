"""The variables that a function or a block reads from around it, which are arguments in all but name.

They are found in the bytecode, after a failure only.
"""

import dis
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice, takewhile
from math import inf
from types import CodeType, FunctionType, TracebackType
from typing import NamedTuple

_VARIABLES = ("FAST", "DEREF", "CLOSURE", "GLOBAL", "NAME")


class Capture(NamedTuple):
    variable: object
    used: object  # What the code hands on or reads from: the variable, an attribute of it, or nothing.


class _Read(NamedTuple):
    name: str
    attributes: tuple[str, ...]
    advanced: bool  # Whether it goes straight into next() or anext().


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
    """What a block has read from its first line to where it failed. Its own `next(x)` is meant to advance."""
    frame = traceback.tb_frame
    _, last_line, _, _ = next(islice(frame.f_code.co_positions(), traceback.tb_lasti // 2, None))
    names, reads = frame.f_locals, _reads(frame.f_code, first_line, last_line or inf)
    return [_resolve(read, names, frame.f_globals) for read in reads if not read.advanced]


def _resolve(read: _Read, names: Mapping[str, object], outer: Mapping[str, object]) -> Capture:
    variable = used = names[read.name] if read.name in names else outer.get(read.name)
    for attribute in read.attributes:
        state = getattr(used, "__dict__", {})  # Not getattr() itself, which would run a property.
        if attribute not in state:
            return Capture(variable, used if attribute.startswith("read") else None)
        used = state[attribute]
    return Capture(variable, used)


@lru_cache(maxsize=512)
def _reads(code: CodeType, first_line: int, last_line: float) -> tuple[_Read, ...]:
    """The variables that these lines load and do not assign."""
    steps: list[tuple[str, str]] = []
    for instruction in dis.get_instructions(code):
        action, _, kind = instruction.opname.partition("_")
        if not first_line <= ((instruction.positions and instruction.positions.lineno) or 0) <= last_line:
            continue
        if action in ("LOAD", "STORE") and kind.startswith(_VARIABLES):
            # Since Python 3.13 one instruction can handle two variables, as in STORE_FAST_LOAD_FAST.
            first, *second = (
                instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            )
            steps += [(action, first), *(("LOAD" if "LOAD" in kind else "STORE", name) for name in second)]
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(("ATTRIBUTE", instruction.argval))
        elif instruction.opname not in ("PUSH_NULL", "EXTENDED_ARG"):
            steps.append(("OTHER", ""))
    assigned = {name for action, name in steps if action == "STORE"}
    return tuple(
        _Read(
            name,
            tuple(step[1] for step in takewhile(lambda step: step[0] == "ATTRIBUTE", steps[index + 1 :])),
            index > 0 and steps[index - 1] in (("LOAD", "next"), ("LOAD", "anext")),
        )
        for index, (action, name) in enumerate(steps)
        if action == "LOAD" and name not in assigned
    )
