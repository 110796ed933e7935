"""A request's body, kept so that each attempt sends all of it."""

import inspect
from typing import Any

from anew.http.io import Chunks, Io


async def keep_body(io: Io, request: Any, limit: int) -> None:
    """Give `request` a stream that starts again each time it is read."""
    stream = request.stream
    if isinstance(getattr(stream, "body", None), _Rewound | _Kept):
        return
    if not isinstance(stream, io.library.SyncByteStream if io.blocking else io.library.AsyncByteStream):
        return  # httpx has an error for this.
    source = getattr(stream, "_stream", None)  # What the caller gave as `content`.
    if isinstance(source, list | tuple) or _is_whole_form(stream):
        return
    start = await _position(source)
    body = _Kept(io, stream, limit) if start is None else _Rewound(io, stream, source, start)
    request.stream = io.stream_of(body, stream)


def is_spent(request: Any) -> bool:
    """Whether part of the body has gone, and cannot be had again."""
    body = getattr(request.stream, "body", None)
    return isinstance(body, _Kept) and body.is_spent()


def _is_whole_form(stream: Any) -> bool:
    """httpx rewinds the files of a multipart form itself, where they can seek."""
    files = [getattr(field, "file", b"") for field in getattr(stream, "fields", [None]) if field]
    return bool(files) and all(isinstance(file, str | bytes) or _can_seek(file) for file in files)


def _can_seek(file: Any) -> bool:
    return hasattr(file, "seek") and bool(getattr(file, "seekable", lambda: True)())


async def _position(file: Any) -> int | None:
    try:
        can_seek = hasattr(file, "seek") and await _result(getattr(file, "seekable", lambda: True)())
        return int(await _result(file.tell())) if can_seek else None
    except (AttributeError, OSError, ValueError):
        return None


async def _result(value: Any) -> Any:
    """An async file's methods give awaitables."""
    return await value if inspect.isawaitable(value) else value


class _Rewound:
    def __init__(self, io: Io, stream: Any, file: Any, start: int) -> None:
        self._io, self._file, self._start = io, file, start
        self._stream_type = type(stream)

    async def open(self) -> Chunks:
        await _result(self._file.seek(self._start))
        return self._io.chunks_of(self._stream_type(self._file))  # httpx2 reads a stream only once.

    async def close(self) -> None:
        """The file is the caller's."""


class _Kept:
    """A body that can be read only once. Its chunks are kept for replay, up to `limit` bytes."""

    def __init__(self, io: Io, stream: Any, limit: int) -> None:
        self._io, self._stream, self._room = io, stream, limit
        self._next_chunk: Chunks | None = None
        self._kept: list[bytes] = []
        self._is_reading = False  # Stays true if the source raises or is cancelled, which ends a generator.

    def is_spent(self) -> bool:
        return self._room < 0 or self._is_reading

    async def open(self) -> Chunks:
        if self.is_spent():  # A redirect or an auth flow wants it again.
            content = getattr(self._stream, "_stream", None)
            if content is None or any(
                hasattr(content, name) for name in ("__next__", "__anext__", "read", "aread")
            ):
                raise self._io.library.StreamConsumed
            return self._io.chunks_of(self._stream)  # httpx takes such an iterable to start again.
        source = self._next_chunk = self._next_chunk or self._io.chunks_of(self._stream)
        replay = iter(list(self._kept))

        async def next_chunk() -> bytes | None:
            if (chunk := next(replay, None)) is not None:
                return chunk
            self._is_reading = True
            chunk = await source()
            self._is_reading = False
            if chunk and self._room >= 0:
                self._room -= len(chunk)
                self._kept.append(bytes(chunk))  # The caller may fill the same buffer again.
                if self._room < 0:
                    self._kept.clear()
            return chunk

        return next_chunk

    async def close(self) -> None:
        """The source is the caller's."""
