"""The budget's rule for ordinary failures: retry in full, until retrying has proved futile."""

from math import inf

from anew.retry.gates.gate import LONGEST_HOLD, RunKey

# So many calls in a row must use all their attempts, with no answer in between. If it is higher, an outage
# sees plain retries for longer. If it is lower, a run of bad luck costs other calls their retries.
_PROOF = 16
# Where such streaks are normal, the proof grows by this many times the usual streak. Streaks that come by
# chance then reach it once in some 100,000. The usual streak is counted as at most `_LONGEST_USUAL`, or one
# outage would put off the limit in the next; and each answer fades it.
_MARGIN, _LONGEST_USUAL, _FADE = 12, 32, 0.9
_LIKELY_USUAL = 9  # Before any streak has been seen: that of jobs of which one in ten finishes.
_PROBE_EVERY = 10.0
_STALE_AFTER = 10.0  # Proof lapses when no call has added to it for so many seconds.


class Futility:
    """While retrying is futile, calls sit out their turns, but for a probe. The caller holds the lock."""

    __slots__ = ("_last_exhausted", "_next_probe", "_probe", "_sitting", "_streak", "_usual")

    def __init__(self) -> None:
        self._streak = 0
        self._usual = 0.0  # About how long the streaks have been that an answer has ended.
        self._last_exhausted = self._next_probe = -inf
        self._probe: RunKey | None = None
        self._sitting: dict[RunKey, float] = {}  # Since when.

    def is_at_rest(self) -> bool:
        return not self._streak and not self._usual

    def expect_streaks(self) -> None:
        """Retries save some calls while others run out of them, as where jobs are polled by error."""
        self._usual = max(self._usual, _LIKELY_USUAL)

    def answered(self, *, after_retries: bool = False) -> None:
        if after_retries and self._streak:
            self.expect_streaks()
        usual = max(min(self._streak, _LONGEST_USUAL), self._usual * _FADE)
        self._usual = usual if usual * _MARGIN >= 1 else 0.0
        self._start_again()

    def exhausted(self, attempts: int, now: float) -> None:
        self._lapse(now)
        # A call that was never retried says nothing of retries, but does show that the outage goes on.
        self._streak += attempts > 1
        self._last_exhausted = now

    def forget(self, run: RunKey) -> None:
        self._sitting.pop(run, None)
        if run is self._probe:
            self._probe = None

    def allows(self, run: RunKey, attempts: int, now: float) -> bool:
        self._lapse(now)
        if self._streak < _PROOF + _MARGIN * self._usual or run is self._probe:
            return True
        since = self._sitting.pop(run, now)
        alone = self._probe is None and not self._sitting
        # A probe starts at its first retry, since an answer may take all of a call's attempts.
        if alone or (now >= self._next_probe and attempts == 1):
            self._probe, self._next_probe = run, now + _PROBE_EVERY
            return True
        if now >= since + LONGEST_HOLD:
            return True
        self._sitting[run] = since
        return False

    def _lapse(self, now: float) -> None:
        if now > self._last_exhausted + _STALE_AFTER:
            self._start_again()

    def _start_again(self) -> None:
        self._streak = 0
        self._probe = None
        self._sitting.clear()
