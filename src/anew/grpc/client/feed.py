"""Writing to an RPC that is behind interceptors."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from grpc.aio import EOF, AioRpcError

from anew.grpc import quirks
from anew.grpc.client.progress import Progress


class Feed:
    """Takes writes for an RPC behind interceptors, some of which deadlock unless given an iterator."""

    def __init__(self, progress: Progress) -> None:
        self._progress: Progress | None = progress  # None once the RPC is over.
        self._loop = asyncio.get_running_loop()
        self._next: asyncio.Future[Any] = self._loop.create_future()
        self._sent: asyncio.Future[bool] | None = None
        self._reader: Any = None
        self.status: AioRpcError | None = None  # The first status that the native call had.
        self.closing = False  # From when grpcio is given the end of the requests, until we end the RPC.

    async def requests(self) -> AsyncIterator[Any]:
        self._reader = quirks.reading_call()
        if self._reader is not None:
            self._reader.add_done_callback(self._on_done)
        while (request := await self._next) is not EOF and self._progress:
            self._next = self._loop.create_future()
            # Until the commit, the writer must learn whether its request went out. From then on it can
            # fetch the next while this one is being sent, which grpcio serializes before the writer wakes.
            if early := self._progress.committed:
                self._settle(True)
            yield request
            if not early:
                self._settle(True)
        if not self._progress:
            raise asyncio.CancelledError
        self.closing = True

    def _on_done(self, reader: object) -> None:
        self.status = self.status or quirks.snapshot(reader)

    async def wait_for_connection(self) -> None:
        """Writes wait in the feed, so it is ready at once."""

    async def write(self, request: Any) -> None:
        self._next.set_result(request)  # InvalidStateError once the feed has ended.
        self._sent = self._loop.create_future()
        if not await self._sent:
            raise asyncio.InvalidStateError

    async def done_writing(self) -> None:
        self._next.set_result(EOF)

    def end(self) -> None:
        """The RPC is over. Its reader is cancelled: an end of input would pass for a whole stream."""
        self._progress, self.closing = None, False
        self._next.cancel()
        if self._reader is not None:
            quirks.cancel(self._reader)
            self._reader = None
        self._settle(False)

    def _settle(self, sent: bool) -> None:
        if self._sent is not None and not self._sent.done():
            self._sent.set_result(sent)
