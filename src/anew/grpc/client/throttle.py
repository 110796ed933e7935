"""gRFC A6's `retryThrottling`."""

from anew.retry.gates.budget import Budget
from anew.retry.gates.gate import Admission, Outcome, RunView


class Throttle(Budget):
    """Failures take tokens, and retries stop at half the maximum. All methods of a channel share it."""

    __slots__ = ("_maximum", "_ratio", "_tokens")

    def __init__(self, max_tokens: float, token_ratio: float) -> None:
        super().__init__()
        # In thousandths, as the gRFC asks, so that sums are exact.
        self._tokens = self._maximum = round(max_tokens * 1000)
        self._ratio = int(round(token_ratio * 1000, 6))

    def credit(self) -> None:
        """An RPC has ended OK. A gate hears of success at a stream's first response, which is too early."""
        self._tokens = min(self._maximum, self._tokens + self._ratio)

    def hear(self, run: RunView, outcome: Outcome) -> None:
        if outcome in (Outcome.FAILURE, Outcome.OVERLOAD):
            self._tokens = max(0, self._tokens - 1000)

    def admit(self, run: RunView, after: Outcome, due: float) -> Admission:
        return Admission.YES if self._tokens > self._maximum / 2 else Admission.NO
