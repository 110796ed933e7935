"""The HTTP requests behind an error, and whether they can be sent again without repeating an effect."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from anew.errors.readers.table import find
from anew.errors.readers.trail import HTTP, Trail
from anew.errors.reading import Doubt

# RFC 9110's idempotent methods, and QUERY.
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})

_RESPONSES = {"aiohttp.ClientResponse": "content", "requests.Response": "raw"}  # And their bodies' readers.


def is_repeatable(request: Any) -> bool:
    return _method(request) in SAFE_METHODS or has_key(request)


def has_key(request: Any) -> bool:
    # urllib's headers are a plain dict with names in this spelling. The other clients ignore case.
    return bool(request.headers.get("Idempotency-key") or request.headers.get("X-idempotency-key"))


def doubt_about(requests: Sequence[Any], *, may_have_run: bool) -> Doubt | None:
    """`requests` is the one that failed, after any that were redirected to it."""
    if not requests:
        return Doubt.UNSEEN if may_have_run else None
    if not is_repeatable(requests[-1]):
        return Doubt.REQUEST if may_have_run else None
    # A GET may be fetching the receipt of a POST, which has then run, whatever became of the GET.
    return None if len(requests) == 1 or all(map(is_repeatable, requests[:-1])) else Doubt.REQUEST


def requests_of(response: Any) -> list[Any]:
    """The requests that led to a response of httpx, requests or aiohttp. None for any other object."""
    name = "request_info" if hasattr(type(response), "request_info") else "request"
    try:
        return [getattr(hop, name) for hop in (*response.history, response)]
    except (AttributeError, RuntimeError):
        return []


def _variable(name: str) -> Callable[[Mapping[str, Any]], list[Any]]:
    return lambda names: [names[name]] if names.get(name) is not None else []


def _of_self(names: Mapping[str, Any]) -> list[Any]:
    return requests_of(names.get("self"))


def _of_aiohttp(names: Mapping[str, Any]) -> list[Any]:
    return [hop.request_info for hop in names.get("history") or ()] + _variable("req")(names)


# Where each client's frames hold the request that they are sending, or whose response they are reading.
_IN_FRAME: Mapping[object, Callable[[Mapping[str, Any]], list[Any]]] = {
    "aiohttp.client": _of_aiohttp,
    "aiohttp.client_reqrep": _of_self,
    "requests.models": _of_self,
    "requests.sessions": _variable("request"),
    "urllib.request": _variable("req"),
    **{f"{package}._models": _of_self for package in ("httpx", "httpx2")},
    **{f"{package}._client": _variable("request") for package in ("httpx", "httpx2")},
    **{f"{package}._transports.default": _variable("request") for package in ("httpx", "httpx2")},
}


def requests_on(trail: Trail) -> list[Any]:
    """The requests that an error interrupted, from the first to the latest."""
    frames = trail.within(HTTP)
    found: list[Any] = []
    for frame in frames:
        if in_frame := _IN_FRAME.get(frame.f_globals.get("__name__")):
            for request in in_frame(frame.f_locals):
                if not found or request is not found[-1]:  # Several frames hand the same one down.
                    found.append(request)
    return found or (
        _behind_a_body([frame.f_locals.get("self") for frame in frames], trail) if frames else []
    )


def _behind_a_body(readers: list[object], trail: Trail) -> list[Any]:
    """A body's reader does not know its request. The caller's variables may."""
    variables = [value for frame in trail.outside_libraries() for value in frame.f_locals.values()]
    for value in variables:
        if (name := find(_RESPONSES, type(value))) and any(getattr(value, name) is each for each in readers):
            return requests_of(value)
    if reader := next((each for each in readers if find({"http.HTTPResponse": True}, type(each))), None):
        # urllib's response knows only the last method, and not the headers or what was redirected to it.
        sent = [value for value in variables if find({"urllib.Request": True}, type(value))]
        method, url = vars(reader)["_method"], vars(reader).get("url")
        if url is not None and not any(_method(each) == method and each.full_url == url for each in sent):
            sent.append(SimpleNamespace(method=method, url=url, headers={}))
        return sent
    return []


def _method(request: Any) -> str:
    return str(getattr(request, "method", None) or request.get_method()).upper()
