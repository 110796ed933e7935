"""Other people's interceptors, above and below."""

import asyncio
import gc

import grpc
import pytest

from anew.testing import Fault
from tests.support.rpcs import DOWN, shapes, vias
from tests.support.service import Note, finish, interceptors, numbered, start

# Before grpcio 1.83, an intercepted call's finaliser raises the interceptor's error once more.
noisy_finaliser = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def collected():
    """Runs those finalisers within their own test."""
    yield
    gc.collect()


class WrapsResponses(grpc.aio.StreamStreamClientInterceptor):
    async def intercept_stream_stream(self, continuation, details, requests):
        call = await continuation(details, requests)
        return (response async for response in call)


class WrapsRequests(grpc.aio.StreamUnaryClientInterceptor):
    async def intercept_stream_unary(self, continuation, details, requests):
        call = await continuation(details, (request async for request in requests))
        await call.code()
        return call


@pytest.mark.parametrize("place", ["outer", "inner"])
async def test_write_works_beside_one_that_wraps_the_responses(serve, place):
    server = await serve()
    server.fail(DOWN)
    call = server.stub("interceptors", **{place: [WrapsResponses()]}).Chat()
    for note in numbered(3):
        await call.write(note)
        assert await call.read() == note
    await call.done_writing()
    assert await finish(call) == [] and await call.code() is grpc.StatusCode.OK


@pytest.mark.parametrize("via", ["wrapper", "interceptors"])
async def test_one_that_wraps_the_requests_does_not_hide_the_status(serve, via):
    server = await serve()
    stub = server.stub(via, inner=[WrapsRequests()])
    for attempt in range(20):
        server.fail(Fault(DOWN, after=1 + attempt % 5))
        assert await finish(stub.Put(numbered(50))) == list(range(50))


@vias
@pytest.mark.parametrize("shape", ["Put", "Chat"])
@pytest.mark.parametrize("count", [0, 1, 5])
async def test_a_write_after_done_writing_is_refused(serve, via, shape, count):
    call = getattr((await serve()).stub(via), shape)()
    for note in numbered(count):
        await call.write(note)
    await call.done_writing()
    with pytest.raises(asyncio.InvalidStateError):
        await call.write(Note())
    assert await finish(call) == list(range(count))


@noisy_finaliser
@pytest.mark.parametrize("via", ["wrapper", "interceptors"])
@shapes
async def test_an_error_from_one_below_reaches_the_caller(collected, serve, via, shape):
    async def broken(self, continuation, details, request):
        await asyncio.sleep(0)
        raise KeyError("no token")

    server = await serve()
    with pytest.raises(KeyError, match="no token"):
        await finish(start(server.stub(via, inner=interceptors(broken)), shape))


@noisy_finaliser
async def test_a_mistyped_key_fails_the_call(collected, serve):
    server = await serve()
    with pytest.raises(ValueError, match="did you mean"):
        await server.stub("interceptors", methods={"/Notes/Get": None}).Get(Note())
    assert server.calls == 0


@vias
async def test_closing_another_channel_leaves_a_reader_alone(serve, via):
    server = await serve()
    call = server.stub(via).Chat()
    reader = asyncio.create_task(call.read())
    await asyncio.sleep(0)
    await server.channel("bare").close()
    await call.write(Note(number=1))
    assert await reader == Note(number=1)
    call.cancel()
