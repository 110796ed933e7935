"""Every test that takes `shop` runs against both stores."""

import asyncio
from uuid import uuid4

import pytest

from anew.grpc import MemoryStore, Once, server_interceptor
from tests.support.once import METHODS, redis_store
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

    async def drain(self):
        self.gate.set()
        for once in self.onces:
            await once.drain()


@pytest.fixture(scope="package")
def shared_redis():
    with Redis() as server:
        yield server


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.interop)])
async def shop(request, serve):
    if request.param == "memory":
        store = MemoryStore()
        shop = Shop(serve, lambda: store)
    else:
        url, prefix = request.getfixturevalue("shared_redis").url, uuid4().hex
        shop = Shop(serve, lambda: redis_store(url, prefix))
    yield shop
    await shop.drain()


@pytest.fixture
async def own_shop(serve):
    """For tests that bring their own stores. By default each replica has a memory store to itself."""
    shop = Shop(serve, MemoryStore)
    yield shop
    await shop.drain()
