"""Limits on the rate of retries."""

import threading
from collections import OrderedDict

from anew.retry import clock
from anew.retry.runtime import Signal

_CAPACITY = 100.0
_PER_SECOND = 10.0
_PER_SUCCESS = 0.1
_REFUND = 2.0


class Budget:
    """A bucket of tokens that stops retry storms and lets blips through.

    A retry takes a token, and pays back two if it succeeds. One that finds the bucket empty queues
    for as long as its schedule lasts. So a few retries probe a failing service, and the first
    successes release the rest.
    """

    __slots__ = ("_lock", "_queue", "_tokens", "_updated", "successes", "trend")
    queues = True

    def __init__(self) -> None:
        # First tries count here without the lock. A count lost to a race is a tenth of a token.
        self.successes = 0
        self.trend = 0  # Retries that succeeded, less those that failed.
        self._tokens = _CAPACITY
        self._updated = 0.0
        self._lock = threading.Lock()
        self._queue: OrderedDict[Signal, None] = OrderedDict()

    def take(self, now: float, waiter: Signal | None = None) -> bool:
        """Take a token if there is one. A `waiter` that gets one leaves the queue."""
        with self._lock:
            tokens = self._tokens + self.successes * _PER_SUCCESS
            self.successes = 0
            if now > self._updated:
                tokens += (now - self._updated) * _PER_SECOND
            self._updated = now
            if tokens < 1.0:
                self._tokens = tokens
                return False
            self._tokens = (tokens if tokens < _CAPACITY else _CAPACITY) - 1.0
            if self._queue:
                self._queue.pop(waiter, None)  # type: ignore[arg-type]
                self._release()
            return True

    def refund(self) -> None:
        """A retry that took a token has succeeded."""
        with self._lock:
            self.trend += 1
            self._tokens += _REFUND
            if self._queue:
                self._release()

    def failed(self) -> None:
        """An attempt has failed. Called only on a budget that does not queue."""

    async def queue(self, until: float) -> bool:
        """Wait for a token, at most until the given time."""
        signal = Signal()
        with self._lock:
            self._queue[signal] = None
            # Nobody announces the tokens that time adds, so those near the front look for them.
            interval = len(self._queue) / _PER_SECOND
        try:
            while True:
                left = until - clock.now()
                if await signal.wait(max(0.0, min(left, interval))):
                    return True
                if self.take(clock.now(), signal):
                    return True
                if left <= interval:
                    return False
        finally:
            with self._lock:
                self._queue.pop(signal, None)

    def _release(self) -> None:
        while self._queue and self._tokens >= 1.0:
            self._tokens -= 1.0
            self._queue.popitem(last=False)[0].set()


class Throttle(Budget):
    """gRFC A6's `retryThrottling`: failures take tokens, and retries stop at half the maximum."""

    __slots__ = ("_maximum", "_ratio")
    queues = False

    def __init__(self, max_tokens: float, token_ratio: float) -> None:
        super().__init__()
        # In thousandths, as the gRFC asks, so that sums are exact.
        self._tokens = self._maximum = round(max_tokens * 1000)
        self._ratio = int(round(token_ratio * 1000, 6))

    def take(self, now: float, waiter: Signal | None = None) -> bool:
        return self._add(0) > self._maximum / 2

    def refund(self) -> None:
        self.successes += 1

    def failed(self) -> None:
        self._add(-1000)

    def _add(self, change: int) -> float:
        with self._lock:
            earned, self.successes = self.successes * self._ratio, 0
            self._tokens = max(0, min(self._maximum, self._tokens + earned) + change)
            return self._tokens
