"""What the stores in another process share: one connection, over which commands go in batches.

One task sends whatever has gathered, so commands keep their order and share round trips. It also gives
the signs of life by which other processes know that this one's claims are being worked on.
"""

import asyncio
import os
from abc import ABC, abstractmethod
from collections import deque
from contextvars import Context
from math import inf
from typing import Final, NamedTuple

from anew import checks
from anew.once.store import BACK, DOWN, FOUND, WON, Lookup, StoreError
from anew.retry.reporting.logs import label, logger
from anew.retry.scope import Deadline
from anew.retry.timing import clock

CLAIM: Final = b"C"
SETTLE: Final = b"S"
FREE: Final = b"F"
READ: Final = b"R"
REMOVE: Final = b"X"  # It is answered as if the record had been found only if it has been removed.

BEATS = 4  # A process that misses this many heartbeats counts as dead.

_PAUSE = 0.1  # After a batch has failed.
_LINGER = 0.002  # An outcome that nobody waits for waits this long, for a claim to travel with.
_SPACING = 0.002  # Between batches, while several handlers are running.
_LAST_CHANCE = 4.0  # For which a drain waits for a store that is down.
_BATCH_BYTES = 256 * 1024  # So that on a slow link, heartbeats get through between large outcomes.
_FASTEST, _SLOWEST = 1e6, 4e3  # The bytes a second that a batch's time limit may assume.


class Command(NamedTuple):
    action: bytes
    name: str
    claim: bytes = b""
    record: bytes = b""
    expected: str | None = None
    seconds: float = 0.0


class Backend(ABC):
    """One kind of server. `owner` tells this process's claims from those of others."""

    patience: float  # Seconds for a small batch.
    batch_size: int
    trouble: str | None = None  # Why the server, though it answers, refuses new keys.

    def __init__(self) -> None:
        self.owner = os.urandom(8).hex()

    @abstractmethod
    async def run(self, batch: list[Command], beats: bool) -> list[Lookup | StoreError | None]:
        """Connect if need be, and give an answer for each command. Running a batch twice does no harm."""

    @abstractmethod
    async def close(self) -> None:
        """The next batch connects again."""

    @abstractmethod
    async def watch(self) -> None:
        """Its work besides the batches. It runs beside them, until it is cancelled."""

    @abstractmethod
    def explain(self, error: Exception) -> str | None:
        """What an operator must change, if the error shows that. It goes to clients too."""


class Link:
    """The commands of one event loop."""

    def __init__(self, backend: Backend, heartbeat: float) -> None:
        self._backend, self._heartbeat = backend, heartbeat
        self._loop = asyncio.get_running_loop()
        self._queue: deque[tuple[Command, asyncio.Future[Lookup | None] | None]] = deque()
        self.held: set[bytes] = set()  # Claims that may be in the store and have not been settled.
        self._failure: str | None = None  # While batches fail, the reason.
        self._reported: str | None = None
        self._next_beat, self._left, self._rate = 0.0, 0.0, _FASTEST
        self._timer: asyncio.TimerHandle | None = None
        self._due = asyncio.Event()
        self.sender = self._loop.create_task(self._keep_sending(), context=Context())

    async def ask(self, command: Command) -> Lookup:
        if self._failure is not None:  # Else every refused call would leave a release to be sent.
            raise StoreError(self._failure)
        if command.action is CLAIM:
            self.held.add(command.claim)
        lookup = await self._send(command)
        assert lookup is not None
        if lookup[1] != WON:
            self.held.discard(command.claim)
        return lookup

    async def tell(self, command: Command, *, waits: bool) -> None:
        """End a claim. If that fails it is tried again later, but nobody waits for that."""
        if command.claim not in self.held:
            return
        self.held.remove(command.claim)
        if waits and self._failure is None:
            await self._send(command)
            return
        self._queue.append((command, None))
        self._ring_in(_LINGER)

    async def empty(self) -> None:
        """Wait for the commands that have gathered, for as long as they move."""
        limit = clock.now() + _LAST_CHANCE
        while self._queue and not self.sender.done() and (self._failure is None or clock.now() < limit):
            await asyncio.sleep(_LINGER)

    def _send(self, command: Command) -> "asyncio.Future[Lookup | None]":
        answer = self._loop.create_future()
        self._queue.append((command, answer))
        # Under load, others are about to follow, and a batch costs much more than a command in it.
        if len(self.held) > 1 and (wait := self._left + _SPACING - clock.now()) > 0:
            self._ring_in(wait)
        else:
            self._due.set()
        return answer

    def _ring_in(self, seconds: float) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(seconds, self._ring)

    def _ring(self) -> None:
        self._timer = None
        self._due.set()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._heartbeat / 2)
            self._due.set()

    async def _keep_sending(self) -> None:
        helpers = [asyncio.create_task(work) for work in (self._tick(), self._backend.watch())]
        try:
            while True:
                await self._due.wait()
                self._due.clear()
                if self._queue or self._failure or self._must_beat():
                    await self._send_batch()
                if self.sender.cancelling():  # A driver has made an error of the cancellation.
                    raise asyncio.CancelledError
                if self._failure:
                    await asyncio.sleep(_PAUSE)
                if self._failure or (self._queue and self._timer is None):
                    self._due.set()
        except asyncio.CancelledError:
            # The event loop may be ending without a drain(), a moment after a reply has left.
            self._drop_questions(DOWN)
            while self._queue and not self._failure:
                await self._backend.close()  # It may have been cut in the midst of a batch.
                await self._send_batch()
            if self._queue:
                logger.error(
                    "%s, so the keys of its last %d calls are unknown", self._failure, len(self._queue)
                )
            await self._backend.close()
            raise
        finally:
            await _stop(helpers)

    def _must_beat(self) -> bool:
        return bool(self.held) and clock.now() >= self._next_beat

    async def _send_batch(self) -> None:
        """Commands leave the queue only once the server has answered, so an outcome outlasts an outage."""
        backend, size = self._backend, 0
        self._left = now = clock.now()
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        batch: list[Command] = []
        for command, _ in self._queue:
            if len(batch) == backend.batch_size or (size and size + len(command.record) > _BATCH_BYTES):
                break
            batch.append(command)
            size += len(command.record)
        if beats := now >= self._next_beat or self._reported is not None:
            self._next_beat = now + self._heartbeat / 2
        try:
            with Deadline(inf, now + backend.patience + size / self._rate):
                try:
                    replies = await backend.run(batch, beats)
                except Exception:  # The connection may have died while it was idle.
                    await backend.close()
                    replies = await backend.run(batch, True)
        except Exception as error:
            if isinstance(error, TimeoutError):
                self._rate = max(_SLOWEST, self._rate / 2)
            logger.debug("a batch of once-only records failed", exc_info=error)
            self._failure = str(error) if isinstance(error, StoreError) else backend.explain(error) or DOWN
            self._report(self._failure, f" ({label(error)})" if self._failure is DOWN else "")
            self._drop_questions(self._failure)
            await backend.close()
            return
        if size > (clock.now() - now) * 2 * self._rate:
            self._rate = min(_FASTEST, self._rate * 2)
        self._failure = None
        self._report(backend.trouble)
        for reply in replies:
            if (answer := self._queue.popleft()[1]) is not None and not answer.done():
                if isinstance(reply, StoreError):
                    answer.set_exception(reply)
                else:
                    answer.set_result(reply)

    def _drop_questions(self, reason: str) -> None:
        asked, self._queue = self._queue, deque()
        for command, answer in asked:
            if stays := command.action in (SETTLE, FREE):
                self._queue.append((command, None))
            if answer is None or answer.done():
                continue
            if stays:
                answer.set_result(None)
            else:
                answer.set_exception(StoreError(reason))

    def _report(self, trouble: str | None, cause: str = "") -> None:
        if trouble != self._reported:
            self._reported = trouble
            logger.warning("%s%s", trouble or BACK, cause)


async def _stop(tasks: "list[asyncio.Task[None]]") -> None:
    """A driver may make an error of a cancellation, and a watch goes on after errors."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=_LAST_CHANCE)


class LinkedStore(ABC):
    """A `Store` with a link for each event loop that uses it."""

    _waits_for_outcomes: bool

    def __init__(self, heartbeat: checks.Duration) -> None:
        self._heartbeat = checks.seconds("heartbeat", heartbeat)
        if not 0.01 <= self._heartbeat <= 60:
            raise ValueError(f"heartbeat must be between 0.01 and 60 seconds, not {heartbeat!r}")
        self._links: dict[asyncio.AbstractEventLoop, Link] = {}

    @abstractmethod
    def _backend(self) -> Backend:
        """A new one, which has yet to connect."""

    async def claim(self, name: str, claim: bytes, expected: str | None, seconds: float) -> Lookup:
        return await self._link().ask(Command(CLAIM, name, claim, b"", expected, seconds))

    async def settle(self, name: str, claim: bytes, record: bytes | None, seconds: float) -> None:
        if link := self._links.get(asyncio.get_running_loop()):
            command = Command(SETTLE if record else FREE, name, claim, record or b"", None, seconds)
            await link.tell(command, waits=self._waits_for_outcomes and bool(record))

    async def read(self, name: str) -> Lookup:
        return await self._link().ask(Command(READ, name))

    async def remove(self, name: str, record: bytes) -> bool:
        return (await self._link().ask(Command(REMOVE, name, record=record)))[1] == FOUND

    async def flush(self) -> None:
        loop = asyncio.get_running_loop()
        if (link := self._links.get(loop)) is None:
            return
        await link.empty()
        if not link.held and self._links.get(loop) is link:  # Another `Once` may share this store.
            del self._links[loop]
            link.sender.cancel()
            await asyncio.wait([link.sender])

    def _link(self) -> Link:
        loop = asyncio.get_running_loop()
        link = self._links.get(loop)
        if link is None or link.sender.done():
            for ended in filter(lambda other: other.is_closed(), list(self._links)):
                self._links.pop(ended, None)
            link = self._links[loop] = Link(self._backend(), self._heartbeat)
        return link
