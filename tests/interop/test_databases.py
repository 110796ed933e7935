"""Real database clients against real Postgres and Redis servers."""

import asyncio
import signal
import socket
import sqlite3
from contextlib import asynccontextmanager, closing
from functools import partial
from itertools import product

import pytest

from anew import is_transient, retrying
from tests.support.errors import code_of, hints_of
from tests.support.flaky import note
from tests.support.peers import failure, peer, unresolved
from tests.support.postgres import postgres as postgres
from tests.support.proxy import Proxy
from tests.support.redis import Redis
from tests.support.redis import redis_server as redis_server
from tests.support.service import eventually, free_address

pytestmark = pytest.mark.interop


@asynccontextmanager
async def with_asyncpg(url):
    connection = await peer("asyncpg").connect(url)
    try:
        async with connection.transaction():
            yield connection.execute
    finally:
        await connection.close()


@asynccontextmanager
async def with_psycopg(url):
    connection = await peer("psycopg").AsyncConnection.connect(url)
    try:
        async with connection:
            yield connection.execute
    finally:
        await connection.close()  # psycopg leaves it open if the COMMIT raises.


@asynccontextmanager
async def with_sqlalchemy(driver, url):
    engine = peer("sqlalchemy.ext.asyncio").create_async_engine(url.replace(":", f"+{driver}:", 1))
    try:
        async with engine.begin() as connection:
            yield connection.exec_driver_sql
    finally:
        await engine.dispose()


DRIVERS = {
    "asyncpg": with_asyncpg,
    "psycopg": with_psycopg,
    "sqlalchemy+asyncpg": partial(with_sqlalchemy, "asyncpg"),
    "sqlalchemy+psycopg": partial(with_sqlalchemy, "psycopg"),
}


@pytest.fixture(params=DRIVERS)
def transaction(request):
    for name in request.param.split("+"):
        peer(name)
    return DRIVERS[request.param]


async def run(transaction, url, *statements):
    async with transaction(url) as execute:
        for statement in statements:
            await (execute(statement) if isinstance(statement, str) else statement())


@pytest.fixture
async def sql(transaction, postgres):
    sql = partial(run, transaction, postgres.url)
    await sql("DROP TABLE IF EXISTS t", "CREATE TABLE t (k int PRIMARY KEY, n int)")
    await sql("INSERT INTO t VALUES (1, 0), (2, 0)")
    return sql


def add(key):
    return f"UPDATE t SET n = n + 1 WHERE k = {key}"


async def test_a_serialization_failure_is_retried_to_the_right_total(sql):
    events, rivals = [], [partial(sql, add(1))]

    async def rival():
        if rivals:
            await rivals.pop()()

    policy = retrying(on=is_transient, wait=0, hooks=events.append)
    await policy.call(sql, "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "SELECT * FROM t", rival, add(1))
    assert code_of(events[0].error) == "40001"
    await sql("DO $$ BEGIN ASSERT (SELECT n FROM t WHERE k = 1) = 2; END $$")


async def test_a_deadlock_is_transient(sql):
    both, soon = asyncio.Barrier(2).wait, "SET deadlock_timeout = 10"
    results = await asyncio.gather(
        sql(soon, add(1), both, add(2)), sql(soon, add(2), both, add(1)), return_exceptions=True
    )
    (error,) = filter(None, results)
    assert is_transient(error) and code_of(error) == "40P01"


async def test_mistakes_are_not_transient(sql, transaction, postgres):
    for statement, code in ("INSERT INTO t VALUES (1, 0)", "23505"), ("SELEC", "42601"):
        error = await failure(sql(statement))
        assert not is_transient(error) and code_of(error) == code
    for url in postgres.url + "-missing", postgres.url.replace("anew@", "stranger@"):
        assert not is_transient(await failure(run(transaction, url)))


async def test_a_full_server_is_throttling(sql, transaction, postgres):
    await sql("DROP ROLE IF EXISTS late", "CREATE ROLE late LOGIN CONNECTION LIMIT 0")
    error = await failure(run(transaction, postgres.url.replace("anew@", "late@")))
    assert is_transient(error) and hints_of(error).throttled


async def test_a_server_that_is_stopping_or_stopped_is_transient(sql, postgres):
    inside, stopped = asyncio.Barrier(3), asyncio.Event()
    busy = asyncio.create_task(failure(sql(add(1), inside.wait, "SELECT pg_sleep(60)")))
    idle = asyncio.create_task(failure(sql(add(2), inside.wait, stopped.wait, "SELECT 1")))
    await inside.wait()
    try:
        postgres.signal(signal.SIGTERM)  # It now turns new sessions away, and waits for these two.
        await eventually(lambda: postgres.state() == "stopping")
        stopping = await failure(sql("SELECT 1"))
        await asyncio.to_thread(postgres.stop)
        stopped.set()
        errors = [stopping, await busy, await idle, await failure(sql("SELECT 1"))]
    finally:
        postgres.restart()
    assert "shutting down" in str(stopping)
    assert [error for error in errors if not is_transient(error)] == []


@pytest.mark.parametrize(
    ("lost", "fault"),
    [(b"BEGIN", "cut"), *product([b"UPDATE", b"COMMIT"], ["cut", "attempt_timeout", "wait_for"])],
)
async def test_a_transaction_is_run_again_only_if_it_has_been_rolled_back(
    sql, transaction, postgres, lost, fault
):
    async with Proxy(postgres.port) as proxy:
        work = partial(run, transaction, postgres.url.replace(str(postgres.port), str(proxy.port)), add(1))
        policy = retrying(on=is_transient, wait=0)
        proxy.lose_reply_to(lost, stall=None if fault == "cut" else 0.4)
        policy = policy.replace(attempt_timeout=0.25) if fault == "attempt_timeout" else policy
        work = partial(wait_for, work, 0.25) if fault == "wait_for" else work
        (error,) = await asyncio.gather(policy.call(work), return_exceptions=True)
    assert (error is None) is (fault == "cut" and lost != b"COMMIT"), repr(error)
    assert error is None or "idempotent=True" in note(error)
    await sql(
        f"DO $$ BEGIN ASSERT (SELECT n FROM t WHERE k = 1) = {int(not error or lost == b'COMMIT')}; END $$"
    )


async def wait_for(work, seconds):
    await asyncio.wait_for(work(), seconds)


async def asyncpg_alone(url, statement):
    connection = await peer("asyncpg").connect(url)
    try:
        await connection.execute(statement)
    finally:
        connection.terminate()


async def psycopg_alone(url, statement):
    async with await peer("psycopg").AsyncConnection.connect(url, autocommit=True) as connection:
        await connection.execute(statement)


async def sqlalchemy_alone(driver, options, url, statement):
    create = peer("sqlalchemy.ext.asyncio").create_async_engine
    engine = create(url.replace(":", f"+{driver}:", 1), **options)
    try:
        async with engine.connect() as connection:
            await connection.exec_driver_sql(statement)
    finally:
        await engine.dispose()


@pytest.mark.parametrize(
    "execute",
    [
        asyncpg_alone,
        psycopg_alone,
        partial(sqlalchemy_alone, "asyncpg", {"isolation_level": "AUTOCOMMIT"}),
        partial(sqlalchemy_alone, "psycopg", {"connect_args": {"autocommit": True}}),
    ],
)
async def test_a_statement_outside_a_transaction_is_sent_again_only_if_vouched_for(execute, postgres):
    await asyncpg_alone(postgres.url, "DROP TABLE IF EXISTS u; CREATE TABLE u (n int)")
    async with Proxy(postgres.port) as proxy:
        url, policy = (
            postgres.url.replace(str(postgres.port), str(proxy.port)),
            retrying(on=is_transient, wait=0),
        )
        proxy.lose_reply_to(b"INSERT")
        assert "may have run" in note(await failure(policy.call(execute, url, "INSERT INTO u VALUES (1)")))
        proxy.lose_reply_to(b"FROM u")
        await policy.replace(idempotent=True).call(execute, url, "SELECT * FROM u")
        assert proxy.marker is None
    await asyncpg_alone(postgres.url, "DO $$ BEGIN ASSERT (SELECT count(*) FROM u) <= 1; END $$")


async def rolls_back(url):
    connection = await peer("asyncpg").connect(url)
    try:
        await connection.execute("BEGIN; INSERT INTO u VALUES (1)")
        await connection.execute("COMMIT")
    except Exception:
        await connection.execute("ROLLBACK")
        raise
    finally:
        connection.terminate()


async def rewords(url):
    try:
        await run(with_asyncpg, url, "INSERT INTO u VALUES (1)")
    except peer("asyncpg").PostgresError:
        raise ConnectionError("the database has gone") from None


async def pipelines(url):
    async with with_psycopg(url) as execute, execute.__self__.pipeline(), execute.__self__.transaction():
        await execute("INSERT INTO u VALUES (1)")


@pytest.mark.parametrize("work", [rolls_back, rewords, pipelines])
async def test_a_lost_commit_stays_in_doubt_whatever_error_follows_it(work, postgres):
    await asyncpg_alone(postgres.url, "DROP TABLE IF EXISTS u; CREATE TABLE u (n int)")
    async with Proxy(postgres.port) as proxy:
        proxy.lose_reply_to(b"COMMIT")
        url = postgres.url.replace(str(postgres.port), str(proxy.port))
        assert "COMMIT" in note(await failure(retrying(on=is_transient, wait=0).call(work, url)))
    await asyncpg_alone(postgres.url, "DO $$ BEGIN ASSERT (SELECT count(*) FROM u) <= 1; END $$")


async def test_a_failure_as_the_pool_takes_back_a_connection_comes_after_the_commit(postgres):
    async with Proxy(postgres.port) as proxy:
        url = postgres.url.replace(str(postgres.port), str(proxy.port))
        async with peer("asyncpg").create_pool(url, min_size=1) as pool:
            proxy.lose_reply_to(b"RESET ALL")
            error = await failure(retrying(on=is_transient).call(pool.execute, "SELECT 1"))
    assert "after a COMMIT" in note(error)


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_stale_pooled_connection_is_ridden_out(driver, postgres):
    engine = peer("sqlalchemy.ext.asyncio").create_async_engine(postgres.url.replace(":", f"+{driver}:", 1))

    @retrying(on=is_transient, wait=0)
    async def backend():
        async with engine.begin() as db:
            return (await db.exec_driver_sql("SELECT pg_backend_pid()")).scalar()

    first = await backend()
    await asyncpg_alone(postgres.url, f"SELECT pg_terminate_backend({first}, 10000)")
    assert await backend() != first
    await engine.dispose()


async def test_idle_and_lock_timeouts_and_a_standby_are_transient_and_a_slow_statement_is_in_doubt(sql):
    idle = await failure(
        sql("SET idle_in_transaction_session_timeout = 10", partial(asyncio.sleep, 0.2), add(1))
    )
    locked = await failure(sql(add(1), partial(sql, "SET lock_timeout = 10", add(1))))
    standby = await failure(sql("SET TRANSACTION READ ONLY", add(1)))
    assert all(map(is_transient, [idle, locked, standby])) and code_of(locked) == "55P03"
    slow = partial(sql, "SET statement_timeout = 50", "SELECT pg_sleep(9)")
    assert "idempotent=True" in note(await failure(retrying(on=is_transient).call(slow)))


def test_a_locked_sqlite_is_transient_unless_a_transaction_stays_open(tmp_path):
    connect = partial(sqlite3.connect, tmp_path / "db", timeout=0)
    engine = peer("sqlalchemy").create_engine("sqlite://", creator=connect)

    def insert():
        with db:
            db.execute("INSERT INTO t VALUES (1)")

    def insert_and_commit():
        db.execute("INSERT INTO t VALUES (1)")
        db.commit()

    def through_sqlalchemy():
        with engine.begin() as connection:
            connection.exec_driver_sql("INSERT INTO t VALUES (1)")

    with closing(connect()) as db, closing(connect()) as rival:
        db.execute("CREATE TABLE t (n int)")
        for lock, work, expected in [
            ("BEGIN IMMEDIATE", insert_and_commit, True),
            ("BEGIN IMMEDIATE", through_sqlalchemy, True),
            ("BEGIN; SELECT * FROM t", insert, True),
            ("BEGIN; SELECT * FROM t", insert_and_commit, False),
        ]:
            rival.executescript(lock)
            with pytest.raises(Exception, match="locked") as caught:
                work()
            assert is_transient(caught.value) is expected and code_of(caught.value) == "SQLITE_BUSY"
            rival.rollback(), db.rollback()
    engine.dispose()


@pytest.mark.parametrize(("name", "expected"), [("EAI_AGAIN", True), ("EAI_NONAME", False)])
def test_psycopg_tells_a_temporary_dns_error_from_a_wrong_name(postgres, monkeypatch, name, expected):
    psycopg = peer("psycopg")
    monkeypatch.setattr(socket, "getaddrinfo", partial(unresolved, getattr(socket, name)))
    with pytest.raises(psycopg.OperationalError) as caught:
        psycopg.connect(postgres.url.replace(postgres.host, "localhost"))
    assert is_transient(caught.value) is expected


def test_an_exhausted_pool_is_a_timeout(postgres):
    peer("psycopg")
    url = postgres.url.replace(":", "+psycopg:", 1)
    engine = peer("sqlalchemy").create_engine(url, pool_size=1, max_overflow=0, pool_timeout=0.01)
    with peer("psycopg_pool").ConnectionPool(postgres.url, min_size=1, open=True) as pool:
        for first, second in (engine.connect, engine.connect), (pool.connection, partial(pool.getconn, 0.01)):
            with first(), pytest.raises(Exception) as caught:
                second()
            assert is_transient(caught.value) and hints_of(caught.value).timed_out
    engine.dispose()


def redis_client(server, **options):
    no_retries = peer("redis.asyncio.retry").Retry(peer("redis.backoff").NoBackoff(), 0)
    return peer("redis.asyncio").Redis(host=server.host, port=server.port, retry=no_retries, **options)


async def test_a_redis_that_is_down_or_loading_is_transient(redis_server):
    async with redis_client(redis_server) as client:
        await client.mset({str(key): "x" * 1000 for key in range(200)})
        await client.config_set("rdbcompression", "no")
        await client.save()
        redis_server.stop()
        down = [await failure(client.get("1")) for _ in "12"]
        slowly = "--key-load-delay", "100000", "--loading-process-events-interval-bytes", "1024"
        redis_server.start(*slowly, loaded=False)
        loading = await failure(client.get("1"))
    assert is_transient(down[1]) and is_transient(loading)  # The first was sent before the loss showed.
    assert code_of(down[1]) == "ECONNREFUSED" and code_of(loading) == "LOADING"


async def test_a_slow_redis_is_a_timeout_and_a_full_pool_is_throttling(redis_server):
    async with redis_client(redis_server, socket_timeout=0.05, max_connections=1) as client:
        slow, full = await asyncio.gather(failure(client.blpop(["none"], 60)), failure(client.get("k")))
    assert not is_transient(slow) and hints_of(slow).timed_out
    assert is_transient(full) and hints_of(full).throttled


async def test_a_wrong_password_or_command_is_not_transient():
    with Redis("--requirepass", "right") as server:
        for password in (None, "wrong", "right"):
            async with redis_client(server, password=password) as client:
                assert not is_transient(await failure(client.execute_command("NONSENSE")))


@pytest.mark.parametrize("stall", [None, 0.3])
@pytest.mark.parametrize("options", [{"socket_timeout": 0.15}, {}])
@pytest.mark.parametrize(("idempotent", "count"), [(False, b"1"), (True, b"2")])
async def test_a_redis_command_that_may_have_been_sent_is_not_sent_again(
    redis_server, stall, options, idempotent, count
):
    policy = retrying(on=is_transient, idempotent=idempotent, attempt_timeout=None if options else 0.15)
    async with Proxy(redis_server.port) as proxy, redis_client(proxy, **options) as client:
        await client.ping()
        proxy.lose_reply_to(b"INCR", stall)
        (result,) = await asyncio.gather(policy.call(client.incr, "n"), return_exceptions=True)
        assert await client.get("n") == count and (idempotent or "may have run" in note(result))


async def test_a_redis_that_has_become_a_replica_is_transient_but_not_within_a_pipeline(redis_server):
    async with redis_client(redis_server) as client:
        await client.replicaof("127.0.0.1", free_address().rpartition(":")[2])
        assert is_transient(await failure(client.incr("n")))
        assert not is_transient(await failure(client.pipeline(transaction=False).incr("n").execute()))
