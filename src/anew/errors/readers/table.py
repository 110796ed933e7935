"""Tables of readers, keyed by the names of exception classes."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

from anew.errors.reading import Reading

T = TypeVar("T")
Reader = Callable[[Any], Reading]


@lru_cache(maxsize=256)
def _names(kind: type) -> list[str]:
    """`package.Class` for each base. The modules in between are left out, as releases move them."""
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__]


def find(table: Mapping[str, T], kind: type) -> T | None:
    """The entry for `kind`, or for the nearest of its bases that has one."""
    for name in _names(kind):
        if name in table:
            return table[name]
    return None
