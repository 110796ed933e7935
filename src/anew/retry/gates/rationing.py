"""The budget's rule for timeouts and throttling: answers pay for retries, and the rest queue."""

from collections import OrderedDict
from dataclasses import dataclass
from math import inf

from anew.retry.gates.gate import Admission, Call, Outcome, Retry
from anew.retry.runtime import Signal

_CAPACITY = 10.0
_PER_SUCCESS = 0.1
_PER_ANSWERED_RETRY = 1.4
_SHORTEST_PAUSE = 0.005
_DEEPEST_DEBT = -9.0
_LINGER = 5.0
_GROWTH = 10


@dataclass(slots=True)
class Place:
    """A call's place in the queue."""

    retry: Retry
    signal: Signal
    backlog: int
    verdict: Admission = Admission.LATER


class Rationing:
    """A bucket of tokens with a queue. The caller locks."""

    def __init__(self) -> None:
        self._tokens = _CAPACITY
        self._expected: set[Call] = set()
        self._queue: OrderedDict[Call, Place] = OrderedDict()
        self._paid: set[Call] = set()
        self._flying: OrderedDict[Call, float] = OrderedDict()
        self._backlog = 0
        self._slowest = 0.0
        self._answered = self._released = self._failed = self._landed = -inf
        self._alarm: tuple[Place, float] | None = None

    def at_rest(self) -> bool:
        return self._tokens >= _CAPACITY and not (self._expected or self._paid or self._flying)

    def spare(self) -> bool:
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def admit(self, call: Call) -> bool:
        self._backlog += call.attempts == 1
        self._expected.discard(call)
        if not self.spare():
            if self._expected or self._paid or self._flying:
                self._expected.add(call)
                return False
            self._tokens = max(self._tokens - 1, _DEEPEST_DEBT)
        self._paid.add(call)
        return True

    def hear(self, call: Call, outcome: Outcome, now: float) -> None:
        answered = outcome is Outcome.SUCCESS or outcome is Outcome.ANSWER
        started = self._flying.pop(call, None)
        if started is not None or call in self._paid:
            self._paid.discard(call)
            self._landed = now
            if answered:
                self._credit(now)
            elif outcome is Outcome.FAILURE:
                self._earn(1)
            elif started is not None:
                self._failed = max(self._failed, started)
        elif answered:
            self._earn(_PER_SUCCESS)
        self._expected.discard(call)
        self._queue.pop(call, None)
        self._advance(now)

    def join(self, call: Call, retry: Retry, now: float) -> Place:
        self._slowest = max(self._slowest if self._queue or self._flying else 0.0, retry.took)
        place = self._queue[call] = Place(retry, call.runtime.signal(), self._backlog)
        return place

    def review(self, call: Call, place: Place, now: float) -> float:
        """Bring a place up to date, and say when to do so again."""
        self._advance(now)
        if place.verdict is Admission.LATER and self._hopeless(place, now):
            self._dismiss(call, Admission.NO)
            self._advance(now)
        place.signal = call.runtime.signal()
        ends = place.retry.ends
        again = min(ends if now < ends else 2 * now - ends + 0.1, place.retry.deadline)
        return min(again, self._alarm[1]) if self._alarm and self._alarm[0] is place else again

    def _earn(self, tokens: float) -> None:
        self._tokens += tokens
        if not self._queue:
            self._tokens = min(self._tokens, _CAPACITY)

    def _credit(self, now: float) -> None:
        self._earn(_PER_ANSWERED_RETRY)
        self._answered = self._landed = now
        self._backlog -= 1

    def _hopeless(self, place: Place, now: float) -> bool:
        ends = place.retry.ends
        if now >= place.retry.deadline:
            return True
        if now < ends:
            return False
        return self._backlog > place.backlog + _GROWTH or self._failed > max(ends, self._answered + _LINGER)

    def _dismiss(self, call: Call, verdict: Admission) -> None:
        place = self._queue.pop(call)
        place.verdict = verdict
        place.signal.set()

    def _advance(self, now: float) -> None:
        while self._queue:
            call, place = next(iter(self._queue.items()))
            if self._hopeless(place, now):
                self._dismiss(call, Admission.NO)
                continue
            if self._tokens >= 1:
                due = now
            elif self._flying:
                due = next(iter(self._flying.values())) + 2 * self._slowest + 0.05
                if now >= due:
                    self._flying.popitem(last=False)
                    self._credit(now)
                    continue
            else:
                due = self._landed + _SHORTEST_PAUSE * 2 ** (1 - self._tokens)
            if now < due:
                if self._alarm is None or self._alarm[0] is not place or due < self._alarm[1]:
                    place.signal.set()
                self._alarm = place, due
                return
            self._tokens = max(self._tokens - 1, _DEEPEST_DEBT)
            self._flying[call] = now
            self._dismiss(call, Admission.YES)
        self._alarm = None
        self._tokens = min(self._tokens, _CAPACITY)
