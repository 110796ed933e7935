"""The drivers for `async for attempt in policy` and `async with policy`."""

from contextlib import suppress
from types import TracebackType
from typing import Self

from anew.errors.chain import related
from anew.retry import clock
from anew.retry.marks import MARK, set_note
from anew.retry.operation import Operation
from anew.retry.options import Options
from anew.retry.run import Run
from anew.retry.runtime import current_task
from anew.retry.scope import Scope, current, enclosing


class Attempt:
    """One try at a block. `async with` it to have the block's error retried."""

    __slots__ = ("_retry", "_run", "_scope", "number")
    _scope: Scope

    def __init__(self, run: Run) -> None:
        self._run = run
        self._retry: bool | None = None  # Not known until the block ends.
        self.number = run.attempts + 1

    async def __aenter__(self) -> Self:
        if self._retry is not None:
            raise RuntimeError("an attempt can be entered only once")
        self._retry = False
        try:
            self._scope = self._run.attempt().__enter__()
        except Exception as error:  # The breaker is open or the time is up. Neither is retried.
            await self._run.failed(error)
            raise
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        try:
            self._scope.__exit__(kind, error, traceback)
        except TimeoutError as timeout:
            self._retry = await self._run.failed(timeout)
            if not self._retry:
                raise
        else:
            if isinstance(error, Exception):
                self._retry = await self._run.failed(error)
            elif error is None and (hooks := self._run.succeeded()):
                await hooks
        return bool(self._retry)


class Attempts:
    """The iterator of one `async for` loop."""

    __slots__ = ("_last", "_run")

    def __init__(self, options: Options, operation: Operation) -> None:
        options.refuse_hedging("an `async for` block")
        task = current_task()
        self._run = Run(options, operation, clock.now(), task, 0 if task is None else task.cancelling())
        self._last: Attempt | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Attempt:
        if self._last is not None:
            if self._last._retry is None:
                raise RuntimeError("put the loop's body in `async with attempt:`, or it cannot be retried")
            if not self._last._retry:
                raise StopAsyncIteration
            await self._run.rest()
        self._last = Attempt(self._run)
        return self._last


def enter_block(options: Options) -> None:
    deadline = clock.now() + options.timeout
    Scope(deadline, deadline, None, options).__enter__()


def exit_block(options: Options, error: BaseException | None, traceback: TracebackType | None) -> None:
    # A policy is shared and cannot hold the block's state, so the scope is found in the context.
    for scope in enclosing(current.get()):
        if scope.options is options:
            scope.__exit__(None, error, traceback)
            break
    if isinstance(error, Exception) and not any(MARK in vars(other) for other in related(error)):
        with suppress(Exception):  # A predicate that fails must not hide the error.
            if options.accepts(error):
                set_note(
                    error,
                    "this error was not retried, because Python cannot run an `async with` body twice. "
                    "Use `await retry.call(f)` in the block, or repeat the block with "
                    "`async for attempt in retrying():` and `async with attempt:`.",
                )
