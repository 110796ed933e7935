"""Everything that leans on grpcio's faults or private names. Each has a test in `tests/test_quirks.py`."""

from typing import Any


def stub_method(function: Any) -> tuple[object, str] | None:
    """The channel and the method name of a stub's method; `None` for any other callable.

    grpcio has no public way to ask. A sync stub does not refer to its channel object, and stands for it.
    """
    method = getattr(function, "_method", None)
    if not isinstance(method, bytes):
        return None
    return getattr(function, "_references", [function])[0], method.decode(errors="replace")
