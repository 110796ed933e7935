"""Throughput of an empty once-only method, beside an ordinary one: python -m benchmarks.once_rpc

The server is another process, with `server_interceptor()`. Both methods go through one wrapped channel.
"""

import asyncio
import logging
import statistics
import sys

import grpc
import psutil
import redis.asyncio

from anew.grpc import MemoryStore, Once, RedisStore, server_interceptor, wrap_channel
from benchmarks.timing import header, interleave, verdict
from tests.support.ports import free_address
from tests.support.process import running
from tests.support.redis import Redis

ONCE, ORDINARY = "/shop.Billing/Charge", "/shop.Billing/Quote"
CALLS = 960


async def serve(address, url):
    async def empty(request, context):
        return request

    store = RedisStore(redis.asyncio.from_url(url)) if url else MemoryStore()
    server = grpc.aio.server(interceptors=[server_interceptor(once=Once([ONCE], caller=None, store=store))])
    handlers = dict.fromkeys(["Charge", "Quote"], grpc.unary_unary_rpc_method_handler(empty))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Billing", handlers)])
    server.add_insecure_port(address)
    await server.start()
    print(flush=True)
    await server.wait_for_termination()


async def measure(title, url, callers):
    def batch(method):
        async def work():
            for _ in range(CALLS // callers):
                await call(b"1700")

        async def run():
            before = [sum(process.cpu_times()[:2]) for process in processes]
            await asyncio.gather(*(work() for _ in range(callers)))
            for side, process in enumerate(processes):
                cpu[method][side] += sum(process.cpu_times()[:2]) - before[side]

        call = channel.unary_unary(method)
        return run

    address, cpu, rounds = free_address(), {ONCE: [0, 0], ORDINARY: [0, 0]}, 15
    async with (
        running(sys.executable, "-m", "benchmarks.once_rpc", address, url) as server,
        wrap_channel(grpc.aio.insecure_channel(address), once=[ONCE]) as channel,
    ):
        processes = psutil.Process(), psutil.Process(server.pid)
        times = await interleave({method: batch(method) for method in cpu}, rounds)
    print(f"\n{title}, {callers} at once")
    for method, name in (ORDINARY, "ordinary"), (ONCE, "once-only"):
        client, served = (seconds / CALLS / (rounds + 1) * 1e6 for seconds in cpu[method])
        rate = CALLS / statistics.median(times[method])
        print(f"  {name:12}{rate:8,.0f} calls a second; µs of CPU: client {client:.0f}, server {served:.0f}")
    ratios = [plain / once for plain, once in zip(times[ORDINARY], times[ONCE], strict=True)]
    verdict("once-only / ordinary", statistics.median(ratios), 0.7, at_least=True)


async def main():
    header()
    logging.disable(logging.WARNING)
    with Redis() as server:
        for callers in 32, 1:
            await measure("Memory", "", callers)
            await measure("Redis", server.url, callers)


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]) if sys.argv[1:] else main())
