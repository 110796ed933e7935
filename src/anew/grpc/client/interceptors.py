"""The same logical call, started from client interceptors."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Any

import grpc

from anew import quirks
from anew.grpc.client import shapes
from anew.grpc.client.invocation import Invocation, Method
from anew.grpc.client.logical import LogicalCall
from anew.grpc.client.messages import as_copies
from anew.grpc.client.routes import BUFFER_LIMIT, Methods, Router
from anew.grpc.client.service_config import ServiceConfig
from anew.retry.policy import Policy

_COPIES = as_copies()


def client_interceptors(
    policy: Policy | None = None,
    *,
    methods: Methods | None = None,
    once: str | Iterable[str] = (),
    service_config: ServiceConfig | None = None,
    buffer_limit: int = BUFFER_LIMIT,
) -> list[Any]:
    """Interceptors that retry as `wrap_channel` does, except that they cannot wait for the connection.

    There are four, because grpcio registers an object for one shape only. They keep each method's
    budget, so make a set for each channel.
    """
    router = Router(policy, methods, once, service_config, buffer_limit)
    return [kind(router) for kind in (_UnaryUnary, _UnaryStream, _StreamUnary, _StreamStream)]


def _transmit(
    continuation: Any,
    method: Any,
    request: Any,
    timeout: float | None,
    metadata: Any,
    credentials: Any,
    wait_for_ready: bool | None,
    compression: None,
) -> Any:
    """Each attempt gets metadata of its own, since interceptors below may add to it."""
    metadata = grpc.aio.Metadata(*metadata) if metadata else grpc.aio.Metadata()
    details = grpc.aio.ClientCallDetails(method, timeout, metadata, credentials, wait_for_ready)
    return continuation(details, request)


def _channel_state(transmit: Any) -> grpc.ChannelConnectivity | None:
    return quirks.channel_state_behind(transmit.args[0])


class _Interceptor:
    _view: Any

    def __init__(self, router: Router) -> None:
        self._router = router
        self._streams = hasattr(self._view, "write"), hasattr(self._view, "read")
        self._calls: set[LogicalCall] = set()  # An event loop does not keep a waiting task alive.

    async def _intercept(self, continuation: Any, details: Any, request: Any) -> Any:
        name, (writes, reads) = details.method, self._streams
        route = self._router.route(name.decode() if isinstance(name, bytes) else name, reads)
        invocation = Invocation(
            Method(route, _COPIES, asyncio.get_running_loop(), writes, reads, None, _channel_state),
            partial(_transmit, continuation, name),
            request,
            details.timeout,
            details.metadata,
            details.credentials,
            details.wait_for_ready,
            None,
        )
        call = LogicalCall(invocation, self._calls)
        await call.start_intercepted(request if writes else None)
        # A stream's view is returned at once: until then, grpcio holds back write().
        return self._view(call, quirks.end_is_queued(continuation)) if writes else self._view(call)


class _UnaryUnary(_Interceptor, grpc.aio.UnaryUnaryClientInterceptor):
    _view = shapes.UnaryUnaryCall
    intercept_unary_unary: Any = _Interceptor._intercept


class _UnaryStream(_Interceptor, grpc.aio.UnaryStreamClientInterceptor):
    _view = shapes.UnaryStreamCall
    intercept_unary_stream: Any = _Interceptor._intercept


class _StreamUnary(_Interceptor, grpc.aio.StreamUnaryClientInterceptor):
    _view = shapes.StreamUnaryCall
    intercept_stream_unary: Any = _Interceptor._intercept


class _StreamStream(_Interceptor, grpc.aio.StreamStreamClientInterceptor):
    _view = shapes.StreamStreamCall
    intercept_stream_stream: Any = _Interceptor._intercept
