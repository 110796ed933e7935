"""The errors of asyncpg, psycopg, sqlite3 and SQLAlchemy."""

import re
import socket
from types import FrameType
from typing import Any

from anew.errors.readers.table import Reader, find
from anew.errors.readers.trail import SQL, Trail, entries_of, is_cleaning_up, package_of, words_at
from anew.errors.reading import NOTHING, THROTTLED, TIMED_OUT, TRANSIENT, Doubt, Reading

# With these the server says that it has rolled back or turned the session away, even in answer to a COMMIT.
_UNDONE = {
    "25006",  # read_only_sql_transaction: the primary has become a standby
    "25P03",  # idle_in_transaction_session_timeout
    "25P04",  # transaction_timeout
    "40001",  # serialization_failure
    "40P01",  # deadlock_detected
    "53300",  # too_many_connections
    "55P03",  # lock_not_available, also at lock_timeout
    "57P03",  # cannot_connect_now
    "57P05",  # idle_session_timeout
}
# The session has ended: connection exceptions, admin_shutdown and crash_shutdown.
_LOST = {"08000", "08001", "08003", "08006", "08007", "57P01", "57P02"}
_SQLSTATE = re.compile(r"[0-9A-Z]{5}")

# PgBouncer gives all of its own errors the code 08P01.
_POOLER = re.compile(r"query_wait_timeout|server conn crashed|no more connections|server shutting down")

# libpq has only text for these, so a bad password and a stopped server differ in nothing else.
_NOT_CONNECTED = re.compile(
    r"(connection (failed|is bad)|failed to resolve host).*?("
    r"(?P<full>too many (clients|connections)|connection slots are reserved|no more connections)"
    r"|Connection (refused|reset|timed out)|No route to host|Network is unreachable|server closed the conn"
    r"|the database system is|session is read-only|server is in hot standby"
    rf"|on socket .* failed: No such file|administrator command|\[Errno {socket.EAI_AGAIN}\])"
)
_DISCONNECTED = re.compile(
    r"consuming input failed|(sending|flushing) .*failed|the connection is (closed|lost)"
    r"|server closed the connection|connection socket closed"
)

# asyncpg finds the connection closed, or in the midst of the server's farewell, before it sends anything.
_UNSENT = re.compile(r"connection is closed|cannot switch to state|Connection\.transaction\(\).*released")

_COMMITS = {"commit", "__commit", "_commit_gen", "do_commit"}
_AFTER_COMMIT = {"release", "refresh", "_load_expired"}  # asyncpg's pool, and the reloading of an ORM's row.
_COMMIT_TEXT = re.compile(r"(^|;)\s*(commit|end)\b", re.IGNORECASE)
_ROLLBACK_TEXT = re.compile(r"\A\s*(begin|rollback)\s*;?\s*\Z", re.IGNORECASE)

_SQLITE_CODES = {5: "SQLITE_BUSY", 6: "SQLITE_LOCKED"}


def doubt_after_loss(error: BaseException, trail: Trail, *, timed_out: bool = False) -> Doubt | None:
    """A lost connection takes its transaction with it. After a timeout, the server may still be at work."""
    frames = trail.within(SQL)
    if any(map(_is_committing, frames)):
        return Doubt.COMMIT
    if doubt := _doubt_from_before(error, frames):
        return doubt
    if trail.was_connecting() or (not timed_out and _is_in_transaction(frames)):
        return None
    return Doubt.STATEMENT


def _doubt_from_before(error: BaseException, frames: list[FrameType]) -> Doubt | None:
    """A rollback or a clean-up may fail after an earlier error of the same call, or after a COMMIT."""
    earlier = error.__context__ if is_cleaning_up(error) else None
    if earlier is not None and SQL.isdisjoint((trail := Trail(earlier)).frames):
        earlier = None
    if earlier is None:
        is_late = not _AFTER_COMMIT.isdisjoint(frame.f_code.co_name for frame in frames)
        return Doubt.COMMIT if is_late else None
    reader = find(READERS, type(earlier))
    doubt = reader(earlier).doubt if reader else doubt_after_loss(earlier, trail)
    # A failed ROLLBACK shows that the statement before it was in a transaction.
    return None if doubt is Doubt.STATEMENT and _is_in_transaction(frames) else doubt


def _is_committing(frame: FrameType) -> bool:
    in_pipeline = frame.f_globals["__name__"].startswith("psycopg._pipeline")  # A COMMIT may be queued there.
    return in_pipeline or frame.f_code.co_name in _COMMITS or _is_sending(frame, _COMMIT_TEXT)


def _is_sending(frame: FrameType, pattern: re.Pattern[str]) -> bool:
    statements = map(frame.f_locals.get, ("query", "statement"))
    return any(isinstance(text, str) and pattern.search(text) for text in statements)


def _is_in_transaction(frames: list[FrameType]) -> bool:
    autocommits = []
    for frame in frames:
        owner: Any = frame.f_locals.get("self")
        is_bracket = frame.f_globals["__name__"] in ("asyncpg.transaction", "psycopg.transaction")
        if is_bracket or _is_sending(frame, _ROLLBACK_TEXT):
            return True  # Its BEGIN or its ROLLBACK has failed. asyncpg's does once the connection is lost.
        if hasattr(type(owner), "_is_autocommit_isolation"):  # SQLAlchemy's connection.
            autocommits.append(owner._is_autocommit_isolation())
        elif package_of(frame) != "asyncpg":  # psycopg's, or SQLAlchemy's adapter; or a cursor of either.
            for each in (owner, getattr(owner, "_conn", owner), getattr(owner, "_adapt_connection", owner)):
                if hasattr(type(each), "autocommit"):
                    autocommits.append(each.autocommit)
    return bool(autocommits) and not any(autocommits)


def _read_sqlstate(error: Any, outer: Any) -> Reading:
    """`outer` is the error as it was raised, which is `error` or wraps it."""
    code = error.sqlstate
    if code in _UNDONE:
        return _undone(outer, code, throttled=code == "53300")
    if code in _LOST or (code == "08P01" and _POOLER.search(str(error))):
        return Reading(True, code, doubt=doubt_after_loss(outer, Trail(outer)))
    if code == "57014" and "timeout" in str(error):  # A person's cancellation has the same code.
        return Reading(
            True, code, doubt=doubt_after_loss(outer, Trail(outer), timed_out=True), timed_out=True
        )
    return Reading(False, code) if _SQLSTATE.fullmatch(code or "") else NOTHING


def _undone(outer: Any, code: str | None, *, throttled: bool = False) -> Reading:
    return Reading(True, code, doubt=_doubt_from_before(outer, Trail(outer).within(SQL)), throttled=throttled)


def _read_asyncpg(error: Any, outer: Any = None) -> Reading:
    """Where the server said why it closed the connection, that is the cause."""
    has_reason = error.sqlstate == "08003" and hasattr(error.__cause__, "sqlstate")
    return _read_sqlstate(error.__cause__ if has_reason else error, outer or error)


def _read_asyncpg_client(error: Any, outer: Any = None) -> Reading:
    return _undone(outer or error, None) if _UNSENT.search(str(error)) else NOTHING


def _read_psycopg(error: Any, outer: Any = None) -> Reading:
    outer = outer or error
    if error.sqlstate is None and (match := _NOT_CONNECTED.match(str(error))):
        return THROTTLED if match["full"] else TRANSIENT
    if error.sqlstate is None and _DISCONNECTED.match(str(error)):
        return Reading(True, doubt=doubt_after_loss(outer, Trail(outer)))
    return _read_sqlstate(error, outer)


def _read_sqlite(error: Any, outer: Any = None) -> Reading:
    """A COMMIT that finds the database locked leaves its transaction open, and a retry would add to it."""
    outer = outer or error
    code = _SQLITE_CODES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
    if code is None and str(error) != "database is locked":
        return NOTHING
    # sqlite3 is written in C and has no frames, so its caller's line must tell.
    words = [word for entry in list(entries_of(outer))[-1:] for word in words_at(entry)]
    if any(word.startswith(("commit", "executescript")) for word in words) or any(
        map(_is_committing, Trail(outer).within(SQL))
    ):
        return Reading(True, code, doubt=Doubt.COMMIT)
    return _undone(outer, code)


def _read_sqlalchemy(error: Any) -> Reading:
    """`orig` is the driver's error or, for asyncpg, an adapter's error that the driver's caused."""
    for other in (error.orig, error.orig.__cause__):
        if reader := find(_DRIVERS, type(other)):
            reading: Reading = reader(other, error)
            return reading
    return NOTHING


_DRIVERS: dict[str, Any] = {
    "asyncpg.PostgresError": _read_asyncpg,
    "asyncpg.InterfaceError": _read_asyncpg_client,
    "asyncpg.InternalClientError": _read_asyncpg_client,
    "asyncpg.TargetServerAttributeNotMatched": lambda *_: TRANSIENT,  # No host is the primary just now.
    "psycopg.Error": _read_psycopg,
    "psycopg.ConnectionTimeout": lambda *_: TIMED_OUT,
    "psycopg_pool.PoolTimeout": lambda *_: TIMED_OUT,
    "psycopg_pool.TooManyRequests": lambda *_: THROTTLED,
    "sqlite3.OperationalError": _read_sqlite,
}

READERS: dict[str, Reader] = _DRIVERS | {
    "sqlalchemy.DBAPIError": _read_sqlalchemy,
    "sqlalchemy.TimeoutError": lambda error: TIMED_OUT,  # No connection in the pool came free.
}
