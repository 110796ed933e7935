"""A once-only call in gRPC's terms: its metadata, its trailers and its error."""

from functools import partial
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata

from anew.errors.trailer import PUSHBACK_KEY
from anew.grpc.once.protocol import OutcomeUnknownError, fields_of
from anew.once.answers import ANOTHER_REQUEST
from anew.once.call import KeyedCall, Next
from anew.once.keys import BAD_KEY, KEY, STORE, TIME, VERDICT, is_key
from anew.once.ledger import Ledger
from anew.once.record import Verdict
from anew.retry.safety import effects

# gRPC itself gives these codes to calls whose handler has run. Any other is somebody's answer.
_AMBIGUOUS = (
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.CANCELLED,
    StatusCode.UNKNOWN,
    StatusCode.INTERNAL,
    StatusCode.RESOURCE_EXHAUSTED,
)


class OnceCall:
    """One call, whose attempts follow each other: `headers()`, and then `succeeded()` or `failed()`."""

    def __init__(self, ledger: Ledger, metadata: Any, request: Any = None) -> None:
        given = [(name.lower(), value) for name, value in metadata or ()]
        key = dict(given).get(KEY)
        # gRPC itself would fail such a header, in a way that does not show that nothing was sent.
        if key is not None and not is_key(key):
            raise AioRpcError(StatusCode.INVALID_ARGUMENT, Metadata(), Metadata(), BAD_KEY, "")
        self._call = call = KeyedCall(ledger, key)
        self._metadata = [item for item in given if item[0] not in (STORE, TIME)]
        if key is None:
            self._metadata.append((KEY, call.key))
        elif earlier := effects.recall(ledger.method, call, partial(_gist, request)):
            call.continue_from(earlier)

    @property
    def bars_repeat(self) -> bool:
        return self._call.bars_repeat

    def headers(self) -> tuple[tuple[str, Any], ...]:
        """All the metadata of the next attempt, which counts as sent from here on."""
        return *self._metadata, *self._call.stamp()

    def succeeded(self, trailers: Any) -> None:
        self._call.succeeded(fields_of(trailers))

    def failed(self, error: BaseException, sent: bool = True) -> Next:
        """`sent` is false only if the attempt certainly never left this process."""
        if not (sent and isinstance(error, AioRpcError)):
            return self._call.failed(None if sent else Verdict.REFUSED, {}, is_an_answer=False)
        trailers = fields_of(error.trailing_metadata())
        verdict = trailers.get(VERDICT)
        if verdict == Verdict.DONE and trailers.get(PUSHBACK_KEY) != "-1":
            # A recorded error has that pushback. This was a success, until something failed it.
            verdict = None
        is_an_answer = (
            error.code() not in _AMBIGUOUS
            if verdict is None
            else error.details() == ANOTHER_REQUEST.result.details
        )
        return self._call.failed(verdict, trailers, is_an_answer=is_an_answer)

    def final(self, error: BaseException) -> BaseException:
        """What the caller gets for the error that ends the call."""
        if (
            not isinstance(error, AioRpcError)
            or isinstance(error, OutcomeUnknownError)
            or not self._call.give_up()
        ):
            return error
        unknown = OutcomeUnknownError(
            self._call.key, error.code(), error.details() or "", error.trailing_metadata()
        )
        unknown.__cause__ = error
        return unknown


def _gist(request: Any) -> int:
    """All request streams look alike here, since they have yet to be read."""
    return hash(request if isinstance(request, bytes) else repr(request))
