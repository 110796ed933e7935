"""The loopback server of the benchmarks, which runs in a process of its own."""

import asyncio
import json
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import grpc

from anew import RetryableError
from anew.grpc import MemoryStore, Once, server_interceptor
from benchmarks.services import Backend, ThrottledError
from benchmarks.workloads import by_name

# By default, a server cancels much of a burst of 10,000 calls.
OPTIONS = [
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]
LARGE = [("grpc.max_receive_message_length", -1)]
SCALE = 0.2  # Of the workloads. At full size, two cores cannot make the RPCs on time.
CODES = {
    RetryableError: grpc.StatusCode.UNAVAILABLE,
    TimeoutError: grpc.StatusCode.DEADLINE_EXCEEDED,
    ThrottledError: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


class Service:
    def __init__(self):
        self._charged = set()
        self._backend, self._random = None, random.Random()

    async def _maybe_fail(self, context):
        """Fail at the rate that the call's `trouble` header asks for."""
        trouble = dict(context.invocation_metadata()).get("trouble")
        if trouble and self._random.random() < float(trouble):
            await asyncio.sleep(self._random.choice([0, 0, 0.01, 0.1]))
            await context.abort(grpc.StatusCode.UNAVAILABLE, "at random")

    async def echo(self, request, context):
        return request

    async def repeat(self, request, context):
        count, size = map(int, request.split())
        for _ in range(count):
            yield bytes(size)

    async def count(self, requests, context):
        return b"%d" % sum([1 async for _ in requests])

    async def chat(self, requests, context):
        async for request in requests:
            yield request

    async def cpu(self, request, context):
        return b"%f" % time.process_time()

    async def rough_echo(self, request, context):
        await self._maybe_fail(context)
        return request

    async def rough_split(self, request, context):
        for word in request.split():
            await self._maybe_fail(context)
            yield word

    async def rough_join(self, requests, context):
        return b" ".join([word async for word in self.rough_chat(requests, context)])

    async def rough_chat(self, requests, context):
        async for request in requests:
            await self._maybe_fail(context)
            yield request

    async def rough_large(self, request, context):
        await self._maybe_fail(context)
        return request + bytes(100_000)

    async def charge(self, request, context):
        """Once-only. A second run for one request ends in DATA_LOSS."""
        if request in self._charged:
            await context.abort(grpc.StatusCode.DATA_LOSS, "charged twice")
        self._charged.add(request)
        await asyncio.sleep(self._random.choice([0, 0, 0.01, 0.1]))
        return request

    async def create(self, request, context):
        """Start a fresh service for the workload of this name."""
        self._backend = Backend(by_name(SCALE)[request.decode()].service())
        return b""

    async def work(self, request, context):
        try:
            await self._backend.serve(int(request))
        except tuple(CODES) as error:
            await context.abort(CODES[type(error)], "in trouble")
        return b""

    async def arrivals(self, request, context):
        return json.dumps(self._backend.arrivals).encode()


SHAPES = {
    "unary_unary": "echo cpu rough_echo rough_large charge create work arrivals",
    "unary_stream": "repeat rough_split",
    "stream_unary": "count rough_join",
    "stream_stream": "chat rough_chat",
}


class Passthrough(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation, details):
        return await continuation(details)


async def serve(address, interceptor="none"):
    ours = [server_interceptor()]
    once = [
        server_interceptor(once=Once("/bench/charge", caller=None, store=MemoryStore(), keep=2, timeout=1))
    ]
    interceptors = {"none": [], "no-op": [Passthrough()], "anew": ours, "once": once}[interceptor]
    server, service = grpc.aio.server(interceptors=interceptors, options=OPTIONS + LARGE), Service()
    handlers = {
        name: getattr(grpc, f"{shape}_rpc_method_handler")(getattr(service, name))
        for shape, names in SHAPES.items()
        for name in names.split()
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", handlers)])
    server.add_insecure_port(address)
    await server.start()
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    print(flush=True)
    await asyncio.wait_for(stopping.wait(), 3600)
    await server.stop(5)


def free_address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


@asynccontextmanager
async def running(interceptor="none", address=None, *, graceful=False):
    """Gives the address of a server, which is killed when the block ends, or else told to stop."""
    address = address or free_address()
    command = [sys.executable, "-m", "benchmarks.server", address, interceptor]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert await asyncio.to_thread(process.stdout.readline), "the server did not start"
            yield address
            if graceful:
                process.terminate()
                await asyncio.to_thread(process.wait)
        finally:
            process.kill()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
