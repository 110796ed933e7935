"""`SqlStore(transactional=True)`: a record commits with its handler's writes, or neither does."""

import asyncio
import sys
from contextlib import AsyncExitStack
from uuid import uuid4

import grpc
import pytest

from anew import RetryableError, Status, StatusError
from anew.grpc import CHANNEL_OPTIONS, OutcomeUnknownError, SqlStore, wrap_channel
from tests.support.once import INVALID, METHODS, TRY_LATER, execute, failure, key, refused
from tests.support.process import running
from tests.support.proxy import Proxy
from tests.support.service import QUICK, Note, eventually, free_address

sa = pytest.importorskip("sqlalchemy")
pytestmark = pytest.mark.interop
GET = METHODS[0]
on_postgres = pytest.mark.parametrize("database", ["asyncpg"], indirect=True)


class Bank:
    """Its handlers insert their request's number, wait at the gate, and take the next of `steps`."""

    def __init__(self, shop, engines, url):
        self.shop, self._engines, self.url = shop, engines, url
        self.table, self.engine, self.steps = f"t{uuid4().hex}", engines.make(url), []

    async def replica(self, url=None, timeout=60, **options):
        async def handler(request, context):
            await self.insert(store.session(), request.number)
            note = await self.shop.charge(request, context)
            step = self.steps.pop(0) if self.steps else None
            if isinstance(step, BaseException):
                raise step
            if step:
                await step(store.session())
            return note

        store = SqlStore(
            self._engines.make(url or self.url, **options), transactional=True, table=f"o{self.table}"
        )
        return await self.shop.replica(handler, store=store, timeout=timeout)

    async def insert(self, session, number):
        await session.execute(sa.text(f"INSERT INTO {self.table} VALUES (:n)"), {"n": number})

    async def rows(self):
        return sorted(number for (number,) in await execute(self.engine, f"SELECT n FROM {self.table}"))

    async def state(self, name):
        return await self.shop.onces[-1].state(method=GET, caller=None, key=name)


@pytest.fixture
async def bank(own_shop, engines, database):
    bank = Bank(own_shop, engines, database)
    await execute(bank.engine, f"CREATE TABLE {bank.table} (n integer)")
    return bank


async def test_duplicates_on_two_replicas_make_one_row_each(bank):
    stubs = [(await bank.replica()).stub(once=METHODS) for _ in range(2)]
    calls = [stub.Get(Note(number=n), metadata=key(str(n))) for n in range(10) for stub in stubs * 3]
    assert len({note.number for note in await asyncio.gather(*calls)}) == bank.shop.charges == 10
    assert await bank.rows() == [*range(10)] and await bank.state("3") == "done"
    bare = (await bank.replica()).stub("bare")
    assert (
        await refused(bare.Get(Note(number=4), metadata=key("3")))
        == await refused(bare.Get(Note()))
        == INVALID
    )


@pytest.mark.parametrize(
    ("error", "code"),
    [(KeyError(), "UNKNOWN"), (StatusError(Status("NOT_FOUND")), "NOT_FOUND"), (None, "DEADLINE_EXCEEDED")],
)
@pytest.mark.parametrize("via", ["bare", "wrapper"])
async def test_a_failure_undoes_all_and_frees_the_key(bank, error, code, via):
    stub = (await bank.replica(timeout=60 if error else 0.5)).stub(
        via, **{} if via == "bare" else {"once": METHODS}
    )
    bank.steps.append(error or (lambda session: asyncio.sleep(60)))
    failed = await failure(stub.Get(Note(number=1), metadata=key("a")))
    assert failed.code().name == code and not isinstance(failed, OutcomeUnknownError)
    assert await bank.rows() == [] and await bank.state("a") == "absent"
    assert await stub.Get(Note(number=2), metadata=key("a")) == Note(number=2) and await bank.rows() == [2]


async def test_a_failure_is_the_answer_to_late_attempts_of_its_own_call_only(bank):
    server = await bank.replica()
    stub, bare = server.stub(once=METHODS), server.stub("bare")
    bank.steps.append(StatusError(Status("NOT_FOUND")))
    await failure(stub.Get(Note(), metadata=key("a")))
    late = [(name, value) for name, value in server.metadata[-1].items() if name != "user-agent"]
    assert (
        await refused(bare.Get(Note(), metadata=late)) == ("NOT_FOUND", "done", "-1")
        and bank.shop.charges == 1
    )
    assert await stub.Get(Note(), metadata=key("a")) == Note(number=2)


@pytest.mark.parametrize("error", [RetryableError(), ConnectionResetError()], ids=repr)
async def test_a_passing_fault_is_retried(bank, error):
    bank.steps.append(error)
    assert await (await bank.replica()).stub(once=METHODS).Get(Note(number=7)) == Note(number=2)
    assert await bank.rows() == [7]


async def test_a_handler_that_has_sent_an_rpc_once_keeps_its_key(bank, serve):
    async def pay_and_fail(session):
        await card.stub(methods={GET: None}).Get(Note())
        raise KeyError

    card, stub = await serve(), (await bank.replica()).stub(once=METHODS)
    bank.steps.append(pay_and_fail)
    for _ in range(2):
        assert isinstance(await failure(stub.Get(Note(), metadata=key("a"))), OutcomeUnknownError)
    assert (card.calls, await bank.rows(), await bank.state("a")) == (1, [], "unknown")


async def test_what_a_handler_does_to_its_session_stays_inside_the_transaction(bank):
    async def roll_back(session):
        await session.rollback()
        await bank.insert(session, 10)

    async def commit_and_fail(session):
        await session.commit()
        raise KeyError

    async def close(session):
        async with session:
            await bank.insert(session, 30)
        kept.append(session)

    stub, kept = (await bank.replica()).stub("bare"), []
    bank.steps += roll_back, commit_and_fail, close
    for number in 1, 2, 3, 1, 3:
        await stub.Get(Note(number=number), metadata=key(str(number))).code()
    with pytest.raises(sa.exc.SQLAlchemyError):
        await bank.insert(kept[0], 40)
    assert await bank.rows() == [3, 10, 30] and bank.shop.charges == 3


async def test_objects_that_a_handler_adds_are_flushed_and_a_fault_in_that_is_its_failure(bank):
    from sqlalchemy.orm import registry

    class Row:
        pass

    async def add(session):
        session.add(row := Row())
        row.n = 5

    table = sa.Table(f"r{bank.table}", sa.MetaData(), sa.Column("n", sa.Integer, primary_key=True))
    registry().map_imperatively(Row, table)
    await execute(bank.engine, f"CREATE TABLE {table.name} (n integer PRIMARY KEY)")
    stub = (await bank.replica()).stub(once=METHODS)
    bank.steps += add, add
    await stub.Get(Note(number=1))
    error = await failure(stub.Get(Note(number=2)))
    assert error.details() == "internal error" and not isinstance(error, OutcomeUnknownError)
    assert await bank.rows() == [1] and await execute(bank.engine, f"SELECT n FROM {table.name}") == [(5,)]


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.parametrize("transactional", [False, True])
async def test_an_engine_that_begins_transactions_by_a_hook_works(bank, transactional):
    sa.event.listen(bank.engine.sync_engine, "connect", lambda raw, _: setattr(raw, "isolation_level", None))
    sa.event.listen(bank.engine.sync_engine, "begin", lambda db: db.exec_driver_sql("BEGIN"))
    await bank.engine.dispose()
    for stub in [
        await bank.shop.bare(store=SqlStore(bank.engine, transactional=transactional)) for _ in range(2)
    ]:
        assert await stub.Get(Note(), metadata=key("a")) == Note(number=1)


async def test_a_commit_that_is_refused_is_a_plain_error_and_leaves_nothing_open(bank):
    async def orphan(session):
        await session.execute(sa.text(f"INSERT INTO c{bank.table} VALUES (1)"))

    parent, child = (
        f"p{bank.table} (n integer PRIMARY KEY)",
        f"c{bank.table} (n integer REFERENCES p{bank.table}",
    )
    await execute(bank.engine, f"CREATE TABLE {parent}; CREATE TABLE {child} DEFERRABLE INITIALLY DEFERRED)")
    stub = (await bank.replica()).stub(once=METHODS)
    engine = bank.shop.onces[0]._keeper._store._engine
    if engine.dialect.name == "sqlite":
        sa.event.listen(
            engine.sync_engine, "connect", lambda raw, _: raw.cursor().execute("PRAGMA foreign_keys = 1")
        )
    async with engine.connect(), engine.connect(), engine.connect():
        bank.steps.append(orphan)
    error = await failure(stub.Get(Note(), metadata=key("a")))
    for number in range(1, 5):
        await execute(engine, f"INSERT INTO p{bank.table} VALUES ({number})")
    assert not isinstance(error, OutcomeUnknownError) and bank.shop.charges == 1
    assert (await bank.rows(), await bank.state("a")) == ([], "absent")


@on_postgres
async def test_a_connection_that_goes_silent_holds_nobody_for_good(bank, shared_postgres, monkeypatch):
    async def silence(session):
        proxy.lose_reply_to(b"COMMIT", stall=3)

    monkeypatch.setattr("anew.once.sql_transactions._PATIENCE", 0.5)
    async with Proxy(shared_postgres.port) as proxy:
        server = await bank.replica(bank.url.replace(str(shared_postgres.port), str(proxy.port)))
        bank.steps.append(silence)
        assert await server.stub(once=METHODS).Get(Note(number=7)) == Note(number=1) and server.calls == 2
        await bank.shop.drain()


async def test_a_first_contact_and_a_replay_do_not_wait_for_handlers_that_hold_all_connections(bank):
    server = await bank.replica(pool_size=1, max_overflow=0)
    stub = server.stub("bare")
    await stub.Get(Note(), metadata=key("a"))
    bank.shop.gate.clear()
    stub.Get(Note(), metadata=key("b"))
    await eventually(lambda: bank.shop.charges == 2)
    assert await server.stub(once=METHODS).Get(Note(), metadata=key("a"), timeout=4) == Note(number=1)


async def test_an_engine_without_transactions_is_refused(bank):
    call = (await bank.replica(isolation_level="AUTOCOMMIT")).stub("bare").Get(Note(), metadata=key("a"))
    assert await refused(call) == TRY_LATER and "AUTOCOMMIT" in await call.details() and not bank.shop.charges


@on_postgres
async def test_duplicates_wait_with_no_connection_held(bank):
    first, other = await bank.replica(), await bank.replica(pool_size=2, max_overflow=0)
    release = asyncio.Event()
    bank.steps.append(lambda session: release.wait())
    calls = [first.stub("bare").Get(Note(), metadata=key("a"))]
    await eventually(lambda: bank.shop.charges)
    stub = other.stub("bare")
    calls += [stub.Get(Note(), metadata=key("a")) for _ in range(50)]
    assert await stub.Get(Note(number=1), metadata=key("b"), timeout=10) == Note(number=2)
    assert await bank.state("a") == "running"
    release.set()
    assert await asyncio.gather(*calls) == [Note(number=1)] * 51


@on_postgres
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_stricter_isolation_gives_one_row_too(bank, level):
    patient = QUICK.replace(attempts=50)
    stubs = [(await bank.replica(isolation_level=level)).stub(policy=patient, once=METHODS) for _ in range(2)]
    await asyncio.gather(
        *(stub.Get(Note(number=n), metadata=key(str(n))) for n in range(20) for stub in stubs)
    )
    assert await bank.rows() == [*range(20)]


@on_postgres
@pytest.mark.parametrize("lost", ["reply", "command"])
async def test_a_commit_that_is_not_confirmed_is_settled_by_the_retry(bank, shared_postgres, lost):
    async def cut(session):
        proxy.lose_reply_to(b"COMMIT") if lost == "reply" else proxy.cut()

    async with Proxy(shared_postgres.port) as proxy:
        server = await bank.replica(bank.url.replace(str(shared_postgres.port), str(proxy.port)))
        bank.steps.append(cut)
        note = await server.stub(once=METHODS).Get(Note(number=7))
        assert (note.number, server.calls, await bank.rows()) == (1 if lost == "reply" else 2, 2, [7])
        await bank.shop.drain()


@pytest.mark.parametrize("database", ["asyncpg", "sqlite"], indirect=True)
async def test_after_a_kill_the_retry_succeeds_with_one_effect(bank):
    async with AsyncExitStack() as stack:
        ports = {dies: int(free_address().split(":")[1]) for dies in ("before", "after", "never")}
        command = sys.executable, "-m", "tests.support.bank_server", bank.url, bank.table
        servers = await asyncio.gather(
            *(stack.enter_async_context(running(*command, str(port), dies)) for dies, port in ports.items())
        )
        proxy = await stack.enter_async_context(Proxy(*ports.values()))
        raw = grpc.aio.insecure_channel(f"127.0.0.1:{proxy.port}", options=CHANNEL_OPTIONS)
        channel = await stack.enter_async_context(wrap_channel(raw, QUICK, once="/shop.Billing/"))
        assert await channel.unary_unary("/shop.Billing/Charge")(b"7") == b"after"
        assert [server.wait(10) for server in servers[:2]] == [-9, -9] and await bank.rows() == [7]
