"""Every test that takes `shop` runs against both stores."""

import asyncio
from uuid import uuid4

import grpc
import pytest

from anew.grpc import MemoryStore, Once, RedisStore, server_interceptor
from tests.support.redis import Redis
from tests.support.service import Note

METHODS = ["/test.Notes/Get", "/test.Notes/Put"]


def redis_store(url, prefix="anew:", **options):
    return RedisStore(pytest.importorskip("redis.asyncio").from_url(url), prefix=prefix, **options)


def key(text, **more):
    return [("idempotency-key", text), *((name.replace("_", "-"), value) for name, value in more.items())]


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value


async def refused(call):
    """The code, the verdict and the pushback of a call that fails."""
    error = await failure(call)
    trailers = error.trailing_metadata()
    return error.code().name, trailers.get("anew-once"), trailers.get("grpc-retry-pushback-ms")


UNKNOWN = "UNKNOWN", "unknown", "-1"
TRY_LATER = "UNAVAILABLE", "refused", None
STALE = "UNAVAILABLE", "stale", None
INVALID = "INVALID_ARGUMENT", "refused", "-1"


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
