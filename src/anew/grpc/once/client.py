"""The client's half of the protocol, without I/O: what an attempt carries, and what its end means."""

import os
from enum import Enum, auto
from math import inf
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata

from anew.errors.trailer import PUSHBACK_KEY
from anew.grpc.once.protocol import (
    BAD_KEY,
    KEY,
    STORE,
    TIME,
    VERDICT,
    OutcomeUnknownError,
    is_key,
)
from anew.once.ledger import NO_STORE, Ledger
from anew.once.record import Verdict

# gRPC itself gives these codes to calls whose handler has run. Any other is somebody's answer.
_AMBIGUOUS = (
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.CANCELLED,
    StatusCode.UNKNOWN,
    StatusCode.INTERNAL,
    StatusCode.RESOURCE_EXHAUSTED,
)
_ADOPTIONS = 2  # Replicas that each have their own store would send a call round for ever.


class Next(Enum):
    AGAIN = auto()  # Send another attempt at once. The last one was a handshake, and no failure.
    RETRY = auto()  # Another attempt is safe. The policy decides.
    ANSWERED = auto()  # The error is the handler's recorded outcome.
    STOP = auto()


class OnceCall:
    """One call, whose attempts follow each other: `headers()`, and then `succeeded()` or `failed()`."""

    def __init__(self, ledger: Ledger, metadata: Any) -> None:
        given = [(name.lower(), value) for name, value in metadata or ()]
        key = next((value for name, value in given if name == KEY), None)
        # gRPC itself would fail such a header, in a way that does not show that nothing was sent.
        if key is not None and not is_key(key):
            raise AioRpcError(StatusCode.INVALID_ARGUMENT, Metadata(), Metadata(), BAD_KEY, "")
        self._own = key is not None
        self.key: str = os.urandom(16).hex() if key is None else key
        self._metadata = [item for item in given if item[0] not in (STORE, TIME)]
        if key is None:
            self._metadata.append((KEY, self.key))
        self._ledger = ledger
        self._store, self._began = NO_STORE, ""
        self._doubts = 0  # Attempts that may have run, the one in progress included.
        self._adoptions = 0
        self._answered = False  # Whether the latest attempt's error tells what became of the call.
        self._lost = False  # Whether the latest attempt showed that the key's outcome is out of reach.

    @property
    def bars_repeat(self) -> bool:
        """Whether the effect may be repeated if the code that made this call runs again."""
        return self._doubts > 0 and not (self._own and self._store != NO_STORE)

    def headers(self) -> tuple[tuple[str, Any], ...]:
        """All the metadata of the next attempt, which counts as sent from here on."""
        if not self._doubts:
            self._store, self._began = self._ledger.whereabouts(self.key)[0], self._ledger.server_time()
        self._doubts += 1
        self._answered = self._lost = False
        self._count(1)
        return *self._metadata, (STORE, self._store), (TIME, self._began)

    def succeeded(self, trailers: Any) -> None:
        self._hear(dict(iter(trailers or ())))
        self._reached_record()

    def failed(self, error: BaseException, sent: bool = True) -> Next:
        """`sent` is false only if the attempt certainly never left this process."""
        trailers = dict(iter(error.trailing_metadata() or ())) if isinstance(error, AioRpcError) else {}
        verdict = trailers.get(VERDICT) if sent else Verdict.REFUSED
        if verdict == Verdict.DONE and trailers.get(PUSHBACK_KEY) != "-1":
            # A recorded error has that pushback. This was a success, until something failed it.
            verdict = None
        if STORE in trailers:
            self._hear(trailers)
        if verdict in (Verdict.DONE, Verdict.UNKNOWN):
            self._reached_record()
            self._answered, self._lost = verdict == Verdict.DONE, verdict == Verdict.UNKNOWN
            return Next.ANSWERED if self._answered else Next.STOP
        if verdict in (Verdict.REFUSED, Verdict.STALE):
            self._doubts -= 1
            self._count(-1)
            return Next.RETRY if verdict == Verdict.REFUSED else self._adopt()
        self._count(inf)
        self._answered = self._doubts == 1 and _code(error) not in _AMBIGUOUS
        # Only a server that has named its store is known to recognise a second attempt.
        return Next.STOP if self._store == NO_STORE else Next.RETRY

    def final(self, error: BaseException) -> BaseException:
        """What the caller gets for the error that ends the call."""
        in_doubt = self._lost or (self._doubts and not self._answered)
        if not in_doubt or not isinstance(error, AioRpcError) or isinstance(error, OutcomeUnknownError):
            return error
        self._ledger.count(self.key, self._store, inf)  # The caller may now bring even a random key again.
        unknown = OutcomeUnknownError(
            self.key, error.code(), error.details() or "", error.trailing_metadata()
        )
        unknown.__cause__ = error
        return unknown

    def _hear(self, trailers: dict[str, Any]) -> None:
        self._ledger.hear(trailers.get(STORE, NO_STORE), trailers.get(TIME, ""))

    def _adopt(self) -> Next:
        """Take the server's store and time, unless an earlier attempt of the key may have run."""
        store, others = self._ledger.whereabouts(self.key)
        self._lost = moved = store != self._ledger.store
        if self._doubts or (moved and others == inf):
            return Next.STOP
        self._adoptions += 1
        # Other calls with this key are still out. If they are refused too, a retry can move.
        return Next.RETRY if moved or self._adoptions > _ADOPTIONS else Next.AGAIN

    def _reached_record(self) -> None:
        self._store = self._ledger.store  # A record is replayed even to an attempt that names no store.
        self._count(inf)

    def _count(self, change: float) -> None:
        if self._own:
            self._ledger.count(self.key, self._store, change)


def _code(error: BaseException) -> StatusCode:
    return error.code() if isinstance(error, AioRpcError) else StatusCode.UNKNOWN
