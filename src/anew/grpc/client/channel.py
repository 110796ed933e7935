"""The channel wrapper."""

import asyncio
from contextlib import suppress
from typing import Any, Self

import grpc

from anew.grpc.client import shapes
from anew.grpc.client.call import LogicalCall, Method
from anew.grpc.client.connection import Connection
from anew.grpc.client.messages import Serializer, as_bytes, as_copies
from anew.grpc.client.routes import BUFFER_LIMIT, Methods, Router
from anew.grpc.client.service_config import ServiceConfig
from anew.retry import checks
from anew.retry.policy import Policy


def wrap_channel(
    channel: grpc.aio.Channel,
    policy: Policy | None = None,
    *,
    methods: Methods | None = None,
    service_config: ServiceConfig | None = None,
    reconnect_timeout: checks.Duration = 10.0,
    buffer_limit: int = BUFFER_LIMIT,
) -> grpc.aio.Channel:
    """A channel whose calls are retried, for use under any stub. Closing it closes `channel`.

    Args:
        policy: For methods that have no other. By default `retrying()`, or none under a service config.
        methods: Policies by `/package.Service/Method` or `/package.Service/`. A method mapped to
            `None` is sent once, and no outer layer retries its error.
        service_config: A gRPC service config, as JSON or a mapping.
        reconnect_timeout: How long, in all, a call may wait for the channel to connect.
        buffer_limit: The bytes of a request stream that are kept for replay. Past it, the call commits.
    """
    if not isinstance(channel, grpc.aio.Channel):
        raise TypeError(
            f"wrap_channel takes an async channel, from grpc.aio.insecure_channel() or secure_channel(); "
            f"got {type(channel).__module__}.{type(channel).__name__}"
        )
    connection = Connection(channel, checks.seconds("reconnect_timeout", reconnect_timeout))
    return RetryingChannel(channel, Router(policy, methods, service_config, buffer_limit, connection))


class _MultiCallable:
    _view: Any

    def __init__(self, method: Method) -> None:
        self._how = method
        # As on grpcio's own multicallables, by which a decorator tells one method from another.
        self._method, self._channel = method.route.operation.name.encode(), method.route.router


class _UnaryRequest(_MultiCallable):
    def __call__(
        self,
        request: Any,
        *,
        timeout: float | None = None,
        metadata: Any = None,
        credentials: Any = None,
        wait_for_ready: bool | None = None,
        compression: Any = None,
    ) -> Any:
        return self._view(
            LogicalCall(self._how, request, timeout, metadata, credentials, wait_for_ready, compression)
        )


class _StreamRequest(_MultiCallable):
    def __call__(
        self,
        request_iterator: Any = None,
        timeout: float | None = None,
        metadata: Any = None,
        credentials: Any = None,
        wait_for_ready: bool | None = None,
        compression: Any = None,
    ) -> Any:
        return self._view(
            LogicalCall(
                self._how, request_iterator, timeout, metadata, credentials, wait_for_ready, compression
            )
        )


class _UnaryUnary(_UnaryRequest, grpc.aio.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    _view = shapes.UnaryUnaryCall


class _UnaryStream(_UnaryRequest, grpc.aio.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    _view = shapes.UnaryStreamCall


class _StreamUnary(_StreamRequest, grpc.aio.StreamUnaryMultiCallable):  # type: ignore[type-arg]
    _view = shapes.StreamUnaryCall


class _StreamStream(_StreamRequest, grpc.aio.StreamStreamMultiCallable):  # type: ignore[type-arg]
    _view = shapes.StreamStreamCall


def _factory(shape: str, kind: type[_MultiCallable]) -> Any:
    def make(
        self: "RetryingChannel",
        method: str,
        request_serializer: Serializer | None = None,
        response_deserializer: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> _MultiCallable:
        channel = self._channel
        # grpcio has no public way to ask. A channel that does not say is taken to have interceptors.
        intercepted = getattr(channel, f"_{shape}_interceptors", True)
        keeper = as_copies(request_serializer) if intercepted else as_bytes(request_serializer)
        serializer = request_serializer if intercepted else None
        send = getattr(channel, shape)(method, serializer, response_deserializer, *args, **kwargs)
        route = self._router.route(method.decode() if isinstance(method, bytes) else method)
        return kind(
            Method(route, send, keeper, self._loop, shape.startswith("stream"), shape.endswith("stream"))
        )

    return make


class RetryingChannel(grpc.aio.Channel):
    unary_unary = _factory("unary_unary", _UnaryUnary)
    unary_stream = _factory("unary_stream", _UnaryStream)
    stream_unary = _factory("stream_unary", _StreamUnary)
    stream_stream = _factory("stream_stream", _StreamStream)

    def __init__(self, channel: grpc.aio.Channel, router: Router) -> None:
        self._channel = channel
        self._router = router
        # A channel belongs to one event loop, which need not be running yet.
        self._loop: asyncio.AbstractEventLoop = getattr(channel, "_loop", None) or asyncio.get_running_loop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self, grace: float | None = None) -> None:
        """Refuse new calls, give those in progress `grace` seconds, and cancel the rest."""
        router = self._router
        if grace:
            checks.seconds("grace", grace)
        router.closed = True
        try:
            if grace:
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace):
                        for call in list(router.calls):
                            await call.until()
        finally:
            for call in list(router.calls):
                call.cancel()
            await self._channel.close(None)

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._channel.get_state(try_to_connect)

    async def wait_for_state_change(self, last_observed_state: grpc.ChannelConnectivity) -> None:
        await self._channel.wait_for_state_change(last_observed_state)

    async def channel_ready(self) -> None:
        await self._channel.channel_ready()
