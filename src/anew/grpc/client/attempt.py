"""One RPC on the wire, with the faults of grpcio's call objects evened out."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata

if TYPE_CHECKING:
    from anew.grpc.client.feed import Feed

LOCALLY_CANCELLED = "Locally cancelled by application!"
_CLOSE_FAILED = "the RPC ended before the end of its requests could be sent"


def make_status(code: StatusCode, details: str) -> AioRpcError:
    """A final status that no server sent. An `AioRpcError` holds any status here, OK included."""
    return AioRpcError(code, Metadata(), Metadata(), details, "")


def peek(answer: Coroutine[Any, Any, Any]) -> Any:
    """What a call that is done answers, without yielding to the event loop. `None` if it has no answer."""
    try:
        answer.send(None)
    except StopIteration as stop:
        return stop.value
    except Exception:  # An interceptor failed; awaiting the call tells how.
        return None
    answer.close()
    return None


def snapshot(call: Any) -> AioRpcError:
    return AioRpcError(
        peek(call.code()) or StatusCode.UNKNOWN,
        peek(call.initial_metadata()) or Metadata(),
        peek(call.trailing_metadata()) or Metadata(),
        peek(call.details()),
        peek(call.debug_error_string()),
    )


class Attempt:
    """A native call. `held` has responses that were read from it; `stream` has the rest."""

    def __init__(self, call: Any, feed: "Feed | None") -> None:
        self.call = call
        self._feed = feed
        self.held: deque[Any] = deque()
        self.stream: AsyncIterator[Any] | None = None
        self.reading = False
        self.error: AioRpcError | None = None  # What reading raised, which an interceptor may have chosen.
        self._status: AioRpcError | None = None
        self._ended = asyncio.Event()
        if call.done():
            self._on_done(call)
        else:
            call.add_done_callback(self._on_done)

    def _on_done(self, _: object) -> None:
        # A write that fails replaces the server's status with a false one, before or after the
        # real one arrives (grpc/grpc#36066). So the first real status is kept.
        if self._status is None or _is_false(self._status):
            self._status = snapshot(self.call)
            if self._feed and self._feed.status and _is_false(self._status):
                self._status = self._feed.status
            if self._feed and self._feed.closing and self._status.details() == LOCALLY_CANCELLED:
                self._status = make_status(StatusCode.UNAVAILABLE, _CLOSE_FAILED)
        self._ended.set()

    def cancel(self) -> None:
        self.call.cancel()
        if self._status is not None and _is_false(self._status) and hasattr(self.call, "_cython_call"):
            # grpcio takes the call for done and ignores cancel(), yet unread responses keep it alive.
            self.call._cython_call.cancel(LOCALLY_CANCELLED)

    def cancelled_itself(self) -> bool:
        """Whether the CancelledError in hand is grpcio's, and not the task's.

        If the RPC ends just as its request iterator does, grpcio cancels the call and drops its status.
        """
        task = asyncio.current_task()
        return bool(
            self._status and self._status.details() == _CLOSE_FAILED and task and not task.cancelling()
        )

    async def first_response(self, streaming: bool) -> None:
        """Read until the first response or a clean end. Raises the call's real error."""
        try:
            if streaming:
                self.stream = stream = aiter(self.call)
                self.held.append(await anext(stream))
            else:
                self.held.append(await self.call)
            return
        except StopAsyncIteration:
            pass
        except AioRpcError as error:
            self.error = error
        except asyncio.CancelledError:
            if not self.cancelled_itself():
                raise
        self.stream = None
        status = await self.status()
        if status.code() is not StatusCode.OK:
            raise status

    async def status(self) -> AioRpcError:
        """Wait for the final status."""
        if self.error is not None and not _is_false(self.error):
            return self.error.with_traceback(None)
        await self._ended.wait()
        assert self._status is not None
        delay = 0.001
        while _is_false(self._status) and delay < 0.4:  # About a second in all.
            if self.stream is not None and not self.reading:
                # The real status is behind the unread responses.
                stream, self.stream = self.stream, None
                with suppress(AioRpcError):
                    async for response in stream:
                        self.held.append(response)
            await asyncio.sleep(delay)
            delay *= 1.5
            self._on_done(self.call)
        return self._status


def _is_false(status: AioRpcError) -> bool:
    return status.code() is StatusCode.INTERNAL and status.details() == "Internal error from Core"
