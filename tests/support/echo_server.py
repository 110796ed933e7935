"""An echo server to run as a process, so that a test can kill it. Takes the address to listen on."""

import asyncio
import sys

import grpc


async def echo(request, context):
    return request


async def count(requests, context):
    total = 0
    async for request in requests:
        total += len(request)
    return str(total).encode()


async def main():
    server = grpc.aio.server()
    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Count": grpc.stream_unary_rpc_method_handler(count),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", handlers)])
    server.add_insecure_port(sys.argv[1])
    await server.start()
    print("ready", flush=True)
    await server.wait_for_termination(120)


asyncio.run(main())
