"""Steady load while a server in another process is restarted 15 times and killed 5 times.

Fails if a call to an idempotent method on a wrapped channel is lost.
"""

import asyncio
import logging
import random
import sys
import time
from collections import Counter

import grpc

from anew.grpc import CHANNEL_OPTIONS, wrap_channel
from benchmarks.server import free_address, running
from benchmarks.timing import header

WORKERS = 10  # For each channel.
WORDS = [b"a", b"b", b"c"]


async def echo(channel):
    return await channel.unary_unary("/bench/echo")(b"a") == b"a"


async def upload(channel):
    return await channel.stream_unary("/bench/count")(iter(WORDS)) == b"3"


async def work(call, channel, outcomes, successes, done):
    while not done.is_set():
        try:
            outcomes["succeeded" if await call(channel) else "wrong"] += 1
            successes.append(time.perf_counter())
        except grpc.aio.AioRpcError as error:
            outcomes[error.code().name] += 1
        await asyncio.sleep(0.01)


async def main():
    header()
    logging.getLogger("anew").setLevel(logging.ERROR)
    address, done, returns = free_address(), asyncio.Event(), []

    def connect():
        return grpc.aio.insecure_channel(address, [*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)])

    loads = {
        "bare channel": (echo, connect()),
        "wrap_channel": (echo, wrap_channel(connect())),
        "wrap_channel, uploads": (upload, wrap_channel(connect())),
        "wrap_channel, mapped to None": (echo, wrap_channel(connect(), methods={"/bench/echo": None})),
    }
    results = {name: (Counter(), []) for name in loads}
    graceful, workers = random.Random(0).sample([True] * 15 + [False] * 5, 20), []
    for stop in graceful:
        async with running("anew", address, graceful=stop):
            returns.append(time.perf_counter())
            workers = workers or [
                asyncio.create_task(work(*loads[name], *results[name], done))
                for name in loads
                for _ in range(WORKERS)
            ]
            await asyncio.sleep(1.5)
    async with running("anew", address):
        done.set()
        await asyncio.gather(*workers)
    for name, (outcomes, successes) in results.items():
        await loads[name][1].close()
        slowest = max(next(at for at in successes if at > back) - back for back in returns)
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
        print(f"  {name:30}{counts}; back within {slowest:.2f} s of the server")
    return any(set(results[name][0]) != {"succeeded"} for name in ("wrap_channel", "wrap_channel, uploads"))


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
