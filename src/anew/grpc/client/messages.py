"""Keeping a request as it was when the caller gave it."""

import copy
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Serializer = Callable[[Any], bytes]


@dataclass(frozen=True, slots=True)
class Freezer:
    freeze: Callable[[Any], Any]
    size: Callable[[Any], int]
    # Whether grpcio gets bytes straight from us. If not, interceptors are in between.
    direct: bool


def as_bytes(serializer: Serializer | None) -> Freezer:
    """Serialize once, and send those bytes in every attempt."""
    return Freezer(serializer or _require_bytes, len, direct=True)


def as_copies(serializer: Serializer | None = None) -> Freezer:
    """Copy each message, because interceptors expect messages and not bytes."""
    return Freezer(_copy, (lambda message: len(serializer(message))) if serializer else _size, direct=False)


def is_proto_plus(serializer: Serializer | None) -> bool:
    return type(getattr(serializer, "__self__", None)).__module__ == "proto.message"


def blank_like(request: Any) -> Any:
    """An empty request that the same serializer takes. Of a kind that may have none, the request itself."""
    has_one = type(request) is bytes or hasattr(request, "SerializeToString") or hasattr(type(request), "pb")
    return type(request)() if has_one else request


def _require_bytes(request: object) -> bytes:
    if not isinstance(request, bytes):
        raise TypeError(f"a method without a request_serializer takes bytes, not {type(request).__name__}")
    return request


def _copy(message: Any) -> Any:
    return message if type(message) is bytes else copy.deepcopy(message)


def _size(message: Any) -> int:
    if isinstance(message, bytes | str):
        return len(message)
    if hasattr(message, "ByteSize"):
        return int(message.ByteSize())
    try:
        return len(pickle.dumps(message))
    except Exception:
        return sys.maxsize  # Of unknown size, so the call commits.
