"""Everything that leans on grpcio's faults or private names. Each has a test in `tests/test_quirks.py`."""

import gc
from typing import Any


def stub_method(function: Any) -> tuple[object, str] | None:
    """The channel and the method name of a stub's method; `None` for any other callable.

    grpcio has no public way to ask. A sync stub does not refer to its channel object, and stands for it.
    """
    method = getattr(function, "_method", None)
    if not isinstance(method, bytes):
        return None
    return getattr(function, "_references", [function])[0], method.decode(errors="replace")


def async_contexts_behind(context: Any) -> list[Any]:
    """The async context that a sync handler's context stands for; none if a wrapper hides it.

    Only that one can read past the end of a request stream, and grpcio keeps it in a C field.
    """
    native = getattr(context.invocation_metadata, "__self__", None)  # Past wrappers that only forward.
    return [field for field in gc.get_referents(native) if type(field).__name__ == "_ServicerContext"]
