"""What runs around an ordinary handler. It is of the same kind, by which grpcio chooses how to run it."""

import asyncio
import inspect
from contextlib import aclosing, suppress
from math import inf
from types import TracebackType
from typing import Any, Self

import grpc

from anew.errors.chain import raise_again, related
from anew.grpc.server.context import Context, SyncContext, mark_sent_once
from anew.grpc.server.replies import Reply, abort, reply_to
from anew.grpc.server.uploads import Upload, UploadCutError
from anew.retry.reporting.logs import logger
from anew.retry.scope import Deadline
from anew.retry.timing import clock


def wrap_handler(method: str, upload: Upload | None, handler: Any, streams: bool) -> Any:
    async def async_generator(request: Any, native: Any) -> Any:
        async with (
            _AsyncHandling(method, upload, request, native) as rpc,
            aclosing(handler(rpc.request, rpc.context)) as responses,
        ):
            async for response in responses:
                yield response

    async def coroutine(request: Any, native: Any) -> Any:
        async with _AsyncHandling(method, upload, request, native) as rpc:
            return await handler(rpc.request, rpc.context)

    def generator(request: Any, native: Any) -> Any:
        with _SyncHandling(method, upload, request, native, streams) as rpc:
            yield from handler(rpc.request, rpc.context)

    def function(request: Any, native: Any) -> Any:
        with _SyncHandling(method, upload, request, native, streams) as rpc:
            return handler(rpc.request, rpc.context)

    if inspect.isasyncgenfunction(handler):
        return async_generator
    return coroutine if inspect.iscoroutinefunction(handler) else generator if streams else function


class _Handling:
    """One RPC's handler runs inside this, which shows it the deadline and turns its error into a status."""

    request: Any
    context: Context

    def __init__(self, method: str, native: Any) -> None:
        left = native.time_remaining()
        self._method = method
        self._scope = Deadline(inf if left is None else clock.now() + left)  # grpcio does the cancelling.

    def _leave(self, error: BaseException | None, traceback: TracebackType | None) -> BaseException | None:
        """End the scope, and give the error with which the handler has ended."""
        try:
            self._scope.__exit__(None, error, traceback)
        except TimeoutError as timeout:
            return timeout
        if error is None and self._scope.has_sent_once():
            mark_sent_once(self.context, raised=False)
        return error

    def _reply(self, error: BaseException) -> Reply:
        """Raises what grpcio must handle itself."""
        for other in related(error):
            if isinstance(other, grpc.aio.AbortError):  # The status has been sent.
                if not isinstance(error, grpc.aio.AbortError | ExceptionGroup):
                    logger.error("%s raised an exception after it had aborted", self._method, exc_info=error)
                raise other
        if isinstance(error, grpc.aio.BaseError) and not isinstance(error, grpc.aio.UsageError):
            if self._scope.has_sent_once():
                mark_sent_once(self.context, raised=True)
            raise error  # The client has gone, or the server is stopping.
        return reply_to(error, self.context, self._method, self._scope)


class _AsyncHandling(_Handling):
    def __init__(self, method: str, upload: Upload | None, request: Any, native: Any) -> None:
        _Handling.__init__(self, method, native)
        self.request = upload.checked(request, native) if upload else request
        self.context = Context(native, self._scope, upload)

    async def __aenter__(self) -> Self:
        self._scope.__enter__()
        return self

    async def __aexit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        error = self._leave(error, traceback)
        # A CancelledError that the handler only met, as from a cancelled call,
        # would leave the RPC without a status.
        if isinstance(error, Exception) or (
            isinstance(error, asyncio.CancelledError) and not _is_cancelled()
        ):
            reply = self._reply(error)
            await abort(
                self.context, reply.code, reply.message, reply.trailers, error if reply.is_bug else None
            )


class _SyncHandling(_Handling):
    def __init__(self, method: str, upload: Upload | None, request: Any, native: Any, streams: bool) -> None:
        _Handling.__init__(self, method, native)
        self.request = upload.checked_in_thread(request, native) if upload else request
        self.context = SyncContext(native, self._scope, upload)
        self._streams = streams

    def __enter__(self) -> Self:
        self._scope.__enter__()
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        error, context = self._leave(error, traceback), self.context
        if not isinstance(error, Exception):
            return False
        if self._streams and isinstance(error, UploadCutError):
            return True  # Nobody waits for this thread any more, so asyncio would log the error as lost.
        reply = self._reply(error)
        context.set_details(reply.message)
        if self._streams:
            # Not abort(), which would overtake the responses that are still on their way from this thread.
            context.set_code(reply.code)
            context.set_trailing_metadata(reply.trailers)
        elif reply.is_bug:
            with suppress(grpc.aio.BaseError):
                context.abort(reply.code, reply.message, reply.trailers)
            raise_again(error)
        else:
            context.abort(reply.code, reply.message, reply.trailers)
        return True


def _is_cancelled() -> bool:
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0
