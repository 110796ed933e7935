"""The server interceptor."""

import inspect
from contextlib import aclosing
from functools import partial
from math import inf
from typing import Any

import grpc

from anew.grpc.server.handlers import rebuild
from anew.grpc.server.replies import reply_to
from anew.retry import clock
from anew.retry.scope import Deadline


def server_interceptor() -> grpc.aio.ServerInterceptor:
    """Turns handlers' exceptions into statuses, and makes the caller's deadline the handler's."""
    return _Interceptor()


class _Interceptor(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self._rebuilt: dict[str, tuple[Any, Any]] = {}  # Each method's latest handler, and ours for it.

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, method = await continuation(handler_call_details), handler_call_details.method
        if handler is None:
            return None
        known, ours = self._rebuilt.get(method, (None, None))
        if known is not handler:
            if len(self._rebuilt) >= 4096:
                self._rebuilt.clear()
            ours = rebuild(handler, partial(_guard, method))
            self._rebuilt[method] = handler, ours
        return ours


def _guard(method: str, handler: Any, streams: bool) -> Any:
    """A function of the same kind as `handler`, since grpcio chooses by kind how to run it."""
    if inspect.isasyncgenfunction(handler):

        async def async_generator(request: Any, context: Any) -> Any:
            scope = _scope(context)
            try:
                with scope:
                    async with aclosing(handler(request, context)) as responses:
                        async for response in responses:
                            yield response
            except Exception as error:
                await context.abort(*reply_to(error, context, method, scope.deadline))

        return async_generator

    if inspect.iscoroutinefunction(handler):

        async def coroutine(request: Any, context: Any) -> Any:
            scope = _scope(context)
            try:
                with scope:
                    return await handler(request, context)
            except Exception as error:
                await context.abort(*reply_to(error, context, method, scope.deadline))

        return coroutine

    def generator(request: Any, context: Any) -> Any:
        scope, context = _scope(context), _SyncContext(context)
        try:
            with scope:
                yield from handler(request, context)
        except Exception as error:
            # Not abort(), which would overtake the responses that are still on their way from this thread.
            code, message, trailers = reply_to(error, context, method, scope.deadline)
            context.set_code(code)
            context.set_details(message)
            context.set_trailing_metadata(trailers)

    def function(request: Any, context: Any) -> Any:
        scope, context = _scope(context), _SyncContext(context)
        try:
            with scope:
                return handler(request, context)
        except Exception as error:
            context.abort(*reply_to(error, context, method, scope.deadline))

    return generator if streams else function


def _scope(context: Any) -> Deadline:
    """Only shows the deadline: grpcio cancels the handler itself when it passes."""
    left = context.time_remaining()
    return Deadline(inf if left is None else clock.now() + left)


class _SyncContext:
    """A sync handler's context, with the getters that grpcio gives only to async ones."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._set: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name in ("code", "details", "trailing_metadata"):
            return partial(self._set.get, name)
        return getattr(self._context, name)

    def set_code(self, code: Any) -> None:
        self._context.set_code(self._keep("code", code))

    def set_details(self, details: str) -> None:
        self._context.set_details(self._keep("details", details))

    def set_trailing_metadata(self, trailers: Any) -> None:
        self._context.set_trailing_metadata(self._keep("trailing_metadata", trailers))

    def _keep(self, name: str, value: Any) -> Any:
        self._set[name] = value
        return value
