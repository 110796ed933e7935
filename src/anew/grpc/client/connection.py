"""Waiting for a channel to connect."""

import asyncio

import grpc

from anew.retry import clock
from anew.retry.events import Reason, logger
from anew.retry.gates.gate import Admission, Call, Gate, Outcome, Retry
from anew.retry.runtime import LoopSignal

# By default gRPC waits a second before it reconnects, and up to two minutes later on.
CHANNEL_OPTIONS: tuple[tuple[str, int], ...] = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)

_SETTLED = (grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.SHUTDOWN)


class Connection:
    """One watch of a channel's state, which all waiting calls share.

    It polls. grpcio cannot take back a `wait_for_state_change()`, and one that is pending does not
    end when the channel closes.
    """

    def __init__(self, channel: grpc.aio.Channel, timeout: float) -> None:
        self.timeout = timeout
        self._channel = channel
        self._waiters: set[LoopSignal] = set()
        self._watch: asyncio.Task[None] | None = None

    def is_down(self) -> bool:
        return self._channel.get_state() not in _SETTLED

    async def wait(self, seconds: float, method: str) -> bool:
        """Whether the channel connected, or was closed, in time."""
        signal = LoopSignal()
        self._waiters.add(signal)
        if self._watch is None or self._watch.done():
            logger.warning("%s: the channel has no connection; calls are waiting for one", method)
            self._watch = asyncio.create_task(self._poll())
        try:
            return await signal.wait(max(0.0, seconds))
        finally:
            self._waiters.discard(signal)
            if not self._waiters and self._watch:
                self._watch.cancel()
                self._watch = None

    async def _poll(self) -> None:
        while self._waiters and self._channel.get_state(try_to_connect=True) not in _SETTLED:
            await asyncio.sleep(0.02)
        for signal in self._waiters:
            signal.set()


class ConnectionGate(Gate):
    """One call's patience for the connection."""

    reason = Reason.CONNECTION

    def __init__(self, connection: Connection) -> None:
        self._connection, self._patience = connection, connection.timeout

    def admit(self, call: Call, after: Outcome, due: float) -> Admission:
        waits = after is Outcome.FAILURE and self._patience > 0 and self._connection.is_down()
        return Admission.LATER if waits else Admission.YES

    async def wait(self, call: Call, retry: Retry) -> Admission:
        began = clock.now()
        connected = await self._connection.wait(min(self._patience, retry.deadline - began), call.name)
        self._patience -= clock.now() - began
        return Admission.YES if connected else Admission.NO
