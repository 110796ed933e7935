"""A call that has ended keeps nothing alive, and does not need the cycle collector for that."""

import asyncio
import gc
import itertools
from contextlib import suppress

import grpc
import pytest
from grpc.aio import AioRpcError

from anew import retrying
from anew.grpc import client_interceptors, wrap_channel
from anew.grpc.client.logical import LogicalCall
from anew.grpc.client.rpc import Rpc
from anew.grpc.client.sender import Sender
from anew.retry.run import Run
from anew.testing import Fault
from benchmarks.server import running
from tests.support.rpcs import DOWN, malloced, vias
from tests.support.service import (
    SHAPES,
    eventually,
    finish,
    free_address,
    frees_ended_calls,
    passthrough,
    start,
)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.freeze()  # So that looking through the objects is quick.
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


def ours():
    return [item for item in gc.get_objects() if type(item) in (LogicalCall, Sender, Rpc, Run)]


@vias
async def test_an_ended_call_is_freed_at_once(serve, via, no_collector, caplog):
    if not await frees_ended_calls(await serve()):
        pytest.skip("this grpcio keeps a call's done callbacks")
    caplog.set_level("ERROR", "anew")
    server = await serve()
    policy = retrying(wait=0, attempts=2, budget=None)

    async def use(stub, shape, cancel):
        call = start(stub, shape)
        if cancel:
            await eventually(lambda: server.calls > before)
            call.cancel()
        with suppress(AioRpcError, asyncio.CancelledError):
            await finish(call)

    cases = [(server.stub(via, policy), shape) for shape in SHAPES]
    cases += [(server.stub(via, policy.replace(hedge_after=0.001)), "Get")]
    cases += [(server.stub(via, methods={"/test.Notes/": None}), "Get")]
    for stub, shape in cases:
        for faults in [(), (DOWN,), (DOWN, DOWN), (Fault(DOWN, after=1),), (Fault(delay=60),) * 2]:
            server.fail(*faults)
            before = server.calls
            await use(stub, shape, cancel=faults == (Fault(delay=60),) * 2)
            with suppress(TimeoutError):
                await eventually(lambda: not ours(), 2)
            assert not ours(), (shape, faults)


async def leak_of(use):
    """Bytes a call. Buffers come and go, and pools grow for a time, but a leak shows in every window."""
    levels, rates = [], []
    while len(rates) < 5 and min(rates, default=70) >= 70:
        for _ in range(16):
            for _ in range(20):
                with suppress(AioRpcError):
                    await use()
            gc.collect()
            levels.append(malloced())
        rates.append((min(levels[-4:]) - min(levels[-14:-10])) / 200)
    return min(rates)


stacks = pytest.mark.parametrize("via", ["wrapper", "interceptors", "over interceptors"])


def skip_if_eager():
    if asyncio.get_running_loop().get_task_factory():
        pytest.skip("an eager task opens the stream before anew has the call")


def connect(address, via):
    policy = retrying(attempts=1)
    if via == "interceptors":
        return grpc.aio.insecure_channel(address, interceptors=client_interceptors(policy))
    inner = passthrough() if via == "over interceptors" else None
    return wrap_channel(grpc.aio.insecure_channel(address, interceptors=inner), policy)


@stacks
@pytest.mark.parametrize("shape", ["unary_stream", "stream_unary", "stream_stream"])
async def test_a_stream_that_finds_no_connection_leaks_nothing(via, shape, no_collector, caplog):
    skip_if_eager()
    caplog.set_level("ERROR", "anew")
    async with connect(free_address(), via) as channel:
        method = getattr(channel, shape)("/bench/chat")
        assert await leak_of(lambda: method(b"" if shape == "unary_stream" else [b""]).code()) < 70


@stacks
async def test_a_stream_that_is_cut_leaks_nothing(via, no_collector, caplog):
    caplog.set_level("ERROR", "anew")

    async def cancel_a_read():
        call = channel.unary_stream("/bench/repeat")(b"3 20000")
        await call.read()
        reader = asyncio.create_task(call.read())
        await asyncio.sleep(0)
        reader.cancel()
        await asyncio.wait([reader])

    async def cancel_a_write():
        def requests():
            yield b""
            asyncio.get_running_loop().call_soon(call.cancel)
            yield from itertools.repeat(b"")

        call = channel.stream_unary("/bench/count")(requests())
        await call.code()

    async def fail_a_write():
        upload = channel.stream_unary("/bench/rough_join")
        await upload(itertools.repeat(b""), metadata=[("trouble", "1")], timeout=0.003)

    # The server leaks as any grpcio does, so it has a process of its own.
    async with running() as address, connect(address, via) as channel:
        assert await leak_of(cancel_a_read) < 2000  # Less than any one message.
        skip_if_eager()
        for use in (cancel_a_write, fail_a_write):
            assert await leak_of(use) < 70, use.__name__
