"""The seam between async and blocking clients.

The rest of this package is written once, as coroutines. For a blocking client they never yield.
"""

import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import cache, partial
from typing import Any, Protocol

from anew.errors.readers.table import find
from anew.retry.drivers.blocking import blocking, complete
from anew.retry.drivers.call import calling
from anew.retry.drivers.hedge import hedging
from anew.retry.plan import Plan

Chunks = Callable[[], Awaitable[bytes | None]]  # Gives the next chunk, or None at the end.

_CLIENTS = {
    f"{package}.{name}": (package, name == "Client")
    for package in ("httpx", "httpx2")
    for name in ("Client", "AsyncClient")
}


class Body(Protocol):
    """What stands behind a stream of ours."""

    async def open(self) -> Chunks: ...
    async def close(self) -> None: ...


class Io:
    """An async client's own operations. `library` is its package, httpx or httpx2."""

    blocking = False
    send: Callable[..., Awaitable[Any]]

    def __init__(self, client: Any, library: Any) -> None:
        self.client, self.library, self.send = client, library, client.send

    def as_method(self, send: Callable[..., Coroutine[Any, Any, Any]]) -> Any:
        return send

    def read(self, response: Any) -> Awaitable[Any]:
        reading: Awaitable[Any] = response.aread()
        return reading

    async def close(self, response_or_stream: Any) -> None:
        await response_or_stream.aclose()

    def chunks_of(self, stream: Any) -> Chunks:
        iterator = aiter(stream)

        async def next_chunk() -> Any:
            try:
                return await iterator.__anext__()
            except StopAsyncIteration:
                return None

        return next_chunk

    def stream_of(self, body: Body, original: Any) -> Any:
        """A stream that httpx accepts. Attributes that it lacks are those of the stream that it replaces."""
        return _with_base(_AsyncStream, self.library.AsyncByteStream)(body, original)

    def retry(self, plan: Plan, request: Any) -> Awaitable[Any]:
        return (calling if plan.options.hedge_after is None else hedging)(plan)(request)

    def as_attempt(self, attempt: Callable[[Any], Awaitable[Any]]) -> Any:
        return attempt


class BlockingIo(Io):
    blocking = True

    def __init__(self, client: Any, library: Any) -> None:
        self.client, self.library, self.send = client, library, partial(_call, client.send)

    def as_method(self, send: Callable[..., Coroutine[Any, Any, Any]]) -> Any:
        return _Completing(send)

    async def read(self, response: Any) -> Any:
        return response.read()

    async def close(self, response_or_stream: Any) -> None:
        response_or_stream.close()

    def chunks_of(self, stream: Any) -> Chunks:
        return partial(_call, next, iter(stream), None)

    def stream_of(self, body: Body, original: Any) -> Any:
        return _with_base(_BlockingStream, self.library.SyncByteStream)(body, original)

    async def retry(self, plan: Plan, request: Any) -> Any:
        return blocking(plan)(request)

    def as_attempt(self, attempt: Callable[[Any], Awaitable[Any]]) -> Any:
        return _Completing(attempt)


def io_of(client: object) -> Io:
    if (found := find(_CLIENTS, type(client))) is None:
        raise TypeError(
            "wrap_client takes a Client or an AsyncClient of httpx or httpx2, not a "
            f"{type(client).__module__}.{type(client).__qualname__}. With an SDK, wrap its http_client; "
            "with aiohttp or requests, decorate a function with @retrying(on=is_transient)"
        )
    package, is_blocking = found
    return (BlockingIo if is_blocking else Io)(client, sys.modules[package])


async def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _Completing:
    """A plain function, made of a method whose coroutine never yields."""

    def __init__(self, method: Any) -> None:
        self._method, self.__self__ = method, method.__self__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return complete(self._method(*args, **kwargs))


class _Stream:
    def __init__(self, body: Body, original: Any) -> None:
        self.body, self._original = body, original

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)


class _AsyncStream(_Stream):
    async def __aiter__(self) -> Any:
        next_chunk = await self.body.open()
        while (chunk := await next_chunk()) is not None:
            yield chunk

    async def aclose(self) -> None:
        await self.body.close()


class _BlockingStream(_Stream):
    def __iter__(self) -> Any:
        next_chunk = complete(self.body.open())
        while (chunk := complete(next_chunk())) is not None:
            yield chunk

    def close(self) -> None:
        complete(self.body.close())


@cache
def _with_base(ours: type, theirs: type) -> Any:
    return type(ours.__name__, (ours, theirs), {})
