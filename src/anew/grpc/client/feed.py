"""Writing to an attempt that is behind interceptors."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc

from anew.grpc.client.attempt import snapshot


class Feed:
    """Takes writes for an attempt behind interceptors, some of which deadlock unless given an iterator."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Future[Any] = self._loop.create_future()
        self._sent: asyncio.Future[bool] | None = None
        self._ended = False
        self._reader: grpc.aio.Call | None = None
        self.status: grpc.aio.AioRpcError | None = None  # The first status that the native call had.
        self.closing = False  # From when grpcio is given the end of the requests, until we end the attempt.

    async def requests(self) -> AsyncIterator[Any]:
        # An interceptor that awaits the call hides it until a failed write has replaced its status.
        # The only other way to it is from here: it is the native call that reads this iterator.
        reader = sys._getframe(1).f_locals.get("self")
        if isinstance(reader, grpc.aio.Call):
            self._reader = reader
            reader.add_done_callback(self._on_done)
        while (request := await self._next) is not self and not self._ended:
            self._next = self._loop.create_future()
            yield request
            self._settle(True)
        if self._ended:
            raise asyncio.CancelledError
        self.closing = True

    def _on_done(self, reader: object) -> None:
        self.status = self.status or snapshot(reader)

    async def wait_for_connection(self) -> None:
        """Writes wait in the feed, so it is ready at once."""

    async def write(self, request: Any) -> None:
        self._next.set_result(request)  # InvalidStateError once the feed has ended.
        self._sent = self._loop.create_future()
        if not await self._sent:
            raise asyncio.InvalidStateError

    async def done_writing(self) -> None:
        self._next.set_result(self)

    def end(self) -> None:
        """The attempt is over. Its reader is cancelled: an end of input would pass for a whole stream."""
        self._ended, self.closing = True, False
        self._next.cancel()
        if self._reader is not None:
            self._reader.cancel()
            self._reader = None
        self._settle(False)

    def _settle(self, sent: bool) -> None:
        if self._sent is not None and not self._sent.done():
            self._sent.set_result(sent)
