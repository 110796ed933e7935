"""Choosing the driver for whatever is decorated or called."""

import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import WRAPPER_UPDATES, partial, update_wrapper
from math import inf
from types import FunctionType, MethodType
from typing import Any, Literal

from anew.retry.drivers.blocking import blocking
from anew.retry.drivers.call import calling
from anew.retry.drivers.hedge import hedging
from anew.retry.drivers.stream import streaming
from anew.retry.operation import is_runner, operation_of
from anew.retry.options import Options
from anew.retry.plan import Plan
from anew.retry.safety.captures import is_lambda

_Kind = Literal["coroutine", "stream", "manager", "plain", "generator", "unknown"]

# Every function that @asynccontextmanager makes has this code.
_MANAGER_CODE = asynccontextmanager(aiter).__code__


def driver_for_call(options: Options, function: Any, args: tuple[Any, ...] = ()) -> Callable[..., Any]:
    plan = Plan(options, operation_of(function, args), function)
    return calling(plan) if options.hedge_after is None else hedging(plan)


def decorate(options: Options, function: Any) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(options, function.__func__))
    if not callable(function) or (isinstance(function, type) and not hasattr(function, "__await__")):
        raise TypeError(
            f"retrying() decorates an async function, not {function!r}; "
            "its options are keywords, as in retrying(on=OSError, attempts=3)"
        )
    kind = _kind_of(function)
    if kind in ("plain", "generator"):
        raise TypeError(
            f"{getattr(function, '__qualname__', function)} is not async. Use @policy.blocking for a plain "
            "function, policy.call(asyncio.to_thread, f) from async code, or policy.call(f) if it returns "
            "an awaitable"
        )
    if kind == "stream":
        retried: Any = streaming(Plan(options, operation_of(function), function), resume=False)
    elif kind == "manager":
        retried = _entering(options, function)
    elif is_runner(function):  # What it runs is the operation, and that is known only with the arguments.

        async def retried(*args: Any, **kwargs: Any) -> Any:
            return await driver_for_call(options, function, args)(*args, **kwargs)

    else:
        retried = driver_for_call(options, function)
    return _dressed_as(function, retried)


def decorate_blocking(options: Options, function: Any) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate_blocking(options, function.__func__))
    if not callable(function):
        raise TypeError(f"blocking decorates a plain function, not {function!r}")
    if _kind_of(function) not in ("plain", "unknown"):
        raise TypeError(
            f"{getattr(function, '__qualname__', function)} is async or gives a stream, so its errors come "
            "after it has returned. Use @policy for async code; blocking takes a plain function"
        )
    check_for_blocking(options)
    return _dressed_as(function, blocking(Plan(options, operation_of(function), function, blocking=True)))


def check_for_blocking(options: Options) -> None:
    if options.attempt_timeout < inf or options.hedge_after is not None:
        name = "attempt_timeout" if options.attempt_timeout < inf else "hedge_after"
        raise ValueError(
            f"{name} needs to interrupt an attempt, which blocking cannot; use replace({name}=None)"
        )
    if any(map(inspect.iscoroutinefunction, options.hooks)):
        raise ValueError("hooks of a blocking function cannot be async; use replace(hooks=...)")


def _entering(options: Options, function: Any) -> Any:
    """A context manager whose entry is retried. Its body and its exit run once, with no time limit."""
    options.only_for_calls("a context manager", "hedge_after", "until")

    operation = operation_of(function)

    @asynccontextmanager
    async def manager(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:

            async def enter(*args: Any, **kwargs: Any) -> Any:
                return await stack.enter_async_context(function(*args, **kwargs))

            vars(enter)["__wrapped__"] = function
            yield await calling(Plan(options, operation, enter))(*args, **kwargs)

    return manager


def _dressed_as(function: Any, wrapper: Any) -> Any:
    return update_wrapper(
        wrapper, function, updated=WRAPPER_UPDATES if type(function) is FunctionType else ()
    )


def _kind_of(function: Any) -> _Kind:
    """What calling `function` gives. The outermost layer that shows it decides."""
    for layer in _layers(function):
        if isinstance(layer, FunctionType):
            flags = layer.__code__.co_flags
            if layer.__code__ is _MANAGER_CODE:
                return "manager"
            if flags & inspect.CO_ASYNC_GENERATOR:
                return "stream"
            if flags & (inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE):
                return "coroutine"
            if flags & inspect.CO_GENERATOR:
                return "generator"
    if inspect.iscoroutinefunction(layer):
        return "coroutine"
    if isinstance(layer, FunctionType):
        return "unknown" if is_lambda(layer) else "plain"
    if inspect.isasyncgenfunction(layer) or inspect.isasyncgenfunction(type(layer).__call__):
        return "stream"
    return _kind_of_stub(layer)


def _kind_of_stub(method: object) -> _Kind:
    if grpc := sys.modules.get("grpc"):  # Without the module there is no stub.
        kinds: list[tuple[Any, _Kind, _Kind]] = [
            (grpc.aio, "coroutine", "stream"),
            (grpc, "plain", "generator"),
        ]
        for api, unary, stream in kinds:
            if isinstance(method, api.UnaryUnaryMultiCallable | api.StreamUnaryMultiCallable):
                return unary
            if isinstance(method, api.UnaryStreamMultiCallable | api.StreamStreamMultiCallable):
                return stream
    return "unknown"


def _layers(function: Any) -> Iterator[Any]:
    for _ in range(100):  # A __wrapped__ chain can be a loop.
        yield function
        if isinstance(function, MethodType):
            function = function.__func__
        elif isinstance(function, partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        else:
            return
