"""Where a call goes, as far as its arguments and its error show."""

import re
import weakref
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

_LONGEST_URL = 2048  # Only the start of an argument is looked at.
_ORIGIN = re.compile(
    r"\s*([a-z][a-z0-9+.-]{0,30})://([^/?#]*@)?(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?(?:([/?#].*)|\s*$)",
    re.IGNORECASE | re.DOTALL,
)
_CLIENTS = ("httpx", "httpx2", "requests", "urllib")
_DEFAULT_PORTS = {"http": ":80", "https": ":443", "ws": ":80", "wss": ":443"}

_SECRET_HEADER = re.compile(r"auth|(?<!idempotency-)key|token", re.IGNORECASE)
_SECRET_PARAMETER = re.compile(r"[?&](?:api[_-]?key|key|(?:access_)?token)=([^&#]*)", re.IGNORECASE)
# The parts of a signed `Authorization` header that change with each request.
_PER_REQUEST = re.compile(
    r"\b(?:\w*(?:signature|nonce|timestamp)|signedheaders|response|uri|nc)=[^,]*", re.IGNORECASE
)


class Address(NamedTuple):
    origin: str
    credential: int  # Only a hash, with this process's salt.


def origin_of(url: str) -> str | None:
    """The scheme, the host and the port, which hold no secret."""
    if not (match := _ORIGIN.match(url, 0, _LONGEST_URL)):
        return None
    scheme, user, host, port, rest = match.groups("")
    scheme, host = scheme.lower(), host.lower()
    # A password may have a stray `/`, `?`, `#` or `@`. No part of it must then pass for a host or a port.
    if "@" in rest and (user or (port and not (scheme in _DEFAULT_PORTS and re.match(r"/[^@]*\?", rest)))):
        return None
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


def url_of(request: Any) -> str:
    """That of any client's request; empty if it has none."""
    try:
        return str(getattr(request, "url", None) or getattr(request, "full_url", ""))
    except Exception:
        return ""


def address_of(request: Any) -> Address | None:
    url = url_of(request)
    if (origin := origin_of(url)) is None:
        return None
    try:
        headers = getattr(request.headers, "raw", None) or request.headers.items()  # httpx's is much faster.
        secrets = [_PER_REQUEST.sub("", _text(value)) for name, value in headers if _is_secret(name)]
        return Address(origin, hash((*secrets, *_SECRET_PARAMETER.findall(url))))
    except Exception:
        return Address(origin, 0)


@lru_cache(maxsize=256)
def _is_secret(name: str | bytes) -> bool:
    return _SECRET_HEADER.search(_text(name)) is not None


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def origin_among(arguments: Iterable[object]) -> str | None:
    for value in arguments:
        if type(value) in (int, bytes, dict, list):
            continue
        if origin := origin_of(value if isinstance(value, str) else _url_in(value)):
            return origin
    return None


def _url_in(value: object) -> str:
    """That of a URL object of httpx, yarl or pydantic, or of a client's request."""
    kind = type(value)
    if kind.__name__.endswith("Request") and kind.__module__.partition(".")[0] in _CLIENTS:
        return url_of(value)
    try:
        return str(value) if kind.__name__.lower().endswith("url") else ""
    except Exception:
        return ""


class _Instance(weakref.ref[object]):
    """Stands for an object whatever its `__eq__` says, and not for a later one at the same address."""

    __slots__ = ("_id",)

    def __init__(self, instance: object) -> None:
        self._id = id(instance)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return type(other) is _Instance and self._id == other._id and self() is other()


def instance_key(instance: object) -> Hashable:
    try:
        return _Instance(instance)
    except TypeError:  # It has slots, and takes no weak reference.
        return id(instance)
