"""The connection of an `SqlStore`: each statement commits by itself, for a whole batch of commands."""

import asyncio
from contextlib import suppress
from hashlib import blake2b

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from anew.once.link import BEATS, CLAIM, FREE, READ, REMOVE, SETTLE, Backend, Command
from anew.once.sql_table import Row, Table
from anew.once.store import ABANDONED, ABSENT, FOUND, FULL, WON, Lookup, StoreError
from anew.retry.reporting.logs import label, log_limit

_SWEEP_EVERY, _SWEEP_PAUSE = 60.0, 0.01

_READ_ONLY = "the database of once-only records is read-only; connect the store to the primary"
_LOGIN = "the database did not accept the store's user name and password"
_POOLER = "a pooler has lost a prepared statement; use psycopg with prepare_threshold=None"
_CAUSES = {
    "42501": "the database user lacks a permission to make, read or write the store's table",
    "25006": _READ_ONLY,
    "28P01": _LOGIN,
    "28000": _LOGIN,
    "26000": _POOLER,
    "42P05": _POOLER,
    "53100": FULL,
    "SQLITE_FULL": FULL,
    "SQLITE_READONLY": _READ_ONLY,
    "SQLITE_BUSY": "the database of once-only records is locked by a long write",
    "SQLITE_CANTOPEN": "the file of once-only records cannot be opened; check its folder",
}


def explain(error: Exception) -> str | None:
    return _CAUSES.get(code_of(error))


def code_of(error: Exception) -> str:
    """The SQLSTATE, or SQLite's name for the error. Empty if the database has not answered."""
    native = getattr(error, "orig", error)
    return getattr(native, "sqlstate", None) or getattr(native, "sqlite_errorname", "")


def _beside(engine: AsyncEngine) -> AsyncEngine:
    """One that connects as the user's does, with a pool of its own.

    Handlers that fill the user's pool then hold up nothing here, and no hook of theirs begins a transaction.
    """
    return create_async_engine(engine.url, pool=engine.pool.recreate())


async def _close(db: AsyncConnection | None) -> None:
    if db is not None:
        with suppress(Exception):
            await db.invalidate()
            await db.close()


class SqlBackend(Backend):
    patience = 10.0  # SQLite waits five seconds for another writer.
    batch_size = 40  # Each size is a statement of its own, and asyncpg keeps a hundred of those prepared.

    def __init__(self, engine: AsyncEngine, table: Table, heartbeat: float) -> None:
        super().__init__()
        self._engine, self._sweeper, self._table = _beside(engine), _beside(engine), table
        self._heartbeat = heartbeat
        alive = f"alive:{self.owner}"
        self._beat = Row(alive, b"", alive, alive, heartbeat * BEATS)
        self._db: AsyncConnection | None = None

    async def run(self, batch: list[Command], beats: bool) -> list[Lookup | StoreError | None]:
        if self._db is None:
            self._db = await self._engine.connect()
            await self._db.execution_options(isolation_level="AUTOCOMMIT")
            await self._table.prepare(self._db)
            beats = True
        answers: list[Lookup | StoreError | None] = [None] * len(batch)
        pending = dict(enumerate(batch))
        beat = [self._beat] if beats and not self._table.is_transactional else []
        while pending or beat:
            if await self._round(self._db, pending, beat, answers):
                beat = []
            else:
                await self._table.prepare(self._db)
        return answers

    async def close(self) -> None:
        db, self._db = self._db, None
        await _close(db)

    async def watch(self) -> None:
        """Delete expired rows, over a connection of their own: on SQLite that can wait long for a writer."""
        await asyncio.sleep(self._heartbeat)
        while True:
            db = None
            try:
                db = await self._sweeper.connect()
                await db.execution_options(isolation_level="AUTOCOMMIT")
                while self._table.store:
                    async with asyncio.timeout(self.patience):
                        if not await self._table.sweep(db):
                            break
                    await asyncio.sleep(_SWEEP_PAUSE)
            except Exception as error:
                log_limit(
                    "SqlStore", None, f"expired records were not deleted: {explain(error) or label(error)}"
                )
            finally:
                await _close(db)
            await asyncio.sleep(_SWEEP_EVERY)

    def explain(self, error: Exception) -> str | None:
        return explain(error)

    async def _round(
        self,
        db: AsyncConnection,
        pending: dict[int, Command],
        beat: list[Row],
        answers: list[Lookup | StoreError | None],
    ) -> bool:
        """Write for each name's first command, and look up the rest. False if the store has changed."""
        table, store, identity = self._table, self._table.store, self._table.identity
        first: dict[str, int] = {}
        for index, command in pending.items():
            if command.action is not READ and command.expected in (None, store):
                first.setdefault(command.name, index)
        rows = [self._row(pending[index]) for index in first.values() if pending[index].action is not REMOVE]
        written = await table.write(db, identity, rows + beat) if rows or beat else set()
        for name, index in first.items():
            if (action := pending[index].action) is REMOVE:
                is_removed = await table.remove(db, name, pending.pop(index).record)
                answers[index] = store, FOUND if is_removed else ABSENT, b""
            elif name in written:
                del pending[index]
                answers[index] = (store, WON, b"") if action is CLAIM else None
        if not pending and (written or not beat):
            return True
        if (found := await table.find(db, identity, list({each.name for each in pending.values()}))) is None:
            return False
        for index, command in list(pending.items()):
            if command.action in (SETTLE, FREE):
                is_over = first[command.name] == index  # The row is not its claim any more.
            elif is_over := command.action is not REMOVE and command.name in found:
                record, token, is_abandoned = found[command.name]
                if command.action is CLAIM and token == self._token(command):  # The first reply was lost.
                    answers[index] = store, WON, b""
                else:
                    answers[index] = store, ABANDONED if is_abandoned else FOUND, record
            elif is_over := command.action is READ or command.expected not in (None, store):
                answers[index] = store, ABSENT, b""
            if is_over:
                del pending[index]
        return True

    def _row(self, command: Command) -> Row:
        action, name, claim, record, _, seconds = command
        if action is CLAIM:
            return Row(name, claim, self._token(command), self._beat.name, seconds)
        return Row(name, record, self._token(command), None, seconds if action is SETTLE else -86400.0)

    def _token(self, command: Command) -> str:
        return blake2b(self.owner.encode() + command.claim, digest_size=8).hexdigest()
