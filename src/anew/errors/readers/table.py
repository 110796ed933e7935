"""Tables of readers, keyed by the names of exception classes."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def _name_of(kind: type) -> str:
    """`package.Class`. The modules in between are left out, as they change from release to release."""
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}"


def find(table: Mapping[str, T], kind: type) -> T | None:
    """The entry for `kind`, or for the nearest of its bases that has one."""
    return next((table[name] for name in map(_name_of, kind.__mro__) if name in table), None)
