"""Claims that are part of their handler's transaction, for `SqlStore(transactional=True)`."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession

from anew.once.record import DIGEST_SIZE, Claim, decode, encode
from anew.once.sql_batches import code_of, explain
from anew.once.sql_table import Row, Table
from anew.once.store import ABSENT, FOUND, NO_KEY, WON, Lookup, RolledBackError, StoreError
from anew.retry.reporting.logs import log_limit

_GRACE = 5.0  # From a handler's timeout until the server ends a transaction that is idle.
_PATIENCE = 15.0  # For each step of ours in a transaction.
# After a COMMIT, these say that the connection or the server failed. Any other code is a refusal.
_UNSURE = "08", "40003", "53", "57", "58", "XX", "SQLITE_IOERR"
_POOL = "the engine's pool has no free connection for a once-only handler"
_AUTOCOMMIT = "transactional=True needs an engine with transactions, and this one is set to AUTOCOMMIT"
_UNSEEN = encode(Claim(bytes(DIGEST_SIZE), 0, inf))  # Stands for a claim that has not been committed.


class _Session(AsyncSession):
    async def close(self) -> None:
        """The end of an `async with` must not drop the writes of a handler that goes on to succeed."""


class _Transaction(NamedTuple):
    db: AsyncConnection
    session: AsyncSession
    token: str
    identity: str
    ending: AsyncExitStack


class Transactions:
    """`read` looks a record up over the store's own connection, which also prepares the table."""

    def __init__(self, engine: AsyncEngine, table: Table, read: Callable[[str], Awaitable[Lookup]]) -> None:
        self._engine, self._table, self._read = engine, table, read
        self._open: dict[bytes, _Transaction] = {}
        self._can_roll_back: bool | None = None
        self._writers: WeakKeyDictionary[object, asyncio.Lock] = WeakKeyDictionary()

    def session_of(self, claim: bytes | None) -> AsyncSession:
        if claim not in self._open:
            raise RuntimeError(
                "session() is for a once-only handler, from its claim to its reply; else use the engine"
            )
        return self._open[claim].session

    async def claim(self, name: str, claim: bytes, expected: str | None, seconds: float) -> Lookup:
        table = self._table
        # A replay must not queue for a connection that handlers hold, or to be SQLite's one writer.
        if self._open or not (table.is_postgres and table.store and expected in (None, table.store)):
            store, state, _ = lookup = await self._read(name)
            if state != ABSENT or expected not in (None, store):
                return lookup
        try:
            if won := await self._begin(name, claim, expected, seconds):
                return won
        except (PoolTimeoutError, DBAPIError) as error:
            if not (cause := _POOL if isinstance(error, PoolTimeoutError) else explain(error)):
                raise
            raise _refusal(cause) from error
        store, state, _ = lookup = await self._read(name)
        if state != ABSENT or expected not in (None, store):
            return lookup
        return store, FOUND, claim  # Another transaction has the key, and its request cannot be seen yet.

    async def settle(self, name: str, claim: bytes, record: bytes | None, seconds: float) -> None:
        """Commit with `record`, or else roll back. Any error but `RolledBackError` leaves that in doubt."""
        if (transaction := self._open.pop(claim, None)) is None:
            return
        try:
            if record is not None:
                await self._commit(transaction, Row(name, record, transaction.token, None, seconds))
        finally:
            with suppress(Exception):  # A connection that fails here is dropped, which rolls back too.
                async with asyncio.timeout(_PATIENCE), transaction.ending:
                    # A task that has kept the session must fail, and not begin anew.
                    transaction.session.sync_session.bind = None
                    await AsyncSession.close(transaction.session)

    async def read(self, name: str) -> Lookup:
        store, state, _ = lookup = await self._read(name)
        if state != ABSENT or name == NO_KEY or not self._table.is_postgres:
            return lookup
        async with self._engine.connect() as db:
            if await self._table.is_locked(db, name):
                return store, FOUND, _UNSEEN
        return await self._read(name)  # It may have committed in between.

    async def _begin(self, name: str, claim: bytes, expected: str | None, seconds: float) -> Lookup | None:
        table, record, token = self._table, decode(claim), os.urandom(8).hex()
        assert isinstance(record, Claim)
        hold = max(0.0, record.until - time.time()) + _GRACE
        async with AsyncExitStack() as ending:
            if not table.is_postgres:  # Its own wait for the lock is a sleep that serves nobody in order.
                await ending.enter_async_context(
                    self._writers.setdefault(asyncio.get_running_loop(), asyncio.Lock())
                )
            db = await ending.enter_async_context(self._engine.connect())
            store, identity = table.store, table.identity
            async with asyncio.timeout(_PATIENCE):
                await self._check_for_autocommit(db)
                row = Row(name, claim, token, "", seconds)
                if expected not in (None, store) or not await table.write(db, identity, [row], hold):
                    return None
            # In another mode, a handler's rollback() would drop the claim but not its later writes.
            session = _Session(db, join_transaction_mode="create_savepoint", expire_on_commit=False)
            self._open[claim] = _Transaction(db, session, token, identity, ending.pop_all())
            return store, WON, b""

    async def _commit(self, transaction: _Transaction, row: Row) -> None:
        try:
            async with asyncio.timeout(_PATIENCE):
                await transaction.session.commit()  # This flushes, and ends only the savepoint.
                if not await self._table.write(transaction.db, transaction.identity, [row]):
                    raise StoreError("the table of once-only records has been emptied")
        except Exception as error:
            raise RolledBackError from error
        try:
            async with asyncio.timeout(_PATIENCE):
                await transaction.db.commit()
        except BaseException as error:
            # SQLite would keep the transaction open, for the pool's next user to commit.
            await transaction.db.invalidate()
            if isinstance(error, DBAPIError) and (code := code_of(error)) and not code.startswith(_UNSURE):
                raise RolledBackError from error
            raise

    async def _check_for_autocommit(self, db: AsyncConnection) -> None:
        """SQLAlchemy has no public way to ask, and under AUTOCOMMIT its rollback does nothing."""
        if self._can_roll_back is None:
            trial = Row(f"trial:{os.urandom(8).hex()}", b"", "", None, 60.0)
            if await self._table.write(db, identity := self._table.identity, [trial]):
                await db.rollback()
                found = await self._table.find(db, identity, [trial.name])
                self._can_roll_back = trial.name not in (found or ())
                await db.rollback()
        if self._can_roll_back is False:
            raise _refusal(_AUTOCOMMIT)


def _refusal(cause: str) -> StoreError:
    log_limit("SqlStore", None, cause)
    return StoreError(cause)
