"""The one record into which an error is read."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any


class Doubt(Enum):
    """Why a repeat might do something twice."""

    REQUEST = auto()  # An HTTP request may have run, and has neither an idempotent method nor a key.
    COMMIT = auto()  # The failure came in or after a COMMIT.
    STATEMENT = auto()  # A Redis command or an SQL statement may have run, and not been rolled back.
    UNSEEN = auto()  # Nothing shows what was under way.


@dataclass(slots=True)  # Not frozen, which would triple the cost of making one. Nothing changes it.
class Reading:
    # Its kind. These describe the error itself.
    transient: bool = False  # The same call may well succeed later.
    code: str | None = None  # From a fixed vocabulary, so that it never holds a secret.
    retryable: bool = False  # By TensorFlow Federated's rules, less coordination errors.
    doubt: Doubt | None = None  # None if the step had no effect, or is safe to repeat.
    had_no_effect: bool = False  # An HTTP request was turned away, or never left.
    status: int | None = None  # That of an HTTP response.
    request: Any = None  # The HTTP request that failed, as its client's own object.

    # Its hints. These are also taken from its explicit causes, and from the members of a group.
    timed_out: bool = False
    throttled: bool = False
    delay: float | None = None  # The seconds that the server asks us to wait. None where it refuses.
    refused: bool = False  # The server asks us not to try again.
    restarts_schedule: bool = False  # gRFC A6 says so of gRPC's pushback, and nobody of other hints.

    def with_hints_of(self, other: "Reading") -> "Reading":
        """The longer delay counts, and a refusal overrides it."""
        if not (other.timed_out or other.throttled or other.refused or other.delay is not None):
            return self
        refused = self.refused or other.refused
        longest = max(self, other, key=lambda each: -1 if each.delay is None else each.delay)
        return replace(
            self,
            timed_out=self.timed_out or other.timed_out,
            throttled=self.throttled or other.throttled,
            delay=None if refused else longest.delay,
            refused=refused,
            restarts_schedule=longest.restarts_schedule and not refused,
        )


NOTHING = Reading()
TRANSIENT = Reading(True)
TIMED_OUT = Reading(True, timed_out=True)
THROTTLED = Reading(True, throttled=True)
