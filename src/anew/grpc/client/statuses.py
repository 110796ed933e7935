"""Final statuses that no server sent. An `AioRpcError` holds any status here, OK included."""

from typing import TypeVar

from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata

from anew.errors.trailer import PUSHBACK_KEY
from anew.grpc import quirks
from anew.retry.gates.breaker import BreakerOpenError

E = TypeVar("E", bound=BaseException)


class RpcBreakerOpenError(BreakerOpenError, AioRpcError):
    """An open breaker, in the form that callers of a stub already catch."""


def make_status(code: StatusCode, details: str) -> AioRpcError:
    return AioRpcError(code, Metadata(), Metadata(), details, "")


def breaker_status(error: BreakerOpenError) -> AioRpcError:
    refusal = Metadata((PUSHBACK_KEY, "-1"))
    status = RpcBreakerOpenError(StatusCode.UNAVAILABLE, Metadata(), refusal, str(error), "")
    status.retry_after = error.retry_after
    return status


def as_meant(status: AioRpcError) -> AioRpcError:
    """A status that neither the caller nor a handler chose is a fault of the transport."""
    if not (quirks.is_transport_cancel(status) or quirks.is_error_page(status)):
        return status
    details = f"the server or a proxy dropped the call: {status.details()}"
    return AioRpcError(
        StatusCode.UNAVAILABLE, status.initial_metadata(), Metadata(), details, status.debug_error_string()
    )


def copy_to_raise(error: E) -> E:
    """A call raises copies, as grpcio's do. Its own error would hold the frames that hold the call."""
    copy = type(error).__new__(type(error), *error.args)
    vars(copy).update(vars(error))
    if notes := vars(error).get("__notes__"):
        copy.__notes__ = list(notes)
    if error.__cause__ is not None:
        copy.__cause__ = error.__cause__
    return copy
