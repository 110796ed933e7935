"""What runs around an ordinary handler. It is of the same kind, by which grpcio chooses how to run it."""

import asyncio
import inspect
from contextlib import aclosing, suppress
from math import inf
from typing import Any

import grpc

from anew.errors.chain import related
from anew.grpc.server.context import Context, SyncContext, mark_sent_once
from anew.grpc.server.replies import Reply, abort, reply_to
from anew.grpc.server.uploads import Upload, UploadCutError
from anew.retry import clock
from anew.retry.events import logger
from anew.retry.scope import Deadline


def guard(method: str, upload: Upload | None, handler: Any, streams: bool) -> Any:
    if inspect.isasyncgenfunction(handler):

        async def async_generator(request: Any, native: Any) -> Any:
            scope = _scope(native)
            context = Context(native, scope, upload)
            try:
                with scope:
                    requests = upload.checked(request, native) if upload else request
                    async with aclosing(handler(requests, context)) as responses:
                        async for response in responses:
                            yield response
            except (Exception, asyncio.CancelledError) as error:
                await _fail(error, context, method, scope)
            if scope.has_sent_once():
                mark_sent_once(context, raised=False)

        return async_generator

    if inspect.iscoroutinefunction(handler):

        async def coroutine(request: Any, native: Any) -> Any:
            scope = _scope(native)
            context = Context(native, scope, upload)
            try:
                with scope:
                    response = await handler(upload.checked(request, native) if upload else request, context)
            except (Exception, asyncio.CancelledError) as error:
                await _fail(error, context, method, scope)
            if scope.has_sent_once():
                mark_sent_once(context, raised=False)
            return response

        return coroutine

    def generator(request: Any, native: Any) -> Any:
        scope = _scope(native)
        context = SyncContext(native, scope, upload)
        try:
            with scope:
                yield from handler(upload.checked_in_thread(request, native) if upload else request, context)
        except UploadCutError:
            return  # Nobody waits for this thread any more, so asyncio would log the error as lost.
        except Exception as error:
            # Not abort(), which would overtake the responses that are still on their way from this thread.
            reply = _reply(error, context, method, scope)
            context.set_code(reply.code)
            context.set_details(reply.message)
            context.set_trailing_metadata(reply.trailers)
        if scope.has_sent_once():
            mark_sent_once(context, raised=False)

    def function(request: Any, native: Any) -> Any:
        scope = _scope(native)
        context = SyncContext(native, scope, upload)
        try:
            with scope:
                response = handler(upload.checked_in_thread(request, native) if upload else request, context)
        except Exception as error:
            reply = _reply(error, context, method, scope)
            context.set_details(reply.message)
            if not reply.is_bug:
                return context.abort(reply.code, reply.message, reply.trailers)
            with suppress(grpc.aio.BaseError):
                context.abort(reply.code, reply.message, reply.trailers)
            raise
        if scope.has_sent_once():
            mark_sent_once(context, raised=False)
        return response

    return generator if streams else function


def _scope(context: Any) -> Deadline:
    """Only shows the deadline: grpcio cancels the handler itself when it passes."""
    left = context.time_remaining()
    return Deadline(inf if left is None else clock.now() + left)


async def _fail(error: BaseException, context: Context, method: str, scope: Deadline) -> None:
    # A CancelledError that the handler only met, as from a cancelled call,
    # would leave the RPC without a status.
    task = asyncio.current_task()
    if isinstance(error, asyncio.CancelledError) and (task is None or task.cancelling()):
        raise error
    reply = _reply(error, context, method, scope)
    await abort(context, reply.code, reply.message, reply.trailers, error if reply.is_bug else None)


def _reply(error: BaseException, context: Context, method: str, scope: Deadline) -> Reply:
    """Raises what grpcio must handle itself."""
    for other in related(error):
        if isinstance(other, grpc.aio.AbortError):  # The status has been sent.
            if not isinstance(error, grpc.aio.AbortError | ExceptionGroup):
                logger.error("%s raised an exception after it had aborted", method, exc_info=error)
            raise other
    if isinstance(error, grpc.aio.BaseError) and not isinstance(error, grpc.aio.UsageError):
        if scope.has_sent_once():
            mark_sent_once(context, raised=True)
        raise error  # The client has gone, or the server is stopping.
    return reply_to(error, context, method, scope)
