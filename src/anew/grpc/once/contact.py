"""A channel's first contact for a once-only method, which asks the server for its store.

It goes to a method that has no handler, so it can run nothing, and is retried as a read is.
"""

import asyncio
from collections.abc import Callable
from inspect import iscoroutine
from math import inf
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError

from anew.grpc import quirks
from anew.grpc.client.rpc import Rpc
from anew.grpc.client.statuses import as_meant, copy_to_raise, make_status
from anew.grpc.once.protocol import fields_of
from anew.once.ledger import Ledger
from anew.retry.timing import clock

# With these, the server may not have been reached. Any other error says that it does not know the method.
_UNANSWERED = StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.RESOURCE_EXHAUSTED


class FirstContact:
    """One call sends it, and the others wait for that."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._under_way: asyncio.Future[AioRpcError | None] | None = None

    @property
    def is_made(self) -> bool:
        return self._ledger.has_met

    async def make(self, send: Callable[[float], Any], deadline: float) -> AioRpcError | None:
        """The error with which this attempt of a call fails, if it does."""
        while not self.is_made:
            if (left := deadline - clock.now()) <= 0:
                self._under_way = None  # If it hangs, the next attempt must not wait for it again.
                return make_status(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
            if (shared := self._under_way) is None:
                return await self._lead(send, left)
            await asyncio.wait([shared], timeout=None if left == inf else left)
            if shared.done() and (error := shared.result()):
                return copy_to_raise(error)
        return None

    async def _lead(self, send: Callable[[float], Any], timeout: float) -> AioRpcError | None:
        shared = self._under_way = asyncio.get_running_loop().create_future()
        error = None
        try:
            error = await self._ask(send, timeout)
            return error and copy_to_raise(error)
        finally:
            if self._under_way is shared:
                self._under_way = None
            # This call's deadline or cancellation is no failure of the others, one of which sends anew.
            shared.set_result(None if error and error.code() is StatusCode.DEADLINE_EXCEEDED else error)

    async def _ask(self, send: Callable[[float], Any], timeout: float) -> AioRpcError | None:
        try:
            native = send(timeout)
            rpc = Rpc(await native if iscoroutine(native) else native, None)
            try:
                error = await rpc.first_response(False)
            finally:
                rpc.cancel()
        except Exception as raised:  # From an interceptor, which can do the same to the call itself.
            error = raised
        if error is None:
            self._ledger.hear(fields_of(quirks.snapshot(rpc.native).trailing_metadata()))
        elif isinstance(error, AioRpcError) and (error := as_meant(error)).code() in _UNANSWERED:
            return error
        else:
            self._ledger.meet_stranger()
        return None
