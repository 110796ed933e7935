"""The logical call behind all four shapes: it owns the requests, the attempts and the final status."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from dataclasses import dataclass
from math import inf
from types import CoroutineType, TracebackType
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata, UsageError

from anew.grpc.client.attempt import LOCALLY_CANCELLED, Attempt, make_status, peek
from anew.grpc.client.driver import drive
from anew.grpc.client.messages import Keeper
from anew.grpc.client.replay import Requests
from anew.grpc.client.routes import Route
from anew.retry import clock, effects
from anew.retry.events import logger
from anew.retry.plan import Plan
from anew.retry.run import first_try_succeeded
from anew.retry.runtime import current_task
from anew.retry.scope import Scope, current, enclosing, nearest_deadline

PREVIOUS_ATTEMPTS_KEY = "anew-previous-attempts"

# The status of a first try that succeeded without a driver. Its native call has the details.
FIRST_TRY_OK = make_status(StatusCode.OK, "")


@dataclass(slots=True)
class Method:
    """How to start an attempt. `send` is a native multicallable, or an async function like one."""

    route: Route
    send: Callable[..., Any]
    keeper: Keeper
    loop: asyncio.AbstractEventLoop
    streams_requests: bool
    streams_responses: bool


class LogicalCall:
    """A driver task runs the attempts. A plain unary call gets its driver only if its first try fails."""

    # Defaults are on the class, so that the usual call does not pay for setting them.
    status: AioRpcError | None = None  # Set once, when the call ends.
    error: BaseException | None = None  # What the caller gets instead of a response.
    native: Any = None  # The latest attempt's call object.
    attempt: Attempt | None = None  # The attempt that answered.
    headers: Metadata | None = None
    requests: Requests | None = None
    driver: "asyncio.Task[None] | None" = None
    connected = False
    awaited = False  # Whether a caller awaits the first try itself, and so will see how it ends.
    callbacks: tuple[Callable[[], object], ...] = ()
    committed = False
    _traceback: TracebackType | None = None
    timer: asyncio.Timeout | None = None
    _changes: asyncio.Event | None = None
    pump: "asyncio.Task[None] | None" = None

    def __init__(
        self,
        method: Method,
        request: Any,
        timeout: float | None,
        metadata: Any,
        credentials: Any,
        wait_for_ready: bool | None,
        compression: Any,
    ) -> None:
        route = method.route
        if route.router.closed:
            raise UsageError("Channel is closed.")
        self.method = method
        self.options = route.options
        self._context = copy_context()
        if (scope := current.get()) is not None:
            self._inherit(scope)
        if route.send_once:
            effects.claim(route.operation.name)
        options = self.options
        limit = options.timeout if options.timeout < route.config.timeout else route.config.timeout
        self.started = now = clock.now()
        self.deadline = now + (limit if timeout is None or limit < timeout else timeout)
        if wait_for_ready is None:
            wait_for_ready = route.config.wait_for_ready
        self._arguments = tuple(metadata) if metadata else None, credentials, wait_for_ready, compression
        self.request = None if method.streams_requests else method.keeper.freeze(request)

        if method.streams_requests:
            self.requests = Requests(self, method.keeper, route.router.buffer_limit)
            if request is not None:
                self.pump = self.spawn(self.requests.pump(request))
        elif (
            not method.streams_responses
            and options.hedge_after is None
            and options.breaker is None
            and options.attempt_timeout == inf
        ):
            left = (self.deadline if scope is None else self.limit()) - now
            if left > 0:
                self.native = self.send(self.request, left, 0)
                if type(self.native) is not CoroutineType:
                    self._follow_first_try()
                return
        route.router.calls.add(self)
        self.drive()

    def _inherit(self, scope: Scope) -> None:
        route = self.method.route
        if not route.own:
            self.options = next((outer.options for outer in enclosing(scope) if outer.options), route.options)

    def limit(self) -> float:
        # A hair late, so that the enclosing timer rings first and not in the middle of the clean-up.
        return min(self.deadline, nearest_deadline(self._context.get(current)) + 0.002)

    def time_remaining(self) -> float | None:
        limit = self.limit()
        return None if limit == inf else max(0.0, limit - clock.now())

    def send(self, request: Any, timeout: float, previous: int) -> Any:
        metadata, credentials, wait_for_ready, compression = self._arguments
        if previous:
            others = (item for item in metadata or () if item[0] != PREVIOUS_ATTEMPTS_KEY)
            metadata = (*others, (PREVIOUS_ATTEMPTS_KEY, str(previous)))
        return self.method.send(
            request,
            timeout=None if timeout == inf else timeout,
            metadata=metadata,
            credentials=credentials,
            wait_for_ready=wait_for_ready,
            compression=compression,
        )

    # A plain unary call's first try.

    async def start_intercepted(self) -> None:
        """Behind interceptors, starting the first try takes an await."""
        if type(self.native) is CoroutineType:
            try:
                self.native = await self.native
            except Exception as error:  # An inner interceptor awaited the call.
                self.native = self.method.loop.create_future()
                self.native.set_exception(error)
                self.method.route.router.calls.add(self)
                self.drive()
            else:
                self._follow_first_try()

    def _follow_first_try(self) -> None:
        self.method.route.router.calls.add(self)
        if not self.method.keeper.direct and self.native.done():
            self._first_try_ended(self.native)  # An interceptor's bare response takes no callback.
        else:
            self.native.add_done_callback(self._first_try_ended)

    def _first_try_ended(self, native: Any) -> None:
        if not self.awaited and self.status is None and self.driver is None:
            if peek(native.code()) is StatusCode.OK:
                self.first_try_succeeded()
            else:
                self.drive()

    def first_try_succeeded(self) -> None:
        first_try_succeeded(Plan(self.options, self.method.route.operation), (self.request,))
        self.finish(FIRST_TRY_OK)

    # What the driver uses.

    def drive(self) -> None:
        if self.driver is None and self.status is None:
            self.driver = self.spawn(drive(self))

    def commit(self) -> None:
        """No other attempt may follow this one."""
        self.committed = True
        self.request = None
        if self.requests:
            self.requests.log = None
        if self.timer is not None and not self.timer.expired():
            self.timer.reschedule(None)
        self.changed()

    def spawn(self, work: Coroutine[Any, Any, None], vital: bool = True) -> "asyncio.Task[None]":
        """Start a task whose error is the call's. If a vital one is cancelled, so is the call."""

        def ended(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()) is not None:
                self.fail(error)
            elif task.cancelled() and vital:
                self.cancel()

        task = self.method.loop.create_task(work, context=self._context.copy())
        task.add_done_callback(ended)
        return task

    # The end.

    def cancel(self) -> bool:
        if self.status is not None:
            return False
        self.error = asyncio.CancelledError()
        self.finish(make_status(StatusCode.CANCELLED, LOCALLY_CANCELLED))
        return True

    def interrupt(self, cancellation: asyncio.CancelledError) -> None:
        """The caller was cancelled while it waited. A timeout may yet make an error of that."""
        if self.method.route.send_once:
            effects.attach(cancellation)
        self.cancel()

    def fail(self, error: BaseException) -> None:
        if self.status is None:
            if self.method.route.send_once:
                effects.attach(error)
            self.error, self._traceback = error, error.__traceback__
            if isinstance(error, AioRpcError):
                self.finish(error)
            else:
                self.finish(make_status(StatusCode.CANCELLED, type(error).__name__))

    def finish(self, status: AioRpcError) -> None:
        self.status = status
        self.request = None
        self.method.route.router.calls.discard(self)
        if status is not FIRST_TRY_OK:
            if self.requests:
                self.requests.log = None
            if self.native is not None:
                self.native.cancel()
            for task in (self.driver, self.pump):
                if task is not None and task is not current_task():
                    task.cancel()
            self.changed()
        if self.callbacks:
            callbacks, self.callbacks = self.callbacks, ()
            for callback in callbacks:
                try:
                    callback()
                except Exception:
                    logger.exception("%s: a done callback failed", self.method.route.operation.name)

    def raise_error(self) -> None:
        """Raise what ended the call, if that was not OK."""
        if isinstance(self.error, asyncio.CancelledError):
            raise asyncio.CancelledError
        if self.error is not None:
            raise self.error.with_traceback(None if self.error is self.status else self._traceback)

    def changed(self) -> None:
        if self._changes is not None:
            self._changes.set()
            self._changes.clear()

    async def until(self, ready: Callable[[], object] = bool) -> None:
        """Wait until `ready()`, or the call's end."""
        self.drive()
        while self.status is None and not ready():
            self._changes = self._changes or asyncio.Event()
            await self._changes.wait()
