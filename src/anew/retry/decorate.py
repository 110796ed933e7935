"""Choosing the driver for whatever is decorated."""

import inspect
from functools import WRAPPER_UPDATES, partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any

import grpc

from anew.retry.call import calling
from anew.retry.options import Options
from anew.retry.stream import streaming

_STREAMING_STUBS = (grpc.aio.UnaryStreamMultiCallable, grpc.aio.StreamStreamMultiCallable)
_SYNC_STUBS = (
    grpc.UnaryUnaryMultiCallable,
    grpc.UnaryStreamMultiCallable,
    grpc.StreamUnaryMultiCallable,
    grpc.StreamStreamMultiCallable,
)


def decorate(options: Options, function: Any) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(options, function.__func__))
    if not callable(function) or (isinstance(function, type) and not hasattr(function, "__await__")):
        raise TypeError(
            f"retrying() decorates an async function, not {function!r}; "
            "its options are keywords, as in retrying(on=OSError, attempts=3)"
        )
    retried = streaming(options, function, resume=False) if _yields(function) else calling(options, function)
    return update_wrapper(
        retried, function, updated=WRAPPER_UPDATES if type(function) is FunctionType else ()
    )


def _yields(function: Any) -> bool:
    """Whether `function` gives a stream. Raises `TypeError` if it is plainly not async."""
    inner = function
    for _ in range(100):  # A __wrapped__ chain can be a loop.
        if isinstance(inner, FunctionType):
            flags = inner.__code__.co_flags
            if flags & (inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR):
                return bool(flags & inspect.CO_ASYNC_GENERATOR)
        if isinstance(inner, MethodType):
            inner = inner.__func__
        elif isinstance(inner, partial):
            inner = inner.func
        elif hasattr(inner, "__wrapped__"):
            inner = inner.__wrapped__
        else:
            break
    is_plain = (
        isinstance(inner, FunctionType)
        and inner.__name__ != "<lambda>"
        and not inspect.iscoroutinefunction(inner)
    )
    if is_plain or isinstance(inner, _SYNC_STUBS):
        raise TypeError(
            f"{getattr(function, '__qualname__', function)} is not async. Make it an `async def`; or use "
            "policy.call(f) if it returns an awaitable, or policy.call(asyncio.to_thread, f) if it blocks"
        )
    return isinstance(inner, _STREAMING_STUBS) or inspect.isasyncgenfunction(type(inner).__call__)
