"""The four call objects that stubs return: views of a logical call, with grpcio's interface."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any, Self

import grpc
from grpc.aio import EOF, AioRpcError, Metadata, UsageError

from anew.grpc import quirks
from anew.grpc.client.logical import FIRST_TRY_OK, LogicalCall

_MIXED_STYLES = "The iterator and read/write APIs may not be mixed on a single RPC."


class _View(quirks.ForeignCall):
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
            self._call.at_end(lambda: callback(self))

    async def _final(self) -> AioRpcError:
        call = self._call
        await call.until()
        assert call.status is not None
        return quirks.snapshot(call.first) if call.status is FIRST_TRY_OK else call.status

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
        await call.until(lambda: call.headers is not None or call.answer)
        if call.headers is not None:
            return Metadata(*call.headers)
        if call.answer:
            return Metadata(*await call.answer.native.initial_metadata() or ())
        return Metadata(*(await self._final()).initial_metadata() or ())

    async def wait_for_connection(self) -> None:
        await self._call.until(lambda: self._call.connected)
        self._call.raise_error()


class _UnaryResponse(_View):
    def __await__(self) -> Generator[Any, None, Any]:
        call = self._call
        try:
            while call.status is None:
                yield from call.change()
        except asyncio.CancelledError as cancellation:
            call.interrupt(cancellation)
            raise
        if call.status is FIRST_TRY_OK:
            return (yield from call.first.__await__())
        call.raise_error()
        assert call.answer
        return call.answer.response()


class _StreamResponse(_View):
    _iterated: bool | None = None  # Whether the caller iterates or calls read(), once it has begun.

    def __aiter__(self) -> Self:
        self._use_style(iterated=True)
        return self

    async def __anext__(self) -> Any:
        call = self._call
        try:
            if call.answer is None:
                await call.until(lambda: call.answer)
            # Responses that came before the server's status are delivered before it.
            readable = call.error is None or call.error is call.status
            if call.answer and readable and (response := await call.answer.read()) is not EOF:
                return response
            await call.until()
        except asyncio.CancelledError as cancellation:
            call.interrupt(cancellation)
            raise
        cancelled = isinstance(call.error, asyncio.CancelledError)
        if call.answer and not cancelled and (response := call.answer.take_held()) is not EOF:
            return response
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
        if self._iterated is not None:
            self._call.abandon()


class _StreamRequest(_View, quirks.ForeignWriter):
    def __init__(self, call: LogicalCall, end_is_queued: Callable[[], bool] = bool) -> None:
        self._call, self._end_is_queued = call, end_is_queued

    def _has_stopped_writing(self) -> bool:
        return bool(self._call.requests and self._call.requests.closed) or self._end_is_queued()

    async def write(self, request: Any) -> None:
        call, requests = self._call, self._call.requests
        if call.is_pumped:
            raise UsageError(_MIXED_STYLES)
        if requests is None:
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
        if call.is_pumped:
            raise UsageError(_MIXED_STYLES)
        try:
            if requests is not None and not requests.closed:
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


quirks.pass_as_response_iterator(StreamStreamCall)
