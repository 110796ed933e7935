"""What the wrapper and the interceptors add to RPCs. The server is another process."""

import asyncio
import statistics
import time
from contextlib import AsyncExitStack
from functools import partial

import grpc
import tenacity

from anew import retrying
from anew.grpc import client_interceptors, wrap_channel
from benchmarks.server import LARGE, running
from benchmarks.timing import added, header, interleave, table, verdict


class NoOp(grpc.aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation, details, request):
        return await continuation(details, request)


class NoOpUpload(grpc.aio.StreamUnaryClientInterceptor):
    intercept_stream_unary = NoOp.intercept_unary_unary


async def unary(connect):
    many = {f"/bench/other{number}": retrying() for number in range(999)}
    channels = {
        "bare": connect(),
        "bare again (noise)": connect(),
        "wrap_channel": wrap_channel(connect(), methods={"/bench/echo": retrying()}),
        "wrap_channel, 1,000 method policies": wrap_channel(
            connect(), methods={"/bench/echo": retrying(), **many}
        ),
        "wrap_channel, hedge_after": wrap_channel(connect(), retrying(hedge_after=5)),
        "no-op interceptor": connect(interceptors=[NoOp()]),
        "client_interceptors": connect(interceptors=client_interceptors()),
    }
    methods = {name: channel.unary_unary("/bench/echo") for name, channel in channels.items()}

    async def call(request):
        return await methods["bare"](request)

    methods["tenacity"] = tenacity.retry(call)

    async def batch(method, request, count):
        for _ in range(count):
            await method(request)

    for size, count, rounds in [(10, 20, 600), (4_000_000, 2, 30)]:
        batches = {name: partial(batch, method, bytes(size), count) for name, method in methods.items()}
        samples = await interleave(batches, rounds, time.process_time)
        cost = added(samples, "bare", count)
        bare = statistics.median(samples["bare"]) / count * 1e6
        table(f"Client CPU added to a unary RPC of {size:,} B (bare: {bare:,.0f} µs)", cost, "µs", 1e6)
        if size == 10:
            verdict("wrap_channel / no-op interceptor", cost["wrap_channel"] / cost["no-op interceptor"], 0.5)
            ratio = cost["client_interceptors"] / cost["no-op interceptor"]
            verdict("client_interceptors / no-op interceptor", ratio, 1.3)
            verdict("µs that an unused hedge_after adds", cost["wrap_channel, hedge_after"] * 1e6, 30)


async def download(channel, count, size):
    async for _ in channel.unary_stream("/bench/repeat")(b"%d %d" % (count, size)):
        pass


def committing(count, size):
    yield bytes(300_000)  # Past the replay buffer.
    for _ in range(count):
        yield bytes(size)


async def upload(channel, count, size):
    await channel.stream_unary("/bench/count")(committing(count, size))


async def upload_by_write(channel, count, size):
    call = channel.stream_unary("/bench/count")()
    for request in committing(count, size):
        await call.write(request)
    await call.done_writing()
    await call


async def chat(channel, count, size):
    async for _ in channel.stream_stream("/bench/chat")(bytes(size) for _ in range(count)):
        pass


async def streams(connect):
    channels = {
        "bare": connect(),
        "noise": connect(),
        "wrap_channel": wrap_channel(connect()),
        "interceptors": connect(interceptors=client_interceptors()),
    }
    print(f"\n{'Messages a second on a committed stream':44}{'bare':>8}", end="")
    print("".join(f"{name:>15}" for name in ("bare again", "wrap_channel", "interceptors")))
    worst = 9
    for size, count, rounds in [(10, 500, 60), (4_000_000, 20, 30)]:
        for shape in (download, upload, upload_by_write, chat):
            samples = await interleave(
                {name: partial(shape, c, count, size) for name, c in channels.items()}, rounds
            )
            noise, wrapped, intercepted = (
                statistics.median(
                    bare / ours for bare, ours in zip(samples["bare"], samples[name], strict=True)
                )
                for name in ("noise", "wrap_channel", "interceptors")
            )
            rate, worst = count / statistics.median(samples["bare"]), min(worst, wrapped)
            label = f"{shape.__name__}, {size:,} B"
            print(f"  {label:42}{rate:8,.0f}{noise:14.2f}x{wrapped:14.2f}x{intercepted:14.2f}x")
    verdict("slowest wrap_channel / bare", worst, 0.95, at_least=True)


async def intercepted_writes(connect):
    channels = {"no-op": [NoOpUpload()], "anew": client_interceptors()}
    batches = {
        name: partial(upload_by_write, connect(interceptors=interceptors), 500, 10)
        for name, interceptors in channels.items()
    }
    samples = await interleave(batches, 60)
    ratio = statistics.median(a / b for a, b in zip(samples["no-op"], samples["anew"], strict=True))
    verdict("write() a second, client_interceptors / no-op interceptor", ratio, 0.95, at_least=True)


async def concurrency(connect):
    for name, channel in {"bare": connect(), "wrap_channel": wrap_channel(connect())}.items():
        echo, cost = channel.unary_unary("/bench/echo"), {}
        for count in (10, 100, 1000, 10_000, 100_000):
            repeats, began = max(1, 10_000 // count), time.process_time()
            for _ in range(repeats):
                for call in [echo(b"") for _ in range(count)]:
                    await call
            cost[f"{count:,} at once"] = (time.process_time() - began) / count / repeats
        table(f"Client CPU for a unary RPC: {name}", cost, "µs", 1e6)


async def server_side(stack, count=200):
    channels = {}
    for kind in ("none", "no-op", "anew"):
        channels[kind] = await stack.enter_async_context(
            grpc.aio.insecure_channel(await stack.enter_async_context(running(kind)))
        )
    samples = {kind: [] for kind in channels}
    for _ in range(60):
        for kind, channel in channels.items():
            echo, cpu = channel.unary_unary("/bench/echo"), channel.unary_unary("/bench/cpu")
            began = float(await cpu(b""))
            for _ in range(count):
                await echo(b"", timeout=30)
            samples[kind].append(float(await cpu(b"")) - began)
    bare = statistics.median(samples["none"]) / count * 1e6
    table(
        f"Server CPU that an interceptor adds to a unary RPC (none: {bare:.0f} µs)",
        added(samples, "none", count),
        "µs",
        1e6,
    )


async def main():
    header()
    async with AsyncExitStack() as stack:
        address = await stack.enter_async_context(running())

        def connect(**options):
            channel = grpc.aio.insecure_channel(address, options=LARGE, **options)
            stack.push_async_callback(channel.close)
            return channel

        await unary(connect)
        await streams(connect)
        await intercepted_writes(connect)
        await server_side(stack)
        await concurrency(connect)


if __name__ == "__main__":
    asyncio.run(main())
