"""The errors behind an error."""

from typing import NoReturn


def related(error: BaseException, *, causes: bool = True, contexts: bool = True) -> list[BaseException]:
    """`error`, its causes and contexts, and the members of any groups among them."""
    if error.__cause__ is None and error.__context__ is None and not isinstance(error, BaseExceptionGroup):
        return [error]
    pending: list[BaseException | None] = [error]
    found: dict[int, BaseException] = {}
    while pending:
        other = pending.pop()
        if other is not None and id(other) not in found:
            found[id(other)] = other
            pending += other.__cause__ if causes else None, other.__context__ if contexts else None
            if isinstance(other, BaseExceptionGroup):
                pending += other.exceptions
    return list(found.values())


def raise_again(error: BaseException) -> NoReturn:
    """Raise an error that was caught elsewhere. A plain `raise` may replace its `__context__`."""
    context = error.__context__
    try:
        raise error
    finally:
        if context is not None:
            object.__setattr__(error, "__context__", context)  # It may be a frozen dataclass.
        del error, context  # This frame is in the traceback.
