"""The seam between async and blocking clients.

The rest of this package is written once, as coroutines. For a blocking client they never yield.
"""

import sys
from collections.abc import Awaitable, Callable
from functools import cache, cached_property, partial
from typing import Any, Protocol

from anew.errors.readers.table import find
from anew.retry.drivers.blocking import blocking, complete
from anew.retry.drivers.call import calling
from anew.retry.drivers.hedge import hedging
from anew.retry.plan import Plan
from anew.retry.timing.runtime import Task, running_task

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


# Given the error that has cut a stream and the bytes that came before it, it gives the rest, if it can.
OnCut = Callable[[Exception, int], Body | None]

# The response or the error of a try that was made without a driver, its task, and that task's `cancelling()`
# count before it.
FirstTry = tuple[Any, Task | None, int]


class Requester(Protocol):
    def is_plain(self, request: Any, auth: Any, follows: Any) -> bool:
        """Whether its first try needs no driver."""

    def is_final(self, response: Any, request: Any, streamed: bool, auth: Any) -> bool:
        """Whether the response to such a try can go straight to the caller."""

    async def send(
        self, request: Any, streamed: bool, auth: Any, follows: Any, first: FirstTry | None
    ) -> Any:
        """Do all the rest."""


class Io:
    """An async client's own operations. `library` is its package, httpx or httpx2."""

    blocking = False
    send: Callable[..., Awaitable[Any]]
    stream_of: "type[_Stream]"  # Of a class that httpx accepts.

    def __init__(self, client: Any, library: Any) -> None:
        self.client, self.library, self.send = client, library, client.send
        self.stream_of = _with_base(_AsyncStream, library.AsyncByteStream)

    @cached_property
    def has_own_send(self) -> bool:
        """A subclass's `send` must get the arguments that its caller gave."""
        base = self.library.Client if self.blocking else self.library.AsyncClient
        return type(self.client).send is not base.send

    def shell(self, requester: Requester) -> Any:
        """What stands in for the client's `send`. A plain first try goes round the driver, to save time."""
        inner, default = self.send, self.library.USE_CLIENT_DEFAULT
        is_plain, is_final = requester.is_plain, requester.is_final

        async def send(
            request: Any, *, stream: bool = False, auth: Any = default, follow_redirects: Any = default
        ) -> Any:
            if not is_plain(request, auth, follow_redirects):
                return await requester.send(request, stream, auth, follow_redirects, None)
            try:
                task: Any = running_task()
                cancels = task.cancelling()
            except (RuntimeError, AttributeError):  # On trio.
                task, cancels = None, 0
            first = None
            try:
                first = await inner(request, stream=True, auth=auth, follow_redirects=False)
                if is_final(first, request, stream, auth):
                    if not stream:
                        await first.aread()
                    return first
            except BaseException as error:
                first = await self._failed(first, error)
            return await requester.send(request, stream, auth, follow_redirects, (first, task, cancels))

        return send

    async def _failed(self, response: Any, error: BaseException) -> Exception:
        if response is not None:
            await self.close(response)
        if not isinstance(error, Exception):
            raise error
        return error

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

    def retry(self, plan: Plan, request: Any) -> Awaitable[Any]:
        return (calling if plan.options.hedge_after is None else hedging)(plan)(request)

    def as_attempt(self, attempt: Callable[[Any], Awaitable[Any]]) -> Any:
        return attempt


class BlockingIo(Io):
    blocking = True

    def __init__(self, client: Any, library: Any) -> None:
        self.client, self.library, self.send = client, library, partial(_call, client.send)
        self.stream_of = _with_base(_BlockingStream, library.SyncByteStream)

    def shell(self, requester: Requester) -> Any:
        inner, default = self.client.send, self.library.USE_CLIENT_DEFAULT
        is_plain, is_final = requester.is_plain, requester.is_final

        def send(
            request: Any, *, stream: bool = False, auth: Any = default, follow_redirects: Any = default
        ) -> Any:
            if not is_plain(request, auth, follow_redirects):
                return complete(requester.send(request, stream, auth, follow_redirects, None))
            first = None
            try:
                first = inner(request, stream=True, auth=auth, follow_redirects=False)
                if is_final(first, request, stream, auth):
                    if not stream:
                        first.read()
                    return first
            except BaseException as error:
                first = complete(self._failed(first, error))
            return complete(requester.send(request, stream, auth, follow_redirects, (first, None, 0)))

        return send

    async def read(self, response: Any) -> Any:
        return response.read()

    async def close(self, response_or_stream: Any) -> None:
        response_or_stream.close()

    def chunks_of(self, stream: Any) -> Chunks:
        return partial(_call, next, iter(stream), None)

    async def retry(self, plan: Plan, request: Any) -> Any:
        return blocking(plan)(request)

    def as_attempt(self, attempt: Callable[[Any], Awaitable[Any]]) -> Any:
        return lambda request: complete(attempt(request))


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


class _Stream:
    """Its chunks are those of `body`. Without one they are the original's, until that is cut.

    Attributes that it lacks are the original's.
    """

    def __init__(self, body: Body | None, original: Any, on_cut: OnCut | None = None) -> None:
        self.body, self.original, self._on_cut = body, original, on_cut

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def _go_on(self, error: Exception, size: int) -> Body:
        self.body = self._on_cut and self._on_cut(error, size)
        if self.body is None:
            raise error
        return self.body


class _AsyncStream(_Stream):
    async def __aiter__(self) -> Any:
        if (body := self.body) is None:
            size = 0
            try:
                async for chunk in self.original:
                    size += len(chunk)
                    yield chunk
                return
            except Exception as error:
                body = self._go_on(error, size)
        next_chunk = await body.open()
        while (chunk := await next_chunk()) is not None:
            yield chunk

    def aclose(self) -> Any:
        return self.original.aclose() if self.body is None else self.body.close()


class _BlockingStream(_Stream):
    def __iter__(self) -> Any:
        if (body := self.body) is None:
            size = 0
            try:
                for chunk in self.original:
                    size += len(chunk)
                    yield chunk
                return
            except Exception as error:
                body = self._go_on(error, size)
        next_chunk = complete(body.open())
        while (chunk := complete(next_chunk())) is not None:
            yield chunk

    def close(self) -> None:
        self.original.close() if self.body is None else complete(self.body.close())


@cache
def _with_base(ours: type, theirs: type) -> Any:
    return type(ours.__name__, (ours, theirs), {})
