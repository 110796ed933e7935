"""Once-only calls under faults, with real server processes and real Redis: python -m benchmarks.once

A handler's effect is a line in a file, so it is counted outside the servers, and outlasts them.
"""

import asyncio
import itertools
import logging
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import grpc
import redis.asyncio

from anew import retrying
from anew.grpc import CHANNEL_OPTIONS, Once, OutcomeUnknownError, RedisStore, server_interceptor, wrap_channel
from benchmarks.server import free_address
from benchmarks.timing import header
from tests.support.proxy import Proxy
from tests.support.redis import Redis

METHOD = "/shop.Billing/Charge"
HEARTBEAT = 0.25
POLICY = retrying(attempts=30, max_wait=0.5, timeout=30)
orders = itertools.count()


async def serve(address, effects, url):
    log = os.open(effects, os.O_WRONLY | os.O_APPEND)

    async def charge(request, context):
        order, seconds = request.split()
        os.write(log, order + b"\n")
        await asyncio.sleep(float(seconds))
        return b"%b by %d" % (order, os.getpid())

    store = RedisStore(redis.asyncio.from_url(url), heartbeat=HEARTBEAT) if url else None
    once, stopping = Once([METHOD], caller=None, store=store, timeout=5), asyncio.Event()
    server = grpc.aio.server(interceptors=[server_interceptor(once=once)])
    handlers = {"Charge": grpc.unary_unary_rpc_method_handler(charge)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Billing", handlers)])
    server.add_insecure_port(address)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    await server.start()
    print(flush=True)
    await stopping.wait()
    await server.stop(5)
    await once.drain()


class Replica:
    def __init__(self, effects, url):
        self.address, self._arguments = free_address(), (effects, url)
        self.port = int(self.address.split(":")[1])

    async def start(self):
        command = [sys.executable, "-m", "benchmarks.once", self.address, *self._arguments]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        with self.process.stdout:
            assert await asyncio.to_thread(self.process.stdout.readline), "a server did not start"

    async def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        await asyncio.to_thread(self.process.wait)

    async def restart(self, how):
        await self.stop(how)
        await self.start()


class Cluster:
    """Two replicas on one Redis, or one on memory. Proxies stand before the replicas and Redis."""

    async def build(self, stack, on_redis):
        self.stack, url = stack, ""
        self.effects = Path(stack.enter_context(tempfile.TemporaryDirectory()), "effects")
        self.effects.touch()
        if on_redis:
            self.redis = stack.enter_context(Redis("--repl-diskless-sync-delay", "0"))
            self.to_redis = await stack.enter_async_context(Proxy(self.redis.port))
            url = f"redis://127.0.0.1:{self.to_redis.port}"
        self.replicas = [Replica(self.effects, url) for _ in range(2 if on_redis else 1)]
        for replica in self.replicas:
            await replica.start()
            stack.push_async_callback(replica.stop)
        self.front = await stack.enter_async_context(Proxy(*(replica.port for replica in self.replicas)))
        self.stubs = []
        for _ in range(2):
            options = [*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
            raw = grpc.aio.insecure_channel(f"127.0.0.1:{self.front.port}", options=options)
            channel = await stack.enter_async_context(wrap_channel(raw, POLICY, once=[METHOD]))
            self.stubs.append(channel.unary_unary(METHOD))
            await self.stubs[-1](b"first-contact-%d 0" % next(orders))
        self.results = []

    async def call(self, turn, seconds, order=None):
        metadata = order and [("idempotency-key", order)]
        order = order or str(next(orders))
        try:
            response = await self.stubs[turn % 2](f"{order} {seconds}".encode(), metadata=metadata)
            self.results.append((order, "succeeded", response))
        except grpc.aio.AioRpcError as error:
            self.results.append(
                (order, "unknown" if isinstance(error, OutcomeUnknownError) else "refused", None)
            )

    @asynccontextmanager
    async def load(self, seconds=0.02):
        """32 callers, from before the block until after it."""

        async def work(turn):
            while going:
                await self.call(turn, seconds)

        going, workers = True, [asyncio.create_task(work(turn)) for turn in range(32)]
        await asyncio.sleep(0.3)
        yield
        await asyncio.sleep(0.5)
        going = False
        await asyncio.gather(*workers)

    async def all_running(self, seconds):
        before = len(self.effects.read_text().split())
        calls = asyncio.gather(*(self.call(turn, seconds) for turn in range(32)))
        while len(self.effects.read_text().split()) < before + 32:
            await asyncio.sleep(0.01)
        return calls

    def send_all_to(self, replica):
        """So that the retries of half the calls meet a replica that did not run them."""
        self.front.targets = [self.replicas[replica].port]
        self.front.cut()

    def judge(self, name, allowed):
        effects = Counter(self.effects.read_text().split())
        endings = Counter(ending for _, ending, _ in self.results)
        twice = sum(count > 1 for count in effects.values())
        expected = {"succeeded": [1], "refused": [0], "unknown": [0, 1]}
        responses = Counter(
            order for order, _ in {(order, reply) for order, _, reply in self.results if reply}
        )
        misled = sum(
            effects[order] not in expected[ending] or responses[order] > 1
            for order, ending, _ in self.results
        )
        good = bool(endings) and not twice and not misled and set(endings) <= allowed
        counts = [
            len(self.results),
            endings["succeeded"],
            endings["refused"],
            endings["unknown"],
            twice,
            misled,
        ]
        print(f"  {name:44}" + "".join(f"{count:>11,}" for count in counts) + ("" if good else "  FAILED"))
        return good


async def cuts(cluster):
    async def work(turn):
        for _ in numbers:
            await cluster.call(turn, 0.002)

    numbers = iter(range(10_000))
    workers = asyncio.gather(*map(work, range(32)))
    while not workers.done():
        await asyncio.sleep(0.1)
        cluster.front.cut()
    await workers


async def duplicates(cluster):
    await asyncio.gather(*(cluster.call(turn, 0.2, "order-17") for turn in range(50)))


async def graceful_restarts(cluster):
    async with cluster.load():
        for replica in cluster.replicas * 2:
            await replica.restart(signal.SIGTERM)


async def kill(cluster):
    calls = await cluster.all_running(1)
    await cluster.replicas[0].restart(signal.SIGKILL)
    await calls


async def pause(cluster):
    calls, process = await cluster.all_running(0.5), cluster.replicas[0].process
    process.send_signal(signal.SIGSTOP)
    cluster.send_all_to(-1)
    await asyncio.sleep(8 * HEARTBEAT)
    process.send_signal(signal.SIGCONT)
    await calls


async def redis_restarts_empty(cluster):
    async with cluster.load(0.1):
        await asyncio.to_thread(cluster.redis.stop)
        cluster.send_all_to(1)
        await asyncio.sleep(1)
        await asyncio.to_thread(cluster.redis.start)


async def redis_fails_over(cluster):
    link = await cluster.stack.enter_async_context(Proxy(cluster.redis.port))
    standby = cluster.stack.enter_context(Redis("--replicaof", "127.0.0.1", str(link.port)))
    async with redis.asyncio.from_url(standby.url) as client:
        while (await client.info())["master_link_status"] != "up":
            await asyncio.sleep(0.05)
        await asyncio.gather(*(cluster.call(turn, 0) for turn in range(32)))
        link.loses_replies = True  # From here on the standby lags.
        calls = await cluster.all_running(1)
        await client.replicaof("NO", "ONE")
        cluster.to_redis.targets = [standby.port]
        cluster.to_redis.cut()
        cluster.send_all_to(1)
        await calls
        await asyncio.gather(*(cluster.call(turn, 0) for turn in range(32)))


async def lost_claim_replies(cluster):
    async with cluster.load():
        for _ in range(5):
            cluster.to_redis.loses_replies = True
            await asyncio.sleep(0.05)
            cluster.to_redis.loses_replies = False
            await asyncio.sleep(0.3)


ALL, ANY = {"succeeded"}, {"succeeded", "refused", "unknown"}
# The fault, whether it applies to memory too, and how its calls may end.
CASES = {
    "Connections cut every 100 ms": (cuts, True, ALL),
    "50 duplicates at once": (duplicates, True, ALL),
    "kill -9 during the handler": (kill, True, {"succeeded", "unknown"}),
    "A pause of eight heartbeats": (pause, True, {"succeeded", "unknown"}),
    "Graceful restarts": (graceful_restarts, False, ALL),
    "Redis stops, and restarts empty": (redis_restarts_empty, False, ANY),
    "Redis fails over to a replica that lags": (redis_fails_over, False, ANY),
    "Replies to claims are lost": (lost_claim_replies, False, ALL),
}


async def main():
    header()
    logging.disable(logging.WARNING)
    good = True
    for title, on_redis in ("Two processes on one Redis", True), ("One process on memory", False):
        columns = "calls", "succeeded", "refused", "unknown", "ran twice", "misled"
        print(f"\n{title:46}" + "".join(f"{column:>11}" for column in columns))
        for name, (fault, on_memory, allowed) in CASES.items():
            if on_redis or on_memory:
                async with AsyncExitStack() as stack:
                    cluster = Cluster()
                    await cluster.build(stack, on_redis)
                    await fault(cluster)
                    good &= cluster.judge(name, allowed)
                    if allowed is ANY:  # Whatever became of those calls, the service must come back.
                        await cluster.call(0, 0)
                        good &= cluster.results[-1][1] == "succeeded"
    return not good


if __name__ == "__main__":
    sys.exit(asyncio.run(serve(*sys.argv[1:]) if sys.argv[1:] else main()))
