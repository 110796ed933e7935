"""A server on a transactional store, which kills itself before or after its first commit."""

import asyncio
import os
import signal
import sys

import grpc
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from anew.grpc import Once, SqlStore, server_interceptor


async def main(url, table, port, dies):
    def reach(point):
        if point == dies:
            os.kill(os.getpid(), signal.SIGKILL)

    class Store(SqlStore):
        async def settle(self, name, claim, record, seconds):
            reach("before")
            await super().settle(name, claim, record, seconds)
            reach("after")

    async def charge(request, context):
        await store.session().execute(text(f"INSERT INTO {table} VALUES (:n)"), {"n": int(request)})
        return dies.encode()

    store = Store(create_async_engine(url), transactional=True, table=f"o{table}")
    server = grpc.aio.server(
        interceptors=[server_interceptor(once=Once("/shop.Billing/", caller=None, store=store))]
    )
    handlers = {"Charge": grpc.unary_unary_rpc_method_handler(charge)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Billing", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    print(flush=True)
    await server.wait_for_termination(120)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
