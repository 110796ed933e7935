"""The same logical call, started from client interceptors."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import grpc

from anew.grpc import quirks
from anew.grpc.client import shapes
from anew.grpc.client.logical import LogicalCall
from anew.grpc.client.messages import as_copies
from anew.grpc.client.routes import BUFFER_LIMIT, Methods, Router
from anew.grpc.client.sender import Method, Sender
from anew.grpc.client.service_config import ServiceConfig
from anew.retry.policy import Policy
from anew.retry.timing.runtime import running_task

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
    details: Any,
    request: Any,
    timeout: float | None,
    metadata: Any,
    credentials: Any,
    wait_for_ready: bool | None,
    compression: None,
) -> Any:
    if (
        timeout != details.timeout
        or metadata
        or details.metadata
        or wait_for_ready is not details.wait_for_ready
    ):
        # Each attempt gets metadata of its own, since interceptors below may add to it.
        metadata = grpc.aio.Metadata(*metadata or ())
        details = grpc.aio.ClientCallDetails(details.method, timeout, metadata, credentials, wait_for_ready)
    return continuation(details, request)


def _channel_state(transmit: Any) -> grpc.ChannelConnectivity | None:
    return quirks.channel_state_behind(transmit.args[0])


def _beside(transmit: Any, suffix: str) -> Any:
    continuation, details = transmit.args
    name = details.method + (suffix.encode() if isinstance(details.method, bytes) else suffix)
    rest = details.timeout, details.metadata, details.credentials, details.wait_for_ready
    return partial(_transmit, continuation, grpc.aio.ClientCallDetails(name, *rest))


def _method(router: Router, writes: bool, reads: bool, name: str | bytes) -> Method:
    route = router.route(name.decode() if isinstance(name, bytes) else name, reads)
    return Method(route, _COPIES, writes, reads, None, _channel_state, _beside)


class RetryingInterceptor:
    _view: Any

    def __init__(self, router: Router) -> None:
        self._writes, reads = hasattr(self._view, "write"), hasattr(self._view, "read")
        self._method = lru_cache(4096)(partial(_method, router, self._writes, reads))
        self._calls: set[LogicalCall] = set()  # An event loop does not keep a waiting task alive.

    async def _intercept(self, continuation: Any, details: Any, request: Any) -> Any:
        sender = Sender(
            self._method(details.method),
            partial(_transmit, continuation, details),
            request,
            details.timeout,
            details.metadata,
            details.credentials,
            details.wait_for_ready,
            None,
        )
        task = running_task()
        assert task is not None
        call = LogicalCall(sender, task.get_loop(), self._calls)
        if not self._writes:
            await call.start_intercepted()
            return self._view(call)
        call.start(request)  # The view is returned at once: until then, grpcio holds back write().
        return self._view(call, quirks.copy_writes(continuation, _COPIES.freeze))


class _UnaryUnary(RetryingInterceptor, grpc.aio.UnaryUnaryClientInterceptor):
    _view = shapes.UnaryUnaryCall
    intercept_unary_unary: Any = RetryingInterceptor._intercept


class _UnaryStream(RetryingInterceptor, grpc.aio.UnaryStreamClientInterceptor):
    _view = shapes.UnaryStreamCall
    intercept_unary_stream: Any = RetryingInterceptor._intercept


class _StreamUnary(RetryingInterceptor, grpc.aio.StreamUnaryClientInterceptor):
    _view = shapes.StreamUnaryCall
    intercept_stream_unary: Any = RetryingInterceptor._intercept


class _StreamStream(RetryingInterceptor, grpc.aio.StreamStreamClientInterceptor):
    _view = shapes.StreamStreamCall
    intercept_stream_stream: Any = RetryingInterceptor._intercept
