"""One suite of call-object behaviour, which a bare channel and a wrapped one must both pass."""

import asyncio
import gc

import grpc
import pytest
from grpc import StatusCode
from grpc.aio import EOF, AioRpcError

from anew.grpc import wrap_channel
from tests.support.rpcs import Hanging, all_shapes, drain, shapes
from tests.support.service import Note, Stub, eventually, finish, free_address, numbered, start

pytestmark = pytest.mark.parametrize("via", ["bare", "wrapper"])


@shapes
async def test_success(serve, via, shape):
    call, ended = start((await serve()).stub(via), shape), []
    assert isinstance(call, grpc.aio.Call) and not call.done() and call.time_remaining() is None
    call.add_done_callback(ended.append)
    await call.wait_for_connection()
    assert await finish(call) == [0, 1, 2]
    assert (await call.code(), await call.details()) == (StatusCode.OK, "")
    assert not await call.initial_metadata() and not await call.trailing_metadata()
    assert (call.done(), call.cancelled(), call.cancel()) == (True, False, False)
    call.add_done_callback(ended.append)
    assert ended == [call, call]


@shapes
async def test_failure_and_metadata_both_ways(serve, via, shape):
    async def refuse(request, context):
        await context.send_initial_metadata((("head", dict(context.invocation_metadata())["key"]),))
        await drain(request)
        await asyncio.sleep(0.05)
        await context.abort(StatusCode.NOT_FOUND, "gone", (("tail-bin", b"\xff"),))

    metadata = grpc.aio.Metadata(("key", "value"))
    call = start((await serve(**all_shapes(refuse))).stub(via), shape, metadata=metadata)
    assert (await call.initial_metadata())["head"] == "value"
    with pytest.raises(AioRpcError) as caught:
        await finish(call)
    error = caught.value
    assert (
        (error.code(), error.details())
        == (await call.code(), await call.details())
        == (StatusCode.NOT_FOUND, "gone")
    )
    assert error.trailing_metadata()["tail-bin"] == (await call.trailing_metadata())["tail-bin"] == b"\xff"
    assert error.initial_metadata()["head"] == "value" and "gone" in await call.debug_error_string()
    assert list(metadata) == [("key", "value")] and not call.cancelled()


@shapes
@pytest.mark.parametrize("how", ["call", "task", "close"])
async def test_a_call_starts_at_once_and_cancelling_reaches_the_server(serve, via, shape, how):
    hanging = Hanging()
    channel = (await serve(**all_shapes(hanging.handle))).channel(via)
    call = start(Stub(channel), shape)
    await eventually(lambda: hanging.entered)
    task = asyncio.create_task(finish(call))
    await asyncio.sleep(0.01)
    if how == "close":
        await channel.close()
    else:
        assert (call if how == "call" else task).cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    if via == "bare":  # grpcio may leave the RPC running when its reader is cancelled.
        call.cancel()
    await eventually(lambda: hanging.left)
    assert call.cancelled() and await call.code() is StatusCode.CANCELLED and hanging.entered == 1


@shapes
async def test_cancelling_before_the_start(serve, via, shape):
    call = start((await serve()).stub(via), shape)
    assert call.cancel() and not call.cancel() and call.cancelled() and call.done()
    assert await call.details() == "Locally cancelled by application!"
    with pytest.raises(asyncio.CancelledError):
        await finish(call)


@shapes
async def test_giving_up_on_code_does_not_cancel(serve, via, shape):
    call = start((await serve(**all_shapes(Hanging().handle))).stub(via), shape)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call.code(), 0.02)
    assert not call.done() and call.cancel()


@shapes
@pytest.mark.parametrize("timeout", [0.05, -1])
async def test_timeout(serve, via, shape, timeout):
    call = start((await serve(**all_shapes(Hanging().handle))).stub(via), shape, timeout=timeout)
    assert 0 <= call.time_remaining() <= 0.05
    with pytest.raises(AioRpcError) as caught:
        await finish(call)
    assert caught.value.code() is StatusCode.DEADLINE_EXCEEDED


@shapes
async def test_credentials(serve, via, shape):
    server = await serve()
    call = start(server.stub(via, secure=True), shape, credentials=grpc.access_token_call_credentials("t"))
    assert await finish(call) == [0, 1, 2] and server.metadata[0]["authorization"] == "Bearer t"


async def test_compression_shrinks_what_is_sent(serve, via):
    server, sent = await serve(), []

    async def relay(reader, writer):
        async def copy(source, sink, sizes):
            while data := await source.read(65536):
                sizes.append(len(data))
                sink.write(data)
            sink.close()

        upstream = await asyncio.open_connection(*target.split(":"))
        await asyncio.gather(
            copy(reader, upstream[1], sent), copy(upstream[0], writer, []), return_exceptions=True
        )
        closed.set()

    target, closed = server.address, asyncio.Event()
    async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
        server.address = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        async with server.channel(via) as channel:
            note = Note(data=bytes(1_000_000))
            assert await Stub(channel).Get(note, compression=grpc.Compression.Gzip) == note
        await asyncio.sleep(0)
        gc.collect()  # On older grpcio, the connection lasts as long as a call object does.
        await closed.wait()
    assert sum(sent) < 50_000


@shapes
async def test_wait_for_ready_waits_out_the_deadline(via, shape):
    channel = grpc.aio.insecure_channel(free_address())
    async with wrap_channel(channel) if via == "wrapper" else channel as channel:
        assert (
            await start(Stub(channel), shape, wait_for_ready=True, timeout=0.1).code()
            is StatusCode.DEADLINE_EXCEEDED
        )


async def test_close_with_grace_lets_calls_finish_and_refuses_new_ones(serve, via):
    async def slow(request, context):
        await asyncio.sleep(0.05)
        return request

    channel = (await serve(Get=slow)).channel(via)
    await channel.channel_ready()
    assert channel.get_state() is grpc.ChannelConnectivity.READY
    stub = Stub(channel)
    call = stub.Get(Note(number=1))
    await asyncio.sleep(0.01)
    await channel.close(5)
    assert await call == await call == Note(number=1)
    assert channel.get_state() is grpc.ChannelConnectivity.SHUTDOWN
    with pytest.raises(grpc.aio.UsageError):
        stub.Get(Note())


async def test_read_and_write(serve, via):
    call = (await serve()).stub(via).Chat()
    for note in numbered(3):
        await call.write(note)
        assert await call.read() == note
    with pytest.raises(grpc.aio.UsageError):
        aiter(call)
    await call.done_writing()
    await call.done_writing()
    with pytest.raises(asyncio.InvalidStateError):
        await call.write(Note())
    assert await call.read() is EOF and await call.read() is EOF


async def test_write_does_not_mix_with_an_iterator(serve, via):
    call = start((await serve()).stub(via), "Put")
    for misuse in (call.write(Note()), call.done_writing()):
        with pytest.raises(grpc.aio.UsageError):
            await misuse
    assert await finish(call) == [0, 1, 2]


async def test_empty_headers_as_a_handshake(serve, via):
    async def greet(requests, context):
        await context.send_initial_metadata(())
        await context.write(await context.read())

    call = (await serve(Chat=greet)).stub(via).Chat()
    assert not await call.initial_metadata()
    await call.write(Note(number=1))
    assert await finish(call) == [1]


async def test_iteration_can_be_left_and_taken_up_again(serve, via):
    call = start((await serve()).stub(via), "List")
    async for _ in call:
        break
    assert await finish(call) == [1, 2]


async def test_bad_metadata_raises_its_own_error(serve, via):
    with pytest.raises((TypeError, ValueError)):
        await (await serve()).stub(via).Get(Note(), metadata=[("key-bin", 1)])
