"""The errors of httpx, aiohttp, requests and urllib, and of the openai and anthropic SDKs."""

from collections.abc import Sequence
from typing import Any

from anew.errors.readers.repeats import may_repeat
from anew.errors.readers.sockets import NEVER_CONNECTED, read_broken_connection, read_os_error
from anew.errors.readers.table import Reader, find
from anew.errors.reading import NOTHING, TIMED_OUT, TRANSIENT, Reading
from anew.errors.retry_after import delay_in

_TURNED_AWAY = (429, 503, 529)  # The server says that it has not run the request.
_CUT_SHORT = (408, 502, 504)


def _answered(error: Any, status: int, headers: Any, request: Any, earlier: Sequence[Any] = ()) -> Reading:
    passing = status in _TURNED_AWAY or status in _CUT_SHORT
    unsafe = passing and not may_repeat(error, request, may_have_run=status in _CUT_SHORT, earlier=earlier)
    timed_out, throttled = status in (408, 504), status in (429, 529)
    delay = None if headers is None else delay_in(headers)
    return Reading(passing, str(int(status)), False, unsafe, timed_out, throttled, delay)


def _unanswered(error: Any, reading: Reading, request: Any = None, *, sent: bool = True) -> Reading:
    if reading.transient and not may_repeat(error, request, may_have_run=sent):
        return Reading(True, reading.code, unsafe=True, timed_out=reading.timed_out)
    return reading


def _read_socket(error: OSError) -> Reading:
    """A plain `OSError`, which may have come through an HTTP client, or urllib's wrapping of one."""
    reason = getattr(error, "reason", None)
    reading = read_os_error(reason if isinstance(reason, OSError) else error)
    return _unanswered(error, reading, sent=reading.code not in NEVER_CONNECTED)


def _read_response(error: Any) -> Reading:
    """httpx, requests and the SDKs have the same names for the parts of a response."""
    response = error.response
    earlier = response.history and [hop.request for hop in response.history]
    return _answered(error, response.status_code, response.headers, error.request, earlier)


def _httpx(*, sent: bool, timed_out: bool) -> Reader:
    def read(error: Any) -> Reading:
        try:
            request = error.request
        except RuntimeError:  # The error was made by hand, without one.
            request = None
        return _unanswered(
            error, TIMED_OUT if timed_out else read_broken_connection(error), request, sent=sent
        )

    return read


_HTTPX = {
    "HTTPStatusError": _read_response,
    "ConnectError": _httpx(sent=False, timed_out=False),
    "ConnectTimeout": _httpx(sent=False, timed_out=True),
    "PoolTimeout": _httpx(sent=False, timed_out=True),
    "TimeoutException": _httpx(sent=True, timed_out=True),
    "NetworkError": _httpx(sent=True, timed_out=False),
    "RemoteProtocolError": _httpx(sent=True, timed_out=False),
}


def _read_sdk_response(error: Any) -> Reading:
    reading = _read_response(error)
    # The SDKs' own retries obey this header. OpenAI answers an account that has no credit left with a 429.
    if (
        error.response.headers.get("x-should-retry") == "false"
        or getattr(error, "code", "") == "insufficient_quota"
    ):
        return Reading(False, reading.code, delay=reading.delay)
    return reading


def _read_sdk_connection(error: Any) -> Reading:
    """The SDKs wrap whatever httpx raised, a bad URL included."""
    cause = error.__cause__
    if cause is None or isinstance(cause, OSError):  # Only httpx's errors tell whether the request was sent.
        own = TIMED_OUT if "Timeout" in type(error).__name__ else TRANSIENT
        return _unanswered(error, read_os_error(cause) if cause else own, error.request)
    reader = find(READERS, type(cause))
    return reader(cause) if reader else NOTHING


def _read_aiohttp_response(error: Any) -> Reading:
    earlier = [hop.request_info for hop in error.history or ()]
    return _answered(error, error.status, error.headers, error.request_info, earlier)


def _read_aiohttp_connection(error: Any) -> Reading:
    """aiohttp's frames show a request only once it is connected, so a refused POST passes."""
    return _unanswered(error, TIMED_OUT if isinstance(error, TimeoutError) else read_broken_connection(error))


def _read_aiohttp_payload(error: Any) -> Reading:
    """A body that was cut off. One that cannot be decompressed raises the same class."""
    return _read_aiohttp_connection(error) if "not completed" in str(error) else NOTHING


def _read_requests_connection(error: Any) -> Reading:
    """requests has one class for failures to connect, to send and to read. urllib3's inside it differ."""
    reason = error.args[0] if error.args else None
    for wrapping in ("reason", "original_error"):  # MaxRetryError's, then ProxyError's.
        reason = getattr(reason, wrapping, reason)
    names = f"{type(error).__name__} {type(reason).__name__}"
    reading = TIMED_OUT if "Timeout" in names else read_broken_connection(error)
    unsent = "ConnectTimeout" in names or "NewConnection" in names or "NameResolution" in names
    return _unanswered(error, reading, error.request, sent=not unsent)


def _read_requests_tunnel(error: Any) -> Reading:
    """TLS or a proxy said no, unless the socket beneath failed."""
    reading = _read_requests_connection(error)
    return reading if reading.code or reading.timed_out else NOTHING


READERS: dict[str, Reader] = {
    "builtins.OSError": _read_socket,
    **{f"{package}.{name}": reader for package in ("httpx", "httpx2") for name, reader in _HTTPX.items()},
    "openai.APIStatusError": _read_sdk_response,
    "openai.APIConnectionError": _read_sdk_connection,
    "anthropic.APIStatusError": _read_sdk_response,
    "anthropic.APIConnectionError": _read_sdk_connection,
    "aiohttp.ClientResponseError": _read_aiohttp_response,
    "aiohttp.ClientConnectionError": _read_aiohttp_connection,
    "aiohttp.ClientPayloadError": _read_aiohttp_payload,
    "aiohttp.ClientSSLError": lambda error: Reading(False, "SSL_ERROR_SSL"),
    "aiohttp.ServerFingerprintMismatch": lambda error: NOTHING,
    "requests.HTTPError": _read_response,
    "requests.Timeout": _read_requests_connection,
    "requests.ConnectionError": _read_requests_connection,
    "requests.ChunkedEncodingError": _read_requests_connection,
    "requests.SSLError": _read_requests_tunnel,
    "requests.ProxyError": _read_requests_tunnel,
    "urllib.HTTPError": lambda error: _answered(error, error.code, error.headers, None),
}
