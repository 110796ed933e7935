"""What only a database can do to a record."""

import asyncio
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest

from anew.grpc import SqlStore
from tests.support.once import METHODS, STALE, TRY_LATER, UNKNOWN, execute, key, refused, store_id
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.service import Note, eventually

sa = pytest.importorskip("sqlalchemy")
pytestmark = pytest.mark.interop


@pytest.fixture
def table():
    return f"once_{uuid4().hex}"


def through(proxy):
    return f"postgresql+asyncpg://anew@127.0.0.1:{proxy.port}/postgres"


def test_importing_does_not_load_sqlalchemy():
    subprocess.run(
        [sys.executable, "-c", "import anew.grpc, sys; assert 'sqlalchemy' not in sys.modules"], check=True
    )


async def test_replicas_that_start_together_make_one_table_and_run_each_key_once(
    database, engines, own_shop, table
):
    servers = [await own_shop.replica(store=SqlStore(engines.make(database), table=table)) for _ in range(4)]
    stubs = [server.stub(once=METHODS) for server in servers]
    keys = [[*range(60)], [*range(60)][::-1]] * 2
    calls = [
        stub.Get(Note(), metadata=key(str(n))) for stub, mine in zip(stubs, keys, strict=True) for n in mine
    ]
    numbers = [note.number for note in await asyncio.gather(*calls)]
    assert numbers[:60] == numbers[60:120][::-1] == numbers[120:180] and own_shop.charges == 60


async def test_an_outcome_is_in_the_table_before_its_reply(database, engines, own_shop, table):
    stub = await own_shop.bare(store=SqlStore(engine := engines.make(database), table=table))
    for number in range(1, 6):
        await stub.Get(Note(), metadata=key(str(number)))
        assert await execute(engine, f"SELECT count(*) FROM {table} WHERE owner IS NULL") == [(number + 1,)]


async def test_expired_rows_go_in_small_batches_and_others_stay(
    database, engines, own_shop, table, monkeypatch
):
    monkeypatch.setattr("anew.once.sql_table._SWEEP", 3)
    monkeypatch.setattr("anew.once.sql_batches._SWEEP_EVERY", 0.01)
    store = SqlStore(engine := engines.make(database), table=table, heartbeat=0.05)
    brief, lasting = [await own_shop.bare(store=store, keep=keep) for keep in (0.2, 60)]
    await lasting.Get(Note(), metadata=key("stays"))
    await asyncio.gather(*(brief.Get(Note(), metadata=key(str(number))).code() for number in range(20)))
    async with asyncio.timeout(10):
        while await execute(engine, f"SELECT count(*) FROM {table} WHERE name NOT LIKE 'alive:%'") != [(2,)]:
            await asyncio.sleep(0.02)
    assert await lasting.Get(Note(), metadata=key("stays")) == Note(number=1)


@pytest.mark.parametrize("loss", ["DELETE FROM", "DROP TABLE"])
@pytest.mark.parametrize("transactional", [False, True])
async def test_a_table_that_has_lost_its_rows_is_another_store(
    database, engines, own_shop, table, loss, transactional
):
    store = SqlStore(engine := engines.make(database), table=table, transactional=transactional)
    stub = await own_shop.bare(store=store)
    before = await store_id(stub)
    await stub.Get(Note(), metadata=key("a", anew_once_store=before))
    await execute(engine, f"{loss} {table}")
    assert await refused(stub.Get(Note(), metadata=key("a", anew_once_store=before))) in (STALE, TRY_LATER)
    assert await store_id(stub) != before and own_shop.charges == 1
    assert await stub.Get(Note(), metadata=key("b")) == Note(number=2)


async def test_a_table_of_a_later_version_is_refused_by_name(database, engines, own_shop, table):
    await store_id(await own_shop.bare(store=SqlStore(engine := engines.make(database), table=table)))
    await execute(engine, f"UPDATE {table} SET record = :two WHERE name = 'store'", two=b"2")
    call = (await own_shop.bare(store=SqlStore(engine, table=table))).Get(Note(), metadata=key("a"))
    assert await refused(call) == TRY_LATER and "later version" in await call.details()


@pytest.mark.parametrize("transactional", [False, True])
async def test_a_database_saved_by_version_1_opens_whole(database, engines, own_shop, transactional):
    engine = engines.make(database)
    await execute(engine, "DROP TABLE IF EXISTS anew_once")
    saved = Path(__file__).with_name("saved") / f"table_1.{engine.dialect.name}.sql"
    for statement in saved.read_text().split(";\n")[:-1]:
        await execute(engine, statement.replace(":", r"\:"))
    stub = await own_shop.bare(
        store=SqlStore(engine, transactional=transactional), caller=lambda context: "ann"
    )
    call = stub.Get(Note(number=17), metadata=key("paid"))
    assert (
        await call == Note(number=1700, data=b"\x00paid") and (await call.trailing_metadata())["till"] == "3"
    )
    for name, expected in (
        ("declined", ("NOT_FOUND", "done", "-1")),
        ("crashed", UNKNOWN),
        ("killed", UNKNOWN),
    ):
        assert await refused(stub.Get(Note(number=17), metadata=key(name))) == expected
    assert await own_shop.onces[0].release(method=METHODS[0], caller="ann", key="killed")
    assert await stub.Get(Note(number=17), metadata=key("killed")) == Note(number=1)


async def test_handlers_that_fill_the_pool_do_not_hold_up_the_store(
    shared_postgres, engines, own_shop, table
):
    async def handler(request, context):
        async with engine.connect():
            return await own_shop.charge(request, context)

    engine = engines.make(through(shared_postgres), pool_size=1, max_overflow=0)
    stub = await own_shop.bare(handler, store=SqlStore(engine, table=table))
    await stub.Get(Note(), metadata=key("a"))
    own_shop.gate.clear()
    stub.Get(Note(), metadata=key("b"))
    await eventually(lambda: own_shop.charges == 2)
    assert await stub.Get(Note(), metadata=key("a"), timeout=10) == Note(number=1)


async def test_a_claim_whose_reply_is_lost_is_still_won(shared_postgres, engines, own_shop, table):
    async with Proxy(shared_postgres.port) as proxy:
        stub = await own_shop.bare(store=SqlStore(engines.make(through(proxy)), table=table, heartbeat=60))
        for name in "ab":  # The statement is prepared by now.
            await stub.Get(Note(), metadata=key(name))
        proxy.lose_reply_to(b"1C")
        assert await stub.Get(Note(), metadata=key("c")) == Note(number=3) and proxy.marker is None
        await own_shop.drain()


async def test_an_outcome_outlasts_a_restart_after_which_the_store_is_another(engines, own_shop, caplog):
    with Postgres() as server:
        first, other = [await own_shop.bare(store=SqlStore(engines.make(through(server)))) for _ in range(2)]
        before = await store_id(first)
        own_shop.gate.clear()
        running = first.Get(Note(), metadata=key("a"))
        await eventually(lambda: own_shop.charges)
        await asyncio.to_thread(server.stop)
        assert [await refused(first.Get(Note(), metadata=key("b"))) for _ in range(5)] == [TRY_LATER] * 5
        own_shop.gate.set()
        assert await running == Note(number=1) and caplog.text.count("cannot be reached") == 1
        await asyncio.to_thread(server.start)
        await own_shop.drain()
        assert await other.Get(Note(), metadata=key("a", anew_once_store=before)) == Note(number=1)
        assert await store_id(other) != before
        await own_shop.drain()


async def test_a_user_who_may_not_make_the_table_is_told_and_can_use_one_that_is_there(
    shared_postgres, engines, own_shop, table
):
    admin = engines.make(through(shared_postgres))
    await execute(
        admin, f"CREATE ROLE {table} LOGIN; CREATE SCHEMA {table}; GRANT USAGE ON SCHEMA {table} TO {table}"
    )
    limited = engines.make(through(shared_postgres).replace("anew@", f"{table}@"))
    stub = await own_shop.bare(store=SqlStore(limited, table=f"{table}.Once"))
    call = stub.Get(Note(), metadata=key("a"))
    assert await refused(call) == TRY_LATER and "lacks a permission" in await call.details()
    await store_id(await own_shop.bare(store=SqlStore(admin, table=f"{table}.Once")))
    await execute(admin, f'GRANT SELECT, INSERT, UPDATE, DELETE ON {table}."Once" TO {table}')
    await store_id(stub)
    assert await stub.Get(Note(), metadata=key("a")) == Note(number=1)


async def test_bad_options_are_refused_by_name(engines, tmp_path):
    engine = engines.make(f"sqlite+aiosqlite:///{tmp_path}/once.db")
    for make, message in [
        (lambda: SqlStore("sqlite:///once.db"), "create_async_engine"),
        (lambda: SqlStore(engine.sync_engine), "create_async_engine"),
        (lambda: SqlStore(engines.make("sqlite+aiosqlite://")), "name a file"),
        (lambda: SqlStore(engine, table="a; DROP TABLE b"), "table must be"),
        (lambda: SqlStore(engine, transactional="no"), "True or False"),
        (lambda: SqlStore(engine).session(), "transactional=True"),
        (lambda: SqlStore(engine, transactional=True).session(), "once-only handler"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            make()
