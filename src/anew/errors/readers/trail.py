"""Where an error has been. Few errors say what was under way, but the frames in their tracebacks do.

These are other libraries' private names. A reader that does not find what it looks for must doubt.
"""

import dis
from collections.abc import Iterator
from types import FrameType, TracebackType

HTTP = frozenset(
    {"aiohttp", "anthropic", "http", "httpcore", "httpcore2", "httpx", "httpx2", "openai", "requests"}
    | {"urllib", "urllib3"}
)
SQL = frozenset({"aiosqlite", "asyncpg", "psycopg", "psycopg_pool", "sqlalchemy"})
TIMERS = frozenset({"anyio", "async_timeout", "asyncio", "concurrent", "trio"})
_LIBRARIES = HTTP | SQL | TIMERS | {"contextlib", "redis", "socket", "ssl"}

_CONNECTS = frozenset(
    {"connect", "_connect", "connect_tcp", "create_connection", "open_connection"}
    | {"_acquire", "create_pool", "getconn", "raw_connection", "wait_for_connection"}  # From a pool.
)
_MOST_MODULES = 4096

_packages: dict[object, str] = {}


class Trail:
    """The frames that an error, and the errors that it wraps, have passed through; by top-level package."""

    __slots__ = ("frames", "was_cut")

    def __init__(self, error: BaseException) -> None:
        frames: dict[str, list[FrameType]] = {}  # Each list goes from the outermost frame inwards.
        self.frames = frames
        self.was_cut = False  # Whether a cancellation lies beneath.
        for other in beneath(error) if error.__cause__ or error.__context__ else (error,):
            self.was_cut = self.was_cut or not isinstance(other, Exception)
            entry = other.__traceback__
            while entry is not None:
                frame = entry.tb_frame
                package = _packages.get(frame.f_globals.get("__name__")) or package_of(frame)
                if package in frames:
                    frames[package].append(frame)
                else:
                    frames[package] = [frame]
                entry = entry.tb_next

    def within(self, packages: frozenset[str]) -> list[FrameType]:
        return [frame for package in self.frames if package in packages for frame in self.frames[package]]

    def outside_libraries(self) -> list[FrameType]:
        return self.within(frozenset(self.frames) - _LIBRARIES)

    def was_connecting(self) -> bool:
        return not _CONNECTS.isdisjoint([frame.f_code.co_name for frame in self.within(_LIBRARIES)])


def package_of(frame: FrameType) -> str:
    if len(_packages) >= _MOST_MODULES:
        _packages.clear()
    module = frame.f_globals.get("__name__")
    return _packages.setdefault(module, str(module).partition(".")[0])


def beneath(error: BaseException) -> Iterator[BaseException]:
    """`error` and what it wraps, in order."""
    for _ in range(10):  # A chain can be circular.
        yield error
        inner = error.__cause__ or error.__context__
        if inner is None or not (error.__cause__ or _is_wrapped(inner)):
            return
        # anyio has a group with an error for each of the host's addresses.
        error = inner.exceptions[0] if isinstance(inner, BaseExceptionGroup) else inner


def _is_wrapped(context: BaseException) -> bool:
    """Few libraries make every cause explicit. But an error that the user's code caught is another matter."""
    caught = context.__traceback__
    return not isinstance(context, Exception) or (
        caught is not None and package_of(caught.tb_frame) in _LIBRARIES
    )


def entries_of(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next


def is_cleaning_up(error: BaseException) -> bool:
    """Whether it was raised while a frame that it has left was handling the error that is its context."""
    handler = _handler_of_context(error)
    return handler is not None and any(entry.tb_frame is handler for entry in entries_of(error))


def is_rewording(error: BaseException) -> bool:
    """Whether the user's code raised it in the very frame that was handling the error that is its context."""
    handler = _handler_of_context(error)
    if handler is None or package_of(handler) in _LIBRARIES:
        return False
    return [entry.tb_frame for entry in entries_of(error)][-1:] == [handler]


def _handler_of_context(error: BaseException) -> FrameType | None:
    caught = None if error.__context__ is None else error.__context__.__traceback__
    return None if caught is None else caught.tb_frame


def words_at(entry: TracebackType) -> list[str]:
    """The names and the constants of the expression that a frame was evaluating, in lower case."""
    code = entry.tb_frame.f_code
    instructions = [(each, each.positions) for each in dis.get_instructions(code) if each.positions]
    last = next((at.end_lineno for each, at in instructions if each.offset >= entry.tb_lasti), None)
    lines = range(entry.tb_lineno, max(entry.tb_lineno, last or 0) + 1)
    return [str(each.argval).lower() for each, at in instructions if at.lineno in lines]
