"""How far a call has come, over all its attempts: what its caller, its writer and its driver wait for."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from types import TracebackType
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata

from anew.errors.chain import raise_again
from anew.grpc import quirks
from anew.grpc.client.statuses import copy_to_raise, make_status
from anew.retry.reporting.logs import logger
from anew.retry.timing.runtime import current_task

Callback = Callable[[], object]


class Progress:
    """It only moves forwards: connected, committed, ended. At the end it lets go of all that it was given."""

    # Defaults are on the class, so that the usual call does not pay for setting them.
    connected = False
    headers: Metadata | None = None
    committed = False  # No other attempt may follow the present one.
    status: AioRpcError | None = None  # Set once, when the call ends.
    error: BaseException | None = None  # What the caller gets instead of a response.
    _traceback: TracebackType | None = None
    _at_commit: tuple[Callback, ...] = ()
    _at_end: tuple[Callback, ...] = ()
    _tasks: "tuple[asyncio.Task[None], ...]" = ()
    _waiters: "tuple[asyncio.Future[None], ...]" = ()
    _loop: asyncio.AbstractEventLoop
    _context: Context  # The caller's, as it was when the call was made.

    def connect(self, headers: Metadata | None = None) -> None:
        self.connected = True
        if headers is not None:
            self.headers = headers
        self.wake()

    def commit(self) -> None:
        self.committed = True
        callbacks, self._at_commit = self._at_commit, ()
        for callback in callbacks:
            callback()

    def at_commit(self, callback: Callback) -> None:
        """A call that ends commits too."""
        self._at_commit += (callback,)

    def at_end(self, callback: Callback, *, first: bool = False) -> None:
        self._at_end = (callback, *self._at_end) if first else (*self._at_end, callback)

    def spawn(self, work: Coroutine[Any, Any, None], *, vital: bool = True) -> "asyncio.Task[None]":
        """Start a task whose error is the call's. A vital one is cancelled with the call, and the reverse."""

        def ended(task: "asyncio.Task[None]") -> None:
            try:
                error = task.exception()  # This also takes the cancellation, whose frames refer to the task.
            except asyncio.CancelledError:
                if vital:
                    self.cancel()
            else:
                if error is not None:
                    self.fail(error)

        task = self._loop.create_task(work, context=self._context.copy())
        task.add_done_callback(ended)
        if vital and self.status is None:
            self._tasks += (task,)
        elif vital:  # Under an eager task factory, the call may have ended by now.
            task.cancel()
        return task

    def cancel(self) -> bool:
        if self.status is not None:
            return False
        self.error = asyncio.CancelledError()
        self.finish(make_status(StatusCode.CANCELLED, quirks.LOCALLY_CANCELLED))
        return True

    def fail(self, error: BaseException) -> None:
        if self.status is not None:
            return
        self.error = error
        if isinstance(error, AioRpcError):
            self.finish(error.with_traceback(None))
        else:
            self._traceback = error.__traceback__
            self.finish(make_status(StatusCode.CANCELLED, type(error).__name__))

    def finish(self, status: AioRpcError) -> None:
        self.status = status
        if self._waiters:
            self.wake()
        if self._at_commit:
            self.commit()
        if self._tasks:
            tasks, self._tasks = self._tasks, ()
            for task in tasks:
                if task is not current_task():
                    task.cancel()
        if self._at_end:
            callbacks, self._at_end = self._at_end, ()
            for callback in callbacks:
                try:
                    callback()
                except Exception:
                    logger.exception("a done callback of an RPC failed")

    def raise_error(self) -> None:
        """Raise what ended the call, if that was not OK."""
        if self.error is None:
            return
        if isinstance(self.error, AioRpcError | asyncio.CancelledError):
            raise copy_to_raise(self.error)
        raise_again(self.error.with_traceback(self._traceback))

    def change(self) -> "asyncio.Future[None]":
        """A future for the next `wake()`."""
        waiter: asyncio.Future[None] = asyncio.Future(loop=self._loop)
        waiting = self._waiters and [other for other in self._waiters if not other.done()]
        self._waiters = (*waiting, waiter) if waiting else (waiter,)
        return waiter

    def wake(self) -> None:
        waiters, self._waiters = self._waiters, ()
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, ready: Callable[[], object] = bool) -> None:
        """Wait until `ready()`, or the call's end."""
        while self.status is None and not ready():
            await self.change()
