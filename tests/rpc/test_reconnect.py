import asyncio

import grpc
import pytest
from grpc.aio import AioRpcError

from anew import retrying
from anew.grpc import CHANNEL_OPTIONS, wrap_channel
from anew.testing import instant
from tests.support.flaky import note
from tests.support.process import echo_server
from tests.support.service import SHAPES, Note, Stub, eventually, finish, free_address, our_tasks, start

ECHO = "/test.Echo/Echo"


def connect(address, *args, **options):
    return wrap_channel(grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS), *args, **options)


def watches():
    return sum("Connection." in task.get_coro().__qualname__ for task in our_tasks())


async def until_down(channel):
    await eventually(lambda: channel.get_state() is not grpc.ChannelConnectivity.READY)


@pytest.mark.parametrize("policy", [retrying(wait=0, attempts=2), None], ids=["retried", "send-once"])
async def test_calls_wait_out_a_killed_server_without_spending_attempts(policy):
    address = free_address()
    async with connect(address, methods={ECHO: policy}, reconnect_timeout=60) as channel:
        echo = channel.unary_unary(ECHO)
        async with echo_server(address):
            await echo(b"")
        await until_down(channel)
        calls = [echo(b"%d" % number) for number in range(300)]
        await eventually(watches)
        async with echo_server(address):
            assert [int(await call) for call in calls] == list(range(300))


async def test_a_graceful_restart_loses_no_call():
    async def echo(request, context):
        return request

    async def launch():
        server = grpc.aio.server()
        handlers = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", handlers)])
        server.add_insecure_port(address)
        await server.start()
        return server

    address, events = free_address(), []
    server = await launch()
    async with connect(address, retrying(on="UNAVAILABLE", hooks=events.append)) as channel:
        calls = [channel.unary_unary(ECHO)(b"%d" % number) for number in range(300)]
        await calls[0]
        await server.stop(5)
        server = await launch()
        assert [int(await call) for call in calls] == list(range(300))
    await server.stop(None)
    assert any(event.error and "dropped the call" in event.error.details() for event in events)


async def test_calls_share_one_watch_and_then_get_the_real_error():
    async with connect(free_address(), reconnect_timeout=0.5) as channel:
        calls = [finish(start(Stub(channel), shape)) for shape in SHAPES * 10]
        waiting, most = asyncio.gather(*calls, return_exceptions=True), 0
        while not waiting.done():
            most = max(most, watches())
            await asyncio.sleep(0.01)
    assert most == 1 and {error.code().name for error in await waiting} == {"UNAVAILABLE"}
    assert all("after 1 attempt" in note(e) and "did not connect" in note(e) for e in await waiting)
    await eventually(lambda: not our_tasks())


async def ending(call):
    with pytest.raises(AioRpcError) as caught:
        await call
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE
    return note(caught.value)


async def test_on_a_dead_channel_calls_keep_their_own_schedule_until_it_is_back():
    address = free_address()
    async with connect(address, retrying(wait=0), reconnect_timeout=0.05) as channel:
        echo = channel.unary_unary(ECHO)
        assert "did not connect" in await ending(echo(b""))
        assert "after 5 attempts" in await ending(echo(b""))
        async with echo_server(address):
            await echo(b"", wait_for_ready=True)
        await until_down(channel)
        assert "did not connect" in await ending(echo(b""))


async def test_wait_for_ready_false_does_not_wait():
    async with connect(
        free_address(), retrying(wait=0), methods={ECHO: None}, reconnect_timeout=600
    ) as channel:
        assert "after 5 attempts" in await ending(Stub(channel).Get(Note(), wait_for_ready=False))
        assert (
            await channel.unary_unary(ECHO)(b"", wait_for_ready=False).code() is grpc.StatusCode.UNAVAILABLE
        )


async def test_the_wait_ends_before_the_deadline():
    async with connect(free_address(), reconnect_timeout=600) as channel:
        assert "did not connect" in await ending(Stub(channel).Get(Note(), timeout=0.5))


@pytest.mark.parametrize("which", ["wrapper", "raw"])
async def test_closing_ends_the_wait(which):
    raw = grpc.aio.insecure_channel(free_address())
    channel = wrap_channel(raw, reconnect_timeout=60)
    call = start(Stub(channel), "Get")
    await eventually(watches)
    await (channel if which == "wrapper" else raw).close()
    assert await asyncio.wait_for(call.code(), 10) is grpc.StatusCode.CANCELLED


async def test_instant_does_not_wait_for_a_connection():
    async with wrap_channel(grpc.aio.insecure_channel(free_address()), reconnect_timeout=600) as channel:
        with instant(), pytest.raises(AioRpcError) as caught:
            await start(Stub(channel), "Get")
    assert "after 5 attempts" in note(caught.value)
