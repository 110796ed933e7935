"""What the tests of once-only calls share."""

import asyncio
from contextlib import AsyncExitStack

import grpc
import pytest

from anew.grpc import RedisStore
from tests.support.peers import peer
from tests.support.service import Note

METHODS = ["/test.Notes/Get", "/test.Notes/Put"]


def redis_store(url, prefix="anew:", **options):
    return RedisStore(pytest.importorskip("redis.asyncio").from_url(url), prefix=prefix, **options)


class Engines(AsyncExitStack):
    def make(self, url, **options):
        peer(url.partition("+")[2].partition(":")[0])
        engine = peer("sqlalchemy.ext.asyncio").create_async_engine(url, **options)
        if engine.dialect.name == "sqlite":
            peer("sqlalchemy").event.listen(engine.sync_engine, "connect", _skip_the_disk)
        self.push_async_callback(engine.dispose)
        return engine


def _skip_the_disk(connection, record):
    connection.cursor().execute("PRAGMA synchronous = OFF")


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


async def store_id(stub):
    """Waits until the server can reach its store."""
    async with asyncio.timeout(10):
        while True:
            call = stub.Get(Note(), metadata=key("unused", anew_once_store="none"))
            if await refused(call) == STALE:
                return (await call.trailing_metadata())["anew-once-store"]
            await asyncio.sleep(0.01)


async def execute(engine, statements, **values):
    """The rows of the last statement."""
    async with engine.begin() as db:
        for statement in statements.split("; "):
            result = await db.execute(peer("sqlalchemy").text(statement), values)
        return [tuple(row) for row in result] if result.returns_rows else None
