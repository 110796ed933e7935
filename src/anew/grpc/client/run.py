"""What an RPC adds to a run: waiting for the connection."""

import grpc

from anew.grpc.client.connection import Connection
from anew.retry import clock
from anew.retry.events import Reason
from anew.retry.run import Run
from anew.retry.scope import INSTANT


class RpcRun(Run):
    __slots__ = ("_connection", "_offline", "_patience")

    def watch(self, connection: Connection | None) -> None:
        self._connection = connection
        self._patience = connection.timeout if connection and not clock.instant else 0.0

    def reserve(self, error: Exception, now: float) -> bool:
        self._offline = self._lacks_connection(error)
        if self._offline:
            self.paid = False
            return False
        return super().reserve(error, now)

    async def hold(self, error: Exception, due: float) -> tuple[bool, Reason | None]:
        if not self._offline:
            go, delay = await super().hold(error, due)
            # A call can fail a moment before its channel sees that the connection is gone.
            if go or delay is not Reason.BUDGET or not self._lacks_connection(error):
                return go, delay
            self.turns = self.attempts
        assert self._connection
        began = clock.now()
        # Stops short of the deadline, so that the caller gets the real error and not a timeout.
        seconds = min(self._patience, self.limit() - 2 * INSTANT - began)
        connected = await self._connection.wait(seconds, self.operation.name)
        self._patience -= clock.now() - began
        if not connected:
            return False, Reason.CONNECTION
        return await self.hold_until(due, Reason.CONNECTION)

    def _lacks_connection(self, error: Exception) -> bool:
        return (
            self._patience > 0
            and isinstance(error, grpc.aio.AioRpcError)
            and error.code() is grpc.StatusCode.UNAVAILABLE
            and self._connection is not None
            and self._connection.is_down()
        )
