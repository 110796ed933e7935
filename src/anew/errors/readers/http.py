"""The errors of httpx, aiohttp, requests and urllib, and of openai's, anthropic's and Google's SDKs."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anew.errors.readers.http_requests import doubt_about, has_key, requests_of, requests_on
from anew.errors.readers.sockets import read_broken_connection, read_os_error
from anew.errors.readers.table import Reader, find
from anew.errors.readers.trail import HTTP, Trail, beneath
from anew.errors.reading import NOTHING, THROTTLED, TIMED_OUT, TRANSIENT, Doubt, Reading
from anew.errors.retry_after import delay_in

_TURNED_AWAY = (425, 429, 529)  # The server says that it has not run the request.
# A proxy may send these after the origin has run the request. 520 to 524 are Cloudflare's.
_CUT_SHORT = (408, 502, 503, 504, 520, 521, 522, 523, 524)
_TIMEOUTS, _THROTTLES = (408, 504, 522, 524), (429, 529)

_VETOES = ("x-should-retry", "stripe-should-retry")
GAVE_UP_HEADER = "anew-gave-up"  # The veto beside it is a wrapped client's, and meant for an SDK alone.
_FIELDS = {"retry-after", "retry-after-ms", "idempotent-replayed", GAVE_UP_HEADER, *_VETOES}
_RAW_FIELDS = {name.encode(): name for name in _FIELDS}

# The `type` or `code` of the error event with which an LLM API ends a stream that it has no room for.
_STREAM_OVERLOADS = {"overloaded_error", "rate_limit_error", "rate_limit_exceeded", "server_is_overloaded"}

_APP_TRANSPORTS = ("._transports.asgi", "._transports.wsgi")
_REFUSED_STREAM = 7  # RFC 9113, section 7.


def read_status(status: int, headers: Any, requests: Sequence[Any]) -> Reading:
    """What a response means. `requests` is the one that it answers, after any that were redirected to it."""
    fields, code = _fields(headers), str(int(status))
    request = requests[-1] if requests else None
    vetoes = fields.keys() & _VETOES if fields and GAVE_UP_HEADER not in fields else ()
    if vetoes and any(fields[name].lower() == "false" for name in vetoes):
        return Reading(False, code, status=status, request=request, refused=True)
    delay = delay_in(fields | {"date": headers.get("date")}) if fields else None
    turned_away = status in _TURNED_AWAY or (status == 503 and delay is not None)
    # The key's first attempt is still running, unless this conflict is the reply that it left.
    is_running = status == 409 and request and "idempotent-replayed" not in fields and has_key(request)
    transient = bool(turned_away or status in _CUT_SHORT or is_running)
    doubt = doubt_about(requests, may_have_run=not turned_away) if requests else None
    return Reading(
        transient,
        code,
        False,
        doubt,
        turned_away,
        status,
        request,
        status in _TIMEOUTS,
        status in _THROTTLES,
        delay,
    )


def _fields(headers: Any) -> dict[str, str]:
    """The headers that matter here, in one pass: a client takes a microsecond to find that one is absent."""
    found: dict[str, str] = {}
    if headers is None:
        return found
    if (rows := getattr(headers, "_list", None)) is not None:  # httpx's: name, name in lower case, value.
        for _, raw, value in rows:
            if raw in _RAW_FIELDS:
                name, text = _RAW_FIELDS[raw], value.decode("latin-1").strip()
                found[name] = f"{found[name]}, {text}" if name in found else text
        return found
    return {name.lower(): str(headers[name]).strip() for name in headers if name.lower() in _FIELDS}


def unanswered(reading: Reading, trail: Trail, request: Any = None, *, sent: bool = True) -> Reading:
    """Add to the reading of a connection's failure what that means for the request on it."""
    requests = requests_on(trail)
    if request is not None and not (requests and requests[-1] is request):
        requests.append(request)
    if not requests and HTTP.isdisjoint(trail.frames):  # A user's test has made the error by hand.
        return reading
    # What fails beneath a transport that calls an app is the app's own work, so the request has arrived.
    unsent = (not sent or trail.was_connecting()) and not any(
        frame.f_globals["__name__"].endswith(_APP_TRANSPORTS) for frame in trail.within(HTTP)
    )
    doubt = doubt_about(requests, may_have_run=not unsent)
    request = requests[-1] if requests else None
    return Reading(reading.transient, reading.code, False, doubt, unsent, None, request, reading.timed_out)


def _answered(error: Any, status: int, headers: Any, requests: list[Any]) -> Reading:
    """A client that raises in the midst of redirects, or that keeps no history, has them in its frames."""
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_name not in ("send", "open", "_request"):
        entry = entry.tb_next
    return read_status(status, headers, requests if entry is None else requests_on(Trail(error)) + requests)


def _read_response(error: Any) -> Reading:
    """httpx, requests and the SDKs have the same names for the parts of a response."""
    response, request = error.response, error.request
    requests = [hop.request for hop in response.history] if response.history else []
    return _answered(
        error, response.status_code, response.headers, [*requests, request] if request else requests
    )


def _httpx(*, sent: bool, timed_out: bool) -> Reader:
    def read(error: Any) -> Reading:
        reading = TIMED_OUT if timed_out else read_broken_connection(error)
        # The `request` property raises for an error from a transport, which has none yet.
        return unanswered(reading, Trail(error), error._request, sent=sent and not _is_refused_stream(error))

    return read


def _is_refused_stream(error: BaseException) -> bool:
    """Whether an HTTP/2 server says that it did not process the request. httpcore passes h2's event on."""
    event = next(iter(getattr(error.__cause__, "args", ())), None)
    if type(event).__name__ == "StreamReset":
        return getattr(event, "error_code", None) == _REFUSED_STREAM
    return type(event).__name__ == "ConnectionTerminated" and getattr(event, "last_stream_id", None) == 0


def _read_tunnel(error: Any) -> Reading:
    """A proxy has answered CONNECT with an error, so the request never left. Only the text has it."""
    texts = (str(each).removeprefix("Tunnel connection failed: ") for each in beneath(error))
    status = next((text[:3] for text in texts if text[:3].isdecimal()), "0")
    if int(status) not in _CUT_SHORT + _TURNED_AWAY:
        return NOTHING
    return unanswered(Reading(True, status), Trail(error), sent=False)


_HTTPX = {
    "HTTPStatusError": _read_response,
    "ConnectError": _httpx(sent=False, timed_out=False),
    "ConnectTimeout": _httpx(sent=False, timed_out=True),
    "PoolTimeout": _httpx(sent=False, timed_out=True),
    "ProxyError": _read_tunnel,
    "TimeoutException": _httpx(sent=True, timed_out=True),
    "NetworkError": _httpx(sent=True, timed_out=False),
    "RemoteProtocolError": _httpx(sent=True, timed_out=False),
}


def _read_sdk_response(error: Any) -> Reading:
    if error.response.status_code == 200:
        return _read_sdk_event(error)
    reading = _read_response(error)
    if getattr(error, "code", "") == "insufficient_quota":  # OpenAI's 429 for an account with no credit left.
        return replace(reading, transient=False, throttled=False)
    return reading


def _read_sdk_event(error: Any) -> Reading:
    details = error.body.get("error", error.body)
    if _STREAM_OVERLOADS.isdisjoint((details.get("type"), details.get("code"))):
        return NOTHING
    return replace(THROTTLED, request=error.request)


def _read_sdk_connection(error: Any) -> Reading:
    """The SDKs wrap whatever httpx raised, a bad URL included."""
    cause = error.__cause__
    if cause is None or isinstance(cause, OSError):  # Only httpx's errors tell whether the request was sent.
        own = TIMED_OUT if "Timeout" in type(error).__name__ else TRANSIENT
        return unanswered(read_os_error(cause) if cause else own, Trail(error), error.request)
    reader = find(READERS, type(cause))
    return reader(cause) if reader else NOTHING


def _read_google(error: Any) -> Reading:
    """Each class has an HTTP status, also where the transport is gRPC."""
    status, response = int(error.code), error.response
    if hasattr(response, "headers"):
        reading = read_status(status, response.headers, requests := requests_of(response))
        return reading if requests or status in _TURNED_AWAY else replace(reading, doubt=Doubt.UNSEEN)
    if status == 503:  # UNAVAILABLE is judged as gRPC's is.
        return Reading(status=status)
    reading = read_status(status, None, ())
    return reading if response is None or status in _TURNED_AWAY else replace(reading, doubt=Doubt.UNSEEN)


def _read_aiohttp_response(error: Any) -> Reading:
    requests = [*(hop.request_info for hop in error.history or ()), error.request_info]
    return _answered(error, error.status, error.headers, [each for each in requests if each is not None])


def _read_connection(error: Any) -> Reading:
    """For a class that names no request, and does not tell a failure to connect from a later one."""
    timed_out = any("Timeout" in type(each).__name__ for each in (error, error.__cause__))
    return unanswered(TIMED_OUT if timed_out else read_broken_connection(error), Trail(error))


def _read_aiohttp_payload(error: Any) -> Reading:
    """A body that was cut off. One that cannot be decompressed raises the same class."""
    return _read_connection(error) if "not completed" in str(error) else NOTHING


def _read_requests_connection(error: Any) -> Reading:
    """requests has one class for failures to connect, to send and to read. urllib3's inside it differ."""
    reason = error.args[0] if error.args else None
    for wrapping in ("reason", "original_error"):  # MaxRetryError's, then ProxyError's.
        reason = getattr(reason, wrapping, reason)
    names = f"{type(error).__name__} {type(reason).__name__}"
    reading = TIMED_OUT if "Timeout" in names else read_broken_connection(error)
    unsent = "ConnectTimeout" in names or "NewConnection" in names or "NameResolution" in names
    return unanswered(reading, Trail(error), error.request, sent=not unsent)


def _read_requests_tunnel(error: Any) -> Reading:
    """TLS or a proxy said no, unless the socket beneath failed."""
    reading = _read_requests_connection(error)
    return reading if reading.code or reading.timed_out else _read_tunnel(error)


def _read_requests_retries(error: Any) -> Reading:
    """urllib3's own retries of a status have run out. Only the text has that status."""
    match = re.search(r"too many ([0-9]{3}) error", str(error.args[0].reason))
    return _answered(error, int(match[1]), None, [error.request]) if match else NOTHING


READERS: dict[str, Reader] = {
    **{f"{package}.{name}": reader for package in ("httpx", "httpx2") for name, reader in _HTTPX.items()},
    "openai.APIError": _read_sdk_event,
    "openai.APIStatusError": _read_sdk_response,
    "openai.APIConnectionError": _read_sdk_connection,
    "anthropic.APIStatusError": _read_sdk_response,
    "anthropic.APIConnectionError": _read_sdk_connection,
    "google.GoogleAPICallError": _read_google,
    "aiohttp.ClientResponseError": _read_aiohttp_response,
    "aiohttp.ClientHttpProxyError": _read_tunnel,
    "aiohttp.ClientConnectionError": _read_connection,
    "aiohttp.ClientPayloadError": _read_aiohttp_payload,
    "aiohttp.ClientSSLError": lambda error: Reading(False, "SSL_ERROR_SSL"),
    "aiohttp.ServerFingerprintMismatch": lambda error: NOTHING,
    "requests.HTTPError": _read_response,
    "requests.RetryError": _read_requests_retries,
    "requests.Timeout": _read_requests_connection,
    "requests.ConnectionError": _read_requests_connection,
    "requests.ChunkedEncodingError": _read_requests_connection,
    "requests.SSLError": _read_requests_tunnel,
    "requests.ProxyError": _read_requests_tunnel,
    "urllib.HTTPError": lambda error: _answered(error, error.code, error.headers, []),
    "http.IncompleteRead": _read_connection,
    # These come from the `raw` of a response of requests.
    "urllib3.ProtocolError": _read_connection,
    "urllib3.ReadTimeoutError": _read_connection,
}
