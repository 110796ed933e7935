"""The errors that have a `Status`: those of gRPC, absl, TensorFlow, JAX and google-api-core."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import grpc
from grpc import StatusCode

from anew.errors.messages import load_messages
from anew.errors.readers.table import Reader
from anew.errors.reading import NOTHING, Reading
from anew.errors.retryable import COORDINATION_ERROR_PAYLOAD_KEY, RETRYABLE_CODES, RetryableError
from anew.errors.status import CODES_BY_NUMBER, Status, payload_key, payload_of
from anew.errors.trailer import PUSHBACK_KEY, read_payloads

StatusGetter = Callable[[Any], Status | None]

_RETRY_INFO_KEY = "type.googleapis.com/google.rpc.RetryInfo"
_REFUSED = Reading(refused=True)
_BY_CODE = {
    name: Reading(
        name == "UNAVAILABLE",
        name,
        retryable=name in RETRYABLE_CODES,
        timed_out=name == "DEADLINE_EXCEEDED",
        throttled=name == "RESOURCE_EXHAUSTED",
    )
    for name in StatusCode.__members__
}


@cache
def readers(name: str) -> tuple[StatusGetter, Reader]:
    """The function of that name in this file, and a reader that uses it."""
    return globals()[name], partial(_read, globals()[name])


def _read(get_status: StatusGetter, error: Any) -> Reading:
    if get_status is of_grpc:
        trailers = _trailers(error)
        if not trailers and not isinstance(error, RetryableError):  # The usual RPC error needs no Status.
            return _BY_CODE[_code(error.code())._name_]
    else:
        is_rpc = get_status is of_api_core and isinstance(error.response, grpc.RpcError)
        trailers = _trailers(error.response) if is_rpc else ()
    status = get_status(error)
    reading = NOTHING if status is None else _BY_CODE[status.code._name_]
    if status and payload_key(status, COORDINATION_ERROR_PAYLOAD_KEY):
        reading = replace(reading, transient=False, retryable=False)
    elif isinstance(error, RetryableError):
        reading = replace(reading, transient=reading.code != "FAILED_PRECONDITION", retryable=True)
    if status is None:
        return reading
    retry_info = payload_of(status, _RETRY_INFO_KEY, _retry_info) or NOTHING
    return reading.with_hints_of(_pushback(trailers)).with_hints_of(retry_info)


def _pushback(trailers: Any) -> Reading:
    values = [value for key, value in trailers if key == PUSHBACK_KEY]
    if not values:
        return NOTHING
    # gRFC A6: a negative or unreadable value means "do not retry".
    readable = len(values) == 1 and re.fullmatch(r"\s*\+?[0-9]{1,19}\s*", str(values[0]))
    return Reading(delay=int(values[0]) / 1000, restarts_schedule=True) if readable else _REFUSED


def _retry_info(data: bytes) -> Reading:
    info = load_messages().RetryInfo.FromString(data)
    if not info.HasField("retry_delay"):
        return NOTHING
    delay: float = info.retry_delay.seconds + info.retry_delay.nanos / 1e9
    return Reading(delay=delay) if delay >= 0 else _REFUSED


def of_status(status: Status) -> Status:
    return status


def of_status_error(error: Any) -> Any:
    return error.status


def of_grpc(error: Any) -> Status:
    """`RpcError` has no methods of its own, and a subclass that a test makes may have only `code()`."""
    details = error.details() if hasattr(error, "details") else ""
    return Status(_code(error.code()), _text(details), read_payloads(_trailers(error)))


def _trailers(rpc: Any) -> Any:
    return (hasattr(rpc, "trailing_metadata") and rpc.trailing_metadata()) or ()


def of_absl(error: Any) -> Status:
    status = error.status
    message, payloads = "", {}
    with suppress(AttributeError):
        message = _text(status.message_bytes() if hasattr(status, "message_bytes") else status.message())
    with suppress(AttributeError):
        payloads = {_text(url): value for url, value in status.AllPayloads()}
    return Status(_code(status.code_int()), message, payloads)


def of_tensorflow(error: Any) -> Status:
    payloads = {
        _text(url): value.encode() if isinstance(value, str) else value
        for url, value in error.experimental_payloads.items()
    }
    return Status(_code(error.error_code), _text(error.message), payloads)


_JAX_PAYLOAD = re.compile(r""" \[([^\s=\[]+)='((?:[ -&(-\[\]-~]|\\[nrt'"\\]|\\x[0-9a-f]{2})*+)'\]""")


def of_jax(error: Any) -> Status | None:
    """JAX keeps a status as text: `CODE: message [url='C-escaped payload']`."""
    name, _, text = str(error).partition(": ")
    if name not in StatusCode.__members__:
        return Status(_code(int(error.error_code)), str(error))
    payloads, end = {}, len(text)
    for match in reversed(list(_JAX_PAYLOAD.finditer(text))):
        if match.end() != end:
            break
        payloads[match[1]] = match[2].encode().decode("unicode_escape").encode("latin-1")
        end = match.start()
    return Status(StatusCode[name], text[:end], payloads)


def of_api_core(error: Any) -> Status | None:
    if isinstance(error.response, grpc.RpcError):
        return of_grpc(error.response)
    if error.grpc_status_code is None:
        return None
    from google.protobuf import any_pb2, json_format

    payloads = {}
    for detail in error.details:  # Messages, or their JSON form when the transport is REST.
        packed = any_pb2.Any()
        with suppress(AttributeError, json_format.ParseError):
            if isinstance(detail, dict):
                json_format.ParseDict(detail, packed)
            else:
                packed.Pack(detail)
            payloads[packed.type_url] = packed.value
    return Status(error.grpc_status_code, _text(error.message), payloads)


def _code(code: Any) -> StatusCode:
    return code if isinstance(code, StatusCode) else CODES_BY_NUMBER.get(code, StatusCode.UNKNOWN)


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
