"""The variables that a function or a block reads from around it, which are arguments in all but name.

They are found in the bytecode, after a failure only.
"""

import dis
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from math import inf
from types import CodeType, FunctionType, TracebackType
from typing import Any, Literal, NamedTuple

_VARIABLES = ("FAST", "DEREF", "GLOBAL", "NAME")
_MOST_USAGES = 2048
_JUMPS = frozenset(dis.hasjrel)

# Code that only asks a file for one of these does not move it.
_ASIDES = frozenset({"closed", "content_type", "filename", "getbuffer", "getvalue", "name", "size"})


class Captures(NamedTuple):
    inputs: list[object]  # The values that the code may hand on, read from or write to.
    constants: list[object]  # The values of the variables that it reads and never assigns.
    attributes: frozenset[str]  # The names that it uses after a dot.


class Usage(NamedTuple):
    """What some lines of code do with names."""

    # Of the variables that they may read before they have assigned them:
    uses: tuple[str, ...]  # those that are not just asked for a name or for their next item;
    constants: tuple[str, ...]  # those that they never assign.
    attributes: frozenset[str]
    takes_self: bool


class _Step(NamedTuple):
    action: Literal["load", "store", "attribute", "other"]
    name: str = ""
    offset: int = 0


_usages: dict[int, tuple[CodeType, Usage]] = {}


def is_lambda(function: FunctionType) -> bool:
    return function.__code__.co_name == "<lambda>"


def values_of(function: FunctionType, names: Iterable[str]) -> list[object]:
    """Those variables of a function's closure or its globals, and its defaults."""
    free, values = function.__code__.co_freevars, []
    for name in names:
        try:
            cells: Any = function.__closure__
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
    """What the block that is now exiting reads. `None` if it is compiled, and has no bytecode to tell."""
    frame = traceback.tb_frame
    usage = _usage_of_block(frame.f_code, first_line, traceback.tb_lasti, frame.f_lasti)
    if usage is None:
        return None
    names, outer = frame.f_locals, frame.f_globals
    inputs, constants = (
        [names[name] if name in names else outer.get(name) for name in group]
        for group in (usage.uses, usage.constants)
    )
    return Captures(inputs, constants, usage.attributes)


def usage_of(code: CodeType) -> Usage:
    """What a function's code does with the names around it."""
    if known := _usages.get(id(code)):  # Not by the code itself, which is slow to hash.
        return known[1]
    if len(_usages) >= _MOST_USAGES:
        _usages.clear()
    usage = _usage(code, 0, inf, own=code.co_varnames + code.co_cellvars)
    _usages[id(code)] = code, usage
    return usage


@lru_cache(maxsize=512)
def _usage_of_block(code: CodeType, first_line: int, failed_at: int, exiting_at: int) -> Usage | None:
    """The body of an `async with` is the code that its exception handler covers."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handler = max((entry.target for entry in entries if entry.target <= exiting_at), default=None)
    body = [range(entry.start, entry.end) for entry in entries if entry.target == handler]
    lines = [
        last
        for index, (_, last, _, _) in enumerate(code.co_positions())
        if last and (2 * index == failed_at or any(2 * index in part for part in body))
    ]
    return _usage(code, first_line, max(lines)) if body and lines else None


def _usage(code: CodeType, first_line: int, last_line: float, own: tuple[str, ...] = ()) -> Usage:
    instructions = [
        each
        for each in dis.get_instructions(code)
        if each.positions and first_line <= (each.positions.lineno or 0) <= last_line
    ]
    jumps = [(each.offset, each.argval) for each in instructions if each.opcode in _JUMPS]
    steps = [step for each in instructions for step in _steps(each)]
    reads: dict[str, bool] = {}
    stores: dict[str, list[int]] = {}
    attributes: set[str] = set()
    for index, (action, name, offset) in enumerate(steps):
        if action == "store":
            stores.setdefault(name, []).append(offset)
        elif action != "attribute":
            after = takewhile(lambda step: step.action == "attribute", steps[index + 1 : index + 20])
            dotted = [step.name for step in after]
            is_advanced = steps[index - 1][:2] in (("load", "next"), ("load", "anext"))
            is_used = not is_advanced and not _ASIDES.intersection(dotted[-1:])
            attributes.update(dotted if is_used else ())
            # A store counts only if no branch leads around it to this load.
            is_own = any(
                not any(start < store < target <= offset for start, target in jumps)
                for store in stores.get(name, ())
            )
            if action == "load" and not is_own:
                reads[name] = reads.get(name, False) or is_used
    for inner in (usage_of(each.argval) for each in instructions if isinstance(each.argval, CodeType)):
        attributes |= inner.attributes
        for name in inner.uses + inner.constants:
            if name not in stores:
                reads[name] = reads.get(name, False) or name in inner.uses
    uses = tuple(name for name, is_used in reads.items() if is_used and name not in own)
    constants = tuple(name for name in reads if name not in own and name not in stores)
    return Usage(uses, constants, frozenset(attributes), own[:1] == ("self",))


def _steps(instruction: dis.Instruction) -> Iterator[_Step]:
    verb, _, kind = instruction.opname.partition("_")
    if verb in ("LOAD", "STORE") and kind.startswith(_VARIABLES):
        # Since Python 3.13 one instruction can handle two variables, as in STORE_FAST_LOAD_FAST.
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        for is_load, name in zip((verb == "LOAD", "LOAD" in kind), names, strict=False):
            if kind != "FAST_AND_CLEAR":  # That only sets aside the variable of a comprehension.
                yield _Step("load" if is_load else "store", name, instruction.offset)
    elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        yield _Step("attribute", instruction.argval)
    elif instruction.opname not in ("PUSH_NULL", "EXTENDED_ARG"):
        yield _Step("other")
