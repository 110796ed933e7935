"""The budget's rule for timeouts and throttling: answers pay for retries, and the rest queue."""

from collections import OrderedDict
from dataclasses import dataclass
from math import inf

from anew.retry.gates.gate import Admission, Call, Outcome, Retry
from anew.retry.runtime import Signal

_CAPACITY = 10.0
_DEEPEST_DEBT = -9.0
_SHORTEST_PAUSE = 0.005  # Between probes. Each token that the bucket lacks doubles it, up to about 5 s.
_LINGER = 5.0  # For so many seconds after a retry was answered, the queue counts as moving.
_SLACK = 10  # The queue may gain so many calls by chance before it counts as growing.
_PROMPT = 0.02  # A failure that takes fewer seconds is a refusal, which leaves no work behind it.
# A service is catching up once so many first tries succeed in a row, and for so many timeouts' time.
_CLEAN, _CATCH_UP = 5, 10


@dataclass(slots=True)
class Ticket:
    """What is known of a call, from its first timeout to its end."""

    failed: float  # When it first failed.
    started: float | None = None  # When its retry started, until that has been accounted for.
    ends: float = inf  # When its schedule would have ended. After that it is overdue.
    quiet: float = inf  # If no new call times out for so many seconds, it is one of a batch.
    last_chance: float = inf  # Its wait ends then, which leaves some time before its deadline.
    signal: Signal | None = None
    verdict: Admission = Admission.LATER


class Rationing:
    """A retry costs a token, and answers earn them. The caller locks.

    A retry that finds no token queues, and keeps its attempts. When none from the queue is in flight,
    the head probes on credit, after a pause that grows with the debt. So retries settle at the pace
    at which most are answered, whether that is one a second or thousands.
    """

    __slots__ = (
        "_alarm",
        "_answered",
        "_arrived",
        "_backlogged",
        "_clean",
        "_fails_in",
        "_flying",
        "_landed",
        "_queue",
        "_room",
        "_tickets",
        "_tokens",
    )

    def __init__(self) -> None:
        self._tokens = _CAPACITY
        self._tickets: dict[Call, Ticket] = {}
        self._queue: OrderedDict[Call, Ticket] = OrderedDict()
        self._flying: OrderedDict[Call, Ticket] = OrderedDict()  # Retries from the queue, oldest first.
        self._alarm: tuple[Ticket, float] | None = None  # The head keeps time for the whole queue.
        self._room = _SLACK  # Below zero, calls come faster than they are served.
        self._clean = 0  # First tries that have succeeded since one timed out.
        self._fails_in = 0.0  # How long the latest failure took.
        self._backlogged = True  # Whether the last answered retry was slow, beside a timeout.
        # The last time that a call first timed out, a retry ended, and a retry was answered.
        self._arrived = self._landed = self._answered = -inf

    def is_at_rest(self) -> bool:
        return self._tokens >= _CAPACITY and not self._tickets

    def take_token(self) -> bool:
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def admit(self, call: Call, due: float, now: float) -> bool:
        """Whether a retry may start at `due` without queueing."""
        ticket = self._tickets.get(call)
        if ticket is None:
            if not self._tickets and now > self._landed + _LINGER:
                self._tokens, self._room = _CAPACITY, _SLACK  # Earlier trouble says nothing of this.
            ticket = self._tickets[call] = Ticket(now)
            self._arrived, self._clean = now, 0
        # A lone call is its own probe, at the pace of its own schedule.
        if self._tokens < 1 and len(self._tickets) > 1:
            return False
        self._earn(-1)
        ticket.started = due
        return True

    def hear(self, call: Call, outcome: Outcome, now: float) -> None:
        answered = outcome is Outcome.SUCCESS or outcome is Outcome.ANSWER
        ticket = self._tickets.get(call)
        if ticket is None:
            if not answered:
                return
            self._clean += 1
            # A service without a backlog is not buried in stale work, so the queue may offer it more.
            has_room = not self._backlogged or self._fails_in < _PROMPT
            self._earn(0.8 if self._queue and has_room else 0.1)
        else:
            if ticket.started is not None:
                if answered:
                    self._reward(now - ticket.started, now)
                elif outcome is Outcome.FAILURE:
                    self._earn(1)  # An ordinary failure says nothing of load.
                self._land(call, ticket, now)
            if outcome is not Outcome.FAILURE and outcome is not Outcome.OVERLOAD:
                del self._tickets[call]
                self._queue.pop(call, None)
                if outcome is not Outcome.ABANDONED:
                    self._room = min(self._room + 1, _SLACK)
        self._advance(now)

    def join(self, call: Call, retry: Retry, now: float) -> Ticket:
        """Queue a retry that `admit` turned down."""
        ticket = self._queue[call] = self._tickets[call]
        ticket.verdict, self._fails_in = Admission.LATER, retry.took
        if ticket.signal:
            self._queue.move_to_end(call, last=False)  # It has stood in line once already.
            return ticket
        ticket.quiet = max(0.0, retry.ends - now) / 2
        if retry.deadline < inf:
            ticket.last_chance = retry.deadline - ticket.quiet / 2
        ticket.ends = min(retry.ends, ticket.last_chance)
        head = next(iter(self._queue.values()))
        # A call that began before the head failed is of the head's batch, however late it fails.
        if now >= head.ends and ticket.failed - retry.took >= head.failed:
            self._lose_room()
        return ticket

    def review(self, call: Call, ticket: Ticket, signal: Signal, now: float) -> float:
        """Bring a queued call's verdict up to date. It asks again at the time returned, or on `signal`."""
        if ticket.verdict is Admission.LATER:
            self._settle(call, ticket, now)
        self._advance(now)
        ticket.signal = signal
        # The head settles overdue calls in turn. Each still looks, ever more rarely, in case the
        # head has a longer schedule or its event loop has stopped.
        again = ticket.ends if now < ticket.ends else now + (now - ticket.ends) + _LINGER
        if self._alarm and self._alarm[0] is ticket:
            again = min(again, self._alarm[1])
        return min(again, ticket.last_chance)

    def _reward(self, latency: float, now: float) -> None:
        """Pay for an answered retry, and learn from its latency whether the service has a backlog."""
        timeout = self._fails_in
        self._answered, self._backlogged = now, timeout >= _PROMPT and latency >= timeout / 4
        catching_up = self._clean >= _CLEAN and now < self._arrived + _CATCH_UP * timeout
        if self._backlogged and latency <= timeout and catching_up:
            self._earn(0.5)  # First tries have only just stopped timing out, and more load would undo that.
        elif not self._backlogged and timeout >= _PROMPT:
            self._earn(3)  # The attempts that hung were not waiting their turn, so load did not cause it.
        else:
            self._earn(1.4)  # Retries grow until two in seven fail, when few calls lose four in a row.

    def _earn(self, tokens: float) -> None:
        self._tokens = max(_DEEPEST_DEBT, min(self._tokens + tokens, _CAPACITY + len(self._tickets)))

    def _land(self, call: Call, ticket: Ticket, now: float) -> None:
        ticket.started, self._landed = None, now
        self._flying.pop(call, None)

    def _lose_room(self) -> None:
        self._room = max(self._room - 1, -_SLACK)

    def _advance(self, now: float) -> None:
        """Do all that is due, and have the head wake when more will be."""
        while self._queue:
            call, head = next(iter(self._queue.items()))
            if self._settle(call, head, now):
                continue
            due = now if self._tokens >= 1 else self._landed + _SHORTEST_PAUSE * 2 ** (1 - self._tokens)
            if self._tokens < 1 and self._flying:
                oldest, flight = next(iter(self._flying.items()))
                assert flight.started is not None
                due = flight.started + 2 * self._fails_in + _PROMPT
                if now >= due:
                    # A retry that far outlasts a failure was let in, though it may run for hours.
                    self._reward(now - flight.started, now)
                    self._land(oldest, flight, now)
                    continue
            if now < due:
                self._set_alarm(head, min(due, self._waits_until(head)))
                return
            self._earn(-1)
            head.started, self._flying[call] = now, head
            self._dismiss(call, Admission.YES)
        self._alarm = None

    def _set_alarm(self, head: Ticket, at: float) -> None:
        if head.signal and (self._alarm is None or self._alarm[0] is not head or at < self._alarm[1]):
            head.signal.set()
        self._alarm = head, at

    def _settle(self, call: Call, ticket: Ticket, now: float) -> bool:
        """End a wait that has gone on long enough, and say whether this one had."""
        if now < self._waits_until(ticket):
            return False
        if self._room >= 0 and now >= self._arrived + ticket.quiet:
            # Pacing has not served this batch. It cannot feed a storm, so it gets its attempts after all.
            ticket.started = now
            self._dismiss(call, Admission.YES)
        else:
            self._lose_room()
            self._dismiss(call, Admission.NO)
        return True

    def _waits_until(self, ticket: Ticket) -> float:
        """A call outstays its schedule unless the queue grows, for as long as it moves or a batch arrives."""
        if self._room < 0:
            return ticket.ends
        until = max(ticket.ends, self._answered + _LINGER, self._arrived + ticket.quiet)
        return min(until, ticket.last_chance)

    def _dismiss(self, call: Call, verdict: Admission) -> None:
        ticket = self._queue.pop(call)
        ticket.verdict = verdict
        if ticket.signal:
            ticket.signal.set()
