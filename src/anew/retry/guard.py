"""The scope of one attempt: its time limits, and the facts about how it ended."""

from collections.abc import Callable
from math import inf
from typing import Self

from anew.retry import clock, effects
from anew.retry.events import Reason
from anew.retry.failure import ERROR, Ending, Failure
from anew.retry.gates.breaker import BreakerOpenError
from anew.retry.gates.gate import Call
from anew.retry.gates.layers import GiveUps
from anew.retry.plan import Plan
from anew.retry.scope import Deadline, Scope, Sends


class Guard(Deadline):
    """Entering it raises if the breaker is open or the time is up. The attempt is then not made."""

    ending = Ending.ERROR
    bar: Reason | None = None
    _on_send: Callable[[], None] | None = None

    def __init__(self, plan: Plan, deadline: float, patience: float, streaming: bool = False) -> None:
        """`patience` is the `attempt_timeout`. A stream outlives that, so its code must not see it."""
        self._plan = plan
        self._call_deadline = cutoff = deadline
        if patience < inf:
            cutoff = min(deadline, clock.now() + patience)
        self.deadline = deadline if streaming else cutoff
        self.cutoff = inf if plan.blocking else cutoff

    def within(
        self,
        call: Call | None,
        attempt: int,
        sends: Sends | None,
        give_ups: GiveUps | None = None,
        on_send: Callable[[], None] | None = None,
    ) -> Self:
        """Make this one of several attempts, with what they share."""
        self.call, self.attempt, self._sends, self.give_ups = call, attempt, sends, give_ups
        self._on_send = on_send
        return self

    def __enter__(self) -> Self:
        try:
            if self.call is not None or self._plan.blocking:
                if clock.now() >= self._call_deadline:
                    raise self._timed_out()
                if self.call is not None:
                    self.call.admit()
            return Deadline.__enter__(self)
        except (BreakerOpenError, TimeoutError) as error:
            self.ending, self.call = Ending.NOT_MADE, None
            self.bar = Reason.TIMEOUT if isinstance(error, TimeoutError) else Reason.BREAKER
            raise

    def count_send(self, method: str, change: int) -> None:
        super().count_send(method, change)
        if self._on_send is not None and self.open:
            self._on_send()

    def _timed_out(self) -> TimeoutError:
        name, options = self._plan.operation.name, self._plan.options
        if self.cutoff < self._call_deadline:
            self.ending = Ending.ATTEMPT_TIMEOUT
            return TimeoutError(f"{name} passed its attempt_timeout of {options.attempt_timeout:g} s")
        self.ending = Ending.TIMEOUT
        return TimeoutError(f"{name} passed its timeout of {options.timeout:g} s")


def failure_of(error: Exception, scope: Scope | None, bar: Reason | None = None) -> Failure:
    """The facts about an attempt that raised `error` in `scope`, or in none.

    Call it from the frame that called the user's function. A `TypeError` that began in that very frame
    means wrong arguments or the wrong kind of result, which no retry mends.
    """
    if type(error) is TypeError and error.__traceback__ and not error.__traceback__.tb_next:
        bar = Reason.CALLBACK
    if scope is None:
        return Failure(error, ERROR, bar, effects.any_sent())
    if isinstance(scope, Guard):
        return Failure(error, scope.ending, scope.bar or bar, scope.has_sent_once())
    return Failure(error, ERROR, bar, scope.has_sent_once())
