"""A call's request stream, kept so that each attempt gets all of it, in order."""

import asyncio
from collections.abc import AsyncIterable, Iterable
from contextlib import suppress
from typing import Any

from grpc.aio import AioRpcError, InternalError

from anew.grpc import quirks
from anew.grpc.client.messages import Freezer
from anew.grpc.client.progress import Progress

# What writing raises when the RPC has ended.
_ENDED = (AioRpcError, InternalError, asyncio.InvalidStateError)


class Requests:
    """The writer sends straight to the live RPC, so gRPC's flow control holds it back.

    While there is no live RPC, or one is being replayed to, the writer waits.
    """

    def __init__(self, progress: Progress, freezer: Freezer, limit: int) -> None:
        self._progress = progress
        self._freezer = freezer
        self._room = limit
        self._log: list[Any] | None = []  # None once the call has committed.
        self._sink: Any = None  # The live RPC, once it has caught up with the log.
        self.closed = False
        progress.at_commit(self._drop_log)

    async def write(self, request: Any) -> bool:
        """Send one request. False if the call ended instead."""
        if self._log is not None or self._freezer.direct:
            request = self._freezer.freeze(request)
        if self._sink is None and not await self._next_sink(None):
            return False
        sink = self._sink
        if self._log is not None:
            self._log.append(request)
            self._room -= self._freezer.size(request) or 1  # Empty messages take memory too.
        try:
            await sink.write(request)
        except _ENDED:
            pass
        except asyncio.CancelledError as error:
            if not quirks.comes_of_failed_write(error):
                raise
        else:
            if self._room < 0 and self._log is not None and self._sink is sink:
                self._progress.commit()
            return True
        return await self._next_sink(sink)  # The next attempt gets the request from the log.

    async def close(self) -> None:
        """End the stream."""
        self.closed = True
        if self._sink is None:
            await self._next_sink(None)
        else:
            with suppress(*_ENDED):
                await self._sink.done_writing()

    async def pump(self, source: Iterable[Any] | AsyncIterable[Any]) -> None:
        """Write the caller's iterator. It runs in one task of its own, which no attempt can cancel."""
        # Under an eager task factory, the iterator that grpcio gives an interceptor is not ready yet.
        await asyncio.sleep(0)
        if isinstance(source, AsyncIterable):
            async for request in source:
                if not await self.write(request):
                    return
        else:
            for request in source:
                if not await self.write(request):
                    return
        await self.close()

    async def replay(self, sink: Any) -> None:
        """Bring a new RPC up to date, and hand it to the writer."""
        with suppress(*_ENDED):
            log = self._log or ()  # A commit drops the log, but this RPC still needs all of it.
            # A write that grpcio accepts before this never ends if the RPC is cancelled.
            await sink.wait_for_connection()
            for request in log:
                await sink.write(request)
            if self.closed:
                await sink.done_writing()
            self._sink = sink
            if self._room < 0:
                self._progress.commit()
            self._progress.wake()

    def detach(self) -> None:
        """The live RPC is over."""
        self._sink = None

    def _drop_log(self) -> None:
        self._log = None

    async def _next_sink(self, old: object) -> bool:
        await self._progress.until(lambda: self._sink is not None and self._sink is not old)
        return self._progress.status is None
