"""A status, and the exception that carries one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from grpc import StatusCode

T = TypeVar("T")

CODES_BY_NUMBER: Mapping[int, StatusCode] = {code.value[0]: code for code in StatusCode}

_SPELLINGS: Mapping[str, StatusCode] = {
    **{str(number): code for number, code in CODES_BY_NUMBER.items()},
    **{code.name.replace("_", ""): code for code in StatusCode},
    "CANCELED": StatusCode.CANCELLED,
}


def parse_code(value: object) -> StatusCode:
    """Read a `grpc.StatusCode`, its number, or its name in any case."""
    if isinstance(value, StatusCode):
        return value
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise TypeError(f"{value!r} is not a status code; give a grpc.StatusCode, its number or its name")
    text = str(int(value)) if isinstance(value, int) else value.upper()
    code = _SPELLINGS.get(re.sub(r"^(GRPC\.)?STATUSCODE\.|[\s_-]+(?=[A-Z])", "", text.strip()))
    if code is None:
        names = ", ".join(code.name for code in StatusCode)
        raise ValueError(f"{value!r} is not a status code; use a number from 0 to 16 or one of {names}")
    return code


@dataclass(frozen=True, init=False)
class Status:
    """A code, a message, and payloads keyed by type URL."""

    __module__ = "anew"

    code: StatusCode
    message: str
    payloads: Mapping[str, bytes] = field(hash=False)

    def __init__(
        self, code: StatusCode | int | str, message: str = "", payloads: Mapping[str, bytes] = {}
    ) -> None:
        if not isinstance(message, str):
            raise TypeError(f"message must be text, not {type(message).__name__}")
        payloads = dict(payloads)
        for url, value in payloads.items():
            if not (isinstance(url, str) and isinstance(value, bytes)):
                raise TypeError(f"payloads must map type URLs (str) to bytes; {url!r} does not")
        vars(self).update(code=parse_code(code), message=message, payloads=payloads)


def payload_key(status: Status, url: str) -> str | None:
    """The URL under which `status` has a payload of the type `url`. Only the last segment names the type."""
    if url in status.payloads:
        return url
    name = url.rpartition("/")[2]
    for key in status.payloads:
        if key.rpartition("/")[2] == name:
            return key
    return None


def payload_of(status: Status | None, url: str, decode: Callable[[bytes], T]) -> T | None:
    """One decoded payload; `None` if it is absent or damaged."""
    if status is None or (key := payload_key(status, url)) is None:
        return None
    try:
        return decode(status.payloads[key])
    except Exception:
        return None


def reduce_without_init(error: BaseException) -> tuple[object, ...]:
    """A `__reduce__` that skips `__init__`, so that any subclass pickles and copies."""
    return Exception.__new__, (type(error),), {**vars(error), "args": error.args}


class StatusError(Exception):
    """An error with a `Status`, which `server_interceptor()` sends to the client whole."""

    __module__ = "anew"

    def __init__(self, status: Status) -> None:
        if not isinstance(status, Status):
            raise TypeError(f"StatusError takes a Status(code, message), not {type(status).__name__}")
        if status.code is StatusCode.OK:
            raise ValueError("an OK status is not an error; give StatusError another code")
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        return f"{self.status.code.name}: {self.status.message}".removesuffix(": ")

    __reduce__ = reduce_without_init
