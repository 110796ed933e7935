"""The logical call behind all four shapes, which stands for all of its attempts."""

import asyncio
from contextlib import suppress
from contextvars import copy_context
from math import inf
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError

from anew import quirks
from anew.grpc.client.driver import Driver
from anew.grpc.client.invocation import Invocation
from anew.grpc.client.progress import Progress
from anew.grpc.client.replay import Requests
from anew.grpc.client.rpc import Rpc
from anew.grpc.client.statuses import make_status
from anew.retry import clock
from anew.retry.run import first_try_succeeded

# The status of a first try that succeeded without a driver. Its native call has the details.
FIRST_TRY_OK = make_status(StatusCode.OK, "")


class LogicalCall(Progress):
    """A driver task makes the attempts. A unary call gets one only if its first try fails, or is slow."""

    first: Any = None  # The native call of a first try, while no driver has taken it over.
    answer: Rpc | None = None  # The RPC whose responses are the call's.
    requests: Requests | None = None  # A request stream, until the call ends.
    is_pumped = False  # Whether the requests come from an iterator, and not from write().
    _hedge_timer: asyncio.TimerHandle | None = None

    def __init__(self, invocation: Invocation, open_calls: "set[LogicalCall]") -> None:
        self._loop, self._context = invocation.method.loop, copy_context()
        self.invocation = invocation
        self._open_calls = open_calls

    def start(self, request_iterator: Any = None) -> None:
        invocation = self.invocation
        if (timeout := self._undriven_timeout()) > 0:
            self._follow(invocation.send(invocation.request, timeout, 0))
            if (hedge_after := invocation.plan.options.hedge_after) is not None and self.status is None:
                self._hedge_timer = self._loop.call_later(
                    min(hedge_after, quirks.LONGEST_TIMEOUT), self._take_over
                )
        else:
            self._drive(None, request_iterator)

    async def start_intercepted(self, request_iterator: Any = None) -> None:
        """Behind interceptors, starting a first try takes an await, which may last as long as the RPC."""
        invocation = self.invocation
        if invocation.plan.options.hedge_after is None and (timeout := self._undriven_timeout()) > 0:
            try:
                first = await invocation.send(invocation.request, timeout, 0)
            except Exception as error:
                self._drive(error)
            else:
                self._follow(first)
        else:
            self._drive(None, request_iterator)

    def _undriven_timeout(self) -> float:
        """The timeout of a first try that needs no driver; zero or less if it needs one."""
        invocation = self.invocation
        options = invocation.plan.options
        if invocation.streams or invocation.effect or options.breaker or options.attempt_timeout < inf:
            return 0.0
        return invocation.limit() - invocation.started

    def _follow(self, first: Any) -> None:
        self.first = first
        self._open_calls.add(self)
        quirks.on_end(first, self._first_ended)

    def _first_ended(self, _: object) -> None:
        if self.status is not None or self.first is None:
            return
        if (trailers := quirks.trailers_if_ok(self.first)) is None:
            self._take_over()
        else:
            self._context.run(self._first_succeeded, trailers)
            self.finish(FIRST_TRY_OK)

    def _first_succeeded(self, trailers: Any) -> None:
        invocation = self.invocation
        first_try_succeeded(invocation.plan, (invocation.request,))
        invocation.ended_ok(trailers)

    def _take_over(self) -> None:
        if (first := self.first) is not None:
            self.first = None
            self.at_end(lambda: quirks.cancel(first), first=True)  # The driver may be cancelled unstarted.
            self._drive(first)

    def _drive(self, first: Any, request_iterator: Any = None) -> None:
        invocation, method = self.invocation, self.invocation.method
        self._open_calls.add(self)
        self.at_commit(invocation.release)
        if method.streams_requests:
            self.requests = Requests(self, method.keeper, method.route.buffer_limit)
            self.is_pumped = request_iterator is not None
        driver = Driver(invocation, self, self.requests, first)
        if self.requests and self.is_pumped:
            self.spawn(self.requests.pump(request_iterator))
        if self.status is None:  # Under an eager task factory, the iterator may have failed already.
            self.spawn(driver.drive(self._answered))

    def _answered(self, rpc: Rpc) -> None:
        self.answer = rpc
        self.wake()

    def time_remaining(self) -> float | None:
        limit = self.invocation.limit()
        return None if limit == inf else max(0.0, limit - clock.now())

    def interrupt(self, cancellation: asyncio.CancelledError) -> None:
        """The caller was cancelled while it waited. A timeout may yet make an error of that."""
        self.cancel()
        if self.invocation.effect:
            self.invocation.effect.settle(cancellation)

    def abandon(self) -> None:
        """Cancel from a finaliser, which may run in any thread, or after the event loop has closed."""
        if self.status is None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self.cancel)

    def finish(self, status: AioRpcError) -> None:
        self._open_calls.discard(self)
        self.invocation.release()
        self.requests = None
        if self._hedge_timer is not None:
            self._hedge_timer.cancel()
        if self.invocation.effect:
            self.invocation.effect.settle(self.error)
        first = self.first if status is not FIRST_TRY_OK else None
        Progress.finish(self, status)
        if first is not None:
            quirks.cancel(first)
