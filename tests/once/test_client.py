"""`once=` on the client, against real servers."""

import asyncio
import pickle

import grpc
import pytest

from anew import RetryableError, Status, StatusError, retrying
from anew.grpc import NotAppliedError, OutcomeUnknownError, server_interceptor, wrap_channel
from anew.testing import Fault
from tests.support.once import METHODS, failure, key
from tests.support.proxy import Proxy
from tests.support.service import QUICK, Note, Stub, eventually, numbered

vias = pytest.mark.parametrize("via", ["wrapper", "interceptors"])
EAGER = QUICK.replace(on=Exception)
GET = "/test.Notes/Get"


class Loser(grpc.aio.ServerInterceptor):
    """While `losing`, lets a handler run and then fails its RPC."""

    losing = 0

    async def intercept_service(self, continuation, details):
        handler = await continuation(details)
        shape = "stream_unary" if handler.request_streaming else "unary_unary"

        async def serve(request, context):
            response = await getattr(handler, shape)(request, context)
            if self.losing and details.method in METHODS:
                self.losing -= 1
                await context.abort(grpc.StatusCode.UNAVAILABLE, "lost")
            return response

        return handler._replace(**{shape: serve})


async def unknown(call):
    with pytest.raises(OutcomeUnknownError) as caught:
        await call
    return caught.value


@vias
async def test_lost_responses_are_replayed(shop, via):
    async def handler(request, context):
        await context.send_initial_metadata((("till", "3"),))
        return await shop.charge(request, context)

    loser = Loser()
    server = await shop.replica(handler, outer=[loser])
    stub = server.stub(via, once=METHODS)
    large = [Note(data=bytes(200_000))] * 3
    for number, call in enumerate([lambda: stub.Get(Note()), lambda: stub.Put(iter(large))] * 2, 1):
        loser.losing = 2
        assert await call() == Note(number=number)
    assert server.calls == 4 * 3 and len({seen["idempotency-key"] for seen in server.metadata}) == 4


@vias
async def test_first_contact_is_no_attempt(own_shop, via):
    events, server = [], await own_shop.replica()
    stub = server.stub(via, retrying(attempts=1, hooks=events.append), once=METHODS)
    assert len({note.number for note in await asyncio.gather(*(stub.Get(Note()) for _ in range(5)))}) == 5
    await stub.Get(Note())
    assert (server.calls, len(server.contacts)) == (6, 1) and not events


@vias
async def test_not_applied_is_retried_and_a_recorded_error_is_not(own_shop, via):
    errors = [NotAppliedError(), NotAppliedError(), StatusError(Status("FAILED_PRECONDITION", "declined"))]

    async def handler(request, context):
        raise errors.pop(0) if errors else NotAppliedError()

    server = await own_shop.replica(handler)
    stub = server.stub(via, EAGER, once=METHODS)
    error = await failure(stub.Get(Note()))
    assert (error.details(), server.calls) == ("declined", 3) and not isinstance(error, OutcomeUnknownError)
    error = await failure(stub.Get(Note()))
    assert error.code().name == "UNAVAILABLE" and not isinstance(error, OutcomeUnknownError)


@vias
async def test_no_layer_retries_an_unknown_outcome(own_shop, via):
    async def handler(request, context):
        await own_shop.charge(request, context)
        raise KeyError

    server = await own_shop.replica(handler)
    stub = server.stub(via, EAGER, once=METHODS)
    error = await unknown(EAGER.call(lambda: stub.Get(Note(), metadata=key("mine"))))
    assert (error.key, error.code().name, server.calls, own_shop.charges) == ("mine", "UNKNOWN", 1, 1)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.key, copy.code()) == (OutcomeUnknownError, "mine", error.code())


@vias
async def test_after_a_timeout_the_key_of_the_error_fetches_the_outcome(own_shop, via):
    stub = (await own_shop.replica()).stub(via, once=METHODS)
    await stub.Get(Note())
    own_shop.gate.clear()
    error = await unknown(stub.Get(Note(), timeout=0.1))
    own_shop.gate.set()
    assert error.code().name == "DEADLINE_EXCEEDED"
    assert await stub.Get(Note(), metadata=key(error.key)) == Note(number=2)


async def test_an_attempt_timeout_or_a_hedge_joins_the_running_handler(own_shop):
    server = await own_shop.replica()
    own_shop.gate.clear()
    hedged = server.stub(policy=QUICK.replace(hedge_after=0.001), once=METHODS).Get(Note())
    await eventually(lambda: own_shop.charges)
    impatient = server.stub(policy=QUICK.replace(attempt_timeout=0.1, attempts=50), once=METHODS).Get(Note())
    await eventually(lambda: any("anew-previous-attempts" in seen for seen in server.metadata))
    own_shop.gate.set()
    assert [(await call).number for call in (hedged, impatient)] == [1, 2]


@vias
@pytest.mark.parametrize("metadata", [None, key("mine")], ids=["random key", "own key"])
async def test_a_function_is_run_again_only_with_its_own_key(own_shop, via, metadata):
    stub, receipts = (await own_shop.replica()).stub(via, once=METHODS), []

    async def checkout():
        receipts.append((await stub.Get(Note(), metadata=metadata)).number)
        raise RetryableError

    with pytest.raises(RetryableError):
        await QUICK.call(checkout)
    assert receipts == [1] * (5 if metadata else 1)


@vias
@pytest.mark.parametrize("metadata", [None, key("mine")], ids=["random key", "own key"])
@pytest.mark.parametrize("interceptors", [[], [server_interceptor()]], ids=["plain", "anew"])
async def test_a_server_that_does_not_deduplicate_gets_the_call_once(serve, via, metadata, interceptors):
    server = await serve(*interceptors)
    stub = server.stub(via, once=METHODS)

    async def checkout():
        await stub.Get(Note(), metadata=metadata)
        raise RetryableError

    with pytest.raises(RetryableError):
        await QUICK.call(checkout)
    server.fail(Fault("UNAVAILABLE", after=1), "NOT_FOUND")
    await unknown(QUICK.call(checkout))
    assert not isinstance(await failure(stub.Get(Note())), OutcomeUnknownError) and server.calls == 3


async def test_a_new_store_is_adopted_only_by_keys_that_cannot_have_run(own_shop):
    old, new = [int((await own_shop.replica()).address.split(":")[1]) for _ in range(2)]
    async with Proxy(old) as proxy:
        async with wrap_channel(
            grpc.aio.insecure_channel(f"127.0.0.1:{proxy.port}"), QUICK, once=METHODS
        ) as channel:
            stub = Stub(channel)
            await stub.Get(Note(), metadata=key("finished"))
            await stub.Put(numbered(1))
            own_shop.gate.clear()
            running = stub.Get(Note())
            cancelled = stub.Get(Note(), metadata=key("cancelled"))
            await eventually(lambda: own_shop.charges == 4)
            cancelled.cancel()
            proxy.targets = [new]
            proxy.cut()
            await unknown(running)
            own_shop.gate.set()
            for name in "finished", "cancelled":
                await unknown(stub.Get(Note(), metadata=key(name)))
            assert await stub.Put(numbered(1)) == Note(number=5)


async def test_a_handler_that_has_paid_cannot_free_its_key(own_shop, serve):
    bank = await serve()

    async def handler(request, context):
        await bank.stub(methods={GET: None}).Get(request)
        raise NotAppliedError

    stub = (await own_shop.replica(handler)).stub(once=METHODS)
    for _ in range(2):
        error = await failure(stub.Get(Note(), metadata=key("a")))
        assert error.trailing_metadata()["anew-sent-once"] == "1" and bank.calls == 1
