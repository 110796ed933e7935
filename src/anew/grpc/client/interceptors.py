"""The same logical call, started from client interceptors."""

import asyncio
from typing import Any

import grpc

from anew.grpc.client import shapes
from anew.grpc.client.call import LogicalCall, Method
from anew.grpc.client.messages import as_copies
from anew.grpc.client.routes import BUFFER_LIMIT, Methods, Router
from anew.grpc.client.service_config import ServiceConfig
from anew.retry.policy import Policy

_COPIES = as_copies()


def client_interceptors(
    policy: Policy | None = None,
    *,
    methods: Methods | None = None,
    service_config: ServiceConfig | None = None,
    buffer_limit: int = BUFFER_LIMIT,
) -> list[Any]:
    """Interceptors that retry as `wrap_channel` does, except that they cannot wait for the connection.

    There are four, because grpcio registers an object for one shape only. They share one budget,
    so make a set for each channel.
    """
    router = Router(policy, methods, service_config, buffer_limit)
    return [kind(router) for kind in (_UnaryUnary, _UnaryStream, _StreamUnary, _StreamStream)]


class _Interceptor:
    _view: Any

    def __init__(self, router: Router) -> None:
        self._router = router
        self._streams = hasattr(self._view, "write"), hasattr(self._view, "read")

    async def _intercept(self, continuation: Any, details: Any, request: Any) -> Any:
        async def send(
            request: Any,
            timeout: float | None,
            metadata: Any,
            credentials: Any,
            wait_for_ready: Any,
            **_: Any,
        ) -> Any:
            metadata = grpc.aio.Metadata(*metadata or ())
            return await continuation(
                grpc.aio.ClientCallDetails(details.method, timeout, metadata, credentials, wait_for_ready),
                request,
            )

        name = details.method.decode() if isinstance(details.method, bytes) else details.method
        method = Method(self._router.route(name), send, _COPIES, asyncio.get_running_loop(), *self._streams)
        call = LogicalCall(
            method,
            request,
            details.timeout,
            details.metadata,
            details.credentials,
            details.wait_for_ready,
            None,
        )
        await call.start_intercepted()
        return self._view(call)  # A stream's view is returned at once: until then, grpcio holds back write().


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
