"""Whether opening a stream leaks: python -m benchmarks.leaks. It needs glibc.

Resident memory is too coarse to tell, so this counts malloc's bytes in use, and Python's blocks.
"""

import asyncio
import ctypes
import gc
import logging
import sys
from contextlib import suppress

import grpc

from anew import retrying
from anew.grpc import client_interceptors, wrap_channel
from benchmarks.server import free_address, running
from benchmarks.timing import header

COUNT = 3000


class _Malloc(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]  # noqa: SIM905


def in_use():
    gc.collect()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = _Malloc
    return mallinfo().used + mallinfo().mapped, sys.getallocatedblocks()


class Waiting(grpc.aio.UnaryStreamClientInterceptor):
    """As one that fetches a token."""

    async def intercept_unary_stream(self, continuation, details, request):
        await asyncio.sleep(0)
        return await continuation(details, request)


async def stream(channel, number, ending):
    if number % 2:
        call = channel.unary_stream("/bench/repeat")(b"2 10")
    else:
        call = channel.stream_stream("/bench/chat")(iter([b"a", b"b"]))
    if ending == "cancelled":
        for _ in range(number % 5):
            await asyncio.sleep(0)
        call.cancel()
    with suppress(grpc.RpcError, asyncio.CancelledError):
        async for _ in call:
            pass


async def growth(channel, ending):
    """For each stream, over the last two of three rounds."""
    samples = []
    for _ in range(3):
        for start in range(0, COUNT, 20):
            await asyncio.gather(*(stream(channel, start + number, ending) for number in range(20)))
        await asyncio.sleep(0.3)
        samples.append(in_use())
    await channel.close()
    return [(last - first) / (2 * COUNT) for first, last in zip(samples[0], samples[-1], strict=True)]


async def main():
    header()
    logging.disable()
    once, plain = retrying(attempts=1), grpc.aio.insecure_channel
    channels = {
        "bare": plain,
        "wrap_channel": lambda address: wrap_channel(plain(address), once, reconnect_timeout=0),
        "client_interceptors": lambda address: plain(address, interceptors=client_interceptors(once)),
        "over a waiting interceptor": lambda address: wrap_channel(
            plain(address, interceptors=[Waiting()]), once, reconnect_timeout=0
        ),
    }
    async with running("none", live := free_address()):
        addresses = {"finished": live, "cancelled": live, "no connection": free_address()}
        print(
            f"{'Bytes and blocks that a stream leaves':40}" + "".join(f"{ending:>18}" for ending in addresses)
        )
        for name, connect in channels.items():
            cells = [await growth(connect(address), ending) for ending, address in addresses.items()]
            print(f"  {name:38}" + "".join(f"{size:11.0f} B {blocks:4.1f}" for size, blocks in cells))


if __name__ == "__main__":
    asyncio.run(main())
