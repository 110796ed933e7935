"""What once-only HTTP costs a FastAPI app, beside three peers: python -m benchmarks.once_http

Each app is called as a server calls it, with no socket. Redis is real, on loopback.
"""

import asyncio
import itertools
import logging
import time

import fastapi_idempotency_key as fik
import idemkit
import redis.asyncio
from fastapi import FastAPI
from idempotency_header_middleware import IdempotencyHeaderMiddleware
from idempotency_header_middleware.backends import RedisBackend

from anew.http import MemoryStore, Once, OnceMiddleware, RedisStore
from benchmarks.timing import added, header, interleave, table, verdict
from tests.support.redis import Redis

keys = (b"%032x" % number for number in itertools.count())
HEADERS = [
    (b"host", b"shop.test"),
    (b"accept", b"*/*"),
    (b"accept-encoding", b"gzip, deflate"),
    (b"user-agent", b"python-httpx"),
    (b"content-type", b"application/json"),
]


def app_with(middleware=None, once=None, **options):
    app = FastAPI()
    if middleware:
        app.add_middleware(middleware, **options, **{"once": once} if once else {})

    @app.post("/payments")
    async def pay():
        if once:
            await once.claim(caller="ann")
        return {"paid": 1700}

    @app.post("/quotes")
    async def quote():
        return {"paid": 1700}

    return app


async def post(app, path, body):
    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        assert message.get("status", 200) == 200

    messages = [{"type": "http.request", "body": body}]
    headers = [*HEADERS, (b"idempotency-key", next(keys))] if path == "/payments" else HEADERS
    scope = dict(
        type="http", method="POST", path=path, raw_path=path.encode(), query_string=b"", headers=headers
    )
    await app(scope | dict(scheme="http", server=("shop.test", 80), client=("127.0.0.1", 1)), receive, send)


async def measure(title, apps, *, path="/payments", workers=1, body=b'{"cents": 1700}', count=192):
    def batch(app):
        async def work():
            for _ in range(count // workers):
                await post(app, path, body)

        return lambda: asyncio.gather(*(work() for _ in range(workers)))

    batches = {name: batch(app) for name, app in {"bare": app_with(), **apps}.items()}
    samples = await interleave(batches, 25, time.process_time)
    costs, bare = added(samples, "bare", count), sorted(samples["bare"])[12] / count
    table(f"{title}: CPU added to a route of {bare * 1e6:.0f} µs", costs, "µs", 1e6)
    ours = costs.pop("anew")
    return ours / min(costs.values(), default=bare)


async def main(url):
    header()
    logging.disable(logging.WARNING)
    client, once = (
        redis.asyncio.from_url(url, decode_responses=True),
        Once(store=RedisStore(redis.asyncio.from_url(url))),
    )
    config = idemkit.HttpConfig(scope=lambda request: "ann")
    remote = {
        "anew": app_with(OnceMiddleware, once),
        "asgi-idempotency-header": app_with(IdempotencyHeaderMiddleware, backend=RedisBackend(client)),
        "fastapi-idempotency-key": app_with(
            fik.IdempotencyMiddleware, backend=fik.RedisBackend(redis_url=url)
        ),
        "idemkit": app_with(
            idemkit.IdempotencyMiddleware, backend=idemkit.RedisBackend.from_url(url), config=config
        ),
    }
    verdict("anew / the best peer", await measure("Redis, one at a time", remote), 0.8)
    verdict("anew / the best peer", await measure("Redis, 32 at once", remote, workers=32), 0.5)
    ratio = await measure("Redis, a body of 1 MB", remote, body=b'"%b"' % (b"x" * 10**6), count=8)
    print(f"  => anew / the best peer: {ratio:.2f}")
    await once.drain()
    local = {"anew": app_with(OnceMiddleware, Once(store=MemoryStore()))}
    verdict("anew / the bare route", await measure("Memory", local), 1)
    verdict(
        "anew / the bare route", await measure("No key and no claim", local, path="/quotes", count=1000), 0.05
    )


if __name__ == "__main__":
    with Redis() as server:
        asyncio.run(main(server.url))
