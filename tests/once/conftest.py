"""Every test that takes `shop` runs against each store."""

import asyncio
from uuid import uuid4

import pytest

from anew.grpc import MemoryStore, Once, SqlStore, server_interceptor
from tests.support.once import METHODS, Engines, redis_store
from tests.support.postgres import Postgres
from tests.support.redis import Redis
from tests.support.service import Note


class Shop:
    """Replicas that share a store. Their handler numbers its charges, and waits while `gate` is shut."""

    def __init__(self, serve, make_store):
        self._serve, self._make_store = serve, make_store
        self.onces = []
        self.charges = 0
        self.gate = asyncio.Event()
        self.gate.set()

    async def charge(self, request, context):
        self.charges += 1
        number = self.charges
        await self.gate.wait()
        return Note(number=number)

    async def replica(self, handler=None, *, outer=(), store=None, caller=None, methods=METHODS, **options):
        self.onces.append(Once(methods, caller=caller, store=store or self._make_store(), **options))
        handler = handler or self.charge
        return await self._serve(*outer, server_interceptor(once=self.onces[-1]), Get=handler, Put=handler)

    async def bare(self, *args, **options):
        return (await self.replica(*args, **options)).stub("bare")

    async def flush(self):
        """Redis gets an outcome just after the reply. A question goes behind it."""
        for once in self.onces:
            await once._keeper.introduce()

    async def drain(self):
        self.gate.set()
        for once in self.onces:
            await once.drain()


@pytest.fixture(scope="package")
def shared_redis():
    with Redis("--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


@pytest.fixture(scope="package")
def shared_postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
async def engines():
    async with Engines() as engines:
        yield engines


def peers(*names):
    return [pytest.param(name, marks=pytest.mark.interop) for name in names]


def database_url(request, kind):
    if kind == "sqlite":
        return f"sqlite+aiosqlite:///{request.getfixturevalue('tmp_path')}/once.db"
    return request.getfixturevalue("shared_postgres").url.replace("postgresql", f"postgresql+{kind}")


@pytest.fixture(params=peers("sqlite", "asyncpg", "psycopg"))
def database(request):
    return database_url(request, request.param)


@pytest.fixture(params=["memory", *peers("redis", "sqlite", "asyncpg")])
def make_store(request, engines):
    """Each call gives another replica's way to the one store."""
    name = f"once_{uuid4().hex}"
    if request.param == "memory":
        store = MemoryStore()
        return lambda: store
    if request.param == "redis":
        url = request.getfixturevalue("shared_redis").url
        return lambda: redis_store(url, name)
    url = database_url(request, request.param)
    return lambda: SqlStore(engines.make(url), table=name)


@pytest.fixture
async def shop(make_store, serve):
    shop = Shop(serve, make_store)
    yield shop
    await shop.drain()


@pytest.fixture
async def own_shop(engines, serve):
    """For tests that bring their own stores. By default each replica has a memory store to itself."""
    shop = Shop(serve, MemoryStore)
    yield shop
    await shop.drain()
