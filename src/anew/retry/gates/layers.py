"""The layer limit, by which nested retries add instead of multiplying.

An inner layer that gives up leaves a record on its error. The outer layer keeps what the record names,
and shows that to its next attempts through their scopes. There the same call skips most of its
turns. It keeps the last, since the outer attempt may have mended what it waits for.
"""

from collections.abc import Iterable

from anew.retry.gates.gate import Admission, Gate, Outcome, Retry, RunView
from anew.retry.gates.identity import Identity
from anew.retry.reporting.events import Reason
from anew.retry.scope import current, enclosing

_LASTS = 4  # Attempts of the outer layer. After them the inner call gets a full run again.
_EVERY = 4  # A limited call takes one turn in so many. With five attempts, those are the first and the last.
_MOST_CALLS = 100  # Further ones get plain retries.


class GiveUps:
    """The inner calls that gave up inside one outer call, each with the outer attempt in which it did."""

    def __init__(self) -> None:
        self._entries: list[tuple[Identity, int]] = []

    def learn(self, exhausted: Iterable[Identity], attempt: int) -> None:
        """Take in what the outer layer's failed `attempt` showed, and drop what has lasted long enough."""
        entries = [entry for entry in self._entries if attempt <= entry[1] + _LASTS]
        for identity in exhausted:
            if len(entries) < _MOST_CALLS and not any(identity.matches(known) for known, _ in entries):
                entries.append((identity, attempt))
        self._entries = entries

    def limits(self, identity: Identity, attempt: int) -> bool:
        return any(at < attempt <= at + _LASTS and identity.matches(known) for known, at in self._entries)

    def forget(self, identity: Identity) -> None:
        self._entries = [entry for entry in self._entries if not identity.matches(entry[0])]

    def calls(self) -> tuple[Identity, ...]:
        return tuple(identity for identity, _ in self._entries)


class LayerLimit(Gate):
    """The gate of one run."""

    reason = Reason.LAYERS
    skips_last_turn = False

    def __init__(self, outer: list[tuple[GiveUps, int]]) -> None:
        self._outer = outer
        self._turns = 0

    def hear(self, run: RunView, outcome: Outcome) -> None:
        if outcome is Outcome.SUCCESS:
            identity = run.identity()
            for give_ups, _ in self._outer:
                give_ups.forget(identity)

    def admit(self, run: RunView, after: Outcome, due: float) -> Admission:
        identity = run.identity()
        limited = any(give_ups.limits(identity, attempt) for give_ups, attempt in self._outer)
        return Admission.YES if not limited else Admission.NO if after is Outcome.SLOW else Admission.LATER

    async def wait(self, run: RunView, retry: Retry) -> Admission:
        self._turns += 1
        return Admission.SKIP if self._turns % _EVERY else Admission.YES


def limit_within() -> LayerLimit | None:
    """The gate for a call that is made here, or `None` if nothing has given up around it."""
    outer = [(s.give_ups, s.attempt) for s in enclosing(current.get()) if s.give_ups is not None]
    return LayerLimit(outer) if outer else None
