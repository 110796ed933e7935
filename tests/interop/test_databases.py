"""Real database clients against real Postgres and Redis servers."""

import asyncio
import signal
import socket
from contextlib import asynccontextmanager
from functools import partial

import pytest

from anew import is_transient, retrying
from tests.support.errors import code_of, hints_of
from tests.support.peers import failure, peer, unresolved
from tests.support.postgres import postgres as postgres
from tests.support.redis import Redis
from tests.support.redis import redis_server as redis_server
from tests.support.service import eventually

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
    async with await peer("psycopg").AsyncConnection.connect(url) as connection:
        yield connection.execute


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


async def test_a_commit_whose_answer_is_lost_is_not_transient(sql, transaction, postgres):
    async def relay(reader, writer):
        server_reader, server_writer = await asyncio.open_connection(postgres.host, postgres.port)
        committing = False

        async def requests():
            nonlocal committing
            while data := await reader.read(65536):
                committing = b"COMMIT" in data
                server_writer.write(data)

        task = asyncio.create_task(requests())
        while (data := await server_reader.read(65536)) and not committing:
            writer.write(data)
        task.cancel()
        writer.close()
        server_writer.close()

    async with await asyncio.start_server(relay, postgres.host, 0) as proxy:
        url = postgres.url.replace(str(postgres.port), str(proxy.sockets[0].getsockname()[1]))
        await failure(retrying(on=is_transient, wait=0).call(run, transaction, url, add(1)))
    await sql("DO $$ BEGIN ASSERT (SELECT n FROM t WHERE k = 1) = 1; END $$")


async def test_asyncpg_outside_a_transaction_is_transient_where_the_server_said_why(postgres):
    connection = await peer("asyncpg").connect(postgres.url)
    error = await failure(connection.execute("SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(60)"))
    assert is_transient(error) and code_of(error) == "57P01"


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
    assert all(map(is_transient, [*down, loading]))
    assert code_of(down[1]) == "ECONNREFUSED" and code_of(loading) == "LOADING"


async def test_a_slow_redis_is_a_timeout_and_a_full_pool_is_throttling(redis_server):
    async with redis_client(redis_server, socket_timeout=0.05, max_connections=1) as client:
        slow, full = await asyncio.gather(failure(client.blpop(["none"], 60)), failure(client.get("k")))
    assert is_transient(slow) and hints_of(slow).timed_out
    assert is_transient(full) and hints_of(full).throttled


async def test_a_wrong_password_or_command_is_not_transient():
    with Redis("--requirepass", "right") as server:
        for password in (None, "wrong", "right"):
            async with redis_client(server, password=password) as client:
                assert not is_transient(await failure(client.execute_command("NONSENSE")))
