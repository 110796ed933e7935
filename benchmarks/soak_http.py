"""Once-only HTTP on SQL, under cut connections and cancellations: python -m benchmarks.soak_http [minutes]

Half of the time goes to PostgreSQL as a plain store, and half to transactions. The client and the first of
two servers are watched, and the Python blocks of neither may grow by one for each five calls. The client's
descriptors do creep up, as a bare one's do: httpcore loses a connection now and then when it is cancelled.
"""

import asyncio
import logging
import random
import sys
import time
from contextlib import AsyncExitStack

import httpx
import psutil

from benchmarks.leaks import in_use
from benchmarks.once import ALL, POSTGRES, TRANSACTION, Cluster
from benchmarks.timing import header


async def work(cluster, turn, until):
    chance = random.Random(until + turn)
    while time.monotonic() < until:
        call = asyncio.create_task(cluster.call(turn, chance.choice([0, 0, 0.01, 0.05])))
        await asyncio.wait([call], timeout=chance.random() * 0.02 if chance.random() < 0.1 else 60)
        was_cancelled = call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() == was_cancelled, "a cancellation was swallowed or made up"


async def cut(cluster):
    for turn in range(10**9):
        await asyncio.sleep(0.2)
        (cluster.front if turn % 25 else cluster.to_store).cut()


async def phase(store, seconds):
    async with AsyncExitStack() as stack:
        await (cluster := Cluster()).build(stack, "HTTP", store)
        server, samples, is_good = cluster.replicas[0], [], True
        print(f"\n{store}: calls, succeeded, refused, unknown, ran twice, misled")
        for period in range(6):
            cutting, until = asyncio.create_task(cut(cluster)), time.monotonic() + seconds / 6
            await asyncio.gather(*(work(cluster, turn, until) for turn in range(12)))
            cutting.cancel()
            cluster.front.cut()
            await asyncio.sleep(0.5)
            is_good &= await cluster.judge(f"period {period + 1}", ALL)
            calls = len(cluster.results)
            await cluster.forget()
            ours, theirs = (
                in_use(),
                httpx.get(f"http://127.0.0.1:{server.port}/blocks", trust_env=False).json(),
            )
            samples.append((calls, ours[1], theirs[1]))
            for name, pid, (used, blocks) in ("client", None, ours), ("server", server.process.pid, theirs):
                process = psutil.Process(pid)
                sizes = f"{used / 1e6:.1f} MB from malloc, {process.memory_info().rss / 1e6:.1f} MB resident"
                print(f"    {name}: {blocks:,} blocks, {process.num_fds()} descriptors, {sizes}")
    slack = sum(calls for calls, _, _ in samples[2:]) / 5
    return is_good and all(samples[-1][side] - samples[1][side] < slack for side in (1, 2))


async def main(minutes="4"):
    header()
    logging.disable(logging.WARNING)
    return not all([await phase(store, float(minutes) * 30) for store in (POSTGRES, TRANSACTION)])


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
