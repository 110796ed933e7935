"""The store in PostgreSQL or SQLite. SQLAlchemy is imported only when one is made."""

import re
from typing import TYPE_CHECKING, Any

from anew import checks
from anew.once.link import Backend, LinkedStore
from anew.once.store import Lookup, holder

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession


class SqlStore(LinkedStore):
    """Keeps records in a table, which it makes, over one connection with the settings of `engine`.

    Args:
        engine: From SQLAlchemy's `create_async_engine()`, for PostgreSQL or SQLite.
        transactional: Commit each record together with what its handler writes through `session()`.
        table: Its name, perhaps after a schema's. Services that share method names need one each.
        heartbeat: Seconds between the signs of life of a process that is running a handler.
    """

    __module__ = "anew.grpc"

    _waits_for_outcomes = True

    def __init__(
        self,
        engine: "AsyncEngine",
        *,
        transactional: bool = False,
        table: str = "anew_once",
        heartbeat: checks.Duration = 1.0,
    ) -> None:
        from anew.once.sql_table import Table
        from anew.once.sql_transactions import Transactions

        _check(engine)
        if not (isinstance(table, str) and re.fullmatch(r"(\w{1,63}\.)?\w{1,50}", table, re.ASCII)):
            raise ValueError(
                f"table must be a name of up to 50 letters, digits and underscores, not {table!r}"
            )
        if not isinstance(transactional, bool):
            raise TypeError(f"transactional must be True or False, not {transactional!r}")
        super().__init__(heartbeat)
        self.transactional, self._engine = transactional, engine
        self._table = Table(engine.dialect, table, is_transactional=transactional)
        self._transactions = Transactions(engine, self._table, super().read) if transactional else None

    def session(self) -> "AsyncSession":
        """Inside a once-only handler, the session whose writes commit with its record, or not at all."""
        if self._transactions is None:
            raise RuntimeError("session() needs SqlStore(engine, transactional=True)")
        held = holder.get()
        return self._transactions.session_of(held.claim if held else None)

    async def claim(self, name: str, claim: bytes, expected: str | None, seconds: float) -> Lookup:
        if self._transactions is None:
            return await super().claim(name, claim, expected, seconds)
        self._link()  # It deletes the rows that have expired.
        return await self._transactions.claim(name, claim, expected, seconds)

    async def settle(self, name: str, claim: bytes, record: bytes | None, seconds: float) -> None:
        settle = self._transactions.settle if self._transactions else super().settle
        await settle(name, claim, record, seconds)

    async def read(self, name: str) -> Lookup:
        return await (self._transactions.read(name) if self._transactions else super().read(name))

    def _backend(self) -> Backend:
        from anew.once.sql_batches import SqlBackend

        return SqlBackend(self._engine, self._table, self._heartbeat)


def _check(engine: Any) -> None:
    from sqlalchemy.ext.asyncio import AsyncEngine

    from anew.once.sql_table import DIALECTS

    if not isinstance(engine, AsyncEngine):
        raise TypeError(f"SqlStore takes what create_async_engine() returns, not a {type(engine).__name__}")
    if engine.dialect.name not in DIALECTS:
        raise ValueError(f"SqlStore works on PostgreSQL and SQLite, not on {engine.dialect.name}")
    database = engine.url.database or ":memory:"
    if engine.dialect.name == "sqlite" and (
        ":memory:" in database or engine.url.query.get("mode") == "memory"
    ):
        raise ValueError("an SQLite database in memory cannot be shared; name a file, or use MemoryStore()")
