import asyncio
import itertools

import grpc
import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError

from anew import Breaker, BreakerOpenError, retrying
from anew.grpc import server_interceptor, wrap_channel
from anew.testing import Fault, instant
from tests.support.flaky import GIVE_UP, RECOVERY, note, summary
from tests.support.rpcs import DOWN, Hanging, all_shapes, drain, failure, shapes, vias
from tests.support.service import (
    QUICK,
    Note,
    Stub,
    eventually,
    finish,
    passthrough,
    resetting_server,
    start,
)


async def test_a_decorated_stub_method_on_a_plain_channel(serve):
    server = await serve()
    stub = server.stub("bare")
    server.fail(DOWN, DOWN)
    assert await retrying()(stub.Get)(Note(number=1)) == Note(number=1) and server.calls == 3
    server.fail(DOWN)
    assert [note.number async for note in QUICK(stub.List)(Note(number=2))] == [0, 1]


@vias
@shapes
async def test_every_shape_recovers_and_reports_its_final_attempt(serve, via, shape):
    server, events, ended = await serve(), [], []
    stub = server.stub(via, retrying(wait=0.001, attempts=3, hooks=events.append))
    server.fail(DOWN, Fault("FAILED_PRECONDITION"))
    call = start(stub, shape, metadata=[("key", "value")])
    call.add_done_callback(ended.append)
    assert await finish(call) == [0, 1, 2] and await call.code() is StatusCode.OK and ended == [call]
    assert [(m.get("anew-previous-attempts"), m["key"]) for m in server.metadata] == [
        (n, "value") for n in (None, "1", "2")
    ]

    server.fail(DOWN, DOWN, Fault(DOWN, "third"))
    call = start(stub, shape)
    assert await call.details() == "third"
    assert "after 3 attempts" in note(await failure(call))
    assert summary(events) == RECOVERY + GIVE_UP and events[0].operation == f"/test.Notes/{shape}"


@vias
@shapes
async def test_other_codes_and_refusals_are_not_retried(serve, via, shape):
    server = await serve()
    server.fail("NOT_FOUND", Fault(DOWN, pushback=-1))
    stub = server.stub(via)
    assert (await failure(start(stub, shape))).code() is StatusCode.NOT_FOUND
    assert "asked not to be retried" in note(await failure(start(stub, shape))) and server.calls == 2


@vias
@shapes
async def test_headers_commit_the_call(serve, via, shape):
    async def handler(request, context):
        await drain(request)
        await context.send_initial_metadata((("session", "1"),))
        await asyncio.sleep(0.05)
        await context.abort(StatusCode.UNAVAILABLE, "")

    server = await serve(**all_shapes(handler))
    assert (
        await failure(start(server.stub(via), shape))
    ).code() is StatusCode.UNAVAILABLE and server.calls == 1


@vias
@pytest.mark.parametrize("shape", ["List", "Chat"])
async def test_a_response_commits_the_call_even_if_it_is_read_late(serve, via, shape):
    server, seen = await serve(), []
    server.fail(Fault(DOWN, after=2))
    call = start(server.stub(via), shape)
    await asyncio.sleep(0.05)
    with pytest.raises(AioRpcError) as caught:
        async for message in call:
            seen.append(message.number)
    assert (seen, server.calls, caught.value.code()) == ([0, 1], 1, StatusCode.UNAVAILABLE)


@vias
@shapes
async def test_one_timeout_covers_all_attempts(serve, via, shape):
    left = []

    async def handler(request, context):
        left.append(context.time_remaining())
        await asyncio.sleep(0.1 if len(left) == 1 else 60)
        await context.abort(StatusCode.UNAVAILABLE, "")

    call = start((await serve(**all_shapes(handler))).stub(via), shape, timeout=0.4)
    assert (await failure(call)).code() is StatusCode.DEADLINE_EXCEEDED and left[1] < 0.32


@vias
@shapes
async def test_whose_deadline_it_is_decides_the_error(serve, via, shape):
    server = await serve(**all_shapes(Hanging().handle))
    error = await failure(start(server.stub(via, retrying(timeout=0.03)), shape))
    assert error.code() is StatusCode.DEADLINE_EXCEEDED
    stub = server.stub(via)
    for _ in range(5):
        with pytest.raises(TimeoutError):
            await retrying(timeout=0.01).call(lambda: finish(start(stub, shape)))


@vias
@shapes
async def test_attempt_timeout_cuts_a_slow_attempt(serve, via, shape):
    server = await serve()
    server.fail(Fault(delay=60))
    stub = server.stub(via, retrying(attempt_timeout=0.2, wait=0))
    assert await finish(start(stub, shape)) == [0, 1, 2] and server.calls == 2


async def test_a_stream_outlives_attempt_timeout(serve):
    async def slow(request, context):
        yield Note(number=int(context.time_remaining() is None))
        await asyncio.sleep(0.3)
        yield Note(number=2)

    policy = retrying(attempt_timeout=0.2)
    stub = (await serve(List=slow)).stub("wrapper", policy)
    assert [note.number async for note in policy.stream(lambda last: stub.List(Note()))] == [1, 2]


@vias
@pytest.mark.parametrize("how", ["attempt_timeout", "timeout", "block"])
@pytest.mark.parametrize("shape", ["List", "Put", "Chat"])
async def test_a_stream_outlives_the_block_that_opened_it(serve, via, how, shape):
    left = []

    async def handler(request, context):
        left.append(context.time_remaining())
        return Note()

    stub = (await serve(**all_shapes(handler))).stub(via)

    async def opening():
        call = start(stub, shape)
        await eventually(lambda: left)
        return call

    if how == "block":
        async with retrying(timeout=30):
            call = await opening()
    else:
        call = await retrying(**{how: 30}).call(opening)
    await call.code()
    assert left == [None]


@vias
@shapes
async def test_a_servers_deadline_travels_down(serve, via, shape):
    left = []

    async def handler(request, context):
        left.append(context.time_remaining())
        return Note()

    async def relay(request, context):
        await start(downstream, shape).code()
        return request

    downstream = (await serve(**all_shapes(handler))).stub(via)
    await (await serve(server_interceptor(), Get=relay)).stub("bare").Get(Note(), timeout=30)
    assert left == [pytest.approx(30, abs=10)]


@vias
@shapes
async def test_a_reset_stream_is_unavailable_and_a_handlers_cancelled_is_itself(serve, via, shape):
    server = await serve()
    server.fail("CANCELLED")
    assert (await failure(start(server.stub(via), shape))).code() is StatusCode.CANCELLED
    async with resetting_server() as server.address:
        call = start(server.stub(via), shape)
        error = await failure(call)
    assert error.code() is StatusCode.UNAVAILABLE and "after 5 attempts" in note(error)
    assert not call.cancelled() and server.calls == 1


@vias
async def test_pushback_sets_the_wait(serve, via):
    server, events = await serve(), []
    server.fail(Fault(DOWN, pushback=0.05))
    await server.stub(via, retrying(wait=0, hooks=events.append)).Get(Note())
    assert 0.05 <= events[0].wait < 0.1 and events[0].reason == "hint"


@pytest.mark.parametrize("value", ["soon", "9" * 30, "-5", ""])
async def test_hostile_pushback_ends_the_call_with_its_own_error(serve, value):
    async def handler(request, context):
        await context.abort(StatusCode.UNAVAILABLE, "mine", (("grpc-retry-pushback-ms", value),))

    server = await serve(Get=handler)
    assert (await failure(server.stub().Get(Note()))).details() == "mine" and server.calls == 1


@vias
@shapes
@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_a_call_that_waits_to_retry_can_be_ended(serve, via, shape, how):
    server, events = await serve(), []
    server.fail(DOWN)
    channel = server.channel(via, retrying(wait=0.2, hooks=events.append))
    call = start(Stub(channel), shape)
    await eventually(lambda: events)
    call.cancel() if how == "cancel" else await channel.close()
    with pytest.raises(asyncio.CancelledError):
        await finish(call)
    await asyncio.sleep(0.26)  # Past the wait.
    assert server.calls == 1


@shapes
async def test_bad_metadata_does_not_hang_code(serve, shape):
    call = start((await serve()).stub(), shape, metadata=[("key-bin", 1)])
    assert await asyncio.wait_for(call.code(), 5) is not StatusCode.OK
    with pytest.raises((TypeError, ValueError)):
        await finish(call)


async def test_a_request_that_cannot_be_serialized_is_not_sent(serve):
    server = await serve()
    with pytest.raises((TypeError, AttributeError)):
        await server.stub().Get("text")
    with pytest.raises(TypeError, match="takes bytes"):
        await server.channel().unary_unary("/test.Notes/Get")("text")
    assert server.calls == 0


@pytest.mark.parametrize("via", ["wrapper", "interceptors"])
async def test_inner_interceptors_see_messages_and_may_await_the_call(serve, via):
    class Awaiting(grpc.aio.UnaryUnaryClientInterceptor):
        async def intercept_unary_unary(self, continuation, details, request):
            return await (await continuation(details, request))

    server, seen = await serve(), []
    server.fail(DOWN)
    assert await server.stub(via, inner=[*passthrough(seen), Awaiting()]).Get(Note(number=1)) == Note(
        number=1
    )
    assert seen == [Note(number=1)] * 2


async def test_a_stream_left_with_break_is_cancelled(serve):
    hanging = Hanging()

    async def endless(request, context):
        yield Note()
        await hanging.handle(request, context)

    server = await serve(List=endless)
    async for _ in server.stub().List(Note()):
        await eventually(lambda: hanging.entered)
        break
    await eventually(lambda: hanging.left == 1)
    stream = QUICK(server.stub("bare").List)(Note())
    await anext(stream)
    await eventually(lambda: hanging.entered == 2)
    await stream.aclose()
    await eventually(lambda: hanging.left == 2)


@vias
async def test_a_methods_entry_beats_a_block_which_beats_the_channel(serve, via):
    server = await serve()
    server.faults.script("/test.Notes/", itertools.repeat(DOWN))
    two, three, four = (retrying(attempts=n, wait=0) for n in (2, 3, 4))
    own = server.stub(via, two, methods={"test.Notes/Get": three, "/test.Notes/": retrying(attempts=1)})
    plain = server.stub(via, two)

    async def attempts(stub, shape):
        before = server.calls
        await failure(start(stub, shape))
        return server.calls - before

    assert await attempts(plain, "Get") == 2
    async with four:
        assert [await attempts(own, "Get"), await attempts(own, "List"), await attempts(plain, "Get")] == [
            3,
            1,
            4,
        ]


@vias
async def test_decorators_and_channels_add(serve, via):
    server = await serve()
    server.faults.script("/test.Notes/", itertools.repeat(DOWN))
    stub = server.stub(via, None)
    with instant(), pytest.raises(AioRpcError):
        await retrying().call(lambda: retrying().call(stub.Get, Note()))
    assert server.calls == 29


async def test_each_method_of_each_channel_has_its_own_budget(serve):
    server, policy = await serve(), retrying(wait=0)
    spent = server.stub("wrapper", policy)

    async def burst(stub, shape):
        server.faults.script("/test.Notes/", itertools.repeat(DOWN))
        before = server.calls
        await asyncio.gather(*(failure(start(stub, shape)) for _ in range(20)))
        return server.calls - before

    assert await burst(spent, "Get") == 100 and await burst(spent, "Get") < 100
    assert await burst(spent, "List") == await burst(server.stub("wrapper", policy), "Get") == 100


@vias
async def test_a_hedged_rpc_takes_the_first_answer_and_cancels_the_other(serve, via):
    hanging = Hanging()

    async def first_hangs(request, context):
        if not hanging.entered:
            await hanging.handle(request, context)
        context.set_trailing_metadata((("winner", "yes"),))
        return request

    stub = (await serve(Get=first_hangs)).stub(via, retrying(hedge_after=0.05))
    call = stub.Get(Note(number=1))
    assert await call == Note(number=1) and (await call.trailing_metadata())["winner"] == "yes"
    await eventually(lambda: hanging.left)
    with pytest.raises(ValueError, match=r"streaming method /test\.Notes/List"):
        await finish(stub.List(Note()))


@vias
@shapes
async def test_an_open_breaker_fails_as_an_rpc_error(serve, via, shape):
    server = await serve()
    server.fail(DOWN, DOWN)
    stub = server.stub(via, retrying(wait=0, breaker=Breaker(failures=2)))
    assert not isinstance(await failure(start(stub, shape)), BreakerOpenError)
    error = await failure(start(stub, shape))
    assert (
        isinstance(error, BreakerOpenError) and error.code() is StatusCode.UNAVAILABLE and server.calls == 2
    )


@pytest.mark.parametrize("via", ["wrapper", "interceptors"])
@shapes
async def test_a_hook_refreshes_the_token_of_call_credentials(serve, via, shape):
    server, token = await serve(), "stale"

    async def refresh(event):
        nonlocal token
        await asyncio.sleep(0.02)
        token = "fresh"

    server.fail("UNAUTHENTICATED")
    credentials = grpc.metadata_call_credentials(lambda _, give: give([("token", token)], None))
    stub = server.stub(via, retrying(on="UNAUTHENTICATED", wait=0, hooks=refresh), secure=True)
    await finish(start(stub, shape, credentials=credentials))
    assert [metadata["token"] for metadata in server.metadata] == ["stale", "fresh"]


async def test_bad_arguments_are_refused():
    with grpc.insecure_channel("127.0.0.1:1") as sync, pytest.raises(TypeError, match="async channel"):
        wrap_channel(sync)
    async with grpc.aio.insecure_channel("127.0.0.1:1") as channel:
        for key in ("Get", "test.Notes.Get", "/test.Notes", "/a/b/c", "/test.Notes/*", "", 1):
            with pytest.raises(ValueError, match=r"/package\.Service/Method"):
                wrap_channel(channel, methods={key: None})
        for name, value in [
            ("policy", retrying),
            ("methods", {"a/b": 3}),
            ("buffer_limit", -1),
            ("once", 3),
            ("reconnect_timeout", -1),
        ]:
            with pytest.raises((TypeError, ValueError), match=name):
                wrap_channel(channel, **{name: value})
        with pytest.raises(ValueError, match="until"):
            wrap_channel(channel, methods={"a/b": retrying(until=bool)})


async def test_an_rpc_in_the_clean_up_of_a_timed_out_attempt_goes_out(serve):
    stub, unlocked = (await serve(Put=Hanging().handle)).stub(), []

    @retrying(attempt_timeout=0.02, wait=0)
    async def locked():
        try:
            await start(stub, "Put")
        finally:
            unlocked.append(await stub.Get(Note(), timeout=5))

    with pytest.raises(TimeoutError):
        await locked()
    assert len(unlocked) == 5
