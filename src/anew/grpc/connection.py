"""Waiting for a channel to connect."""

import asyncio
from contextlib import suppress

import grpc

from anew.retry.runtime import Signal

# By default gRPC waits a second before it reconnects, and up to two minutes later on.
CHANNEL_OPTIONS: tuple[tuple[str, int], ...] = (
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)

_SETTLED = (grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.SHUTDOWN)


class Connection:
    """One watch of a channel's state, which all waiting calls share.

    The watch outlasts its waiters until the state next changes. gRPC cannot take a watch back, so
    starting one for each new waiter would pile them up during an outage.
    """

    def __init__(self, channel: grpc.aio.Channel, timeout: float) -> None:
        self.timeout = timeout
        self._channel = channel
        self._waiters: set[Signal] = set()
        self._watch: asyncio.Task[None] | None = None

    def is_down(self) -> bool:
        return self._channel.get_state() not in _SETTLED

    async def wait(self, seconds: float) -> bool:
        """Whether the channel connected, or was closed, in time."""
        signal = Signal()
        self._waiters.add(signal)
        if self._watch is None or self._watch.done():
            self._watch = asyncio.create_task(_watch(self._channel, self._waiters))
        try:
            return await signal.wait(max(0.0, seconds))
        finally:
            self._waiters.discard(signal)

    def close(self) -> None:
        if self._watch is not None:
            self._watch.cancel()

    def __del__(self) -> None:
        if self._watch is not None and not self._watch.done():
            with suppress(RuntimeError):  # The event loop has closed.
                self._watch.get_loop().call_soon_threadsafe(self._watch.cancel)


async def _watch(channel: grpc.aio.Channel, waiters: set[Signal]) -> None:
    with suppress(grpc.aio.UsageError):  # The channel has closed.
        while waiters and (state := channel.get_state(try_to_connect=True)) not in _SETTLED:
            await channel.wait_for_state_change(state)
    for signal in waiters:
        signal.set()
