"""Telling the end of a request stream from a cut.

grpcio reports both as the end, and cancels the RPC's task a moment after a cut. One more read waits behind
that cancellation. So the task shows which it was, also to a thread or to a child task that reads.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc

from anew.grpc.quirks import async_contexts_behind


class UploadCutError(grpc.aio.BaseError, grpc.RpcError):
    """What a sync handler gets in place of a cancellation. A sync server raises an `RpcError` too."""


class Upload:
    """Made in the RPC's own task."""

    def __init__(self) -> None:
        self._task: Any = asyncio.current_task()

    async def confirm_end(self, context: Any) -> None:
        await context.read()
        if asyncio.current_task() is not self._task and self._task.cancelling():
            raise asyncio.CancelledError

    async def checked(self, requests: Any, context: Any) -> AsyncIterator[Any]:
        async for request in requests:
            yield request
        await self.confirm_end(context)

    def checked_in_thread(self, requests: Any, context: Any) -> Iterator[Any]:
        yield from requests
        for inner in async_contexts_behind(context):
            asyncio.run_coroutine_threadsafe(_read(inner), self._task.get_loop()).result()
        if self._task.cancelling():
            raise UploadCutError("the request stream was cut before its end")


async def _read(context: Any) -> None:
    await context.read()
