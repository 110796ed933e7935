"""gRFC A6's `retryThrottling`."""

from anew.retry.gates.budget import Budget
from anew.retry.gates.gate import Admission, Call, Outcome


class Throttle(Budget):
    """Failures take tokens, and retries stop at half the maximum."""

    def __init__(self, max_tokens: float, token_ratio: float) -> None:
        self.listening = True
        # In thousandths, as the gRFC asks, so that sums are exact.
        self._tokens = self._maximum = round(max_tokens * 1000)
        self._ratio = int(round(token_ratio * 1000, 6))

    def hear(self, call: Call, outcome: Outcome) -> None:
        if outcome is Outcome.SUCCESS:
            self._tokens = min(self._maximum, self._tokens + self._ratio)
        elif outcome in (Outcome.FAILURE, Outcome.OVERLOAD):
            self._tokens = max(0, self._tokens - 1000)

    def admit(self, call: Call, after: Outcome, due: float) -> Admission:
        return Admission.YES if self._tokens > self._maximum / 2 else Admission.NO
