"""The budget's rule for timeouts and throttling: answers pay for retries, and the rest queue."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from anew.retry.gates.gate import LONGEST_HOLD, Admission, Outcome, Retry, RunKey
from anew.retry.timing.runtime import Signal

# The tokens at rest, which is how many retries start without waiting for an answer. If it is higher, a
# fleet of clients buries a stalled service. If it is lower, a few unlucky calls have to queue.
_CAPACITY = 10.0
# A probe waits for this many seconds, doubled for each token that the bucket lacks. If it is higher, a
# batch takes long to find a high rate limit. If it is lower, probes use up attempts on a low one.
_SHORTEST_PAUSE = 0.005
# The bucket goes no lower, which makes the longest pause about 5 s. If it is deeper, a service that has
# recovered goes unnoticed for longer. If it is shallower, a dead one is probed more often.
_DEEPEST_DEBT = -9.0
# For so many seconds after a retry was answered, the queue counts as moving. If it is higher, calls wait on
# a service that has died again. If it is lower, a batch that is served once in a few seconds gives up.
_LINGER = 5.0
# The queue may gain so many calls by chance before it counts as growing. If it is higher, calls wait
# longer in a lasting overload. If it is lower, a few late arrivals make a whole batch give up.
_SLACK = 10
# A failure that takes fewer seconds is a refusal, and leaves no work behind it. If it is higher, short
# timeouts pass for refusals and feed a stall. If it is lower, a rate limit is approached too slowly.
_PROMPT = 0.02

# The tokens that an answer earns. For each, more means more load on a service that is in trouble,
# and less means that queued calls wait longer than they need to.
_FOR_FIRST_TRY = 0.1  # So retries and hedges add a tenth to the load.
_FOR_FIRST_TRY_WITH_ROOM = 0.8  # Calls are queued, and the service shows no backlog.
_FOR_RETRY = 1.4  # Retries then grow until two in seven fail, when few calls lose four in a row.
_FOR_RETRY_IN_RECOVERY = 0.5  # First tries have only just stopped timing out; more load would undo that.
_FOR_QUICK_RETRY = 3.0  # The attempts that hung were not waiting their turn, so load was not the cause.

# An answer that takes this share of a timeout shows a backlog. If it is higher, a service that is still
# behind gets the full load. If it is lower, a service that is always a little slow is served too gently.
_BACKLOG_SHARE = 0.25
# A service is in recovery once so many first tries in a row succeed, and for so many timeouts' time after
# the last call timed out. With more tries or less time, a stall comes back. With fewer tries or more time,
# timeouts that come at random slow the queue down.
_RECOVERY_TRIES, _RECOVERY_TIMEOUTS = 5, 10
# A retry that has run this many times as long as a failure takes counts as answered. If it is higher, the
# queue waits behind calls that run for hours. If it is lower, a slow failure passes for an answer.
_OUTLASTS = 2
# Once so many calls have run out of attempts, and no retry has been answered for `LONGEST_HOLD`, no call
# outstays its schedule. If it is higher, a dead destination ties up workers for longer. If it is lower, a
# batch that has yet to find a low rate limit gives up.
_IN_VAIN = 8
# A call whose retry fails goes back to the head of the queue so many times, and then to its end. If it is
# higher, calls that always fail take the probes. If it is lower, an unlucky call waits out the queue again.
_RETURNS_TO_HEAD = 3


@dataclass(slots=True)
class Ticket:
    """What is known of a call, from its first timeout to its end."""

    failed: float  # When it first failed.
    started: float | None = None  # When its retry started, until that has been accounted for.
    queued: float = inf  # When it last joined the queue.
    ends: float = inf  # When its schedule would have ended. After that it is overdue.
    quiet: float = inf  # If no new call times out for so many seconds, it is one of a batch.
    last_chance: float = inf  # Its wait ends then, which leaves some time before its deadline.
    admission: Admission = Admission.LATER
    returns: int = 0  # How often it has come back to the queue.
    # A weak reference, once it has queued. A strong one would keep the task of a closed event loop alive.
    signal: Callable[[], Signal | None] | None = None

    def wake(self) -> None:
        if self.signal and (signal := self.signal()):
            signal.set()


class Rationing:
    """A retry costs a token, and answers earn them. The caller holds the lock.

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
        "_hears_others",
        "_in_vain",
        "_landed",
        "_queue",
        "_room",
        "_tickets",
        "_tokens",
    )

    def __init__(self, hears_others: bool) -> None:
        self._hears_others = hears_others  # Whether a first try that it hears of may have gone elsewhere.
        self._tokens = _CAPACITY
        self._tickets: OrderedDict[RunKey, Ticket] = OrderedDict()
        self._queue: OrderedDict[RunKey, Ticket] = OrderedDict()
        self._flying: OrderedDict[RunKey, Ticket] = OrderedDict()  # Retries from the queue, oldest first.
        self._alarm: tuple[Ticket, float] | None = None  # The head keeps time for the whole queue.
        self._room = _SLACK  # Below zero, calls come faster than they are served.
        self._clean = 0  # First tries that have succeeded since one timed out.
        self._in_vain = 0  # Calls that have run out of attempts since a retry was answered.
        self._fails_in = 0.0  # How long the latest failure took.
        self._backlogged = True  # Whether the last answered retry was slow, beside a timeout.
        # The last time that a call first timed out, a retry ended, and a retry was answered.
        self._arrived = self._landed = self._answered = -inf

    def is_at_rest(self) -> bool:
        return self._tokens >= _CAPACITY and not self._tickets

    def has_calls(self) -> bool:
        self._drop_stranded()
        return bool(self._tickets)

    def take_token(self) -> bool:
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def admit(self, run: RunKey, due: float, now: float) -> bool:
        """Whether a retry may start at `due` without queueing."""
        ticket = self._tickets.get(run)
        if ticket is None:
            self._drop_stranded()
            if not self._tickets and now > self._landed + _LINGER:
                # Earlier trouble says nothing of this.
                self._tokens, self._room, self._in_vain = _CAPACITY, _SLACK, 0
            ticket = self._tickets[run] = Ticket(now)
            self._arrived, self._clean = now, 0
        # A lone call is its own probe, at the pace of its own schedule.
        if self._tokens < 1 and len(self._tickets) > 1:
            return False
        self._earn(-1)
        ticket.started = due
        return True

    def hear(self, run: RunKey, outcome: Outcome, now: float) -> None:
        answered = outcome is Outcome.SUCCESS or outcome is Outcome.ANSWER
        ticket = self._tickets.get(run)
        if ticket is None:
            if not answered:
                return
            self._clean += 1
            if not self._hears_others:
                self._in_vain = 0
            # A service without a backlog is not buried in stale work, so the queue may offer it more.
            has_room = not self._backlogged or self._fails_in < _PROMPT
            self._earn(_FOR_FIRST_TRY_WITH_ROOM if self._queue and has_room else _FOR_FIRST_TRY)
        else:
            if ticket.started is not None:
                if answered:
                    self._reward(now - ticket.started, now)
                elif outcome is Outcome.FAILURE:
                    self._earn(1)  # An ordinary failure says nothing of load.
                self._land(run, ticket, now)
            if outcome is not Outcome.FAILURE and outcome is not Outcome.OVERLOAD:
                del self._tickets[run]
                self._queue.pop(run, None)
                self._in_vain += outcome is Outcome.EXHAUSTED and now >= self._answered + LONGEST_HOLD
                if outcome is not Outcome.ABANDONED:
                    self._room = min(self._room + 1, _SLACK)
        self._advance(now)

    def join(self, run: RunKey, retry: Retry, now: float) -> Ticket:
        """Queue a retry that `admit` turned down."""
        ticket = self._queue[run] = self._tickets[run]
        ticket.admission, ticket.queued, self._fails_in = Admission.LATER, now, retry.took
        if ticket.signal:  # It has queued before, and keeps the times that it was given then.
            ticket.returns += 1
            self._queue.move_to_end(run, last=ticket.returns > _RETURNS_TO_HEAD)
            return ticket
        ends = min(retry.ends(), retry.deadline)
        ticket.quiet = max(0.0, ends - now) / 2
        if retry.deadline < inf:
            ticket.last_chance = retry.deadline - ticket.quiet / 2
        ticket.ends = min(ends, ticket.last_chance)
        head = next(iter(self._queue.values()))
        # A call that began before the head failed is of the head's batch, however late it fails.
        if now >= head.ends and ticket.failed - retry.took >= head.failed:
            self._lose_room()
        return ticket

    def review(self, run: RunKey, ticket: Ticket, signal: Signal, now: float) -> float:
        """Bring a queued call's admission up to date. It asks again at the time returned, or on `signal`."""
        if ticket.admission is Admission.LATER:
            self._settle(run, ticket, now)
        self._advance(now)
        ticket.signal = weakref.ref(signal)
        # The head settles overdue calls in turn. Each still looks, ever more rarely, in case the
        # head has a longer schedule or its event loop has stopped.
        again = ticket.ends if now < ticket.ends else now + (now - ticket.ends) + _LINGER
        if self._alarm and self._alarm[0] is ticket:
            again = min(again, self._alarm[1])
        return min(again, ticket.last_chance, self._patience_ends(ticket))

    def _reward(self, latency: float, now: float) -> None:
        """Pay for an answered retry, and learn from its latency whether the service has a backlog."""
        timeout, self._in_vain = self._fails_in, 0
        self._answered, self._backlogged = now, timeout >= _PROMPT and latency >= timeout * _BACKLOG_SHARE
        in_recovery = self._clean >= _RECOVERY_TRIES and now < self._arrived + _RECOVERY_TIMEOUTS * timeout
        if self._backlogged and latency <= timeout and in_recovery:
            self._earn(_FOR_RETRY_IN_RECOVERY)
        elif not self._backlogged and timeout >= _PROMPT:
            self._earn(_FOR_QUICK_RETRY)
        else:
            self._earn(_FOR_RETRY)

    def _earn(self, tokens: float) -> None:
        self._tokens = max(_DEEPEST_DEBT, min(self._tokens + tokens, _CAPACITY + len(self._tickets)))

    def _land(self, run: RunKey, ticket: Ticket, now: float) -> None:
        ticket.started, self._landed = None, now
        self._flying.pop(run, None)

    def _drop_stranded(self) -> None:
        while self._tickets and (run := next(iter(self._tickets))).is_stranded():
            for table in (self._tickets, self._queue, self._flying):
                table.pop(run, None)

    def _lose_room(self) -> None:
        self._room = max(self._room - 1, -_SLACK)

    def _advance(self, now: float) -> None:
        """Do all that is due, and have the head wake when more will be."""
        self._drop_stranded()
        while self._queue:
            run, head = next(iter(self._queue.items()))
            if self._settle(run, head, now):
                continue
            due = now if self._tokens >= 1 else self._landed + _SHORTEST_PAUSE * 2 ** (1 - self._tokens)
            if self._tokens < 1 and self._flying:
                oldest, flight = next(iter(self._flying.items()))
                assert flight.started is not None
                due = flight.started + _OUTLASTS * self._fails_in + _PROMPT
                if now >= due:
                    # A retry that far outlasts a failure was let in, though it may run for hours.
                    self._reward(now - flight.started, now)
                    self._land(oldest, flight, now)
                    continue
            if now < due:
                self._set_alarm(head, min(due, self._waits_until(head), self._patience_ends(head)))
                return
            self._earn(-1)
            head.started, self._flying[run] = now, head
            self._dismiss(run, Admission.YES)
        self._alarm = None

    def _set_alarm(self, head: Ticket, at: float) -> None:
        if self._alarm is None or self._alarm[0] is not head or at < self._alarm[1]:
            head.wake()
        self._alarm = head, at

    def _settle(self, run: RunKey, ticket: Ticket, now: float) -> bool:
        """End a wait that has gone on long enough, and say whether this one had."""
        is_over = now >= self._waits_until(ticket)
        if not is_over and now < self._patience_ends(ticket):
            return False
        is_batch = self._room >= 0 and self._in_vain < _IN_VAIN and now >= self._arrived + ticket.quiet
        if not is_over or is_batch:
            # Pacing has not served this batch. It cannot feed a storm, so it gets its attempts after all.
            ticket.started = now
            self._dismiss(run, Admission.YES)
        elif self._room >= 0 and self._in_vain >= _IN_VAIN:
            ticket.started = now
            self._dismiss(run, Admission.LAST)
        else:
            self._lose_room()
            self._dismiss(run, Admission.NO)
        return True

    def _waits_until(self, ticket: Ticket) -> float:
        """When a queued call stops waiting.

        If the queue is growing, or retries have been in vain, that is when its own schedule would have ended.
        Otherwise it waits on while retries are being answered or new failures arrive, but never past
        `last_chance`.
        """
        if self._room < 0 or self._in_vain >= _IN_VAIN:
            return ticket.ends
        until = max(ticket.ends, self._answered + _LINGER, self._arrived + ticket.quiet)
        return min(until, ticket.last_chance)

    def _patience_ends(self, ticket: Ticket) -> float:
        return max(ticket.queued, self._answered) + LONGEST_HOLD

    def _dismiss(self, run: RunKey, admission: Admission) -> None:
        ticket = self._queue.pop(run)
        ticket.admission = admission
        ticket.wake()
