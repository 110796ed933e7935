"""What an attempt asks of a server, and what it is told."""

import time
from math import inf
from typing import NamedTuple

from anew.errors.retryable import RetryableError
from anew.once.keys import KEEP, STORE, TIME, VERDICT
from anew.once.record import Code, Result, Verdict
from anew.retry.safety.effects import is_attached
from anew.retry.scope import Scope


class NotAppliedError(RetryableError):
    """A once-only handler's promise that it has had no effect. Its key is freed, and the client retries."""

    __module__ = "anew.grpc"


def frees_key(error: NotAppliedError, scope: Scope) -> bool:
    """The promise does not hold if the handler, in `scope`, may have made a call with an effect."""
    return not (scope.has_sent_once() or is_attached(error, -inf))


class KeyedAttempt(NamedTuple):
    name: str  # Stands for the method, the caller and the key.
    digest: bytes  # Of what the request means, which can depend on the schema that a server has.
    exact: bytes  # Of its very bytes.
    store: str | None  # The store that holds the record, if an earlier attempt ran.
    began: float  # No attempt of this call is older.
    is_random: bool  # anew has made the key, so no later call is expected to bring it.


class Answer(NamedTuple):
    result: Result
    store: str | None = None
    bug: BaseException | None = None  # Given only to the attempt that started the handler.
    keep: float | None = None  # Given when the client has to learn of the store.

    def fields(self) -> list[tuple[str, str]]:
        """What a reply tells the client."""
        verdict = self.result.verdict
        fields = [(VERDICT, str(verdict))] if verdict else []
        if self.store is not None:
            fields += (STORE, self.store), (TIME, str(int(time.time() * 1000)))
        if self.keep is not None:
            fields.append((KEEP, f"{self.keep:.0f}"))
        return fields


def refusal(code: int, details: str) -> Answer:
    return Answer(Result(b"", Verdict.REFUSED, code, details))


def greeting(store: str, keep: float | None = None) -> Answer:
    """The answer to a first contact."""
    return Answer(Result(b"", Verdict.REFUSED, Code.OK), store, keep=keep)


def stale(store: str, details: str, keep: float | None = None) -> Answer:
    return Answer(Result(b"", Verdict.STALE, Code.UNAVAILABLE, details), store, keep=keep)


def unknown(store: str | None, details: str, digest: bytes = b"") -> Answer:
    return Answer(Result(digest, Verdict.UNKNOWN, Code.UNKNOWN, details), store)


def in_doubt(details: str) -> Answer:
    """The server cannot tell yet, so it answers as a lost connection would, and the client asks again."""
    return Answer(Result(b"", Verdict.NONE, Code.UNAVAILABLE, details))


ANOTHER_REQUEST = refusal(Code.INVALID_ARGUMENT, "this idempotency key was used for another request")
TRY_AGAIN = refusal(Code.UNAVAILABLE, "temporarily unavailable")
