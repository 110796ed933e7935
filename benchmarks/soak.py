"""Mixed RPCs under random aborts, cancellations, deadlines and server restarts.

Arguments: the minutes to run (10), and `bare` for a control run without anew's channels. The first half has
unary RPCs, hedged and once-only ones among them, and the second adds streams. In each, resident memory
must stay flat.
"""

import asyncio
import gc
import logging
import random
import sys
import time
from collections import Counter
from contextlib import suppress

import grpc
import psutil

from anew import retrying
from anew.grpc import CHANNEL_OPTIONS, client_interceptors, wrap_channel
from benchmarks.server import free_address, running

EXPECTED = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
POLICIES = [retrying(wait=0.01), retrying(wait=0.01, attempt_timeout=0.08), retrying(wait=0, timeout=0.3)]


async def exchange(channel, rng, shapes):
    """One RPC of a random shape and style. Whatever arrives must be what was sent."""
    words = [b"%d" % rng.getrandbits(60) for _ in range(rng.randrange(8))]
    options = {"metadata": [("trouble", "0.1")], "timeout": rng.choice([None, None, 0.02, 1])}
    # With any interceptor, grpcio's own write() and read() can miss a cancellation. See docs/grpc.md.
    intercepted = type(channel).__module__.startswith("grpc.")
    shape = rng.choice(shapes)
    if shape in ("echo", "split"):
        make = channel.unary_unary if shape == "echo" else channel.unary_stream
        call = make(f"/bench/rough_{shape}")(b" ".join(words), **options)
    else:
        method = (channel.stream_unary if shape == "join" else channel.stream_stream)(f"/bench/rough_{shape}")
        if rng.random() < 0.5 or intercepted:
            call = method(iter(list(words)), **options)
        else:
            call = method(**options)
            with suppress(asyncio.InvalidStateError):
                for word in words:
                    await call.write(word)
                await call.done_writing()
    try:
        if shape in ("echo", "join"):
            assert (await call).split() == words
        else:
            async for word in call:
                assert word == words.pop(0)
            assert not words
    finally:
        if intercepted:
            call.cancel()


async def single(channel, rng):
    """A once-only call, or one whose response a hedge's loser could leak."""
    word, method = b"%d" % rng.getrandbits(60), rng.choice(["charge", "rough_large"])
    timeout = rng.choice([None, None, 0.02, 1])
    response = await channel.unary_unary(f"/bench/{method}")(word, timeout=timeout)
    assert response.rstrip(b"\0") == word


async def worker(channels, shapes, rng, until, outcomes):
    async def job():
        channel, form = rng.choice(channels), rng.random()
        if form < 0.2:
            await retrying(timeout=rng.choice([0.05, 2]), wait=0.01).call(exchange, channel, rng, shapes)
        elif form < 0.3:
            await retrying(hedge_after=0.01, wait=0.01).call(exchange, channel, rng, shapes)
        elif form < 0.5:
            await single(channel, rng)
        else:
            await exchange(channel, rng, shapes)

    while time.monotonic() < until:
        task, cancelled = asyncio.create_task(job()), False
        if rng.random() < 0.1:
            await asyncio.sleep(rng.random() * 0.02)
            cancelled = task.cancel()
        await asyncio.wait([task], timeout=60)
        if not task.done():
            outcome = "FAULT: a call hung"
        elif task.cancelled():
            outcome = "cancelled" if cancelled else "FAULT: a cancellation that nobody asked for"
        elif cancelled:
            outcome = f"FAULT: a cancellation was swallowed ({task.exception()!r:.60})"
        elif (error := task.exception()) is None or isinstance(error, TimeoutError):
            outcome = "TimeoutError" if error else "correct"
        elif isinstance(error, grpc.aio.AioRpcError):
            outcome = (
                error.code().name
                if error.code() in EXPECTED
                else f"FAULT: {error.code().name} {error.details():.60}"
            )
        else:
            outcome = f"FAULT: {error!r:.80}"
        outcomes[outcome] += 1


async def restart(address, rng):
    while True:
        async with running("once", address, graceful=rng.random() < 0.5):
            await asyncio.sleep(rng.uniform(3, 15))
        await asyncio.sleep(rng.uniform(0, 1.5))


async def phase(channels, shapes, seconds, outcomes):
    samples, process = [], psutil.Process()
    print(", ".join(shapes))
    for _ in range(6):  # Between periods every call has ended, so whatever remains has leaked.
        until, seed = time.monotonic() + seconds / 6, outcomes.total() * 100
        await asyncio.gather(
            *(worker(channels, shapes, random.Random(seed + n), until, outcomes) for n in range(40))
        )
        await asyncio.sleep(0.3)
        gc.collect()
        counts = outcomes.total(), len(asyncio.all_tasks()), process.num_fds(), sys.getallocatedblocks()
        samples.append((*counts, process.memory_info().rss / 1e6))
        print("{:9,} calls; {} tasks, {} descriptors, {} blocks, {:.1f} MB resident".format(*samples[-1]))
    _, *growth = (after - before for before, after in zip(samples[1], samples[-1], strict=True))
    slack = {"tasks": 0, "descriptors": 6, "blocks": 2000, "memory": 3}
    outcomes.update(f"FAULT: {name} grew" for name, by in zip(slack, growth, strict=True) if by > slack[name])


async def main(minutes="10", control=""):
    logging.getLogger("anew").setLevel(logging.ERROR)
    address, outcomes = free_address(), Counter()
    asyncio.get_running_loop().set_exception_handler(
        lambda _, context: outcomes.update(
            [f"FAULT: {context['message']:.60} {context.get('exception')!r:.80}"]
        )
    )

    def connect(**options):
        return grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS, **options)

    hedged = {"/bench/rough_echo": retrying(hedge_after=0.01)}
    large = {"/bench/rough_large": retrying(hedge_after=0.001, attempts=2, budget=None)}
    options = {"once": "/bench/charge", "methods": large}
    channels = [wrap_channel(connect(), policy, **options) for policy in POLICIES]
    channels += [
        wrap_channel(connect(), methods=hedged | large, once="/bench/charge", buffer_limit=40),
        connect(interceptors=client_interceptors(POLICIES[0], **options)),
    ]
    if control:
        channels = [connect()]
    server = asyncio.create_task(restart(address, random.Random(0)))
    await phase(channels, ["echo"], float(minutes) * 30, outcomes)
    await phase(channels, ["echo", "split", "join", "chat"], float(minutes) * 30, outcomes)
    server.cancel()
    await asyncio.gather(server, *(channel.close() for channel in channels), return_exceptions=True)
    for outcome, count in outcomes.most_common():
        print(f"{count:9,} {outcome}")
    return not outcomes["correct"] or any(outcome.startswith("FAULT") for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
