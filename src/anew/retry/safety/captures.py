"""What a function or a block takes from around it: variables, which are arguments in all but name.

They are found in the bytecode, after a failure only.
"""

import dis
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile
from math import inf
from types import CodeType, FunctionType, TracebackType
from typing import Any, Literal, NamedTuple

_VARIABLES = ("FAST", "DEREF", "GLOBAL", "NAME")
_JUMPS = frozenset(dis.hasjrel)
_MOST_USAGES = 2048

# Code that only asks a file, a reader or a progress bar for one of these does not move it.
_ASIDES = frozenset(
    {"closed", "content_type", "fieldnames", "filename", "getbuffer", "getvalue", "line_num", "mode", "name"}
    | {"lastrowid", "rowcount", "set_description", "set_postfix", "size", "url"}
)


class Captures(NamedTuple):
    inputs: list[object]  # The values that the code may have handed on, read from or written to.
    constants: list[object]  # The values of the variables that it reads and never assigns.
    attributes: frozenset[str]


class Usage(NamedTuple):
    """What some lines of code do with the variables that they have not assigned first."""

    uses: tuple[str, ...]  # Not those that are only rewound first, asked for a name, or given to next().
    constants: tuple[str, ...]  # Those that they never assign.
    attributes: frozenset[str]  # The names after a dot, with the same exceptions as `uses`.
    takes_self: bool


class _Step(NamedTuple):
    action: Literal["load", "store", "attribute", "zero", "call", "other"]
    name: str = ""
    offset: int = 0


_usages: dict[tuple[int, int, int | None], tuple[CodeType, Usage]] = {}


def is_lambda(function: FunctionType) -> bool:
    return function.__code__.co_name == "<lambda>"


def values_of(function: FunctionType, names: Iterable[str]) -> list[object]:
    """Those variables of a function's closure or its globals, and its defaults."""
    free, values = function.__code__.co_freevars, []
    cells: Any = function.__closure__
    for name in names:
        try:
            values.append(
                cells[free.index(name)].cell_contents if name in free else function.__globals__.get(name)
            )
        except ValueError:  # An empty cell.
            values.append(None)
    if function.__defaults__:
        values += function.__defaults__
    if function.__kwdefaults__:
        values += function.__kwdefaults__.values()
    return values


def of_block(first_line: int, traceback: TracebackType) -> Captures | None:
    """What a block has read up to its failure. `None` if it is compiled, and has no bytecode to tell."""
    frame = traceback.tb_frame
    if not frame.f_code.co_exceptiontable:  # An `async with` has entries there.
        return None
    usage = usage_of(frame.f_code, traceback.tb_lasti, first_line or 1)
    names, outer = frame.f_locals, frame.f_globals
    inputs, constants = (
        [names[name] if name in names else outer.get(name) for name in group]
        for group in (usage.uses, usage.constants)
    )
    return Captures(inputs, constants, usage.attributes)


def usage_of(code: CodeType, failed_at: int | None = None, block_line: int = 0) -> Usage:
    """Of a function or its block at `block_line`, as far as it can have run when it `failed_at` there."""
    key = id(code), block_line, failed_at  # Not the code itself, which is slow to hash.
    if known := _usages.get(key):
        return known[1]
    if len(_usages) >= _MOST_USAGES:
        _usages.clear()
    instructions = [each for each in dis.get_instructions(code) if _line(each) >= block_line]
    last_line = inf if failed_at is None else _last_line(instructions, failed_at, block_line)
    own = () if block_line else code.co_varnames + code.co_cellvars
    usage = _usage([each for each in instructions if _line(each) <= last_line], own)
    _usages[key] = code, usage
    return usage


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _last_line(instructions: list[dis.Instruction], failed_at: int, block_line: int) -> float:
    """The end of the expression that failed, or of a loop around it."""
    failed = [each for each in instructions if each.offset <= failed_at][-1:]
    if not (failed and failed[0].positions and (last := failed[0].positions.end_lineno)):
        return inf
    lines = {each.offset: _line(each) for each in instructions}
    for before, jump in pairwise(instructions):
        # Not the loop over a block's attempts, nor the way back from the rare paths of an `await`.
        is_loop = jump.opcode in _JUMPS and before.opname != "CLEANUP_THROW"
        if is_loop and jump.argval <= failed_at < jump.offset and lines.get(jump.argval, 0) > block_line:
            last = max(
                last, *(line for offset, line in lines.items() if jump.argval <= offset <= jump.offset)
            )
    return last


def _usage(instructions: list[dis.Instruction], own: tuple[str, ...]) -> Usage:
    jumps = [(each.offset, each.argval) for each in instructions if each.opcode in _JUMPS]
    steps = [step for each in instructions for step in _steps(each)]
    reads: dict[str, bool] = {}
    stores: dict[str, list[int]] = {}
    attributes: set[str] = set()
    rewound: set[tuple[str, ...]] = set()
    used: set[tuple[str, ...]] = set()
    for index, (action, name, offset) in enumerate(steps):
        if action == "store":
            stores.setdefault(name, []).append(offset)
        elif action != "attribute":
            after = steps[index + 1 : index + 20]
            path = name, *(step.name for step in takewhile(lambda step: step.action == "attribute", after))
            is_rewind = path[-1] == "seek" and [step.action for step in after[len(path) - 1 :][:2]] == [
                "zero",
                "call",
            ]
            if is_rewind and not any(other[: len(path) - 1] == path[:-1] for other in used):
                rewound.add(path[:-1])
            is_used = not (
                steps[index - 1][:2] in (("load", "next"), ("load", "anext"))
                or (len(path) > 1 and path[-1] in _ASIDES)
                or any(path[: len(other)] == other for other in rewound)
            )
            if is_used:
                used.add(path)
                attributes.update(path[1:])
            # A store counts only if no branch leads around it to this load.
            is_assigned = any(
                not any(start < store < target <= offset for start, target in jumps)
                for store in stores.get(name, ())
            )
            if action == "load" and not is_assigned:
                reads[name] = reads.get(name, False) or is_used
    for inner in (usage_of(each.argval) for each in instructions if isinstance(each.argval, CodeType)):
        attributes |= inner.attributes
        for name in inner.uses + inner.constants:
            if name not in stores:
                reads[name] = reads.get(name, False) or name in inner.uses
    uses = tuple(name for name, is_used in reads.items() if is_used and name not in own)
    constants = tuple(name for name in reads if name not in own and name not in stores)
    return Usage(uses, constants, frozenset(attributes), own[:1] in (("self",), ("cls",)))


def _steps(instruction: dis.Instruction) -> Iterator[_Step]:
    verb, _, kind = instruction.opname.partition("_")
    if verb in ("LOAD", "STORE") and kind.startswith(_VARIABLES):
        # Since Python 3.13 one instruction can handle two variables, as in STORE_FAST_LOAD_FAST.
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        for is_load, name in zip((verb == "LOAD", "LOAD" in kind), names, strict=False):
            if kind != "FAST_AND_CLEAR":  # That only sets aside the variable of a comprehension.
                yield _Step("load" if is_load else "store", name, instruction.offset)
    elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
        yield _Step("attribute", instruction.argval)
    elif verb == "LOAD" and type(instruction.argval) is int and instruction.argval == 0:
        yield _Step("zero")
    elif instruction.opname not in ("PUSH_NULL", "EXTENDED_ARG"):
        yield _Step("call" if verb.endswith("CALL") else "other")
