"""Waiting for a channel to connect."""

import asyncio
from contextvars import Context

import grpc

from anew.retry.gates.gate import Admission, Gate, Outcome, Retry, RunView
from anew.retry.reporting.events import Reason
from anew.retry.reporting.logs import logger
from anew.retry.timing import clock
from anew.retry.timing.runtime import LoopSignal

CHANNEL_OPTIONS: tuple[tuple[str, int], ...] = (
    # By default gRPC waits a second before it reconnects, and up to two minutes later on.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A default server allows a ping in five minutes, and ends a quiet stream that pings more often. But with
    # keepalive on, its timeout also becomes TCP_USER_TIMEOUT: how long any write may go unacknowledged.
    ("grpc.keepalive_time_ms", 310_000),
    ("grpc.keepalive_timeout_ms", 15_000),
)

_SETTLED = (grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.SHUTDOWN)


class Connection:
    """One watch of a channel's state, which all waiting calls share.

    It polls. grpcio cannot take back a `wait_for_state_change()`, and one that is pending does not
    end when the channel closes.
    """

    def __init__(self, channel: grpc.aio.Channel, timeout: float) -> None:
        self.timeout = timeout
        self.is_dead = False  # Calls have waited in vain, and nothing has got through since.
        self._channel = channel
        self._waiters: set[LoopSignal] = set()
        self._watch: asyncio.Task[None] | None = None
        self._since = 0.0

    def is_worth_waiting_for(self) -> bool:
        if self._channel.get_state() in _SETTLED:
            self.revive()
            return False
        return not self.is_dead

    def revive(self) -> None:
        self.is_dead = False

    async def wait(self, seconds: float, method: str) -> bool:
        """Whether the channel connected, or was closed, in time."""
        if self._channel.get_state() in _SETTLED:
            return True
        signal = LoopSignal()
        self._waiters.add(signal)
        if self._watch is None or self._watch.done():
            self._since = clock.now()
            self._watch = asyncio.create_task(self._poll(method), context=Context())
        try:
            if await signal.wait(max(0.0, seconds)):
                return True
            if not self.is_dead and clock.now() + clock.TOLERANCE >= self._since + self.timeout:
                self.is_dead = True
                logger.warning("%s: the channel did not connect, so new calls no longer wait for it", method)
            return False
        finally:
            self._waiters.discard(signal)
            if not self._waiters and self._watch:
                self._watch.cancel()
                self._watch = None

    async def _poll(self, method: str) -> None:
        delay, warned = 0.001, False  # A first connection takes a few milliseconds, and is no news.
        while (state := self._channel.get_state(try_to_connect=True)) not in _SETTLED:
            if state is grpc.ChannelConnectivity.TRANSIENT_FAILURE and not warned:
                logger.warning("%s: the channel has no connection; calls are waiting for one", method)
                warned = True
            await asyncio.sleep(delay)
            delay = min(0.02, delay * 2)
        self.revive()
        for signal in self._waiters:
            signal.set()


class ConnectionGate(Gate):
    """One call's patience for the connection."""

    reason = Reason.CONNECTION

    def __init__(self, connection: Connection) -> None:
        self._connection, self._patience = connection, connection.timeout

    def hear(self, run: RunView, outcome: Outcome) -> None:
        if outcome is Outcome.SUCCESS:
            self._connection.revive()

    def admit(self, run: RunView, after: Outcome, due: float) -> Admission:
        return Admission.LATER if after is Outcome.FAILURE and self.would_wait() else Admission.YES

    async def wait(self, run: RunView, retry: Retry) -> Admission:
        return Admission.YES if await self.connects_by(retry.deadline, run.name) else Admission.NO

    def would_wait(self) -> bool:
        return self._patience > 0 and not clock.skips_waits and self._connection.is_worth_waiting_for()

    async def connects_by(self, deadline: float, method: str) -> bool:
        began = clock.now()
        connected = await self._connection.wait(min(self._patience, deadline - began), method)
        self._patience -= clock.now() - began
        return connected
