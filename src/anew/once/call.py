"""The client's half of the protocol, without I/O: what an attempt carries, and what its end means."""

from collections.abc import Mapping
from enum import Enum, auto

from anew.once.keys import NO_STORE, STORE, TIME, random_key
from anew.once.ledger import Ledger, Trace
from anew.once.record import Verdict

_ADOPTIONS = 2  # Replicas that each have their own store would send a call round for ever.


class Next(Enum):
    AGAIN = auto()  # Send another attempt at once. The last one only learnt of a new store.
    RETRY = auto()  # Another attempt is safe. The policy decides.
    ANSWERED = auto()  # The reply is the handler's recorded outcome.
    STOP = auto()


class KeyedCall:
    """One call, whose attempts follow each other: `stamp()`, and then one of the methods that end it."""

    _store, _began = NO_STORE, ""
    _is_continued = False  # An earlier run of the code around it has begun this call.
    _doubts = 0  # Its own attempts that may have run, the one in progress included.
    _adoptions = 0
    _is_answered = False  # Whether the latest attempt tells what became of the call.
    _is_lost = False  # Whether the latest attempt showed that the key's outcome is out of reach.

    def __init__(self, ledger: Ledger, key: str | None, path: str = "") -> None:
        """`path` is for a ledger that covers several, at each of which the key has another record."""
        self._ledger, self.is_own = ledger, key is not None
        self.key = random_key() if key is None else key
        self.name = f"{path} {self.key}" if path else self.key
        self._trace = Trace() if key is None else ledger.trace_of(self.name)

    @property
    def may_have_run(self) -> bool:
        """Whether any call has been known to take the key to a handler."""
        return self._trace.may_have_run

    @property
    def bars_repeat(self) -> bool:
        """Whether the effect may be repeated even if the code that made this call brings its key again."""
        return self._doubts > 0 and not (self.is_own and self._store != NO_STORE)

    def continue_from(self, earlier: "KeyedCall") -> None:
        """Expect the store and the time of a call with this key, though that had another client."""
        if not self._trace.may_have_run:
            self._trace = earlier._trace
        self._began, self._is_continued = earlier._began, bool(earlier._began)

    def stamp(self) -> tuple[tuple[str, str], tuple[str, str]]:
        """The fields of the next attempt, besides the key. It counts as sent from here on."""
        ledger, trace = self._ledger, self._trace
        if not self._doubts:
            if trace.store == NO_STORE or not (trace.doubts or trace.is_pinned):
                trace.store = ledger.store
            self._store = trace.store
            if not self._is_continued:
                self._began = ledger.server_time()
        self._doubts += 1
        trace.doubts += 1
        self._is_answered = self._is_lost = False
        self._file(is_open=True)
        return (STORE, self._store), (TIME, self._began)

    def succeeded(self, fields: Mapping[str, str]) -> None:
        """A success without a verdict shows that the server has stopped de-duplicating."""
        self._ledger.hear(fields)
        self._reached_record(is_known=True)

    def failed(self, verdict: str | None, fields: Mapping[str, str], *, is_an_answer: bool) -> Next:
        """`is_an_answer` says that somebody has chosen this error, though it may carry no such verdict.

        With no verdict, that is any error but the kinds that a transport gives after a handler has run.
        With a refusal, it is one that shows that the key's record is that of another request.
        """
        trace = self._trace
        if STORE in fields:
            self._ledger.hear(fields)
        if verdict in (Verdict.DONE, Verdict.UNKNOWN):
            self._reached_record(is_known=verdict == Verdict.DONE)
            return Next.ANSWERED if self._is_answered else Next.STOP
        self._is_answered = is_an_answer and self._doubts == 1
        if verdict in (Verdict.REFUSED, Verdict.STALE):
            self._doubts -= 1
            trace.doubts -= 1
            self._file(is_open=trace.may_have_run)
            return Next.RETRY if verdict == Verdict.REFUSED else self._adopt()
        trace.is_pinned = True
        if self._is_answered:
            trace.doubts -= 1
            self._is_answered = not trace.may_have_run
        self._file(is_open=trace.may_have_run)
        # Only a server that has named its store is known to recognise a second attempt.
        return Next.STOP if self._store == NO_STORE else Next.RETRY

    def give_up(self) -> bool:
        """The call ends in an error. Returns whether its caller must be told that the outcome is unknown."""
        if self._is_answered or not (self._is_lost or self._doubts or self._trace.may_have_run):
            return False
        self._trace.is_pinned = True
        self._ledger.file(self.name, self._trace, is_open=True)  # The caller may now bring even a random key.
        return True

    def _adopt(self) -> Next:
        """Take the server's store and time, unless an earlier attempt of the key may have run."""
        trace = self._trace
        is_bound = trace.store != NO_STORE and (trace.is_pinned or trace.doubts > 0)
        self._is_lost = is_moved = is_bound and trace.store != self._ledger.store
        if self._doubts or self._is_continued or (is_moved and trace.is_pinned):
            return Next.STOP
        self._adoptions += 1
        # Other calls with this key are still out. If they are refused too, a retry can move.
        return Next.RETRY if is_moved or self._adoptions > _ADOPTIONS else Next.AGAIN

    def _reached_record(self, *, is_known: bool) -> None:
        trace = self._trace
        # A record is replayed even to an attempt that names another store.
        self._store = self._ledger.store
        if self._store != NO_STORE:
            trace.store = self._store
        trace.is_pinned = trace.has_run = True
        self._is_answered, self._is_lost = is_known, not is_known
        self._file(is_open=not is_known)

    def _file(self, *, is_open: bool) -> None:
        if self.is_own:
            self._ledger.file(self.name, self._trace, is_open=is_open)
