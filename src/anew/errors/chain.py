"""Walking the errors behind an error."""

from collections.abc import Iterator


def related(error: BaseException, *, causes: bool = True, contexts: bool = True) -> Iterator[BaseException]:
    """`error`, its causes and contexts, and the members of any groups among them."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        other = pending.pop()
        if other is not None and id(other) not in seen:
            seen.add(id(other))
            yield other
            pending += other.__cause__ if causes else None, other.__context__ if contexts else None
            if isinstance(other, BaseExceptionGroup):
                pending += other.exceptions
