"""The circuit breaker."""

import threading
import weakref
from math import inf

from anew.retry import checks

all_breakers: weakref.WeakSet["Breaker"] = weakref.WeakSet()


class BreakerOpenError(Exception):
    """The call was not made, because its breaker is open."""


class Breaker:
    """Opens after `failures` retryable failures in a row, and lets one probe through after `cooldown`."""

    def __init__(self, failures: int = 5, cooldown: checks.Duration = 5.0) -> None:
        self._limit = checks.count("failures", failures)
        self._cooldown = checks.seconds("cooldown", cooldown)
        self._lock = threading.Lock()
        self.reset()
        all_breakers.add(self)

    def __repr__(self) -> str:
        return f"Breaker(failures={self._limit}, cooldown={self._cooldown})"

    def reset(self) -> None:
        """Close the breaker and forget its failures."""
        with self._lock:
            self._failures = 0
            self._probe_until = -inf
            self.open_until: float | None = None

    def allows(self, when: float) -> bool:
        until = self.open_until
        return until is None or (when >= until and when >= self._probe_until)

    def admit(self, now: float, operation: str) -> bool:
        """Let an attempt start or raise `BreakerOpenError`. Says whether the attempt is the probe."""
        if self.open_until is None:
            return False
        with self._lock:
            if not self.allows(now):
                raise BreakerOpenError(f"{operation} was not called: {self!r} is open")
            if self.open_until is None:
                return False
            # A probe that hangs, or a stream that stays quiet, must not shut everyone out for good.
            self._probe_until = now + max(self._cooldown, 5.0)
            return True

    def succeeded(self, probe: bool) -> None:
        if probe:
            self.reset()
        else:
            self._failures = 0

    def failed(self, now: float, probe: bool) -> None:
        with self._lock:
            self._failures += 1
            # An attempt that began before the breaker opened does not extend the cooldown.
            if probe or (self.open_until is None and self._failures >= self._limit):
                self.open_until = now + self._cooldown
                self._probe_until = -inf

    def abandoned(self) -> None:
        """The probe ended without an answer, so the next caller probes."""
        self._probe_until = -inf
