"""The errors that have a `Status`: those of gRPC, absl, TensorFlow, JAX and google-api-core."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc
from grpc import StatusCode

from anew.errors.status import CODES_BY_NUMBER, Status
from anew.errors.trailer import read_payloads

StatusReader = Callable[[Any], Status | None]


def read_grpc(error: Any) -> Status:
    return Status(_code(error.code()), _text(error.details()), read_payloads(error.trailing_metadata() or ()))


def read_absl(error: Any) -> Status | None:
    """absl errors have no common class: anything with `status.code_int()` is one."""
    status: Any = getattr(error, "status", None)
    if not hasattr(status, "code_int"):
        return None
    message, payloads = "", {}
    with suppress(AttributeError):
        message = _text(status.message_bytes() if hasattr(status, "message_bytes") else status.message())
    with suppress(AttributeError):
        payloads = {_text(url): value for url, value in status.AllPayloads()}
    return Status(_code(status.code_int()), message, payloads)


def _read_tensorflow(error: Any) -> Status:
    payloads = {
        _text(url): value.encode() if isinstance(value, str) else value
        for url, value in error.experimental_payloads.items()
    }
    return Status(_code(error.error_code), _text(error.message), payloads)


_JAX_PAYLOAD = re.compile(r""" \[([^\s=\[]+)='((?:[ -&(-\[\]-~]|\\[nrt'"\\]|\\x[0-9a-f]{2})*+)'\]""")


def _read_jax(error: Any) -> Status | None:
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


def read_api_core(error: Any) -> Status | None:
    if isinstance(error.response, grpc.RpcError):
        return read_grpc(error.response)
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


READERS: dict[str, StatusReader] = {
    "anew.Status": lambda status: status,
    "anew.StatusError": lambda error: error.status,
    "grpc.RpcError": read_grpc,
    "google.GoogleAPICallError": read_api_core,
    "tensorflow.OpError": _read_tensorflow,
    "jax.JaxRuntimeError": _read_jax,
    "jaxlib.JaxRuntimeError": _read_jax,
    "jaxlib.XlaRuntimeError": _read_jax,
}
