"""A method mapped to None is sent once, whatever is around it."""

import asyncio
import itertools
from contextlib import suppress

import grpc
import pytest
from grpc import StatusCode
from grpc.aio import AioRpcError

from anew import RetryableError, retrying
from anew.grpc import MemoryStore, Once, server_interceptor, wrap_channel
from tests.support.flaky import note
from tests.support.rpcs import DOWN, Hanging, failure, shapes, vias
from tests.support.service import Note, Stub, eventually, finish, free_address, start

ONCE = {"/test.Notes/": None}
EAGER = retrying(on=Exception, wait=0)
both = pytest.mark.parametrize("via", ["wrapper", "interceptors"])


async def fails_later(stub):
    await stub.Get(Note())
    raise RetryableError


async def in_a_child_task(stub):
    await asyncio.create_task(finish(start(stub, "Put")))
    raise RetryableError


async def reads_the_code(stub):
    await stub.Get(Note()).code()
    raise RetryableError


async def under_another_layer(stub):
    await EAGER.call(stub.Get, Note())
    raise RetryableError


@both
@pytest.mark.parametrize("function", [fails_later, in_a_child_task, reads_the_code, under_another_layer])
@pytest.mark.parametrize("fault", [None, DOWN])
async def test_the_function_around_it_is_not_run_again(serve, via, function, fault):
    server = await serve()
    server.fail(*filter(None, [fault]))
    with pytest.raises((RetryableError, AioRpcError)) as caught:
        await EAGER.call(function, server.stub(via, methods=ONCE))
    assert server.calls == 1 and "mapped to None" in note(caught.value)


@vias
@shapes
@pytest.mark.parametrize("key", ["/test.Notes/", "TEST.notes/"])
async def test_its_error_is_not_retried_in_any_form(serve, via, shape, key):
    server = await serve()
    server.faults.script("/test.Notes/", itertools.repeat(DOWN))
    stub = server.stub(via, methods={key: None})

    @retrying(on=Exception)
    async def translating():
        try:
            await finish(start(stub, shape))
        except AioRpcError as error:
            raise RetryableError from error

    async with retrying():
        with pytest.raises(RetryableError) as caught:
            await retrying().call(translating)
    assert server.calls == 1 and "mapped to None" in note(caught.value)


async def in_a_task_group(stub, sent):
    async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as group:
        group.create_task(finish(start(stub, "Get")))
        await sent()
        limit.reschedule(0)


async def shielded(stub, sent):
    task = asyncio.create_task(finish(start(stub, "Get")))
    await sent()
    try:
        await asyncio.wait_for(asyncio.shield(task), 0.001)
    finally:
        asyncio.get_running_loop().call_later(0.05, task.cancel)


async def under_a_policys_timeout(stub, sent):
    call = stub.Get(Note())
    await sent()
    async with retrying(timeout=0.001):
        await call


@both
@pytest.mark.parametrize("function", [in_a_task_group, shielded, under_a_policys_timeout])
async def test_a_timeout_around_it_is_not_retried(serve, via, function):
    server = await serve(Get=Hanging().handle)
    with pytest.raises(TimeoutError) as caught:
        await EAGER.call(function, server.stub(via, methods=ONCE), lambda: eventually(lambda: server.calls))
    assert server.calls == 1 and "mapped to None" in note(caught.value)


@both
@pytest.mark.parametrize("options", [{"attempt_timeout": 0.2}, {"hedge_after": 0.01, "timeout": 0.2}])
async def test_a_slow_one_is_not_sent_again(serve, via, options):
    server = await serve(Get=Hanging().handle)
    with pytest.raises(TimeoutError):
        await retrying(**options).call(server.stub(via, methods=ONCE).Get, Note())
    await eventually(lambda: server.calls)
    assert server.calls == 1


@both
async def test_of_hedges_that_reach_it_together_one_sends_it(serve, via):
    server, started, go = await serve(), [], asyncio.Event()
    stub = server.stub(via, methods=ONCE)

    @retrying(hedge_after=0.001, attempts=3, budget=None)
    async def charge():
        started.append(1)
        if len(started) == 3:
            go.set()
        await go.wait()
        return await stub.Get(Note(number=7))

    assert await charge() == Note(number=7) and server.calls == 1


@both
async def test_a_neighbour_and_a_fallback_keep_their_retries(serve, via):
    server = await serve()
    stub = server.stub(via, methods={"/test.Notes/Get": None})
    tries = []

    @EAGER
    async def neighbour():
        tries.append(1)
        await eventually(lambda: server.calls)
        if len(tries) < 3:
            raise RetryableError

    await asyncio.gather(neighbour(), EAGER.call(stub.Get, Note()))
    server.fail(DOWN, DOWN)
    try:
        await stub.Get(Note())
    except AioRpcError:
        await EAGER.call(server.stub("bare").Get, Note())
    assert (len(tries), server.calls) == (3, 4)


@both
async def test_idempotent_lifts_the_rule_for_its_own_layer(serve, via):
    server = await serve()
    supervisor = EAGER.replace(idempotent=True, attempts=3)
    with pytest.raises(RetryableError):
        await EAGER.call(supervisor.call, fails_later, server.stub(via, methods=ONCE))
    assert server.calls == 3


@vias
@shapes
async def test_an_rpc_that_found_no_connection_does_not_count(serve, via, shape):
    server = await serve()
    live, server.address = server.stub(via, methods=ONCE), free_address()
    options = {} if via == "interceptors" else {"reconnect_timeout": 0.01}
    stubs = [live, server.stub(via, methods=ONCE, **options)]
    assert await EAGER.call(lambda: finish(start(stubs.pop(), shape))) == [0, 1, 2] and server.calls == 1


async def test_nor_does_one_that_is_cut_off_while_it_waits_for_the_connection(serve):
    server = await serve()
    live, server.address = server.stub(methods=ONCE), free_address()
    stubs = [live, server.stub(methods=ONCE)]

    async def charge():
        async with asyncio.timeout(None if stubs == [live] else 0.01):
            return await stubs.pop().Get(Note())

    assert await EAGER.call(charge) == Note() and server.calls == 1


@both
async def test_a_relay_that_forwards_the_words_for_no_connection_has_been_sent_it(serve, via):
    async def relay(request, context):
        async with grpc.aio.insecure_channel(free_address()) as dead:
            call = Stub(dead).Get(request)
            await context.abort(await call.code(), await call.details())

    server = await serve(Get=relay)
    error = await failure(EAGER.call(server.stub(via, methods=ONCE).Get, Note()))
    assert "failed to connect" in error.details() and server.calls == 1


@vias
@shapes
@pytest.mark.parametrize("code", [StatusCode.OK, StatusCode.UNAVAILABLE])
async def test_a_server_can_say_that_its_handler_sent_one(serve, via, shape, code):
    async def handler(request, context):
        context.set_trailing_metadata((("anew-sent-once", "1"),))
        context.set_code(code)
        return Note()

    server = await serve(**{shape: handler})
    stub = server.stub(via)

    @EAGER
    async def order():
        with suppress(AioRpcError):
            await start(stub, shape).code()
        raise RetryableError

    with pytest.raises(RetryableError) as caught:
        await order()
    assert server.calls == 1 and "mapped to None" in note(caught.value)


@pytest.mark.parametrize("argument", [lambda key: {"methods": {key: None}}, lambda key: {"once": key}])
@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("/test.Notes/Gte", "/test.Notes/Get"),
        ("/TEST.notes/put_", "/test.Notes/Put"),
        ("/Notes/Get", "/test.Notes/Get"),
        ("notes/", "/test.Notes/"),
        ("/test.Ntoes/Get", "/test.Notes/Get"),
        ("/test.Note/", "/test.Notes/"),
    ],
)
async def test_a_mistyped_key_is_refused_before_anything_is_sent(serve, argument, key, meant):
    server = await serve()
    with pytest.raises(ValueError, match=f'did you mean "{meant}"'):
        await server.stub(**argument(key)).Get(Note())
    assert server.calls == 0


@pytest.mark.parametrize(
    "key", ["/test2.Notes/Get", "/test.Votes/Cast", "/test.Billing/Get", "/other.test.Notes/"]
)
async def test_a_key_for_another_service_is_left_alone(serve, key):
    assert await (await serve()).stub(methods={key: None}).Get(Note()) == Note()


async def test_a_key_is_checked_when_its_descriptors_load_after_the_channel():
    from google.protobuf import descriptor_pb2, descriptor_pool

    async with wrap_channel(
        grpc.aio.insecure_channel(free_address()), methods={"late.Pay/Chrage": None}
    ) as channel:
        method = {"name": "Charge", "input_type": ".late.Sum", "output_type": ".late.Sum"}
        file = descriptor_pb2.FileDescriptorProto(
            name="late.proto",
            package="late",
            message_type=[{"name": "Sum"}],
            service=[{"name": "Pay", "method": [method]}],
        )
        descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
        with pytest.raises(ValueError, match=r'did you mean "/late\.Pay/Charge"'):
            channel.unary_unary("/late.Pay/Charge")


async def test_once_is_refused_where_it_cannot_hold(serve):
    server = await serve()
    with pytest.raises(ValueError, match="streams its responses"):
        server.stub(once=["/test.Notes/List"])
    with pytest.raises(ValueError, match="mapped to None"):
        server.stub(once=["/test.Notes/Get"], methods={"/test.notes/get": None})
    server.fail(DOWN)
    assert await finish(start(server.stub(once="/test.Notes/"), "List")) == [0, 1, 2]


@vias
async def test_a_second_layer_on_one_channel_is_refused(serve, via):
    with pytest.raises(ValueError, match="wrap the plain channel once"):
        wrap_channel((await serve()).channel(via, methods=ONCE))


@both
async def test_a_callers_own_key_counts_once_the_server_has_stopped_de_duplicating(serve, via):
    class Rollback(grpc.aio.ServerInterceptor):
        inner = server_interceptor(once=Once("/test.Notes/Get", caller=None, store=MemoryStore()))

        async def intercept_service(self, continuation, details):
            return await (
                self.inner.intercept_service(continuation, details) if self.inner else continuation(details)
            )

    rollback = Rollback()
    server = await serve(rollback)
    stub = server.stub(via, once="/test.Notes/Get")
    await stub.Get(Note())
    rollback.inner, before = None, server.calls

    @EAGER
    async def order():
        await stub.Get(Note(), metadata=[("idempotency-key", "order-17")])
        raise RetryableError

    with pytest.raises(RetryableError):
        await order()
    assert server.calls == before + 1
