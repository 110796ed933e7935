"""Sending the attempts of one call, as its caller asked for it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

import grpc

from anew.grpc import quirks
from anew.grpc.client.connection import Connection
from anew.grpc.client.effect import Effect, hear_remote
from anew.grpc.client.messages import Freezer, blank_like
from anew.grpc.client.routes import Route
from anew.grpc.client.throttle import Throttle
from anew.grpc.once.protocol import FIRST_CONTACT, PREVIOUS_ATTEMPTS
from anew.once.keys import KEY, NO_STORE
from anew.retry.options import Options
from anew.retry.plan import Plan
from anew.retry.scope import current, enclosing, lasting_deadline, nearest_deadline
from anew.retry.timing import clock

_READY = grpc.ChannelConnectivity.READY


@dataclass(frozen=True, slots=True)
class Method:
    """What is the same for every call of one method of a stub."""

    route: Route
    freezer: Freezer
    streams_requests: bool
    streams_responses: bool
    connection: Connection | None  # Interceptors have none.
    # The channel's state, given what sends its RPCs; `None` where it cannot be told.
    state: Callable[[Any], grpc.ChannelConnectivity | None]
    # Given the same, what sends RPCs of this shape to the method whose name has a suffix after this one's.
    beside: Callable[[Any, str], Any]


class Sender:
    """`transmit` is a native multicallable, or a function like one that gives an awaitable of the call."""

    __slots__ = (
        "_compression",
        "_credentials",
        "_metadata",
        "_scope",
        "_transmit",
        "deadline",
        "effect",
        "method",
        "plan",
        "request",
        "started",
        "streams",
        "undriven_timeout",
        "wait_for_ready",
    )

    def __init__(
        self,
        method: Method,
        transmit: Any,
        request: Any,
        timeout: float | None,
        metadata: Any,
        credentials: Any,
        wait_for_ready: bool | None,
        compression: Any,
    ) -> None:
        route = method.route
        self.method, self._transmit, self._credentials = method, transmit, credentials
        self._compression = compression
        self._metadata = tuple(metadata) if metadata else None
        self.wait_for_ready = route.config.wait_for_ready if wait_for_ready is None else wait_for_ready
        self.streams = method.streams_requests or method.streams_responses
        self.request = None if method.streams_requests else method.freezer.freeze(request)
        self.plan = plan = route.plan
        limit = plan.options.timeout
        self._scope = scope = current.get()
        if scope is not None and not route.is_named:
            options = next((outer.options for outer in enclosing(scope) if outer.options), None)
            if options is not None:
                self.plan = Plan(Options({"per": None}, options) if options.per else options, plan.operation)
                limit = inf if self.streams else options.timeout  # A stream may outlive the block.
        if route.config.timeout < limit:
            limit = route.config.timeout
        self.started = clock.now()
        if timeout is not None and timeout < limit:
            limit = timeout
        self.deadline = self.started + limit
        options = self.plan.options
        # The timeout of a first try that needs no driver; zero or less if it needs one.
        if (
            self.streams
            or options.breaker
            or options.attempt_timeout < inf
            or (route.has_effect and not self._is_recognised())
        ):
            self.undriven_timeout = 0.0
        else:
            self.undriven_timeout = limit if scope is None else self.limit() - self.started
        self.effect = Effect(route, self._metadata, self.request) if route.has_effect else None

    def _is_recognised(self) -> bool:
        """Whether a once-only call has nothing to learn or to wait for before its first attempt."""
        ledger = self.method.route.ledger
        return ledger is not None and ledger.store != NO_STORE and self.channel_state() is _READY

    def limit(self) -> float:
        """The nearer of the call's own deadline and the one that it inherits."""
        if self._scope is None:
            return self.deadline
        inherited = (lasting_deadline if self.streams else nearest_deadline)(self._scope)
        # A hair late, so that the enclosing timer rings first and not in the middle of the clean-up.
        return min(self.deadline, inherited + 0.002)

    def send(self, request: Any, timeout: float, previous: int) -> Any:
        metadata = self._metadata if self.effect is None else self.effect.headers()
        if previous:
            others = (item for item in metadata or () if item[0] != PREVIOUS_ATTEMPTS)
            metadata = (*others, (PREVIOUS_ATTEMPTS, str(previous)))
        return self._transmit(
            request,
            timeout=timeout if timeout < quirks.LONGEST_TIMEOUT else None,
            metadata=metadata,
            credentials=self._credentials,
            wait_for_ready=self.wait_for_ready,
            compression=self._compression,
        )

    def introduce(self, timeout: float) -> Any:
        """Send the first contact of a once-only method, with this call's credentials and an empty request."""
        return self.method.beside(self._transmit, FIRST_CONTACT)(
            iter(()) if self.method.streams_requests else blank_like(self.request),
            timeout=timeout if timeout < quirks.LONGEST_TIMEOUT else None,
            metadata=tuple(item for item in self._metadata or () if item[0].lower() != KEY),
            credentials=self._credentials,
            wait_for_ready=self.wait_for_ready,
            compression=None,
        )

    def channel_state(self) -> grpc.ChannelConnectivity | None:
        return self.method.state(self._transmit) if self._transmit else None

    def ended_ok(self, trailers: Any) -> None:
        """Tell those who wait for the very end. Call it in the caller's context."""
        if type(self.plan.budget) is Throttle:
            self.plan.budget.credit()
        if (connection := self.method.connection) is not None and connection.is_dead:
            connection.revive()
        if self.effect is not None:
            self.effect.succeeded(trailers)
        elif trailers:
            hear_remote(self.method.route.name, trailers)

    def release(self) -> None:
        """Nothing more will be sent. An interceptor's continuation refers back to the call."""
        self.request = self._transmit = None
