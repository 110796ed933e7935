"""What a once-only call costs its server, beside idemkit and idempotency-kit: python -m benchmarks.once_speed

The peers are decorators, so nobody here pays for gRPC's transport: the interceptor is called as grpcio calls
it, with a stand-in for the context. Redis and PostgreSQL are real, on loopback.
"""

import asyncio
import itertools
import logging
import statistics
import time
from types import SimpleNamespace

import grpc
import idemkit
import idempotency_kit as kit
import psutil
import redis.asyncio
from google.protobuf.wrappers_pb2 import Int64Value
from idemkit.backends.postgres import init_pg
from idempotency_kit.infra.storage.redis.aio import RedisAsyncIdempotencyRepository

from anew.grpc import MemoryStore, Once, RedisStore, SqlStore, server_interceptor
from benchmarks.timing import added, header, interleave, repeat, table, verdict
from tests.support.once import Engines, execute
from tests.support.postgres import Postgres
from tests.support.redis import Redis

METHOD = "/shop.Billing/Charge"
REQUEST = Int64Value(value=1700).SerializeToString()
keys = (f"{number:032x}" for number in itertools.count())


class Context:
    trailers = ()

    def peer(self):
        return None

    invocation_metadata = auth_context = peer_identities = peer_identity_key = time_remaining = peer

    def trailing_metadata(self):
        return self.trailers

    def set_trailing_metadata(self, trailers):
        self.trailers = trailers


async def charge(request, context):
    return request


HANDLER = grpc.unary_unary_rpc_method_handler(charge, Int64Value.FromString, Int64Value.SerializeToString)


async def find_handler(details):
    return HANDLER


async def through(interceptor, metadata, method=METHOD):
    details, context = SimpleNamespace(method=method, invocation_metadata=metadata), Context()
    handler = await interceptor.intercept_service(find_handler, details)
    await handler.unary_unary(handler.request_deserializer(REQUEST), context)
    return context


async def with_anew(once):
    """Sends the headers that a wrapped channel does."""
    interceptor = server_interceptor(once=once)
    trailers = (await through(interceptor, [("idempotency-key", next(keys))])).trailers
    rest = [("user-agent", "grpc-python-asyncio"), *trailers[1:]]
    return lambda key: through(interceptor, [("idempotency-key", key), *rest])


def with_idemkit(backend):
    config = idemkit.MethodConfig(key_fields=["key", "amount"], scope=lambda arguments: "ann")

    @idemkit.idempotent(backend=backend, config=config)
    async def charge(*, key, amount):
        return {"amount": amount}

    return lambda key: charge(key=key, amount=1700)


def with_kit(client):
    coordinator = kit.AsyncIdempotencyCoordinator(
        RedisAsyncIdempotencyRepository(client), kit.IdempotencyDomainService()
    )

    @kit.async_idempotent("charge", kit.JsonResultAdapter(), fingerprint_params=("amount",))
    async def charge(*, coordinator, idempotency_key, amount):
        return {"amount": amount}

    return lambda key: charge(coordinator=coordinator, idempotency_key=key, amount=1700)


def once_on(store):
    return Once([METHOD], caller=lambda context: "ann", store=store, keep=3600)


async def measure(contenders, count, *, workers=1, replay=False, clock=time.perf_counter):
    def batch(call):
        async def work():
            for _ in range(count // workers):
                await call("replayed" if replay else next(keys))

        return lambda: asyncio.gather(*(work() for _ in range(workers)))

    samples = await interleave({name: batch(call) for name, call in contenders.items()}, 15, clock)
    return {name: statistics.median(times) / count for name, times in samples.items()}


def compare(title, values, target=None):
    table(title, values, "µs", 1e6)
    ratio = values["anew"] / min(value for name, value in values.items() if name != "anew")
    verdict("anew / the better peer", ratio, target) if target else print(
        f"  => anew / the better peer: {ratio:.2f}"
    )


async def by_size(title, store, used):
    once, costs = once_on(store), {}
    call, filled, before = await with_anew(once), 0, await used()
    for size in (1000, 1_000_000):
        while filled < size:
            await asyncio.gather(*(call(next(keys)) for _ in range(500)))
            filled += 500
        costs[f"{size:,} records"] = (await measure({"anew": call}, 50))["anew"]
    table(title, costs, "µs", 1e6)
    print(f"  => {(await used() - before) / filled:.0f} bytes a record")
    await once.drain()


async def on_postgres(url):
    await init_pg(url)
    backend = idemkit.PostgresBackend.from_url(url)
    async with Engines() as engines:
        engine = engines.make(url.replace("postgresql", "postgresql+asyncpg"), pool_size=20)
        plain, whole = once_on(SqlStore(engine)), once_on(SqlStore(engine, transactional=True, table="whole"))
        calls = {"anew": await with_anew(plain), "idemkit": with_idemkit(backend)}
        compare("PostgreSQL: a first call, one at a time", await measure(calls, 64), 1)
        compare("PostgreSQL: a first call, 32 at once", await measure(calls, 128, workers=32), 1)
        compare("PostgreSQL: a replay", await measure(calls, 64, replay=True))
        calls["anew"] = await with_anew(whole)
        compare("PostgreSQL, transactional: a first call, one at a time", await measure(calls, 64))
        # Two tables side by side, filled with copies of a real record.
        sizes, onces = {}, [plain, whole]
        for size in 1000, 1_000_000:
            onces.append(once_on(SqlStore(engine, table=f"of_{size}")))
            sizes[f"{size:,} rows"] = await with_anew(onces[-1])
            await execute(
                engine,
                f"INSERT INTO of_{size} SELECT md5(n::text), record, token, NULL, expires + n / 1e4 "
                f"FROM of_{size}, generate_series(1, {size}) AS n WHERE owner IS NULL AND name != 'store'",
            )
        table("PostgreSQL: a first call, by the size of the table", await measure(sizes, 32), "µs", 1e6)
        for once in onces:
            await once.drain()
    await backend.aclose()


async def main(url):
    header()
    logging.disable(logging.WARNING)
    client, backend = redis.asyncio.from_url(url), idemkit.RedisBackend.from_url(url)
    once = once_on(RedisStore(client))
    remote = {
        "anew": await with_anew(once),
        "idemkit": with_idemkit(backend),
        "idempotency-kit": with_kit(client),
    }
    compare("Redis: a first call, one at a time", await measure(remote, 192), 0.5)
    compare(
        "Redis: this process's CPU for a first call, 32 at once",
        await measure(remote, 320, workers=32, clock=time.process_time),
        0.4,
    )
    compare("Redis: a replay", await measure(remote, 192, replay=True))
    await once.drain()
    await backend.aclose()

    # idemkit looks through all its records on every call, so the size of its store decides the ratio.
    for size in (0, 100, 1000):
        local = {
            "anew": await with_anew(once_on(MemoryStore())),
            "idemkit": with_idemkit(idemkit.InMemoryBackend()),
        }
        for call, _ in itertools.product(local.values(), range(size)):
            await call(next(keys))
        compare(f"Memory, {size:,} records: a replay", await measure(local, 200, replay=True), 0.5)
        compare(f"Memory, {size:,} records and 160 more: a first call", await measure(local, 10), 0.5)

    async def unintercepted(continuation, details):
        return await continuation(details)

    interceptors = {
        "none": SimpleNamespace(intercept_service=unintercepted),
        "server_interceptor()": server_interceptor(),
        "server_interceptor(once=...)": server_interceptor(once=once_on(MemoryStore())),
    }
    ordinary = {
        name: repeat(lambda _, one=one: through(one, [("user-agent", "grpc")], "/shop.Billing/Quote"), 1000)
        for name, one in interceptors.items()
    }
    table(
        "Added to a method that is not once-only",
        added(await interleave(ordinary, 25), "none", 1000),
        "µs",
        1e6,
    )

    async def resident():
        return psutil.Process().memory_info().rss

    async def in_redis():
        return (await client.info("memory"))["used_memory"]

    await client.flushall()
    await by_size("Redis: a first call, by the size of the store", RedisStore(client), in_redis)
    await by_size("Memory: a first call, by the size of the store", MemoryStore(2**30), resident)
    await client.aclose()


if __name__ == "__main__":
    with Redis() as server:
        asyncio.run(main(server.url))
    with Postgres() as server:
        asyncio.run(on_postgres(server.url))
