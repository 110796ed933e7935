"""The default limit on retries. Its two rules are in `futility` and `rationing`."""

import threading

from anew.retry import clock
from anew.retry.events import Reason, logger
from anew.retry.gates.futility import Futility
from anew.retry.gates.gate import FAILURE, SUCCESS, YES, Admission, Call, Gate, Outcome, Retry
from anew.retry.gates.rationing import Rationing

_CALM = 10.0  # The limit is said to have ended after so many seconds in which it held nobody.


class Budget(Gate):
    """Stops retry storms, and lets blips through.

    Ordinary failures are retried in full until that has proved futile. Retries of timeouts and
    throttling, and hedges, are rationed from the start.
    """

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

    def hear(self, call: Call, outcome: Outcome) -> None:
        if not self.listening and (outcome is FAILURE or outcome is SUCCESS):
            return
        now, calmed = clock.now(), False
        with self._lock:
            self._rationing.hear(call, outcome, now)
            if outcome is SUCCESS or outcome is Outcome.ANSWER:
                self._futility.answered()
                if calmed := self._last_held is not None and now >= self._last_held + _CALM:
                    self._last_held = None
            elif outcome is not FAILURE and outcome is not Outcome.OVERLOAD:
                self._futility.forget(call)
                if outcome is Outcome.EXHAUSTED:
                    self._futility.exhausted(call, now)
            self.listening = (
                self._futility.streak > 0 or self._last_held is not None or not self._rationing.is_at_rest()
            )
        if calmed:
            logger.warning("%s: the budget no longer limits retries", call.name)

    def admit(self, call: Call, after: Outcome, due: float) -> Admission:
        if after is FAILURE and not self.listening:
            return YES
        with self._lock:
            self.listening = True
            if after is Outcome.SLOW:
                return YES if self._rationing.take_token() else Admission.NO
            if after is FAILURE:
                return YES if self._futility.allows(call, clock.now()) else Admission.LATER
            return YES if self._rationing.admit(call, due, clock.now()) else Admission.LATER

    async def wait(self, call: Call, retry: Retry) -> Admission:
        if retry.after is FAILURE:
            with self._lock:
                if self._futility.allows(call, clock.now()):
                    return YES
            self._held(call, "retrying has been futile")
            return Admission.SKIP
        with self._lock:
            ticket = self._rationing.join(call, retry, clock.now())
        while True:
            now, signal = clock.now(), call.runtime.signal()
            with self._lock:
                again = self._rationing.review(call, ticket, signal, now)
            if ticket.verdict is not Admission.LATER:
                return ticket.verdict
            self._held(call, "attempts time out or are throttled")
            await signal.wait(max(again - now, 0.001))

    def _held(self, call: Call, why: str) -> None:
        with self._lock:
            began, self._last_held = self._last_held is None, clock.now()
            self.listening = True
        if began:
            logger.warning("%s: the budget is limiting retries, since %s", call.name, why)
