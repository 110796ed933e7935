"""The four call objects that stubs return: views of a logical call, with grpcio's interface."""

import asyncio
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Self

import grpc
from grpc.aio import EOF, AioRpcError, Metadata, UsageError

from anew.grpc.client.attempt import snapshot
from anew.grpc.client.call import FIRST_TRY_OK, LogicalCall

_MIXED_STYLES = "The iterator and read/write APIs may not be mixed on a single RPC."


class _View:
    def __init__(self, call: LogicalCall) -> None:
        self._call = call

    def __repr__(self) -> str:
        status = self._call.status
        return f"<{type(self).__name__} {'in progress' if status is None else status.code().name}>"

    def cancel(self) -> bool:
        return self._call.cancel()

    def cancelled(self) -> bool:
        return self._call.status is not None and self._call.status.code() is grpc.StatusCode.CANCELLED

    def done(self) -> bool:
        return self._call.status is not None

    def time_remaining(self) -> float | None:
        return self._call.time_remaining()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        if self.done():
            callback(self)
        else:
            self._call.callbacks += (lambda: callback(self),)

    async def _final(self) -> AioRpcError:
        call = self._call
        await call.until()
        assert call.status is not None
        return snapshot(call.native) if call.status is FIRST_TRY_OK else call.status

    async def code(self) -> grpc.StatusCode:
        return (await self._final()).code()

    async def details(self) -> str:
        return (await self._final()).details() or ""

    async def debug_error_string(self) -> Any:
        return (await self._final()).debug_error_string()

    async def trailing_metadata(self) -> Metadata:
        return Metadata(*(await self._final()).trailing_metadata() or ())

    async def initial_metadata(self) -> Metadata:
        call = self._call
        await call.until(lambda: call.headers is not None or call.attempt)
        if call.headers is not None:
            return Metadata(*call.headers)
        if call.attempt:
            return Metadata(*await call.attempt.call.initial_metadata() or ())
        return Metadata(*(await self._final()).initial_metadata() or ())

    async def wait_for_connection(self) -> None:
        await self._call.until(lambda: self._call.connected)
        self._call.raise_error()


class _UnaryResponse(_View):
    def __await__(self) -> Generator[Any, None, Any]:
        call = self._call
        try:
            if call.driver is None and call.error is None:
                call.awaited = True
                try:
                    response = yield from call.native.__await__()
                except Exception:
                    pass  # The driver gets the same error, and decides.
                else:
                    if call.driver is None and call.error is None:
                        if call.status is None:
                            call.first_try_succeeded()
                        return response
            yield from call.until().__await__()
        except asyncio.CancelledError as cancellation:
            call.interrupt(cancellation)
            raise
        call.raise_error()
        assert call.attempt
        return call.attempt.held[0] if call.attempt.held else None


class _StreamResponse(_View):
    _iterated: bool | None = None  # Whether the caller iterates or calls read(), once it has begun.

    def __aiter__(self) -> Self:
        self._use_style(iterated=True)
        return self

    async def __anext__(self) -> Any:
        call = self._call
        try:
            if call.attempt is None:
                await call.until(lambda: call.attempt)
            attempt = call.attempt
            if attempt is not None and not attempt.held:
                # Responses that came before the server's status are delivered before it.
                if attempt.stream is not None and (call.error is None or call.error is call.status):
                    attempt.reading = True
                    try:
                        return await attempt.stream.__anext__()
                    except (StopAsyncIteration, AioRpcError):  # The driver has the real status.
                        attempt.stream = None
                    except asyncio.CancelledError:
                        # If the request iterator fails, we cancel the attempt under this reader.
                        task = asyncio.current_task()
                        ours = isinstance(call.error, Exception) and task and not task.cancelling()
                        if not (ours or attempt.cancelled_itself()):
                            raise
                    finally:
                        attempt.reading = False
                await call.until()
        except asyncio.CancelledError as cancellation:
            call.interrupt(cancellation)
            raise
        if attempt is not None and attempt.held and not isinstance(call.error, asyncio.CancelledError):
            return attempt.held.popleft()
        call.raise_error()
        raise StopAsyncIteration

    async def read(self) -> Any:
        if self._iterated is not False and not self.done():
            self._use_style(iterated=False)
        try:
            return await self.__anext__()
        except StopAsyncIteration:
            return EOF

    def _use_style(self, iterated: bool) -> None:
        if self._iterated is (not iterated):
            raise UsageError(_MIXED_STYLES)
        self._iterated = iterated

    def __del__(self) -> None:
        # The reader left in mid-stream, as with `break`. Nobody can read or cancel the rest.
        if self._iterated is not None and (driver := self._call.driver) and not driver.done():
            with suppress(RuntimeError):  # The event loop has closed.
                driver.get_loop().call_soon_threadsafe(self._call.cancel)


class _StreamRequest(_View):
    @property
    def _done_writing_flag(self) -> bool:
        """grpcio reads this from the call that an interceptor returns."""
        return self._call.requests is not None and self._call.requests.closed

    async def write(self, request: Any) -> None:
        call, requests = self._call, self._call.requests
        if requests is None or call.pump is not None:
            raise UsageError(_MIXED_STYLES)
        if call.status is not None:
            raise asyncio.InvalidStateError("RPC already finished.")
        if requests.closed:
            raise asyncio.InvalidStateError('RPC is half closed after calling "done_writing".')
        try:
            if await requests.write(request):
                return
        except asyncio.CancelledError as cancellation:
            call.interrupt(cancellation)
            raise
        call.raise_error()

    async def done_writing(self) -> None:
        call, requests = self._call, self._call.requests
        if requests is None or call.pump is not None:
            raise UsageError(_MIXED_STYLES)
        try:
            if call.status is None and not requests.closed:
                await requests.close()
        except asyncio.CancelledError as cancellation:
            call.interrupt(cancellation)
            raise


class UnaryUnaryCall(_UnaryResponse, grpc.aio.UnaryUnaryCall):  # type: ignore[type-arg]
    pass


class UnaryStreamCall(_StreamResponse, grpc.aio.UnaryStreamCall):  # type: ignore[type-arg]
    pass


class StreamUnaryCall(_StreamRequest, _UnaryResponse, grpc.aio.StreamUnaryCall):  # type: ignore[type-arg]
    pass


class StreamStreamCall(_StreamRequest, _StreamResponse, grpc.aio.StreamStreamCall):  # type: ignore[type-arg]
    pass
