"""`retrying()` and the `Policy` that it makes."""

import sys
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, NoReturn, ParamSpec, Self, TypeVar, Unpack, overload

from anew.retry.drivers.block import Attempts, enter_block, exit_block
from anew.retry.drivers.choose import decorate, decorate_blocking, driver_for_call
from anew.retry.drivers.stream import streaming
from anew.retry.operation import operation_of
from anew.retry.options import Keywords, Options
from anew.retry.plan import Plan

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S")
M = TypeVar("M", bound=AbstractAsyncContextManager[Any])


class Policy:
    """When and how to retry. Made by `retrying()`; immutable, and safe to share between tasks and threads."""

    __module__ = "anew"

    __slots__ = ("_options",)

    def __init__(self, options: Options) -> None:
        self._options = options

    def __repr__(self) -> str:
        shown = ("attempts", "timeout", "attempt_timeout", "wait", "max_wait", "breaker", "hedge_after")
        return f"<Policy {' '.join(f'{name}={getattr(self._options, name)!r}' for name in shown)}>"

    @overload
    def __call__(
        self, function: Callable[P, AsyncGenerator[T, S]], /
    ) -> Callable[P, AsyncGenerator[T, S]]: ...
    @overload
    def __call__(
        self, function: Callable[P, AsyncIterable[T]], /
    ) -> Callable[P, AsyncGenerator[T, None]]: ...
    @overload
    def __call__(self, function: Callable[P, Awaitable[T]], /) -> Callable[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __call__(self, function: Callable[P, M], /) -> Callable[P, M]: ...
    def __call__(self, function: Any, /) -> Any:
        """Decorate a coroutine function, an async generator or an `@asynccontextmanager`."""
        return decorate(self._options, function)

    def blocking(self, function: Callable[P, T], /) -> Callable[P, T]:
        """Decorate a plain function. Waits block the thread, and `timeout` only stops the next attempt."""
        retried: Callable[P, T] = decorate_blocking(self._options, function)
        return retried

    def replace(self, **changes: Unpack[Keywords]) -> "Policy":
        """This policy with some options changed. A `Budget` or a `Breaker` is shared with it."""
        return Policy(Options(changes, self._options))

    def call(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]:
        """Await `function(*args, **kwargs)` with retries."""
        if not callable(function):
            raise TypeError(
                f"call() needs something to call again: write call(f, x), not call(f(x)); got {function!r}"
            )
        call: Coroutine[Any, Any, T] = driver_for_call(self._options, function, args)(*args, **kwargs)
        return call

    def stream(
        self, open: Callable[[Any], AsyncIterable[T] | Awaitable[AsyncIterable[T]]], /
    ) -> AsyncGenerator[T, None]:
        """The items of `open(None)`, and after each failure those of `open(last item delivered)`."""
        if not callable(open):
            raise TypeError(
                f"stream() needs a function that opens the stream after a given item; got {open!r}"
            )
        return streaming(Plan(self._options, operation_of(open), open), resume=True)()

    def __aiter__(self) -> Attempts:
        """Repeat a block: `async for attempt in policy:` around `async with attempt:`."""
        return Attempts(self._options, sys._getframe(1))

    def __iter__(self) -> NoReturn:
        raise TypeError("write `async for attempt in policy`; in blocking code, use @policy.blocking")

    async def __aenter__(self) -> Self:
        """Give a block one deadline, and this policy for its RPCs. The block itself runs once."""
        enter_block(self._options)
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        exit_block(self._options, error, traceback)


@overload
def retrying(function: Callable[P, AsyncGenerator[T, S]], /) -> Callable[P, AsyncGenerator[T, S]]: ...
@overload
def retrying(function: Callable[P, AsyncIterable[T]], /) -> Callable[P, AsyncGenerator[T, None]]: ...
@overload
def retrying(function: Callable[P, Awaitable[T]], /) -> Callable[P, Coroutine[Any, Any, T]]: ...
@overload
def retrying(function: Callable[P, M], /) -> Callable[P, M]: ...
@overload
def retrying(**given: Unpack[Keywords]) -> Policy: ...
def retrying(function: Any = ..., /, **given: Any) -> Any:
    """Make a `Policy`. Retrying means at least once: a failed attempt may already have had its effect.

    Args:
        on: What to retry: an exception class, a gRPC code, an HTTP status, a predicate, or a collection
            of these. By default `is_retryable`.
        attempts: Including the first; 5 by default. `None` is no limit.
        timeout: For all attempts and waits together. Cancels a running attempt.
        attempt_timeout: For each attempt. One that it cuts off is retried whatever `on` says,
            unless it shows a POST or a COMMIT, or `is_transient` doubts that a repeat is safe.
        wait: The first wait of a doubling schedule, 0.1 s by default; a list of waits, whose last repeats;
            or a wait generator.
        max_wait: Caps the schedule before jitter. By default a doubling one stops at 5 s.
        jitter: A function of the wait, or `None`. By default ±20%.
        budget: A `Budget` to share, or `None` for plain retries. By default, each destination has its own.
        breaker: A `Breaker`, which fails calls at once during an outage.
        hedge_after: When to start another attempt beside a slow one.
        hooks: Sync or async callables, each given every `Event`.
        until: A predicate on the result. The call is repeated until it holds, or raises `NotReadyError`.
        idempotent: Vouches that the code is safe to run again, even if a step may have had its effect or
            a file has been read.
        per: A function of the call's arguments. Calls for which it gives equal values share their limits.
        name: What events, logs and metrics call the operation.
    """
    options = Options(given)
    return Policy(options) if function is ... else decorate(options, function)
