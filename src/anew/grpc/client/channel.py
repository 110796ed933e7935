"""The channel wrapper."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import grpc

from anew import checks
from anew.grpc import quirks
from anew.grpc.client import shapes
from anew.grpc.client.connection import Connection
from anew.grpc.client.interceptors import RetryingInterceptor
from anew.grpc.client.logical import LogicalCall
from anew.grpc.client.messages import Serializer, as_bytes, as_copies, is_proto_plus
from anew.grpc.client.routes import BUFFER_LIMIT, Methods, Router
from anew.grpc.client.sender import Method, Sender
from anew.grpc.client.service_config import ServiceConfig
from anew.retry.policy import Policy


def wrap_channel(
    channel: grpc.aio.Channel,
    policy: Policy | None = None,
    *,
    methods: Methods | None = None,
    once: str | Iterable[str] = (),
    service_config: ServiceConfig | None = None,
    reconnect_timeout: checks.Duration = 10.0,
    buffer_limit: int = BUFFER_LIMIT,
) -> grpc.aio.Channel:
    """A channel whose calls are retried, for use under any stub. Closing it closes `channel`.

    Args:
        policy: For methods that have no other. By default `retrying()`, or none under a service config.
        methods: Policies by `/package.Service/Method` or `/package.Service/`. A method mapped to
            `None` is sent once, and no outer layer repeats the code that sent it.
        once: Methods, named in the same way, that the server runs at most once for each key. They are
            retried safely.
        service_config: A gRPC service config, as JSON or a mapping.
        reconnect_timeout: How long, in all, a call may wait for the channel to connect.
        buffer_limit: The bytes of a request stream that are kept for replay. Past it, the call commits.
    """
    if not isinstance(channel, grpc.aio.Channel):
        raise TypeError(
            f"wrap_channel takes an async channel, from grpc.aio.insecure_channel() or secure_channel(); "
            f"got {type(channel).__module__}.{type(channel).__name__}"
        )
    # Each layer would repeat the methods that only the other knows to be send-once or once-only.
    below = channel, *quirks.interceptors_of(channel)
    if any(isinstance(layer, RetryingChannel | RetryingInterceptor) for layer in below):
        raise ValueError(
            "this channel has anew's retries already, from wrap_channel() or client_interceptors(); "
            "wrap the plain channel once, with all the options"
        )
    connection = Connection(channel, checks.seconds("reconnect_timeout", reconnect_timeout))
    return RetryingChannel(channel, Router(policy, methods, once, service_config, buffer_limit), connection)


class _OpenCalls(set[LogicalCall]):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.closed = loop, False

    async def close(self, grace: float | None) -> None:
        self.closed = True
        try:
            if grace:
                with suppress(TimeoutError):
                    async with asyncio.timeout(grace):
                        for call in list(self):
                            await call.until()
        finally:
            for call in list(self):
                call.cancel()


class _MultiCallable(quirks.ForeignMultiCallable):
    _view: Any

    def __init__(
        self, router: Router, method: Method, native: Any, calls: _OpenCalls, check: Callable[[], None] | None
    ) -> None:
        """`check` must pass before the first call."""
        super().__init__(router, method.route.name)
        self._how, self._native, self._calls, self._check = method, native, calls, check

    def _prepare(self) -> None:
        if self._calls.closed:
            raise grpc.aio.UsageError("Channel is closed.")
        if self._check:
            self._check()
            self._check = None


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
        if self._calls.closed or self._check:
            self._prepare()
        sender = Sender(
            self._how, self._native, request, timeout, metadata, credentials, wait_for_ready, compression
        )
        call = LogicalCall(sender, self._calls.loop, self._calls)
        call.start()
        return self._view(call)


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
        self._prepare()
        sender = Sender(
            self._how, self._native, None, timeout, metadata, credentials, wait_for_ready, compression
        )
        call = LogicalCall(sender, self._calls.loop, self._calls)
        call.start(request_iterator)
        return self._view(call)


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
        channel, router = self._channel, self._router
        streams = shape.startswith("stream"), shape.endswith("stream")
        route = router.route(method.decode() if isinstance(method, bytes) else method, streams[1])
        intercepted = quirks.has_interceptors(channel, shape)
        freezer = as_copies(request_serializer) if intercepted else as_bytes(request_serializer)
        serializer = request_serializer if intercepted else None
        native = getattr(channel, shape)(method, serializer, response_deserializer, *args, **kwargs)

        def beside(_: object, suffix: str) -> Any:
            return getattr(channel, shape)(
                route.name + suffix, serializer, response_deserializer if intercepted else None
            )

        how = Method(route, freezer, *streams, self._connection, lambda _: channel.get_state(), beside)
        # proto-plus has no descriptors of services, but its clients make all their methods before a call.
        check = partial(router.check_against_stubs, route.name) if is_proto_plus(request_serializer) else None
        return kind(router, how, native, self._calls, check)

    return make


class RetryingChannel(quirks.ForeignChannel, grpc.aio.Channel):
    unary_unary = _factory("unary_unary", _UnaryUnary)
    unary_stream = _factory("unary_stream", _UnaryStream)
    stream_unary = _factory("stream_unary", _StreamUnary)
    stream_stream = _factory("stream_stream", _StreamStream)

    _channel: grpc.aio.Channel

    def __init__(self, channel: grpc.aio.Channel, router: Router, connection: Connection) -> None:
        self._channel, self._router, self._connection = channel, router, connection
        self._calls = _OpenCalls(quirks.loop_of(channel))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self, grace: float | None = None) -> None:
        """Refuse new calls, give those in progress `grace` seconds, and cancel the rest."""
        if grace:
            checks.seconds("grace", grace)
        try:
            await self._calls.close(grace)
        finally:
            await self._channel.close(None)

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._channel.get_state(try_to_connect)

    async def wait_for_state_change(self, last_observed_state: grpc.ChannelConnectivity) -> None:
        await self._channel.wait_for_state_change(last_observed_state)

    async def channel_ready(self) -> None:
        await self._channel.channel_ready()
