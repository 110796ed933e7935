"""A server around the manual's Postgres recipe, which kills itself before or after its first commit."""

import asyncio
import os
import signal
import sys

import asyncpg
import grpc

from anew.grpc import server_interceptor
from tests.support.manual import ROOT, code_blocks

RECIPE = {}
exec(next(block for block in code_blocks(ROOT / "docs" / "once.md") if "exactly_once" in block), RECIPE)


async def main(url, port, dies):
    def reach(point):
        if point == dies:
            os.kill(os.getpid(), signal.SIGKILL)

    async def charge(request, context):
        async def work(db):
            number = await db.fetchval("INSERT INTO charges (card) VALUES ($1) RETURNING number", request)
            reach("before")
            return b"%d" % number

        response = await RECIPE["exactly_once"](pool, context, "ann", request, work)
        reach("after")
        return response

    pool = await asyncpg.create_pool(url, min_size=1, max_size=4)
    server = grpc.aio.server(interceptors=[server_interceptor()])
    handlers = {"Charge": grpc.unary_unary_rpc_method_handler(charge)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Billing", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print(flush=True)
    await server.wait_for_termination(120)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
