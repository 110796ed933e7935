"""The servers and clients of `benchmarks.once`, for gRPC and for HTTP. Each server is a process of its own.

A handler's effect is a line in a file, or in a transaction a row, so it is counted outside the servers.
"""

import asyncio
import itertools
import json
import logging
import os
import signal
import sys
from contextlib import asynccontextmanager

import grpc
import httpx

import anew.grpc
import anew.http
from benchmarks.leaks import in_use

METHOD, PATH = "/shop.Billing/Charge", "/payments"
HEARTBEAT = 0.25
POLICY = anew.retrying(attempts=30, max_wait=0.5, timeout=30)


def make_store(url, is_transactional):
    if url.startswith("redis"):
        import redis.asyncio

        return anew.grpc.RedisStore(redis.asyncio.from_url(url), heartbeat=HEARTBEAT)
    if url:
        from sqlalchemy.ext.asyncio import create_async_engine

        engine = create_async_engine(url, **{"pool_size": 35} if "postgresql" in url else {})
        return anew.grpc.SqlStore(engine, transactional=is_transactional, heartbeat=HEARTBEAT)
    return anew.grpc.MemoryStore()


async def serve(protocol, port, starts, url, mode):
    log, store = os.open(starts, os.O_WRONLY | os.O_APPEND), make_store(url, mode == "transactional")

    async def charge(request, context=None):
        order, seconds = request.split()
        if mode == "transactional":
            from sqlalchemy import text

            await store.session().execute(
                text("INSERT INTO effects VALUES (:name)"), {"name": order.decode()}
            )
        os.write(log, order + b"\n")
        await asyncio.sleep(float(seconds))
        return b"%b by %d" % (order, os.getpid())

    await (serve_grpc if protocol == "gRPC" else serve_http)(int(port), store, charge)


async def serve_grpc(port, store, charge):
    once, stopping = anew.grpc.Once([METHOD], caller=None, store=store, timeout=5), asyncio.Event()
    server = grpc.aio.server(interceptors=[anew.grpc.server_interceptor(once=once)])
    handlers = {"Charge": grpc.unary_unary_rpc_method_handler(charge)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Billing", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    await server.start()
    await stopping.wait()
    await server.stop(5)
    await once.drain()


async def serve_http(port, store, charge):
    import uvicorn
    from fastapi import FastAPI, Request, Response

    app, once = FastAPI(), anew.http.Once(store=store, timeout=5)
    app.add_middleware(anew.http.OnceMiddleware, once=once)

    @app.post(PATH)
    async def pay(request: Request):
        await once.claim(caller=None)
        return Response(await charge(await request.body()))

    @app.get("/blocks")
    async def blocks():
        return in_use()

    await uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_level="critical")).serve()


@asynccontextmanager
async def connect(protocol, port):
    """Gives `call(order, seconds, is_own)`, whose result is how the call ended, and its response."""

    async def call(order, seconds, is_own):
        request, key = f"{order} {seconds}".encode(), [("idempotency-key", order)] if is_own else None
        try:
            if protocol == "gRPC":
                return "succeeded", (await client.unary_unary(METHOD)(request, metadata=key)).decode()
            return "succeeded", (
                await client.post(PATH, content=request, headers=key)
            ).raise_for_status().text
        except (anew.grpc.OutcomeUnknownError, anew.http.OutcomeUnknownError):
            return "unknown", None
        except (grpc.RpcError, httpx.HTTPError):
            return "refused", None

    if protocol == "gRPC":
        options = [
            *anew.grpc.CHANNEL_OPTIONS,
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
        ]
        plain = grpc.aio.insecure_channel(f"127.0.0.1:{port}", options=options)
        client = anew.grpc.wrap_channel(plain, POLICY, once=[METHOD])
    else:
        plain = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20)
        client = anew.http.wrap_client(plain, POLICY, once=[PATH])
    async with client:
        yield call


async def call_again(protocol, port, orders):
    """What a job does that knows only the keys and their requests."""

    async def again(order, seconds):
        return order, *await call(order, seconds, True)

    async with connect(protocol, port) as call:
        print(json.dumps(await asyncio.gather(*itertools.starmap(again, json.loads(orders).items()))))


if __name__ == "__main__":
    logging.disable()
    asyncio.run({"serve": serve, "call": call_again}[sys.argv[1]](*sys.argv[2:]))
