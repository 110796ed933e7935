"""Keys, records and answers as HTTP has them. `docs/once-protocol.md` describes this."""

import json
import re
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, MutableMapping
from hashlib import sha256
from http import HTTPStatus
from math import ceil
from typing import Any

from anew.once.answers import Answer, refusal
from anew.once.keys import KEY, NO_STORE, STORE, TIME, VERDICT
from anew.once.record import DIGEST_SIZE, Code, Result, Verdict

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

FIELDS = {name.encode(): name for name in (KEY, STORE, TIME)}

_OURS = VERDICT.encode()
_STATUS = ":status"  # The first of a record's headers. The keeper's own answers have none.
_NOT_REPLAYED = frozenset(
    b"set-cookie date connection keep-alive proxy-connection te trailer transfer-encoding upgrade".split()
)
_NO_RETRY = (b"x-should-retry", b"false"), (b"stripe-should-retry", b"false")
_TRY_AGAIN = 408, 425, 429, 502, 503, 504, 529
_STATUSES = {Code.INVALID_ARGUMENT: 422, Code.UNAVAILABLE: 503}
_QUOTED = re.compile(r'"((?:[^"\\]|\\["\\])*)"(?:;[^,]*)?')  # RFC 8941's string, with any parameters.
_BOUNDARY = re.compile(rb'multipart/.*?;\s*boundary="?([^";\s][^";]*)', re.IGNORECASE)


def key_in(value: str) -> str:
    """The IETF draft quotes a key, and Stripe does not. Empty, if the quotes do not hold one string."""
    if not value.startswith('"'):
        return value
    match = _QUOTED.fullmatch(value) if len(value) <= 1024 else None
    return re.sub(r"\\(.)", r"\1", match[1]) if match else ""


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> bytes:
    for its, value in headers:
        if its == name:
            return value
    return b""


def route_of(request: Message) -> str:
    """Without the prefix that a proxy adds. Inside a mount, Starlette has moved that to `app_root_path`."""
    path, root = request["path"], request.get("app_root_path", request.get("root_path", "")).rstrip("/")
    return f"{request['method']} {path[len(root) :] if path.startswith(root + '/') else path}"


def label_of(request: Message) -> str:
    """For the log. A path may hold a secret, so it has only the pattern that a router has matched."""
    method = request["method"] if request["method"].isalpha() else "HTTP"
    return f"{method} {getattr(request.get('route'), 'path', None) or 'handler'}"


def names_a_store(ours: Headers) -> bool:
    return header(ours, STORE.encode()) not in (b"", NO_STORE.encode())


def is_sure(start: Message, size: int) -> bool:
    """Whether a response that has ended is certainly the handler's own, and whole.

    A framework may send a 5xx for an exception, or end a stream that has failed, and raise only afterwards.
    """
    if start["status"] >= 500:
        return False
    lengths = [value for name, value in start.get("headers", ()) if name.lower() == b"content-length"]
    return lengths == [b"%d" % size] or start["status"] in (204, 304)


def digest_of(request: Message, body: bytes) -> bytes:
    # A client that builds a form again for its retry draws a new boundary.
    if body.startswith(b"--") and (match := _BOUNDARY.match(header(request["headers"], b"content-type"))):
        body = body.replace(b"--" + match[1].strip(), b"--boundary")
    query = request.get("query_string", b"")
    digest = sha256(b"%d:%b" % (len(query), query))  # Most processors do this twice as fast as BLAKE2b.
    digest.update(body)
    return digest.digest()[:DIGEST_SIZE]


def result_of(digest: bytes, start: Message, body: bytes) -> Result:
    """Its code tells a transactional store whether to commit, and whether a retry is of use."""
    status, headers = start["status"], [(_STATUS, str(int(start["status"])))]
    for name, value in start.get("headers", ()):
        if (name := name.lower()) not in _NOT_REPLAYED and not name.startswith(_OURS):
            headers.append((name.decode("latin-1"), value.decode("latin-1")))
    code = Code.OK if status < 400 else Code.UNAVAILABLE if status in _TRY_AGAIN else Code.UNKNOWN
    return Result(digest, Verdict.DONE, code, "", tuple(headers), (), body)


def with_fields(answer: Answer, status: int, headers: Iterable[tuple[bytes, bytes]]) -> Message:
    """The start of a reply. An app may pass on another server's verdict, which is not about this request."""
    ours = [(name.encode(), value.encode()) for name, value in answer.fields()]
    if status >= 400 and answer.result.verdict in (Verdict.DONE, Verdict.UNKNOWN):
        ours += _NO_RETRY
    names = dict(ours)
    theirs = [
        item for item in headers if (name := item[0].lower()) not in names and not name.startswith(_OURS)
    ]
    return {"type": "http.response.start", "status": status, "headers": theirs + ours}


def replay(answer: Answer, request: Message) -> Iterator[Message]:
    """The reply to an attempt that did not run the handler."""
    if not answer.result.headers:
        yield from problem(answer)
        return
    (_, status), *kept = answer.result.headers
    headers = [(n.encode("latin-1"), v if isinstance(v, bytes) else v.encode("latin-1")) for n, v in kept]
    headers.append((b"idempotent-replayed", b"true"))
    body = answer.result.response
    # A middleware inside ours may have compressed it for a client that is not this one.
    is_packed = header(headers, b"content-encoding") == b"gzip" and bool(body)
    if not is_packed or b"gzip" in header(request["headers"], b"accept-encoding").lower():
        yield with_fields(answer, int(status), headers)
        yield {"type": "http.response.body", "body": body}
        return
    headers = [item for item in headers if item[0] not in (b"content-encoding", b"content-length")]
    yield with_fields(answer, int(status), headers)
    unpacker = zlib.decompressobj(wbits=31)
    while chunk := unpacker.decompress(body, 65536):
        yield {"type": "http.response.body", "body": chunk, "more_body": True}
        body = unpacker.unconsumed_tail
    yield {"type": "http.response.body", "body": b""}


def problem(answer: Answer, status: int | None = None, delay: float | None = None) -> list[Message]:
    """An error of ours, in the form of RFC 9457."""
    status = status or _STATUSES.get(Code(answer.result.code), 500)
    title = HTTPStatus(status).phrase
    body = json.dumps({"title": title, "status": status, "detail": answer.result.details}).encode()
    headers = [(b"content-type", b"application/problem+json"), (b"content-length", b"%d" % len(body))]
    if delay and status == 503:
        headers.append((b"retry-after", b"%d" % ceil(min(delay, 2**31))))
    return [with_fields(answer, status, headers), {"type": "http.response.body", "body": body}]


def bad_request(status: int, details: str) -> list[Message]:
    return problem(refusal(Code.INVALID_ARGUMENT, details), status)


def introduction(answer: Answer) -> list[Message]:
    if answer.store is None:
        return problem(answer)
    start = with_fields(answer, 204, [(b"cache-control", b"no-store")])
    return [start, {"type": "http.response.body", "body": b""}]
