"""The errors of asyncpg, psycopg, SQLAlchemy and redis-py."""

import re
import socket
from typing import Any

from anew.errors.readers.sockets import read_broken_connection
from anew.errors.readers.table import Reader, find
from anew.errors.reading import NOTHING, THROTTLED, TIMED_OUT, TRANSIENT, Reading

# With these the server says that nothing was committed. A connection that is lost without a word, which is
# class 08, is not among them: a COMMIT, or a statement outside a transaction, may have taken effect.
_SQLSTATES = {
    "40001": Reading(True, "40001"),  # serialization_failure
    "40P01": Reading(True, "40P01"),  # deadlock_detected
    "53300": Reading(True, "53300", throttled=True),  # too_many_connections
    "57P01": Reading(True, "57P01"),  # admin_shutdown
    "57P03": Reading(True, "57P03"),  # cannot_connect_now
}
_SQLSTATE = re.compile(r"[0-9A-Z]{5}")

# libpq has only text for a failure to connect, so a bad password and a stopped server differ in nothing else.
_NOT_CONNECTED = re.compile(
    r"(connection (failed|is bad)|failed to resolve host).*?("
    r"(?P<full>too many (clients|connections)|connection slots are reserved)|the database system is"
    r"|Connection (refused|reset|timed out)|No route to host|Network is unreachable|server closed the conn"
    rf"|on socket .* failed: No such file|administrator command|\[Errno {socket.EAI_AGAIN}\])"
)


def _read_sqlstate(error: Any) -> Reading:
    code = error.sqlstate
    return _SQLSTATES.get(code) or (Reading(False, code) if _SQLSTATE.fullmatch(code or "") else NOTHING)


def _read_asyncpg_lost(error: Any) -> Reading:
    """Where the server said why it closed the connection, that is the cause."""
    return _read_sqlstate(error.__cause__ if hasattr(error.__cause__, "sqlstate") else error)


def _read_asyncpg_interface(error: Any) -> Reading:
    """asyncpg found the connection closed before it sent the statement or the COMMIT."""
    return TRANSIENT if "connection is closed" in str(error) else NOTHING


def _read_psycopg(error: Any) -> Reading:
    if error.sqlstate is None and (match := _NOT_CONNECTED.match(str(error))):
        return THROTTLED if match["full"] else TRANSIENT
    return _read_sqlstate(error)


def _read_sqlalchemy(error: Any) -> Reading:
    """`orig` is the driver's error or, for asyncpg, an adapter's error that the driver's caused."""
    for other in (error.orig, error.orig.__cause__):
        if reader := find(READERS, type(other)):
            return reader(other)
    return NOTHING


READERS: dict[str, Reader] = {
    "asyncpg.PostgresError": _read_sqlstate,
    "asyncpg.ConnectionDoesNotExistError": _read_asyncpg_lost,
    "asyncpg.InterfaceError": _read_asyncpg_interface,
    "psycopg.Error": _read_psycopg,
    "psycopg.ConnectionTimeout": lambda error: TIMED_OUT,
    "psycopg_pool.PoolTimeout": lambda error: TIMED_OUT,
    "sqlalchemy.DBAPIError": _read_sqlalchemy,
    "sqlalchemy.TimeoutError": lambda error: TIMED_OUT,  # No connection in the pool came free.
    "redis.ConnectionError": read_broken_connection,
    "redis.TimeoutError": lambda error: TIMED_OUT,
    "redis.BusyLoadingError": lambda error: Reading(True, "LOADING"),
    "redis.MaxConnectionsError": lambda error: THROTTLED,
    "redis.MaxClientsReachedError": lambda error: THROTTLED,
    # redis-py counts these as connection errors.
    "redis.AuthenticationError": lambda error: NOTHING,
    "redis.AuthorizationError": lambda error: NOTHING,
    "redis.ExternalAuthProviderError": lambda error: NOTHING,
}
