"""What a budget knows of one destination. Its two rules are in `futility` and `rationing`."""

from anew.retry.gates.futility import Futility
from anew.retry.gates.gate import FAILURE, SUCCESS, YES, Admission, Outcome, RunView
from anew.retry.gates.rationing import Rationing
from anew.retry.reporting.logs import log_limit

_CALM = 10.0  # The limit is said to have ended after so many seconds in which it held nobody.


class Account:
    """The caller holds the budget's lock."""

    __slots__ = ("_held", "answers_seen", "futility", "rationing", "used")

    def __init__(self, *, hears_others: bool) -> None:
        self.futility = Futility()
        self.rationing = Rationing(hears_others)
        self.used = 0.0  # When a call last failed here, or asked for a retry.
        self.answers_seen = 0
        self._held: tuple[float, str, str | None] | None = None  # When it last held a call, and which.

    def is_at_rest(self) -> bool:
        """Whether a new account would do the same."""
        return self._held is None and self.futility.is_at_rest() and self.rationing.is_at_rest()

    def hear(self, run: RunView, outcome: Outcome, now: float) -> None:
        self.rationing.hear(run.key, outcome, now)
        if outcome is SUCCESS or outcome is Outcome.ANSWER:
            self.futility.answered(after_retries=run.attempts > 1)
            if self._held is not None and now >= self._held[0] + _CALM:
                self.end_limit()
        elif outcome is not FAILURE and outcome is not Outcome.OVERLOAD:
            self.futility.forget(run.key)
            if outcome is Outcome.EXHAUSTED:
                self.futility.exhausted(run.attempts, now)

    def admit(self, run: RunView, after: Outcome, due: float, now: float) -> Admission:
        if after is Outcome.SLOW:
            return YES if self.rationing.take_token() else Admission.NO
        if after is FAILURE:
            return YES if self.futility.allows(run.key, run.attempts, now) else Admission.LATER
        return YES if self.rationing.admit(run.key, due, now) else Admission.LATER

    def note_held(self, run: RunView, why: str, now: float) -> None:
        if self._held is None:
            self._held = now, run.name, run.origin()
            log_limit(*self._held[1:], f"the budget is limiting retries, since {why}")
        else:
            self._held = now, *self._held[1:]

    def end_limit(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            log_limit(*held[1:], "the budget no longer limits retries")
