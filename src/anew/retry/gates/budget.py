"""The default limit on retries: an account for each destination that is in trouble."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from anew.retry.gates.account import Account
from anew.retry.gates.destination import Address
from anew.retry.gates.gate import FAILURE, SUCCESS, YES, Admission, Gate, Outcome, Retry, RunKey, RunView
from anew.retry.reporting.events import Reason
from anew.retry.timing import clock

_MOST_ACCOUNTS = 4096  # Past that the oldest is forgotten, and its destination starts afresh.
_IDLE = 10.0  # So is an account at which no call has failed for so many seconds.

_EXHAUSTED = Outcome.EXHAUSTED


class _Destination(NamedTuple):
    place: Hashable  # What the arguments show. None if they show nothing, or something else than the error.
    address: Address | None  # What the error names.


class _Place:
    """The accounts that a call to this place may have reached. A first try that succeeds names none."""

    __slots__ = ("accounts", "answers")

    def __init__(self) -> None:
        self.accounts: OrderedDict[_Destination, Account] = OrderedDict()
        self.answers = 0


class Budget(Gate):
    """Stops retry storms, and lets blips through.

    Ordinary failures are retried in full until that has proved futile. Retries of timeouts and
    throttling, and hedges, are rationed from the start.
    """

    __module__ = "anew"
    __slots__ = ("_accounts", "_destinations", "_lock", "_places", "_rescued", "listening")
    reason = Reason.BUDGET

    def __init__(self) -> None:
        self.listening = False  # False while it has no account, when a success would change nothing.
        # Reentrant, since the cycle collector can end a forgotten call in the midst of any method.
        self._lock = threading.RLock()
        self._accounts: OrderedDict[_Destination, Account] = OrderedDict()  # The least recently used first.
        self._rescued = -inf  # When a retry last succeeded, at any destination.
        self._places: dict[Hashable, _Place] = {}
        self._destinations: WeakKeyDictionary[RunKey, _Destination] | None = None

    def __reduce__(self) -> tuple[type["Budget"], tuple[()]]:
        return type(self), ()

    def hear(self, run: RunView, outcome: Outcome) -> None:
        if outcome is SUCCESS and run.attempts > 1:
            self._rescued = clock.now()
        if not self.listening and outcome is not _EXHAUSTED:
            return
        with self._lock:
            now = clock.now()
            if outcome is FAILURE or outcome is Outcome.OVERLOAD:
                self._tell(self._follow(run, now), run, outcome, now)
            elif outcome is _EXHAUSTED:
                account = self._open(self._destination_of(run), now)
                if account.futility.is_at_rest() and now < self._rescued + _IDLE:
                    account.futility.expect_streaks()
                account.hear(run, outcome, now)
            else:
                destination = self._destination_of(run)
                is_answer = outcome is SUCCESS or outcome is Outcome.ANSWER
                if is_answer and destination.address is None and run.attempts <= 1:
                    for place in {destination.place, None}:
                        self._share(place, run, outcome, now)
                else:
                    self._tell(destination, run, outcome, now)
            self._forget_old(now)

    def admit(self, run: RunView, after: Outcome, due: float) -> Admission:
        if after is FAILURE and not self.listening:
            return YES
        with self._lock:
            now, destination = clock.now(), self._destination_of(run)
            if after is FAILURE and destination not in self._accounts:
                return YES
            if after is not Outcome.SLOW:
                self._remember(run, destination)
            return self._open(destination, now).admit(run, after, due, now)

    async def wait(self, run: RunView, retry: Retry) -> Admission:
        with self._lock:
            now = clock.now()
            account = self._open(self._destination_of(run), now)
            if retry.after is FAILURE:
                if account.futility.allows(run.key, run.attempts, now):
                    return YES
                account.note_held(run, "retrying has been futile", now)
                return Admission.SKIP
            ticket = account.rationing.join(run.key, retry, now)
        while True:
            now, signal = clock.now(), run.runtime.signal()
            with self._lock:
                again = account.rationing.review(run.key, ticket, signal, now)
                if ticket.admission is not Admission.LATER:
                    return ticket.admission
                account.note_held(run, "attempts time out or are throttled", now)
            await signal.wait(max(again - now, 0.001))

    def _destination_of(self, run: RunView) -> _Destination:
        """That of the run's latest failure."""
        known = self._destinations.get(run.key) if self._destinations else None
        return known or _locate(run)

    def _remember(self, run: RunView, destination: _Destination) -> None:
        if self._destinations is None:
            self._destinations = WeakKeyDictionary()
        self._destinations[run.key] = destination

    def _follow(self, run: RunView, now: float) -> _Destination:
        """A run has failed. If that was somewhere else than last time, it leaves its old account."""
        old, new = self._destinations.get(run.key) if self._destinations else None, _locate(run)
        if old and old.address and new.address and old != new and old.address.origin == new.address.origin:
            # A credential that changes between attempts is a signature, and tells no tenants apart.
            new = new._replace(address=Address(new.address.origin, 0))
        if old is not None and old != new:
            self._tell(old, run, Outcome.ABANDONED, now)
        self._remember(run, new)
        return new

    def _open(self, destination: _Destination, now: float) -> Account:
        place = self._places.get(destination.place) or self._places.setdefault(destination.place, _Place())
        account = self._accounts.get(destination)
        if account is None:
            account = Account(hears_others=destination.address is not None)
            self._accounts[destination] = place.accounts[destination] = account
        elif account.answers_seen != place.answers:
            account.futility.answered()  # It may have been this account's, so nothing is proved.
        account.used, account.answers_seen, self.listening = now, place.answers, True
        self._accounts.move_to_end(destination)
        return account

    def _tell(self, destination: _Destination, run: RunView, outcome: Outcome, now: float) -> None:
        if account := self._accounts.get(destination):
            account.hear(run, outcome, now)
            if account.is_at_rest():
                self._close(destination)

    def _share(self, key: Hashable, run: RunView, outcome: Outcome, now: float) -> None:
        """A place's accounts take turns at its answers, so an answer costs the same however many they are."""
        if place := self._places.get(key):
            destination, account = next(iter(place.accounts.items()))
            place.accounts.move_to_end(destination)
            account.answers_seen = place.answers = place.answers + 1
            self._tell(destination, run, outcome, now)

    def _forget_old(self, now: float) -> None:
        for _ in range(2):  # Faster than they are made.
            if not self._accounts:
                return
            destination, account = next(iter(self._accounts.items()))
            if now < account.used + _IDLE and len(self._accounts) <= _MOST_ACCOUNTS:
                return
            if account.rationing.has_calls():
                self._open(destination, now)
            else:
                self._close(destination)
                account.end_limit()

    def _close(self, destination: _Destination) -> None:
        if self._accounts.pop(destination, None) is not None:
            accounts = self._places[destination.place].accounts
            del accounts[destination]
            if not accounts:
                del self._places[destination.place]
            self.listening = bool(self._accounts)


def _locate(run: RunView) -> _Destination:
    place, address = run.place(), run.address()
    return _Destination(place if address is None or address.origin == place else None, address)
