"""A call's request stream, kept so that each attempt gets all of it, in order."""

import asyncio
from collections.abc import AsyncIterable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from grpc.aio import AioRpcError, InternalError

from anew.grpc.client.messages import Keeper

if TYPE_CHECKING:
    from anew.grpc.client.call import LogicalCall

# What writing raises when the attempt has ended.
_ENDED = (AioRpcError, InternalError, asyncio.InvalidStateError)


class Requests:
    """The writer sends straight to the live attempt, so gRPC's flow control holds it back.

    While there is no live attempt, or one is being replayed to, the writer waits.
    """

    def __init__(self, call: "LogicalCall", keeper: Keeper, limit: int) -> None:
        self._call = call
        self._keeper = keeper
        self._room = limit
        self.log: list[Any] | None = []  # None once the call has committed.
        self.sink: Any = None  # The live attempt, once it has caught up with the log.
        self.closed = False

    async def write(self, request: Any) -> bool:
        """Send one request. False if the call ended instead."""
        if self.log is not None or self._keeper.direct:
            request = self._keeper.freeze(request)
        if self.sink is None and not await self._next_sink(None):
            return False
        sink = self.sink
        if self.log is not None:
            self.log.append(request)
            self._room -= self._keeper.size(request) or 1  # Empty messages take memory too.
        try:
            await sink.write(request)
        except (*_ENDED, asyncio.CancelledError) as error:
            _raise_if_ours(error)
        else:
            if self._room < 0 and self.log is not None and self.sink is sink:
                self._call.commit()
            return True
        return await self._next_sink(sink)  # The next attempt gets the request from the log.

    async def close(self) -> None:
        """End the stream."""
        self.closed = True
        if self.sink is None:
            await self._next_sink(None)
        else:
            try:
                await self.sink.done_writing()
            except _ENDED:
                return

    async def pump(self, source: Iterable[Any] | AsyncIterable[Any]) -> None:
        """Write the caller's iterator. It runs in one task of its own, which no attempt can cancel."""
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
        """Bring a new attempt up to date, and hand it to the writer."""
        with suppress(*_ENDED):
            log = self.log or ()  # A commit drops the log, but this attempt still needs all of it.
            # A write that grpcio accepts before this never ends if the attempt is cancelled.
            await sink.wait_for_connection()
            for request in log:
                await sink.write(request)
            if self.closed:
                await sink.done_writing()
            self.sink = sink
            if self._room < 0:
                self._call.commit()
            self._call.changed()

    async def _next_sink(self, old: object) -> bool:
        await self._call.until(lambda: self.sink is not None and self.sink is not old)
        return self._call.status is None


def _raise_if_ours(error: BaseException) -> None:
    """grpcio also raises CancelledError at a writer whose attempt was cancelled, from the failed write."""
    if isinstance(error, asyncio.CancelledError) and not isinstance(error.__context__, InternalError):
        raise error
