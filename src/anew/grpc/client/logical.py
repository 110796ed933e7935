"""The logical call behind all four shapes, which stands for all of its attempts."""

import asyncio
from contextlib import suppress
from contextvars import copy_context
from math import inf
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError

from anew.grpc import quirks
from anew.grpc.client.driver import Driver
from anew.grpc.client.progress import Progress
from anew.grpc.client.replay import Requests
from anew.grpc.client.rpc import Rpc
from anew.grpc.client.sender import Sender
from anew.grpc.client.statuses import make_status
from anew.retry.run import first_try_succeeded
from anew.retry.timing import clock

# The status of a first try that succeeded without a driver. Its native call has the details.
FIRST_TRY_OK = make_status(StatusCode.OK, "")


class LogicalCall(Progress):
    """A driver task makes the attempts. A unary call gets one only if its first try fails, or is slow."""

    first: Any = None  # The native call of a first try, while no driver has taken it over.
    answer: Rpc | None = None  # The RPC whose responses are the call's.
    requests: Requests | None = None  # A request stream, until the call ends.
    is_pumped = False  # Whether the requests come from an iterator, and not from write().
    _hedge_timer: asyncio.TimerHandle | None = None

    def __init__(
        self, sender: Sender, loop: asyncio.AbstractEventLoop, open_calls: "set[LogicalCall]"
    ) -> None:
        self.sender, self._loop, self._open_calls = sender, loop, open_calls
        self._context = copy_context()

    def start(self, request_iterator: Any = None) -> None:
        sender = self.sender
        if sender.undriven_timeout <= 0:
            return self._drive(None, request_iterator)
        self.first = sender.send(sender.request, sender.undriven_timeout, 0)
        self._open_calls.add(self)
        if (delay := sender.plan.options.hedge_after) is not None:
            self._hedge_timer = self._loop.call_later(min(delay, quirks.LONGEST_TIMEOUT), self._take_over)
        quirks.on_end(self.first, self._first_ended)

    async def start_intercepted(self) -> None:
        """Behind interceptors, starting a first try takes an await, which may last as long as the RPC."""
        sender = self.sender
        if sender.undriven_timeout <= 0 or sender.plan.options.hedge_after is not None:
            return self._drive(None)
        try:
            self.first = await sender.send(sender.request, sender.undriven_timeout, 0)
        except Exception as error:
            return self._drive(error)
        self._open_calls.add(self)
        quirks.on_end(self.first, self._first_ended)

    def _first_ended(self) -> None:
        """A success is reported from one of grpcio's tasks, which has a copy of the caller's context."""
        if self.status is not None or self.first is None:
            return
        if (trailers := quirks.trailers_if_ok(self.first)) is None:
            return self._take_over()
        sender = self.sender
        first_try_succeeded(sender.plan, (sender.request,))
        sender.ended_ok(trailers)
        self.finish(FIRST_TRY_OK)

    def _take_over(self) -> None:
        if (first := self.first) is not None:
            self.first = None
            self.at_end(lambda: quirks.cancel(first), first=True)  # The driver may be cancelled unstarted.
            self._drive(first)

    def _drive(self, first: Any, request_iterator: Any = None) -> None:
        sender, method = self.sender, self.sender.method
        self._open_calls.add(self)
        self.at_commit(sender.release)
        if method.streams_requests:
            self.requests = Requests(self, method.freezer, method.route.buffer_limit)
            self.is_pumped = request_iterator is not None
            if self.is_pumped:
                self.spawn(self.requests.pump(request_iterator))
        self.spawn(Driver(sender, self, self.requests, first).drive(self._answered))

    def _answered(self, rpc: Rpc) -> None:
        self.answer = rpc
        self.wake()

    def time_remaining(self) -> float | None:
        limit = self.sender.limit()
        return None if limit == inf else max(0.0, limit - clock.now())

    def interrupt(self, cancellation: asyncio.CancelledError) -> None:
        """The caller was cancelled while it waited. A timeout may yet make an error of that."""
        self.cancel()
        if self.sender.effect:
            self.sender.effect.settle(cancellation)

    def abandon(self) -> None:
        """Cancel from a finaliser, which may run in any thread, or after the event loop has closed."""
        if self.status is None:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self.cancel)

    def finish(self, status: AioRpcError) -> None:
        self._open_calls.discard(self)
        self.sender.release()
        if self._hedge_timer is not None:
            self._hedge_timer.cancel()
        if status is FIRST_TRY_OK:
            return Progress.finish(self, status)
        first, self.first, self.requests = self.first, None, None
        if first is not None:
            quirks.cancel(first)
        if self.sender.effect:
            self.sender.effect.settle(self.error)
        Progress.finish(self, status)
