"""What every limit on load looks like to a run: it hears outcomes, admits retries and holds them."""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from anew.retry.gates.destination import Address
from anew.retry.gates.identity import Identity
from anew.retry.reporting.events import Reason
from anew.retry.timing.runtime import Runtime


class Outcome(Enum):
    """What became of an attempt or, for the last two, of the call."""

    SUCCESS = auto()
    ANSWER = auto()  # An error that `on` does not accept, which shows that the service answers.
    FAILURE = auto()  # An ordinary error that `on` accepts.
    OVERLOAD = auto()  # A timeout or a "slow down" that `on` accepts, or a cut by `attempt_timeout`.
    HUNG = auto()  # A timeout that is not retried: the call's own, or one that `on` does not accept.
    SLOW = auto()  # Still running after `hedge_after`. Gates are asked about this, and never hear it.
    EXHAUSTED = auto()  # After its last failure: the call has used all of its attempts or its time.
    ABANDONED = auto()  # The call has ended for another reason: cancelled, barred, or refused by a gate.


class Admission(Enum):
    YES = auto()
    NO = auto()
    LATER = auto()  # From `admit` only: the answer will come from `wait`.
    LAST = auto()  # From `wait` only: it has sat out its turns but the last, which it takes now.
    SKIP = auto()  # From `wait` only: the call sits out this turn of its schedule, and asks at the next.


# For the path of every retry. On Python 3.11, reading a member from its enum is as slow as a call.
SUCCESS, FAILURE, YES = Outcome.SUCCESS, Outcome.FAILURE, Admission.YES


LAST_OUTCOMES = (SUCCESS, Outcome.ANSWER, Outcome.HUNG, Outcome.EXHAUSTED, Outcome.ABANDONED)


# Where nothing is being answered, the budget delays a retry by at most so many seconds.
LONGEST_HOLD = 30.0


class RunKey:
    """Stands for a run in a gate's tables. It keeps neither the run nor its task alive."""

    __slots__ = ("__weakref__", "_loop")

    def __init__(self, loop: AbstractEventLoop | None) -> None:
        self._loop = loop

    def is_stranded(self) -> bool:
        """Whether the run's event loop has been closed, so that its end will never be heard."""
        return self._loop is not None and self._loop.is_closed()


class RunView(Protocol):
    """What a gate may read of a run."""

    @property
    def key(self) -> RunKey: ...
    @property
    def name(self) -> str: ...
    @property
    def attempts(self) -> int: ...
    @property
    def runtime(self) -> Runtime: ...
    @property
    def failed_with(self) -> type[BaseException]:
        """The type of the last error."""

    def identity(self) -> Identity:
        """What is called, and with which arguments."""

    def place(self) -> Hashable:
        """What the arguments show of its destination: `per`'s value, an origin, an instance or `None`."""

    def address(self) -> Address | None:
        """What its latest failure shows, unless the user has said which calls belong together."""

    def circuit(self) -> Hashable:
        """Which of a breaker's counts is its own."""

    def origin(self) -> str | None:
        """For the log."""


@dataclass(frozen=True, slots=True)
class Retry:
    """A retry that a gate holds. Times are on `clock.now()`, and infinite where there is no limit."""

    after: Outcome
    took: float  # How long the failed attempt took, in seconds.
    # Gives about when the call would end if every remaining attempt failed like the last.
    ends: Callable[[], float]
    deadline: float  # No wait may pass this.


class Gate:
    """A gate owns its state, and may be shared between threads and event loops.

    It remembers a run by its `key`, until it hears one of `LAST_OUTCOMES`. Each answer to a poll is a
    SUCCESS of its own.
    """

    __slots__ = ()
    reason: Reason  # What events and notes say when this gate delays or ends a call.
    skips_last_turn = True  # If not, a SKIP of a call's last turn counts as YES.

    def hear(self, run: RunView, outcome: Outcome) -> None:
        """Learn from an outcome."""

    def admit(self, run: RunView, after: Outcome, due: float) -> Admission:
        """Whether another attempt may start at `due`. A hedge starts only on YES, and never waits."""
        return Admission.YES

    async def wait(self, run: RunView, retry: Retry) -> Admission:
        """Answer a LATER. The run asks once the retry is due, and on YES makes it at once."""
        return Admission.YES
