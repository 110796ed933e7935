"""The budget's rule for ordinary failures: retry in full, until retrying has proved futile."""

from math import inf

from anew.retry.gates.gate import RunKey

_PROOF = 16  # So many calls in a row must use all their attempts, with no answer in between.
_PROBE_EVERY = 10.0
_STALE_AFTER = 10.0  # Proof lapses when no call has added to it for so many seconds.


class Futility:
    """While retrying is futile, calls sit out their turns, but for a probe. The caller locks."""

    __slots__ = ("_last_exhausted", "_next_probe", "_probe", "_sitting", "streak")

    def __init__(self) -> None:
        self.streak = 0
        self._last_exhausted = self._next_probe = -inf
        self._probe: RunKey | None = None
        self._sitting: set[RunKey] = set()

    def answered(self) -> None:
        self.streak = 0
        self._probe = None
        self._sitting.clear()

    def exhausted(self, attempts: int, now: float) -> None:
        self._lapse(now)
        # A call that was never retried says nothing of retries, but does show that the outage goes on.
        self.streak += attempts > 1
        self._last_exhausted = now

    def forget(self, run: RunKey) -> None:
        self._sitting.discard(run)
        if run is self._probe:
            self._probe = None

    def allows(self, run: RunKey, attempts: int, now: float) -> bool:
        self._lapse(now)
        if self.streak < _PROOF or run is self._probe:
            return True
        self._sitting.discard(run)
        alone = self._probe is None and not self._sitting
        # A probe starts at its first retry, since an answer may take all of a call's attempts.
        if alone or (now >= self._next_probe and attempts == 1):
            self._probe, self._next_probe = run, now + _PROBE_EVERY
            return True
        self._sitting.add(run)
        return False

    def _lapse(self, now: float) -> None:
        if now > self._last_exhausted + _STALE_AFTER:
            self.answered()
