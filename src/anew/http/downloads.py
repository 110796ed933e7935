"""A response's body: read ahead where it is an error's, and resumed where it is cut."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NoReturn

from anew.errors.chain import raise_again
from anew.errors.retryable import RetryableError
from anew.http.bookmarks import ByteRange, CannotResumeError, EventStream
from anew.http.io import Chunks, Io
from anew.retry.reporting.events import Reason
from anew.retry.scope import of_this_attempt
from anew.retry.timing import clock

# For the body of an error or a redirect.
_MOST_BYTES = 8 * 1024 * 1024
_MOST_SECONDS = 10.0


async def read_ahead(io: Io, response: Any) -> None:
    """Take the body off its connection, which a call that waits to retry must not hold.

    The caller can still read it in any way, and meets a failure to read it only then.
    """
    if response.is_closed:
        return
    stream, chunks, size = response.stream, [], 0
    failure: Exception | None = None
    timeouts = response.request.extensions.get("timeout", {})  # httpcore reads the body by this dict.
    own = timeouts.get("read")
    timeouts["read"] = min(own or _MOST_SECONDS, _MOST_SECONDS)
    try:
        next_chunk, limit = io.chunks_of(stream), clock.now() + _MOST_SECONDS
        while (chunk := await next_chunk()) is not None:
            chunks.append(chunk)
            size += len(chunk)
            if size > _MOST_BYTES or clock.now() > limit:
                raise io.library.RemoteProtocolError(
                    f"the body of the {response.status_code} response did not end within {_MOST_BYTES} bytes "
                    f"and {_MOST_SECONDS:g} s"
                )
    except io.library.TransportError as error:
        failure = error
    finally:
        timeouts["read"] = own
        await io.close(stream)
    response.stream = io.stream_of(_ReadAhead(chunks, failure), stream)


class _ReadAhead:
    def __init__(self, chunks: list[bytes], failure: Exception | None) -> None:
        self._chunks, self._failure = iter(chunks), failure

    async def open(self) -> Chunks:
        return self._next_chunk

    async def _next_chunk(self) -> bytes | None:
        if (chunk := next(self._chunks, None)) is None and self._failure is not None:
            raise self._failure
        return chunk

    async def close(self) -> None:
        """The connection has gone back already."""


class Download:
    """Each cut starts a run of its own, whose attempts ask for the rest and end at its first new byte.

    `ask(headers)` sends the request again with those headers, and `retry(attempt)` runs a driver.
    `cut` is the error of a response that has been cut already.
    """

    def __init__(
        self,
        io: Io,
        response: Any,
        bookmark: ByteRange | EventStream,
        ask: Callable[[Any], Awaitable[Any]],
        retry: Callable[[Any], Awaitable[Any]],
        cut: Exception | None = None,
    ) -> None:
        self._io, self._bookmark, self._ask, self._retry, self._cut = io, bookmark, ask, retry, cut
        self._request, self._stream = response.request, getattr(response.stream, "original", response.stream)
        self._has_ended = False

    async def open(self) -> Chunks:
        if self._cut is None:
            self._chunks = self._io.chunks_of(self._stream)
        return self._next_chunk

    async def close(self) -> None:
        await self._io.close(self._stream)

    async def _next_chunk(self) -> bytes | None:
        try:
            if self._cut is None:
                return await self._read()
        except CannotResumeError as reason:
            await self.close()
            raise self._failure(reason) from None
        except self._io.library.TransportError as error:
            self._cut = error
        await self.close()
        return None if self._bookmark.is_whole() else await self._retry(self._resume)

    async def _read(self) -> bytes | None:
        while not self._has_ended:
            if (chunk := await self._chunks()) is None:
                if (chunk := self._bookmark.finish()) is None:
                    raise self._io.library.RemoteProtocolError("the response ended before its body was whole")
                self._has_ended = True
            else:
                chunk = self._bookmark.take(chunk)
            if chunk:
                return chunk
        return None

    async def _resume(self, request: Any) -> bytes | None:
        try:
            if self._cut is not None:
                self._raise_cut(self._cut)
            response = await self._ask(self._bookmark.headers())
            self._stream = response.stream
            self._bookmark.accept(response)
            await self.open()
            return await self._read()
        except BaseException as error:
            with suppress(Exception):
                await self.close()
            if isinstance(error, self._io.library.TransportError):
                error.request = self._request
            if not isinstance(error, CannotResumeError):
                raise
            of_this_attempt().forbid_repeat(Reason.COMMITTED)
            raise self._failure(error) from None

    def _raise_cut(self, error: Exception) -> NoReturn:
        self._cut = None
        try:
            self._bookmark.headers()
        except CannotResumeError:
            of_this_attempt().forbid_repeat(Reason.COMMITTED)
        if self._bookmark.delay:  # A hint is read from an error's causes.
            hint = RetryableError("the event stream's retry field", retry_after=self._bookmark.delay)
            hint.__cause__, error.__cause__ = error.__cause__, hint
        raise_again(error)

    def _failure(self, reason: CannotResumeError) -> Any:
        return self._io.library.RemoteProtocolError(
            f"the download cannot go on: {reason}", request=self._request
        )
