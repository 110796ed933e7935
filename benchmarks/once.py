"""Once-only calls under faults, with real server processes and stores: python -m benchmarks.once

Arguments narrow it to the protocols, stores and faults whose names have them, as in `HTTP Redis cut`.
"""

import asyncio
import itertools
import json
import logging
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import redis.asyncio

from benchmarks.once_ends import HEARTBEAT, connect
from benchmarks.timing import header
from tests.support.once import Engines, execute
from tests.support.ports import free_address
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.redis import Redis

ENDS = sys.executable, "-m", "benchmarks.once_ends"
MEMORY, REDIS, SQLITE, POSTGRES, TRANSACTION = STORES = "memory", "Redis", "SQLite", "Postgres", "transaction"
orders = map(str, itertools.count())


class Replica:
    def __init__(self, protocol, *arguments):
        self.port = int(free_address().split(":")[1])
        self._command = [*ENDS, "serve", protocol, str(self.port), *arguments]

    async def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.DEVNULL)
        while True:
            assert self.process.poll() is None, "a server did not start"
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return
            await asyncio.sleep(0.02)

    async def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        await asyncio.to_thread(self.process.wait)

    async def restart(self, how):
        await self.stop(how)
        await self.start()


class Cluster:
    """Two replicas on one store, or one on memory. Proxies stand before the replicas and the store."""

    async def build(self, stack, protocol, store):
        self.stack, self.protocol, self.store, url = stack, protocol, store, ""
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (starts := folder / "starts").touch()
        self._starts = starts
        if store == SQLITE:
            url = f"sqlite+aiosqlite:///{folder}/once.db"
        elif store != MEMORY:
            aof = "--appendonly", "yes", "--repl-diskless-sync-delay", "0"
            self.server = stack.enter_context(Redis(*aof) if store == REDIS else Postgres())
            self.to_store = await stack.enter_async_context(Proxy(self.server.port))
            url = self.server.url.replace("postgresql", "postgresql+asyncpg")
            if store == TRANSACTION:
                self.engine = (await stack.enter_async_context(Engines())).make(url, pool_pre_ping=True)
                await execute(self.engine, "CREATE TABLE effects (name text)")
            url = url.replace(str(self.server.port), str(self.to_store.port))
        mode = "transactional" if store == TRANSACTION else "plain"
        self.replicas = [Replica(protocol, starts, url, mode) for _ in range(1 if store == MEMORY else 2)]
        for replica in self.replicas:
            await replica.start()
            stack.push_async_callback(replica.stop)
        self.front = await stack.enter_async_context(Proxy(*(replica.port for replica in self.replicas)))
        self.clients = [await stack.enter_async_context(connect(protocol, self.front.port)) for _ in range(2)]
        for client in self.clients:
            await client(next(orders), 0, False)
        self.results = []

    def starts(self):
        return self._starts.read_text().split()

    async def forget(self):
        """Drop what has been judged."""
        self.results = []
        self._starts.write_text("")
        if self.store == TRANSACTION:
            await execute(self.engine, "DELETE FROM effects")

    async def call(self, turn, seconds, order=None):
        name = order or next(orders)
        self.results.append((name, *await self.clients[turn % 2](name, seconds, bool(order))))

    async def call_from_a_new_process(self, seconds_by_order):
        command = *ENDS, "call", self.protocol, str(self.front.port), json.dumps(seconds_by_order)
        self.results = json.loads(
            await asyncio.to_thread(subprocess.check_output, command, stderr=subprocess.DEVNULL)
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
        before = len(self.starts())
        calls = asyncio.gather(*(self.call(turn, seconds) for turn in range(32)))
        while len(self.starts()) < before + 32:
            await asyncio.sleep(0.01)
        return calls

    def send_all_to(self, replica):
        """So that the retries of half the calls meet a replica that did not run them."""
        self.front.targets = [self.replicas[replica].port]
        self.front.cut()

    async def judge(self, name, allowed):
        rows = await execute(self.engine, "SELECT * FROM effects") if self.store == TRANSACTION else None
        effects = Counter(self.starts() if rows is None else [order for (order,) in rows])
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
        is_good = allowed is UNPROTECTED or (
            bool(endings) and not twice and not misled and set(endings) <= allowed
        )
        counts = (
            len(self.results),
            endings["succeeded"],
            endings["refused"],
            endings["unknown"],
            twice,
            misled,
        )
        print(f"  {name:48}" + "".join(f"{count:>10,}" for count in counts) + ("" if is_good else "  FAILED"))
        return is_good


async def cuts(cluster):
    async def work(turn):
        for _ in numbers:
            await cluster.call(turn, 0.002)

    numbers = iter(range(10_000))
    workers = asyncio.gather(*map(work, range(32 if cluster.protocol == "gRPC" else 8)))
    while not workers.done():
        await asyncio.sleep(0.1)
        cluster.front.cut()
    await workers


async def duplicates(cluster):
    await asyncio.gather(*(cluster.call(turn, 0.2, "order-17") for turn in range(50)))


async def restarts(cluster, how, count):
    async with cluster.load():
        for replica in (cluster.replicas * count)[:count]:
            await replica.restart(how)
            if how == signal.SIGKILL:
                cluster.front.cut()  # So that the next one has calls to lose.
            await asyncio.sleep(0.3)


async def pause(cluster):
    calls, process = await cluster.all_running(0.5), cluster.replicas[0].process
    process.send_signal(signal.SIGSTOP)
    cluster.send_all_to(-1)
    await asyncio.sleep(8 * HEARTBEAT)
    process.send_signal(signal.SIGCONT)
    await calls


async def kill_the_store(cluster):
    """SIGQUIT is how to make all of PostgreSQL's processes die at once."""
    cluster.server.signal(signal.SIGKILL if cluster.store == REDIS else signal.SIGQUIT)
    await asyncio.to_thread(cluster.server.restart)


async def store_crashes(cluster):
    async with cluster.load(0.1):
        await kill_the_store(cluster)


async def own_keys(cluster, with_the_store):
    """Of 200 keys, 32 are in their handlers at the kill. Only what the new process hears is counted."""
    names = [f"order-{number}" for number in range(200)]
    for start in range(32, 200, 24):
        await asyncio.gather(
            *(cluster.call(turn, 0, name) for turn, name in enumerate(names[start : start + 24]))
        )
    calls = asyncio.gather(*(cluster.call(turn, 2, name) for turn, name in enumerate(names[:32])))
    while not set(names) <= set(cluster.starts()):
        await asyncio.sleep(0.01)
    calls.cancel()
    await asyncio.gather(calls, *(replica.stop() for replica in cluster.replicas), return_exceptions=True)
    if with_the_store:
        await kill_the_store(cluster)
    for replica in cluster.replicas:
        await replica.start()
    await cluster.call_from_a_new_process(dict.fromkeys(names, 0) | dict.fromkeys(names[:32], 2))


async def redis_fails_over(cluster):
    link = await cluster.stack.enter_async_context(Proxy(cluster.server.port))
    standby = cluster.stack.enter_context(Redis("--replicaof", "127.0.0.1", str(link.port)))
    async with redis.asyncio.from_url(standby.url) as client:
        while (await client.info())["master_link_status"] != "up":
            await asyncio.sleep(0.05)
        await asyncio.gather(*(cluster.call(turn, 0) for turn in range(32)))
        link.loses_replies = True  # From here on the standby lags.
        calls = await cluster.all_running(1)
        await client.replicaof("NO", "ONE")
        cluster.to_store.targets = [standby.port]
        cluster.to_store.cut()
        cluster.send_all_to(1)
        await calls
        await asyncio.gather(*(cluster.call(turn, 0) for turn in range(32)))


async def lost_replies(cluster):
    async with cluster.load():
        for _ in range(5):
            cluster.to_store.loses_replies = True
            await asyncio.sleep(0.05)
            cluster.to_store.loses_replies = False
            await asyncio.sleep(0.3)


ALL, SOME, UNPROTECTED = {"succeeded"}, {"succeeded", "unknown"}, set()
# How the calls may end on each of STORES, or None where the fault does not apply.
CASES = {
    "Connections cut every 100 ms": (cuts, [ALL] * 5),
    "50 duplicates at once": (duplicates, [ALL] * 5),
    "Four graceful restarts": (lambda each: restarts(each, signal.SIGTERM, 4), [None, ALL, ALL, ALL, ALL]),
    "Five kills of a server": (lambda each: restarts(each, signal.SIGKILL, 5), [SOME] * 4 + [ALL]),
    "A pause of eight heartbeats": (pause, [SOME] * 4 + [ALL]),
    "The store's replies are lost": (lost_replies, [None, ALL, None, ALL, ALL]),
    "The store is killed": (store_crashes, [None, SOME, None, SOME, ALL]),
    "Redis fails over to a replica that lags": (redis_fails_over, [None, SOME, None, None, None]),
    "Own keys from a new process, servers killed": (
        lambda each: own_keys(each, False),
        [UNPROTECTED, SOME, SOME, SOME, ALL],
    ),
    "Own keys from a new process, the store killed too": (
        lambda each: own_keys(each, True),
        [None, SOME, None, SOME, ALL],
    ),
}


def chosen(names):
    return [name for name in names if any(word in name for word in sys.argv[1:])] or names


async def main():
    header()
    logging.disable(logging.WARNING)
    is_good = True
    for protocol, store in itertools.product(
        chosen(["gRPC", "HTTP"]), [s for s in STORES if s in sys.argv] or STORES
    ):
        columns = "calls", "succeeded", "refused", "unknown", "ran twice", "misled"
        print(f"\n{protocol + ', ' + store:50}" + "".join(f"{column:>10}" for column in columns))
        for name in chosen(list(CASES)):
            fault, endings = CASES[name]
            if (allowed := endings[STORES.index(store)]) is not None:
                async with AsyncExitStack() as stack:
                    await (cluster := Cluster()).build(stack, protocol, store)
                    await fault(cluster)
                    is_good &= await cluster.judge(name, allowed)
                    await cluster.call(0, 0)  # Whatever became of those calls, the service must come back.
                    is_good &= cluster.results[-1][1] == "succeeded"
    return not is_good


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
