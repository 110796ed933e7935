"""The default limit on retries. Its two rules are in `futility` and `rationing`."""

import threading

from anew.retry.gates.futility import Futility
from anew.retry.gates.gate import FAILURE, SUCCESS, YES, Admission, Gate, Outcome, Retry, RunView
from anew.retry.gates.rationing import Rationing
from anew.retry.reporting.events import Reason
from anew.retry.reporting.logs import logger
from anew.retry.timing import clock

_CALM = 10.0  # The limit is said to have ended after so many seconds in which it held nobody.


class Budget(Gate):
    """Stops retry storms, and lets blips through.

    Ordinary failures are retried in full until that has proved futile. Retries of timeouts and
    throttling, and hedges, are rationed from the start.
    """

    __module__ = "anew"

    __slots__ = ("_futility", "_last_held", "_lock", "_rationing", "listening")
    reason = Reason.BUDGET

    def __init__(self) -> None:
        self.listening = False  # False at rest, when a success would change nothing.
        # Reentrant, since the cycle collector can end a forgotten call in the midst of any method.
        self._lock = threading.RLock()
        self._futility = Futility()
        self._rationing = Rationing()
        self._last_held: float | None = None

    def __reduce__(self) -> tuple[type["Budget"], tuple[()]]:
        return type(self), ()

    def hear(self, run: RunView, outcome: Outcome) -> None:
        if not self.listening and (outcome is FAILURE or outcome is SUCCESS):
            return
        now, calmed = clock.now(), False
        with self._lock:
            self._rationing.hear(run.key, outcome, now)
            if outcome is SUCCESS or outcome is Outcome.ANSWER:
                self._futility.answered()
                if calmed := self._last_held is not None and now >= self._last_held + _CALM:
                    self._last_held = None
            elif outcome is not FAILURE and outcome is not Outcome.OVERLOAD:
                self._futility.forget(run.key)
                if outcome is Outcome.EXHAUSTED:
                    self._futility.exhausted(run.attempts, now)
            self.listening = (
                self._futility.streak > 0 or self._last_held is not None or not self._rationing.is_at_rest()
            )
        if calmed:
            logger.warning("%s: the budget no longer limits retries", run.name)

    def admit(self, run: RunView, after: Outcome, due: float) -> Admission:
        if after is FAILURE and not self.listening:
            return YES
        with self._lock:
            self.listening = True
            if after is Outcome.SLOW:
                return YES if self._rationing.take_token() else Admission.NO
            if after is FAILURE:
                return YES if self._futility.allows(run.key, run.attempts, clock.now()) else Admission.LATER
            return YES if self._rationing.admit(run.key, due, clock.now()) else Admission.LATER

    async def wait(self, run: RunView, retry: Retry) -> Admission:
        if retry.after is FAILURE:
            with self._lock:
                if self._futility.allows(run.key, run.attempts, clock.now()):
                    return YES
            self._held(run, "retrying has been futile")
            return Admission.SKIP
        with self._lock:
            ticket = self._rationing.join(run.key, retry, clock.now())
        while True:
            now, signal = clock.now(), run.runtime.signal()
            with self._lock:
                again = self._rationing.review(run.key, ticket, signal, now)
            if ticket.admission is not Admission.LATER:
                return ticket.admission
            self._held(run, "attempts time out or are throttled")
            await signal.wait(max(again - now, 0.001))

    def _held(self, run: RunView, why: str) -> None:
        with self._lock:
            began, self._last_held = self._last_held is None, clock.now()
            self.listening = True
        if began:
            logger.warning("%s: the budget is limiting retries, since %s", run.name, why)
