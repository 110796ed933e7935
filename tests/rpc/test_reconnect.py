import asyncio
import time

import grpc
import pytest
from grpc.aio import AioRpcError

from anew import retrying
from anew.grpc import CHANNEL_OPTIONS, wrap_channel
from anew.testing import instant
from tests.support.flaky import note
from tests.support.process import echo_server
from tests.support.service import SHAPES, Stub, eventually, finish, free_address, our_tasks, start


async def ride_out(outage, options):
    """Seconds from the server's return until the last of 300 waiting calls, thrice the budget, succeeds."""
    address = free_address()
    async with wrap_channel(grpc.aio.insecure_channel(address, options=options)) as channel:
        echo = channel.unary_unary("/test.Echo/Echo")
        async with echo_server(address):
            await echo(b"")
        calls = [echo(b"%d" % number) for number in range(300)]
        await asyncio.sleep(outage)
        async with echo_server(address):
            back = time.perf_counter()
            assert [int(await call) for call in calls] == list(range(300))
            return time.perf_counter() - back


async def test_calls_ride_out_a_killed_server(caplog):
    caplog.set_level("ERROR", "anew")
    short, long, _ = await asyncio.gather(
        ride_out(2, CHANNEL_OPTIONS), ride_out(8, CHANNEL_OPTIONS), ride_out(2, ())
    )
    assert short < 1 and long < 1


async def test_calls_share_one_watch_and_then_get_the_real_error():
    async with wrap_channel(grpc.aio.insecure_channel(free_address()), reconnect_timeout=0.5) as channel:
        began = time.perf_counter()
        calls = [finish(start(Stub(channel), shape)) for shape in SHAPES * 25]
        waiting = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0.3)
        assert sum("Connection." in task.get_coro().__qualname__ for task in our_tasks()) == 1
        errors = await waiting
    assert time.perf_counter() - began >= 0.49
    assert {error.code().name for error in errors} == {"UNAVAILABLE"}
    assert all("after 1 attempt" in note(error) and "did not connect" in note(error) for error in errors)
    await eventually(lambda: not our_tasks())


async def test_the_wait_ends_before_the_deadline_and_outer_layers_do_not_repeat_it():
    async with wrap_channel(grpc.aio.insecure_channel(free_address()), reconnect_timeout=1) as channel:
        stub = Stub(channel)
        assert await start(stub, "Get", timeout=0.3).code() is grpc.StatusCode.UNAVAILABLE
        began = time.perf_counter()
        with pytest.raises(AioRpcError):
            await retrying(wait=0).call(start, stub, "Get")
        assert time.perf_counter() - began < 2


@pytest.mark.parametrize("which", ["wrapper", "raw"])
async def test_closing_ends_the_wait(which):
    raw = grpc.aio.insecure_channel(free_address())
    channel = wrap_channel(raw, reconnect_timeout=60)
    call = start(Stub(channel), "Get")
    await asyncio.sleep(0.1)
    await (channel if which == "wrapper" else raw).close()
    assert await asyncio.wait_for(call.code(), 10) is grpc.StatusCode.CANCELLED


async def test_instant_does_not_wait_for_a_connection():
    async with wrap_channel(grpc.aio.insecure_channel(free_address()), reconnect_timeout=600) as channel:
        with instant(), pytest.raises(AioRpcError) as caught:
            await start(Stub(channel), "Get")
    assert "after 5 attempts" in note(caught.value)
