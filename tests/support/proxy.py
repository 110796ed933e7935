"""A loopback TCP proxy that can cut its connections, lose replies, and hold back requests."""

import asyncio
from contextlib import suppress


class Proxy:
    """`async with Proxy(port) as proxy:` listens on `proxy.port`. New connections go to `targets` in turn."""

    host = "127.0.0.1"
    marker = None
    bytes_a_second = None

    def __init__(self, *targets):
        self.targets = list(targets)
        self.loses_replies = False  # A reply cuts its connection instead of arriving.
        self.held = None  # While this is a list, requests go into it and no further.
        self._turn = -1
        self._writers, self._tasks = set(), set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        while self._tasks:
            self.cut()
            await asyncio.wait(self._tasks, timeout=0.1)

    def lose_reply_to(self, marker, stall=None):
        """Cut the connection at the reply to the next request that has `marker`, or `stall` that reply."""
        self.marker, self._stall = marker, stall

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader, writer):
        task, writers = asyncio.current_task(), [writer]
        self._tasks.add(task)
        self._turn += 1
        try:
            with suppress(OSError):
                port = self.targets[self._turn % len(self.targets)]
                back_reader, back_writer = await asyncio.open_connection("127.0.0.1", port)
                writers.append(back_writer)
                self._writers.update(writers)
                marked = []
                await asyncio.gather(
                    self._pipe(reader, back_writer, False, marked),
                    self._pipe(back_reader, writer, True, marked),
                )
        finally:
            writer.transport.abort()
            self._writers.difference_update(writers)
            self._tasks.discard(task)

    async def _pipe(self, reader, writer, replies, marked):
        with suppress(OSError):
            while (data := await reader.read(65536)) and not writer.is_closing():
                if not replies and self.marker and self.marker in data:
                    self.marker, marked[:] = None, [self._stall]
                if replies and (self.loses_replies or marked == [None]):
                    break
                if replies and marked:
                    await asyncio.sleep(marked.pop())
                if not replies and self.held is not None:
                    self.held.append(data)
                else:
                    writer.write(data)
                if self.bytes_a_second:
                    await asyncio.sleep(len(data) / self.bytes_a_second)
        writer.close()
