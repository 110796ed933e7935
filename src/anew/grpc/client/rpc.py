"""One RPC on the wire, with the faults of grpcio's call objects evened out."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from grpc import StatusCode
from grpc.aio import EOF, AioRpcError

from anew.grpc import quirks
from anew.grpc.client.feed import Feed
from anew.grpc.client.statuses import make_status

_CLOSE_FAILED = "the RPC ended before the end of its requests could be sent"


class Rpc:
    """A native call, and the responses that have been read from it ahead of the caller."""

    def __init__(self, native: Any, feed: Feed | None) -> None:
        self.native = native
        self._feed = feed
        self._held: deque[Any] = deque()
        self._stream: AsyncIterator[Any] | None = None
        self._reading = self._cancelled = False
        self._raised: AioRpcError | None = None  # What reading raised, which an interceptor may have chosen.
        self._status: AioRpcError | None = None
        self._ended = asyncio.Event()
        quirks.on_end(native, self._on_end)

    def _on_end(self) -> None:
        """Keep the first real status."""
        if self._status is None or quirks.is_false_internal(self._status):
            self._status = quirks.snapshot(self.native)
            if self._feed and self._feed.status and quirks.is_false_internal(self._status):
                self._status = self._feed.status
            # If the RPC ends just as its request iterator does, grpcio cancels the call and drops its status.
            if self._feed and self._feed.closing and self._status.details() == quirks.LOCALLY_CANCELLED:
                self._status = make_status(StatusCode.UNAVAILABLE, _CLOSE_FAILED)
        self._ended.set()

    def cancel(self) -> None:
        self._cancelled = True
        # After a failed write the call only seems done, and unread responses keep it alive.
        quirks.cancel(self.native, even_if_done=bool(self._status and quirks.is_false_internal(self._status)))

    async def first_response(self, streaming: bool) -> Exception | None:
        """Read until the first response or a clean end. If the RPC fails before either, give its error.

        A cancellation would reach the task in which grpcio opens the RPC, and leak what that holds. So
        none does: the read ends when `cancel()` has ended the RPC.
        """
        if streaming:
            return await asyncio.shield(self._read_first(streaming))
        await self._ended.wait()
        return await self._read_first(streaming)

    async def _read_first(self, streaming: bool) -> Exception | None:
        try:
            if streaming:
                self._stream = stream = aiter(self.native)
                self._held.append(await anext(stream))
            else:
                self._held.append(await self.native)
            return None
        except StopAsyncIteration:
            pass
        except AioRpcError as error:
            self._raised = error.with_traceback(None)
        except Exception as error:
            return error
        except asyncio.CancelledError:
            if not self._is_grpcios_cancellation():
                raise
        self._stream = None
        if self._cancelled:
            return None
        status = await self.status()
        return None if status.code() is StatusCode.OK else status

    def response(self) -> Any:
        return self._held[0] if self._held else None

    def take_held(self) -> Any:
        return self._held.popleft() if self._held else EOF

    async def read(self) -> Any:
        """The next response of a stream, or EOF. After EOF, `status()` may yet hold back some more."""
        if not self._held and self._stream is not None:
            self._reading = True
            try:
                return await self._stream.__anext__()
            except (StopAsyncIteration, AioRpcError):
                self._stream = None
            except asyncio.CancelledError:
                if not self._is_grpcios_cancellation():
                    raise
            finally:
                self._reading = False
        return self.take_held()

    async def status(self) -> AioRpcError:
        """Wait for the final status."""
        if self._raised is not None and not quirks.is_false_internal(self._raised):
            return self._raised
        await self._ended.wait()
        assert self._status is not None
        delay = 0.001
        while quirks.is_false_internal(self._status) and delay < 0.4:  # About a second in all.
            if self._stream is not None and not self._reading:
                # The real status is behind the unread responses.
                stream, self._stream = self._stream, None
                with suppress(AioRpcError):
                    async for response in stream:
                        self._held.append(response)
            await asyncio.sleep(delay)
            delay *= 1.5
            self._on_end()
        return self._status

    def _is_grpcios_cancellation(self) -> bool:
        """Whether the CancelledError in hand only says that the RPC was cancelled, and not the task."""
        task = asyncio.current_task()
        if self._status is None and self.native.done():
            self._on_end()
        lost_its_status = self._status is not None and self._status.details() == _CLOSE_FAILED
        return (self._cancelled or lost_its_status) and task is not None and not task.cancelling()
