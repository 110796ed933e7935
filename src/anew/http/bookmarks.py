"""Where a response's body has got to, and how to ask for the rest. No I/O."""

import re
from collections import OrderedDict
from typing import Any

from anew.retry.timing import clock

_CONTENT_RANGE = re.compile(r"\s*bytes[ =]([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19}|\*)\s*", re.IGNORECASE)

_END_OF_EVENT = re.compile(rb"(?>\r\n|\r|\n){2}")
_FIELD = re.compile(rb"(?:^|(?<=\r))(id|retry|data|event)(?:: ?([^\r\n]*)|(?=[\r\n]))", re.MULTILINE)
_LONGEST_EVENT = 16 * 1024 * 1024
_EVENTS_REMEMBERED = 1024
_HEARTBEATS = (b"ping", b"heartbeat", b"keepalive", b"keep-alive")
_LASTING = 1.0  # After a cut, a heartbeat is progress only on a connection that has lasted so many seconds.


class CannotResumeError(Exception):
    """The text says why. It never quotes the server."""


def has_tag(response: Any) -> bool:
    """A quick look, for `range_of`. httpx takes a microsecond to find that a header is absent."""
    for row in response.headers._list:  # noqa: SIM110 - any() is slower
        if row[1] == b"etag":
            return True
    return False


def is_event_stream(response: Any) -> bool:
    """Whether its raw bytes are events."""
    is_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
    return bool(is_events and response.status_code == 200 and _encoding(response) == "identity")


def range_of(response: Any) -> "ByteRange | None":
    """If the rest of its body could be asked for."""
    headers, status = response.headers, response.status_code
    if not (headers.get("etag", "").startswith('"') and headers["etag"].isascii()):
        return None  # A weak tag does not promise the same bytes.
    if status == 200:
        return ByteRange(response, 0, size := _length(response), size)
    return ByteRange(response, *span) if status == 206 and (span := _span(response)) else None


class ByteRange:
    """Counts raw bytes, before they are decoded. `end` is where they stop, and `size` that of the file."""

    delay = None

    def __init__(self, response: Any, start: int, end: int | None, size: int | None) -> None:
        self._version = _version(response)
        self._offset, self._end, self._size = start, end, size
        self._to_skip = 0

    def advance(self, size: int) -> None:
        self._offset += size

    def take(self, chunk: bytes) -> bytes:
        """The part of `chunk` that is new."""
        if self._to_skip:
            chunk, self._to_skip = chunk[self._to_skip :], max(0, self._to_skip - len(chunk))
        self._offset += len(chunk)
        if self._end is not None and self._offset > self._end:
            raise CannotResumeError("the server sent more bytes than it had announced")
        return chunk

    def is_whole(self) -> bool:
        return self._offset == self._end

    def finish(self) -> bytes | None:
        """A response has ended cleanly. Gives what is left to deliver, or `None` if more is to come."""
        return b"" if self.is_whole() or self._end is None else None

    def headers(self) -> dict[str, str]:
        last = "" if self._end in (None, self._size) else self._end - 1
        return {"Range": f"bytes={self._offset}-{last}", "If-Range": self._version[0]}

    def accept(self, response: Any) -> None:
        """Raise unless `response` goes on where the last one stopped."""
        if response.status_code not in (200, 206):
            raise CannotResumeError(f"the server answered {response.status_code}")
        if _version(response) != self._version:
            raise CannotResumeError("the file or its encoding has changed")
        if response.status_code == 200:
            # It may have been compressed afresh, to other bytes.
            if _encoding(response) != "identity" or self._size is None or _length(response) != self._size:
                raise CannotResumeError("the server does not send ranges, and this may be another file")
            self._to_skip = self._offset
            return
        start, _, size = _span(response) or (None, 0, None)
        if start != self._offset or (None not in (size, self._size) and size != self._size):
            raise CannotResumeError("the server's Content-Range is not the one that was asked for")
        self._to_skip, self._size = 0, size or self._size
        self._end = self._end or self._size
        if self._end is None:
            raise CannotResumeError("the server does not say how long the file is")


class EventStream:
    """Passes on whole events only, and remembers enough of them to know a repeat."""

    def __init__(self, response: Any) -> None:
        self.delay: float | None = None  # What the server's `retry:` field asks for.
        self._pending = bytearray()
        self._last_id: bytes | None = None  # None while no event has been delivered.
        self._first: int | None = None  # The mark of the first event with an id.
        self._greeting: int | None = None  # That of the stream's first event, if it had no id.
        self._recent: OrderedDict[int, None] = OrderedDict()
        self._is_catching_up = False  # From a reconnection until the first new event with an id.
        self._has_news = True  # Whether any event on this connection has been new.
        self._has_ended = self._ended_in_cr = False
        self._reopened = 0.0
        self._ends_at_close = _ends_at_close(response)

    def take(self, chunk: bytes) -> bytes:
        if self._ended_in_cr and chunk.startswith(b"\n"):  # The rest of the last event's last CRLF.
            self._ended_in_cr = False
            return b"\n" + self.take(chunk[1:])
        pending, events, start = self._pending, [], 0
        searched = max(0, len(pending) - 3)
        pending += chunk
        for match in _END_OF_EVENT.finditer(pending, searched):
            events.append(bytes(pending[start : match.end()]))
            start = match.end()
        del pending[:start]
        if len(pending) > _LONGEST_EVENT:
            raise CannotResumeError(f"an event is longer than {_LONGEST_EVENT} bytes")
        news = b"".join([event for event in events if self._is_new(event)])
        self._ended_in_cr = not pending and news.endswith(b"\r")
        return news

    def is_whole(self) -> bool:
        return self._has_ended

    def finish(self) -> bytes | None:
        """Where only the connection's end marks that of the body, half an event shows a cut."""
        return None if self._ends_at_close and self._pending.strip() else bytes(self._pending)

    def headers(self) -> dict[str, bytes]:
        if self._last_id == b"":
            raise CannotResumeError("the last event had no id of its own")
        return {} if self._last_id is None else {"Last-Event-ID": self._last_id}

    def accept(self, response: Any) -> None:
        self._has_ended = response.status_code == 204  # That is how a server says that there is no more.
        if not (is_event_stream(response) or self._has_ended):
            raise CannotResumeError(f"the server answered {response.status_code}, with no event stream")
        self._pending.clear()
        self._reopened = clock.now()
        self._is_catching_up, self._has_news, self._ends_at_close = True, False, _ends_at_close(response)

    def _is_new(self, event: bytes) -> bool:
        lines = _FIELD.findall(event.removeprefix(b"\xef\xbb\xbf"))
        fields = dict(lines)
        if fields.get(b"retry", b"").isdigit():
            self.delay = int(fields[b"retry"][:12]) / 1000
        has_id, name = b"id" in fields, fields.get(b"event", b"").lower()
        if not has_id and (name in _HEARTBEATS or not (name or b"data" in fields)):
            return self._has_news or clock.now() >= self._reopened + _LASTING
        mark = hash(tuple(line for line in lines if line[0] != b"retry"))
        if has_id:
            may_be_old, is_repeat = self._is_catching_up, mark in self._recent
        else:
            may_be_old, is_repeat = not self._has_news, mark == self._greeting
        if may_be_old and is_repeat:  # The server has gone back too far, or greets each connection alike.
            return False
        if may_be_old and (mark == self._first or mark in self._recent):
            raise CannotResumeError("the server has started the stream again")
        self._has_news = True
        if has_id:
            self._is_catching_up, self._first = False, self._first or mark
        elif not self._recent:
            self._greeting = mark
        self._recent[mark] = None
        if len(self._recent) > _EVENTS_REMEMBERED:
            self._recent.popitem(last=False)
        # Without an id of its own, an event would come again after the id before it.
        own_id = fields.get(b"id", b"").strip()
        self._last_id = own_id if re.fullmatch(rb"[^\x00-\x1f\x7f]{1,4096}", own_id) else b""
        return True


def _ends_at_close(response: Any) -> bool:
    is_framed = "content-length" in response.headers or "transfer-encoding" in response.headers
    return not is_framed and response.http_version != "HTTP/2"


def _encoding(response: Any) -> str:
    return response.headers.get("content-encoding", "").strip().lower() or "identity"


def _length(response: Any) -> int | None:
    length = response.headers.get("content-length", "")
    return int(length) if length.isdecimal() and len(length) < 20 else None


def _version(response: Any) -> tuple[str, str]:
    return response.headers.get("etag", ""), _encoding(response)


def _span(response: Any) -> tuple[int, int, int | None] | None:
    match = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", ""))
    return match and (int(match[1]), int(match[2]) + 1, None if match[3] == "*" else int(match[3]))
