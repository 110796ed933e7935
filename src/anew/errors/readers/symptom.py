"""What is read from the errors of sockets, HTTP clients and databases, which have no `Status`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)  # Not frozen, which would triple the cost of making one. Nothing changes it.
class Symptom:
    transient: bool = False  # The same request may succeed later, and nothing shows a repeat to be unsafe.
    code: str | None = None  # From a fixed vocabulary, so that it never holds a secret.
    timed_out: bool = False
    throttled: bool = False
    headers: Any = None  # Those of the HTTP response, where there was one.
    unsafe: bool = False  # It would be transient, but for a request that must not be repeated.


SymptomReader = Callable[[Any], Symptom]

NOTHING = Symptom()
TRANSIENT = Symptom(True)
TIMED_OUT = Symptom(True, timed_out=True)
THROTTLED = Symptom(True, throttled=True)
