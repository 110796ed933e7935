"""No request is lost, repeated or changed."""

import asyncio
import contextlib
import random
import tracemalloc

import grpc
import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError

from anew.grpc import wrap_channel
from anew.testing import Fault
from tests.support.process import echo_server
from tests.support.rpcs import DOWN, failure, vias
from tests.support.service import QUICK, Note, eventually, finish, free_address, numbered


async def write_all(call, notes):
    for note in notes:
        await call.write(note)
    await call.done_writing()
    return call


async def slowly(count):
    for note in numbered(count):
        await asyncio.sleep(0.002)
        yield note


@vias
async def test_hundreds_of_streams_aborted_at_random_arrive_whole(serve, via):
    rng = random.Random(7)
    plans = [
        (size := rng.randrange(30), [rng.randint(0, size) for _ in range(rng.randrange(4))])
        for _ in range(300)
    ]

    async def collect(requests, context):
        metadata = dict(context.invocation_metadata())
        aborts, attempt = plans[int(metadata["plan"])][1], int(metadata.get("anew-previous-attempts", 0))
        if attempt < len(aborts):
            for _ in range(aborts[attempt]):
                await context.read()
            await context.abort(StatusCode.UNAVAILABLE, "")
        return Note(data=bytes([note.number async for note in requests]))

    async def collect_and_stream(requests, context):
        for number in (await collect(requests, context)).data:
            yield Note(number=number)

    server = await serve(Put=collect, Chat=collect_and_stream)
    stub, gate = server.stub(via), asyncio.Semaphore(20)

    async def one(index, size):
        method, metadata = stub.Chat if index & 1 else stub.Put, [("plan", str(index))]
        async with gate:
            if index & 2:
                call = method(numbered(size), metadata=metadata)
            else:
                call = await write_all(method(metadata=metadata), numbered(size))
            assert await finish(call) == list(range(size))

    await asyncio.gather(*(one(index, size) for index, (size, _) in enumerate(plans)))
    assert server.calls == sum(len(aborts) + 1 for _, aborts in plans)


@vias
async def test_an_iterator_that_is_waiting_survives_the_failed_attempt(serve, via):
    server = await serve()
    server.fail(Fault(DOWN, after=2), Fault(DOWN, after=5))
    assert await finish(server.stub(via).Put(slowly(10))) == list(range(10))


async def test_a_decorator_does_not_resend_a_spent_iterator(serve):
    server = await serve()
    server.fail(Fault(DOWN, after=2))
    with pytest.raises(AioRpcError):
        await QUICK.call(server.stub("bare").Put, slowly(5))
    assert server.calls == 1


@vias
async def test_a_message_changed_later_is_replayed_as_it_was(serve, via):
    server, note = await serve(), Note()

    def reused():
        for number in range(5):
            note.number = number
            yield note

    stub = server.stub(via)
    server.fail(Fault(DOWN, after=4))
    assert await finish(stub.Put(reused())) == [0, 1, 2, 3, 4]
    server.fail(Fault(DOWN, after=4))
    assert await finish(await write_all(stub.Put(), reused())) == [0, 1, 2, 3, 4]
    committed = server.stub(via, buffer_limit=0)
    assert await finish(committed.Put(reused())) == [0, 1, 2, 3, 4]
    assert await finish(await write_all(committed.Put(), reused())) == [0, 1, 2, 3, 4]
    server.fail(DOWN)
    call = stub.Get(note)
    await asyncio.sleep(0)
    note.number = 99
    assert (await call).number == 4


@vias
@pytest.mark.parametrize("shape", ["Put", "Chat"])
async def test_an_error_from_the_callers_iterator_reaches_the_caller(serve, via, shape):
    async def broken():
        yield Note()
        raise OSError("disk")

    server = await serve()
    with pytest.raises(OSError, match="disk"):
        await finish(getattr(server.stub(via), shape)(broken()))
    assert server.calls <= 1


@vias
@pytest.mark.parametrize(("count", "calls"), [(9, 2), (10, 1)])
async def test_the_buffer_limit_commits_a_request_stream(serve, via, count, calls):
    server = await serve()
    server.fail(Fault(DOWN, after=99))
    call = server.stub(via, buffer_limit=1000).Put(Note(data=bytes(100)) for _ in range(count))
    assert (
        await call.code() is (StatusCode.OK if calls == 2 else StatusCode.UNAVAILABLE)
        and server.calls == calls
    )


async def test_a_large_unary_request_is_retried(serve):
    server, note = await serve(), Note(data=bytes(1_000_000))
    server.fail(DOWN)
    assert await server.stub().Get(note) == note


@vias
async def test_a_fast_writer_gets_the_servers_real_status(serve, via):
    server = await serve()
    stub = server.stub(via)
    for shape in ["Put", "Chat"] * 20:
        server.fail(Fault("NOT_FOUND", after=3))
        call = getattr(stub, shape)(Note() for _ in range(10**6))
        assert (await failure(call)).code() is StatusCode.NOT_FOUND


async def test_responses_survive_a_server_that_ends_while_the_caller_writes(serve):
    async def early(requests, context):
        for note in numbered(5):
            yield note

    stub = (await serve(Chat=early)).stub()
    for _ in range(30):
        call = stub.Chat()
        with contextlib.suppress(asyncio.InvalidStateError):
            await write_all(call, (Note() for _ in range(10**6)))
        assert await finish(call) == [0, 1, 2, 3, 4] and await call.code() is StatusCode.OK


@vias
async def test_flow_control_holds_back_a_fast_writer(serve, via):
    async def deaf(requests, context):
        await asyncio.sleep(60)

    taken = []
    notes = (taken.append(1) or Note(data=bytes(1_000_000)) for _ in range(500))
    call = (await serve(Put=deaf)).stub(via).Put(notes, timeout=0.5)
    assert await call.code() is StatusCode.DEADLINE_EXCEEDED and len(taken) < 50


async def test_a_gigabyte_streams_in_flat_memory():
    address = free_address()
    async with echo_server(address), wrap_channel(grpc.aio.insecure_channel(address)) as channel:
        tracemalloc.start()
        try:
            total = await channel.stream_unary("/test.Echo/Count")(bytes(2**17) for _ in range(2**13))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert int(total) == 2**30 and peak < 4_000_000


@vias
async def test_an_iterators_error_reaches_a_reader_that_is_waiting(serve, via):
    seen = []

    async def broken():
        yield Note()
        await eventually(lambda: seen)
        raise OSError("disk")

    with pytest.raises(OSError, match="disk"):
        async for note in (await serve()).stub(via).Chat(broken()):
            seen.append(note)


@vias
@pytest.mark.parametrize("shape", ["Put", "Chat"])
async def test_an_rpc_that_ends_with_its_requests_is_not_taken_for_a_cancellation(serve, via, shape):
    server = await serve()
    server.address = free_address()
    options = {} if via == "interceptors" else {"reconnect_timeout": 0}
    method = getattr(server.stub(via, **options), shape)
    for _ in range(30):
        assert (await failure(method(iter([])))).code() is StatusCode.UNAVAILABLE


async def test_cancelling_after_a_failed_write_leaves_no_rpc_behind(serve):
    async def early(requests, context):
        for note in numbered(5):
            yield note

    def native_tasks():
        return [
            task for task in asyncio.all_tasks() if "_AioCall" in getattr(task.get_coro(), "__qualname__", "")
        ]

    stub = (await serve(Chat=early)).stub()
    for _ in range(30):
        call = stub.Chat()
        writing = asyncio.create_task(write_all(call, (Note() for _ in range(10**6))))
        while not (writing.done() or (call._call.answer and call._call.answer.native.done())):
            await asyncio.sleep(0)
        call.cancel()
        await asyncio.gather(writing, return_exceptions=True)
    await eventually(lambda: not native_tasks(), 2)
