"""The messages that a server gives a keyed request: its body, and the news that its client has gone."""

import asyncio
from collections import deque

from anew.http.once.wire import Message, Receive, header
from anew.once.keys import REQUEST_LIMIT
from anew.retry.timing.runtime import Task


class TooLargeError(Exception):
    pass


class Intake:
    """It keeps the body as that passes, since the app may read it before it claims."""

    _size = 0
    _is_whole = False
    _is_cut = False  # The client has gone, and either the app has heard so or the body is not whole.
    _is_holding = False
    _release: asyncio.Event | None = None  # Made only if a disconnect comes while it is holding.
    _listener: Task | None = None  # It is in `receive()` after the body, where only a disconnect can come.
    _woken: Task | None = None

    def __init__(self, request: Message, receive: Receive) -> None:
        self._request, self._receive = request, receive
        self._chunks: list[bytes] = []
        self._unread: deque[Message] = deque()

    async def receive(self) -> Message:
        """For the app."""
        if self._unread:
            return self._unread.popleft()
        try:
            self._listener = listener = asyncio.current_task() if self._is_whole else None
            message = await self._receive()
            if message["type"] == "http.disconnect" and self._is_holding:
                self._release = self._release or asyncio.Event()
                await self._release.wait()
        except asyncio.CancelledError:
            if listener is None or listener is not self._woken or listener.uncancel():
                raise
            message = {"type": "http.disconnect"}
        finally:
            self._listener = self._woken = None
        if message["type"] == "http.request":
            self._keep(message)
        elif message["type"] == "http.disconnect":
            self._is_cut = True
        return message

    async def body(self) -> bytes | None:
        """All of it, or `None` if the client has gone. From here on, the app does not hear of that."""
        self._is_holding = True
        if not (self._is_whole or self._is_cut):
            length = header(self._request["headers"], b"content-length")
            if length.isdigit() and (len(length) > 18 or int(length) > REQUEST_LIMIT):
                raise TooLargeError
        while not (self._is_whole or self._is_cut or self._size > REQUEST_LIMIT):
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self._is_cut = True
            else:
                self._keep(message)
                self._unread.append(message)
        if self._size > REQUEST_LIMIT:
            raise TooLargeError
        chunks, self._chunks = self._chunks, []
        return None if self._is_cut else b"".join(chunks)

    def release(self) -> None:
        """The response is whole, so the app may hear that the client has gone."""
        self._is_holding = False
        if self._release is not None:
            self._release.set()

    def close(self) -> None:
        self._chunks.clear()
        self._unread.clear()

    def hang_up(self) -> bool:
        """Tell the app that the client has gone, if it is waiting to hear that. Says whether it was."""
        self._woken, self._listener = self._listener, None
        return self._woken is not None and self._woken.cancel()

    def _keep(self, message: Message) -> None:
        chunk, self._is_whole = message.get("body", b""), not message.get("more_body")
        self._size += len(chunk)
        if self._size > REQUEST_LIMIT:
            self._chunks.clear()
        elif chunk:
            self._chunks.append(chunk)
