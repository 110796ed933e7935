"""The table of `SqlStore`, and the statements on it. `docs/once-protocol.md` gives its format."""

import os
from collections.abc import Sequence
from functools import cache
from hashlib import blake2b
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from anew.once.store import StoreError

_VERSION = b"1"
_STORE = "store"  # The name of the row that has the version and the store's id.
_SWEEP = 500

_NOW = {
    "postgresql": "date_part('epoch', statement_timestamp())",
    "sqlite": "(julianday('now') - 2440587.5) * 86400",
}
DIALECTS = tuple(_NOW)
# A standby that takes over may lack the latest records, and has started at another time.
_START = " || CAST(date_part('epoch', pg_postmaster_start_time()) * 1000 AS BIGINT)"
# A duplicate must not queue on the first attempt's row, with a connection held. And if a process vanishes
# without closing its socket, the server must end its transaction.
_LOCK = "pg_try_advisory_xact_lock(:lock)"
_GUARD = f" AND {_LOCK} AND set_config('idle_in_transaction_session_timeout', :idle, true) IS NOT NULL"


class Row(NamedTuple):
    """What is written. It replaces only a row that has expired, or a claim with the same token."""

    name: str
    record: bytes
    token: str
    owner: str | None  # For a claim, the name of the row that exists while its process lives.
    seconds: float


class Found(NamedTuple):
    record: bytes
    token: str
    is_abandoned: bool


class Table:
    """`identity` is what the database last said of itself. Nothing is written once that has changed."""

    def __init__(self, dialect: sa.Dialect, name: str, *, is_transactional: bool) -> None:
        schema, _, bare = name.rpartition(".")
        self._table = sa.Table(
            bare,
            sa.MetaData(),
            sa.Column("name", sa.Text, primary_key=True),
            sa.Column("record", sa.LargeBinary, nullable=False),
            sa.Column("token", sa.Text, nullable=False),
            sa.Column("owner", sa.Text),
            sa.Column("expires", sa.Double, nullable=False, index=True),
            schema=schema or None,
        )
        self.name = dialect.identifier_preparer.format_table(self._table)
        self.is_postgres, self._now = dialect.name == "postgresql", _NOW[dialect.name]
        # A transaction's effects are lost only together with its record, so there a restart changes nothing.
        self._start = _START if self.is_postgres and not is_transactional else ""
        self.is_transactional, self.identity, self.store = is_transactional, "", ""
        self._upsert, self._select = cache(self._make_upsert), cache(self._make_select)

    async def prepare(self, db: AsyncConnection) -> None:
        """Make the table if there is none, and learn which store this is."""
        await db.run_sync(self._table.create, checkfirst=True)
        find = sa.text(f"SELECT record, token{self._start} FROM {self.name} WHERE name = '{_STORE}'")
        while (row := (await db.execute(find)).first()) is None:
            first = (
                f"INSERT INTO {self.name} (name, record, token, expires) VALUES ('{_STORE}', :v, :id, 1e18)"
            )
            await db.execute(
                sa.text(first + " ON CONFLICT DO NOTHING"), {"v": _VERSION, "id": os.urandom(8).hex()}
            )
        if bytes(row[0]) != _VERSION:
            raise StoreError(
                "the table of once-only records is of a later version of anew; upgrade this server"
            )
        self.identity, self.store = row[1], blake2b(row[1].encode(), digest_size=8).hexdigest()

    async def write(
        self, db: AsyncConnection, identity: str, rows: Sequence[Row], hold: float | None = None
    ) -> set[str]:
        """The names of those that were written. With `hold`, it locks the key for up to so many seconds."""
        values: dict[str, Any] = {"identity": identity}
        for number, row in enumerate(sorted(rows)):  # In one order everywhere, or two batches could deadlock.
            values.update(zip(_parameters(number), row, strict=True))
        if is_guarded := hold is not None and self.is_postgres:
            values.update(lock=self._lock_of(rows[0].name), idle=str(min(int((hold or 0) * 1000), 2**31 - 1)))
        return {row[0] for row in await db.execute(self._upsert(len(rows), is_guarded), values)}

    async def find(self, db: AsyncConnection, identity: str, names: Sequence[str]) -> dict[str, Found] | None:
        """The rows that have not expired. `None` if this has become another store."""
        values = {f"n{number}": name for number, name in enumerate(names)}
        rows = (await db.execute(self._select(len(names)), values)).all()
        if not any(name == _STORE and theirs == identity for name, *_, theirs in rows):
            return None
        return {name: Found(bytes(record), token, bool(silent)) for name, record, token, silent, _ in rows}

    async def remove(self, db: AsyncConnection, name: str, record: bytes) -> bool:
        statement = sa.text(f"DELETE FROM {self.name} WHERE name = :name AND record = :record")
        return (await db.execute(statement, {"name": name, "record": record})).rowcount > 0

    async def is_locked(self, db: AsyncConnection, name: str) -> bool:
        return self.is_postgres and not await db.scalar(
            sa.text(f"SELECT {_LOCK}"), {"lock": self._lock_of(name)}
        )

    async def sweep(self, db: AsyncConnection) -> bool:
        """Delete some expired rows, and say whether there may be more."""
        skip = " FOR UPDATE SKIP LOCKED" if self.is_postgres else ""
        oldest = (
            f"SELECT name FROM {self.name} WHERE expires < {self._now} ORDER BY expires LIMIT {_SWEEP}{skip}"
        )
        where = f"name = ANY(ARRAY({oldest}))" if self.is_postgres else f"name IN ({oldest})"
        return (await db.execute(sa.text(f"DELETE FROM {self.name} WHERE {where}"))).rowcount == _SWEEP

    def _lock_of(self, name: str) -> int:
        return int.from_bytes(blake2b(f"{self.name} {name}".encode(), digest_size=8).digest(), signed=True)

    def _make_upsert(self, count: int, is_guarded: bool) -> sa.TextClause:
        kinds = "TEXT", "BYTEA" if self.is_postgres else "BLOB", "TEXT", "TEXT"
        row = "(" + "".join(f"CAST(:{{}} AS {kind}), " for kind in kinds) + self._now + " + :{})"
        rows = ", ".join(row.format(*_parameters(number)) for number in range(count))
        return sa.text(
            f"INSERT INTO {self.name} AS kept (name, record, token, owner, expires) "
            f"SELECT * FROM (VALUES {rows}) AS given "
            f"WHERE (SELECT token FROM {self.name} WHERE name = '{_STORE}'){self._start} = :identity"
            f"{_GUARD if is_guarded else ''} "
            "ON CONFLICT (name) DO UPDATE SET record = excluded.record, token = excluded.token, "
            "owner = excluded.owner, expires = excluded.expires "
            f"WHERE kept.expires < {self._now} OR (kept.owner IS NOT NULL AND kept.token = excluded.token) "
            "RETURNING name"
        )

    def _make_select(self, count: int) -> sa.TextClause:
        names = "".join(f", :n{number}" for number in range(count))
        alive = (
            f"SELECT 1 FROM {self.name} AS beat WHERE beat.name = kept.owner AND beat.expires >= {self._now}"
        )
        return sa.text(
            f"SELECT name, record, token, owner IS NOT NULL AND NOT EXISTS ({alive}), token{self._start} "
            f"FROM {self.name} AS kept WHERE name IN ('{_STORE}'{names}) AND expires >= {self._now}"
        )


@cache
def _parameters(number: int) -> tuple[str, ...]:
    return tuple(f"{field}{number}" for field in Row._fields)
