"""The logical call behind all four shapes: it owns the requests, the attempts and the final status."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from math import inf
from types import CoroutineType, TracebackType
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata, UsageError

from anew.errors.hints import PUSHBACK_KEY
from anew.grpc.attempt import LOCALLY_CANCELLED, Attempt, make_status, peek
from anew.grpc.messages import Keeper
from anew.grpc.replay import Feed, Requests
from anew.grpc.routes import Route
from anew.grpc.run import RpcRun
from anew.retry import clock
from anew.retry.breaker import BreakerOpenError
from anew.retry.events import Reason, logger
from anew.retry.hedge import race
from anew.retry.marks import mark_send_once
from anew.retry.run import budget_of, restore_retries
from anew.retry.runtime import current_task
from anew.retry.scope import INSTANT, Scope, current, enclosing, nearest_deadline

PREVIOUS_ATTEMPTS_KEY = "anew-previous-attempts"

# The status of a first try that succeeded without a driver. Its native call has the details.
FIRST_TRY_OK = make_status(StatusCode.OK, "")

# A call that fails at once shows empty headers just before its status. Ones that last are real.
_HEADERS_GRACE = 0.05


class RpcBreakerOpenError(BreakerOpenError, AioRpcError):
    """An open breaker, in the form that callers of a stub already catch."""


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
    _committed = False
    _traceback: TracebackType | None = None
    _timer: asyncio.Timeout | None = None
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
        self._method = method
        self._options = route.options
        self._context = copy_context()
        if (scope := current.get()) is not None:
            self._inherit(scope)
        options = self._options
        limit = options.timeout if options.timeout < route.config.timeout else route.config.timeout
        self._started = now = clock.now()
        self._deadline = now + (limit if timeout is None or limit < timeout else timeout)
        if wait_for_ready is None:
            wait_for_ready = route.config.wait_for_ready
        self._arguments = tuple(metadata) if metadata else None, credentials, wait_for_ready, compression
        self._request = None if method.streams_requests else method.keeper.freeze(request)

        if method.streams_requests:
            self.requests = Requests(self, method.keeper, route.router.buffer_limit)
            if request is not None:
                self.pump = self._spawn(self.requests.pump(request))
        elif (
            not method.streams_responses
            and options.hedge_after is None
            and options.breaker is None
            and options.attempt_timeout == inf
        ):
            left = (self._deadline if scope is None else self._limit()) - now
            if left > 0:
                self.native = self._send(self._request, left, 0)
                if type(self.native) is not CoroutineType:
                    self._follow_first_try()
                return
        route.router.calls.add(self)
        self.drive()

    def _inherit(self, scope: Scope) -> None:
        route = self._method.route
        if route.send_once:
            for outer in enclosing(scope):
                outer.sent_once = True
                if outer.run is not None:
                    outer.run.sent_once = True
        elif not route.own:
            self._options = next(
                (outer.options for outer in enclosing(scope) if outer.options), route.options
            )

    def _limit(self) -> float:
        # A hair late, so that the enclosing timer rings first and not in the middle of the clean-up.
        return min(self._deadline, nearest_deadline(self._context.get(current)) + 0.002)

    def time_remaining(self) -> float | None:
        limit = self._limit()
        return None if limit == inf else max(0.0, limit - clock.now())

    def _send(self, request: Any, timeout: float, previous: int) -> Any:
        metadata, credentials, wait_for_ready, compression = self._arguments
        if previous:
            others = (item for item in metadata or () if item[0] != PREVIOUS_ATTEMPTS_KEY)
            metadata = (*others, (PREVIOUS_ATTEMPTS_KEY, str(previous)))
        return self._method.send(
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
                self.native = self._method.loop.create_future()
                self.native.set_exception(error)
                self._method.route.router.calls.add(self)
                self.drive()
            else:
                self._follow_first_try()

    def _follow_first_try(self) -> None:
        self._method.route.router.calls.add(self)
        if not self._method.keeper.direct and self.native.done():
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
        operation = self._method.route.operation
        if budget := budget_of(self._options, operation):
            budget.successes += 1
        if scope := self._context.get(current):
            restore_retries(scope, operation)
        self._finish(FIRST_TRY_OK)

    # The attempts.

    def drive(self) -> None:
        if self.driver is None and self.status is None:
            self.driver = self._spawn(self._drive())

    async def _drive(self) -> None:
        method, options = self._method, self._options
        unsettled, self.native = self.native, None
        run = RpcRun(options, method.route.operation, self._started, asyncio.current_task(), 0)
        run.deadline = self._deadline
        run.watch(method.route.router.connection)
        hedged = options.hedge_after is not None
        if hedged and (method.streams_requests or method.streams_responses):
            # A service config must load as it is, so its hedgingPolicy retries a stream without hedges.
            hedged, configured = False, method.route.config.policy
            if configured is None or options is not configured._options:
                options.refuse_hedging(f"the streaming method {method.route.operation.name}")
        while True:
            if hedged:
                attempt, error, verdict = await race(run, lambda: self._try(run, None))
            else:
                try:
                    attempt, error = await self._try(run, unsettled), None
                except Exception as failure:
                    error, verdict, unsettled = failure, None, None
            if error is None:
                break
            if not isinstance(error, Exception) or (isinstance(error, UsageError) and run.attempts > 1):
                raise asyncio.CancelledError  # The channel was closed under us.
            if not await run.failed(error, verdict):
                return self._fail(error)
            error = self.native = None
            await run.rest()

        self.native, self.connected = attempt.call, True
        if hooks := run.succeeded():
            await hooks
        self.attempt = attempt
        self.commit()
        status = await attempt.status()
        if status.code() is StatusCode.OK:
            return self._finish(status)
        run.stop = Reason.COMMITTED
        await run.failed(status)
        self._fail(status)

    async def _try(self, run: RpcRun, native: Any) -> Attempt:
        """One attempt, as far as its first response. `native` is a first try that is already under way."""
        method, requests, patience = self._method, self.requests, self._options.attempt_timeout
        began, limit = clock.now(), self._limit()
        feed = Feed() if requests and not method.keeper.direct else None
        helpers: list[asyncio.Task[None]] = []
        attempt = None
        try:
            run.admit()
            if native is None and limit <= began:
                raise make_status(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
            if requests and feed:
                helpers.append(self._spawn(requests.replay(feed), vital=False))
            # A response stream outlives attempt_timeout, so there a timer stands in for the RPC's deadline.
            timed = method.streams_responses and patience < inf
            async with asyncio.timeout(patience if timed else None) as self._timer:
                if native is None:
                    left = limit - began if timed else min(limit - began, patience)
                    native = self._send(feed.requests() if feed else self._request, left, run.attempts - 1)
                if isinstance(native, CoroutineType | asyncio.Future):
                    native = await native
                self.native = native
                attempt = Attempt(native, feed)
                if requests and not feed:
                    helpers.append(self._spawn(requests.replay(native), vital=False))
                if requests:
                    helpers.append(self._spawn(self._watch_connection(native), vital=False))
                if requests or method.streams_responses:
                    helpers.append(self._spawn(self._watch_headers(native), vital=False))
                await attempt.first_response(method.streams_responses)
        except BaseException as error:
            self._release(attempt, feed, helpers)
            if not isinstance(error, Exception):
                run.abandon()
                raise
            failure = self._classify(run, error, began, limit)
            if failure is error:
                raise
            raise failure from None
        finally:
            self._timer = None
        self.callbacks = (lambda: self._release(attempt, feed, helpers), *self.callbacks)
        return attempt

    def _classify(self, run: RpcRun, error: Exception, began: float, limit: float) -> Exception:
        """Tell the run what an attempt's error means for this call, and put it in gRPC's form."""
        if type(error) is BreakerOpenError:
            refusal = Metadata((PUSHBACK_KEY, "-1"))
            return RpcBreakerOpenError(StatusCode.UNAVAILABLE, Metadata(), refusal, str(error), "")
        if self._timer is not None and self._timer.expired():
            error = make_status(StatusCode.DEADLINE_EXCEEDED, "no response within attempt_timeout")
        if isinstance(error, AioRpcError):
            self._committed = self._committed or bool(error.initial_metadata())
            if error.code() is StatusCode.DEADLINE_EXCEEDED:
                now = clock.now() + INSTANT
                if now >= limit:
                    run.stop = Reason.TIMEOUT
                elif now >= began + self._options.attempt_timeout:
                    run.cut = error
        if self._committed:
            run.stop = run.stop or Reason.COMMITTED
        return error

    def _release(
        self, attempt: Attempt | None, feed: Feed | None, helpers: "list[asyncio.Task[None]]"
    ) -> None:
        if self.requests:
            self.requests.sink = None
        for task in helpers:
            task.cancel()
        if feed:
            feed.end()
        if attempt:
            attempt.cancel()

    async def _watch_connection(self, native: Any) -> None:
        with suppress(Exception):  # The driver sees the same error.
            await native.wait_for_connection()
            self.connected = True
            self.changed()

    async def _watch_headers(self, native: Any) -> None:
        with suppress(Exception):
            headers = await native.initial_metadata()
            if headers:
                self.commit()
            else:
                await asyncio.sleep(0 if self.attempt else _HEADERS_GRACE)
            if headers or not native.done():
                self.headers, self.connected = headers or Metadata(), True
                self.changed()

    def commit(self) -> None:
        """No other attempt may follow this one."""
        self._committed = True
        self._request = None
        if self.requests:
            self.requests.log = None
        if self._timer is not None and not self._timer.expired():
            self._timer.reschedule(None)
        self.changed()

    def _spawn(self, work: Coroutine[Any, Any, None], vital: bool = True) -> "asyncio.Task[None]":
        """Start a task whose error is the call's. If a vital one is cancelled, so is the call."""

        def ended(task: "asyncio.Task[None]") -> None:
            if not task.cancelled() and (error := task.exception()) is not None:
                self._fail(error)
            elif task.cancelled() and vital:
                self.cancel()

        task = self._method.loop.create_task(work, context=self._context.copy())
        task.add_done_callback(ended)
        return task

    # The end.

    def cancel(self) -> bool:
        if self.status is not None:
            return False
        self.error = asyncio.CancelledError()
        self._finish(make_status(StatusCode.CANCELLED, LOCALLY_CANCELLED))
        return True

    def interrupt(self, cancellation: asyncio.CancelledError) -> None:
        """The caller was cancelled while it waited. A timeout may yet make an error of that."""
        if self._method.route.send_once:
            mark_send_once(cancellation, clock.now())
        self.cancel()

    def _fail(self, error: BaseException) -> None:
        if self.status is None:
            if self._method.route.send_once:
                mark_send_once(error, clock.now())
            self.error, self._traceback = error, error.__traceback__
            is_rpc = isinstance(error, AioRpcError)
            self._finish(error if is_rpc else make_status(StatusCode.CANCELLED, type(error).__name__))  # type: ignore[arg-type]

    def _finish(self, status: AioRpcError) -> None:
        self.status = status
        self._request = None
        self._method.route.router.calls.discard(self)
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
                    logger.exception("%s: a done callback failed", self._method.route.operation.name)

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
