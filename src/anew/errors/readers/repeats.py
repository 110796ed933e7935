"""Whether the HTTP request behind an error can be sent again without repeating its effect."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_UNSAFE = ("POST", "PATCH")

# Where each client's frames hold the request that they are sending, or whose response they are reading.
_IN_FRAME: Mapping[object, Callable[[Mapping[str, Any]], Any]] = {
    "aiohttp.client": lambda names: names["history"][0].request_info if names.get("history") else None,
    "aiohttp.client_reqrep": lambda names: getattr(names.get("self"), "request_info", None),
    "httpx._client": lambda names: names.get("request"),
    "httpx2._client": lambda names: names.get("request"),
    "requests.models": lambda names: getattr(names.get("self"), "request", None),
    "requests.sessions": lambda names: names.get("request"),
    "urllib.request": lambda names: names.get("req"),
}


def may_repeat(
    error: BaseException, request: Any, *, may_have_run: bool, earlier: Sequence[Any] = ()
) -> bool:
    """False if `error` shows a POST or PATCH without an `Idempotency-Key` that may have taken effect.

    `request` is the one that the error names, if any, and `earlier` has those that were redirected to it.
    """
    if request is not None and _method(request) != "GET":
        return not may_have_run or _is_idempotent(request)
    # A GET may be fetching the receipt of a POST, which has then run, whatever became of the GET.
    seen = [*earlier, *_in_traceback(error)]
    if request is not None:
        seen.append(request)
    return all(map(_is_idempotent, seen)) or not (may_have_run or _is_idempotent(seen[-1]))


def _method(request: Any) -> str:
    return str(getattr(request, "method", None) or request.get_method()).upper()


def _is_idempotent(request: Any) -> bool:
    # urllib's headers are a plain dict with names in this spelling. The other clients ignore case.
    return _method(request) not in _UNSAFE or bool(request.headers.get("Idempotency-key"))


def _in_traceback(error: BaseException) -> Iterator[Any]:
    """The requests that `error` interrupted, from the first to the latest.

    Many errors name no request: aiohttp's and urllib's, those of requests while it reads a body, and the
    `TimeoutError` of an `asyncio.timeout`, whose cause is the cancellation that went through the client.
    """
    for entry in (error.__traceback__, error.__cause__ and error.__cause__.__traceback__):
        while entry:
            find = _IN_FRAME.get(entry.tb_frame.f_globals.get("__name__"))
            if find and (request := find(entry.tb_frame.f_locals)) is not None:
                yield request
            entry = entry.tb_next
