"""A channel's first contact with a once-only method."""

import asyncio

import grpc
import pytest

from anew import Budget, retrying
from anew.grpc import OutcomeUnknownError, wrap_channel
from anew.retry.gates.gate import Admission
from anew.testing import Fault
from tests.support.once import METHODS, failure, key
from tests.support.service import QUICK, Note, Stub, eventually, free_address, numbered

vias = pytest.mark.parametrize("via", ["wrapper", "interceptors", "wrapper over interceptors"])


class Door(grpc.aio.ServerInterceptor):
    """Each first contact takes a step: a code with which it fails, or an event for which it waits."""

    def __init__(self, *steps):
        self.steps = list(steps)

    async def intercept_service(self, continuation, details):
        step = self.steps.pop(0) if self.steps and details.method not in METHODS else None
        if isinstance(step, asyncio.Event):
            await step.wait()
        if not isinstance(step, str):
            return await continuation(details)

        async def fail(requests, context):
            await context.abort(grpc.StatusCode[step], step)

        return grpc.stream_unary_rpc_method_handler(fail)


@vias
async def test_it_is_shared_and_retried_like_a_read(own_shop, via):
    server = await own_shop.replica(outer=[Door("UNAVAILABLE", "CANCELLED")])
    stub, metadata = server.stub(via, once=METHODS), [("authorization", "dummy")]
    notes = await asyncio.gather(*(stub.Get(Note(), metadata=[*metadata, *key(str(n))]) for n in range(50)))
    assert len({note.number for note in notes}) == server.calls == 50 and len(server.contacts) == 3
    assert all("authorization" in seen and "idempotency-key" not in seen for seen in server.contacts)
    assert await stub.Put(numbered(2)) == Note(number=51) and len(server.contacts) == 4


@vias
async def test_a_call_that_ends_there_has_a_plain_error_and_its_function_may_run_again(own_shop, via):
    server = await own_shop.replica(outer=[Door(*["UNAVAILABLE"] * 3)])
    stub = server.stub(via, retrying(attempts=1), once=METHODS)
    assert not isinstance(await failure(stub.Get(Note())), OutcomeUnknownError)
    assert await QUICK.call(lambda: stub.Get(Note())) == Note(number=1)


@vias
@pytest.mark.parametrize("end", ["cancel", "timeout"])
async def test_the_end_of_the_call_that_sent_it_is_not_the_end_of_the_others(own_shop, via, end):
    server = await own_shop.replica(outer=[Door(never := asyncio.Event())])
    stub = server.stub(via, retrying(attempts=1), once=METHODS)
    first = stub.Get(Note(), timeout=0.3 if end == "timeout" else None)
    await eventually(lambda: server.contacts)
    second = stub.Get(Note())
    await asyncio.sleep(0.01)
    assert end == "timeout" or first.cancel()
    assert await second == Note(number=1)
    never.set()


async def test_one_that_hangs_is_replaced_by_a_call_that_loses_patience(own_shop):
    server = await own_shop.replica(outer=[Door(gate := asyncio.Event())])
    stub = server.stub(once=METHODS)
    first = stub.Get(Note())
    await eventually(lambda: server.contacts)
    assert not isinstance(await failure(stub.Get(Note(), timeout=0.05)), OutcomeUnknownError)
    assert await stub.Get(Note()) == Note(number=1)
    gate.set()
    assert await first == Note(number=2)


@vias
@pytest.mark.parametrize("code", ["UNIMPLEMENTED", "PERMISSION_DENIED", "UNKNOWN"])
async def test_a_server_that_does_not_know_of_it_names_its_store_to_the_call(own_shop, via, code, caplog):
    server = await own_shop.replica(outer=[Door(code)])
    stub = server.stub(via, retrying(attempts=1), once=METHODS)
    assert [(await stub.Get(Note())).number for _ in range(2)] == [1, 2]
    assert (server.calls, len(server.contacts)) == (3, 1) and not caplog.messages


@pytest.mark.parametrize("name", ["/test.Notes/Get", "/test.Notes/"])
@pytest.mark.parametrize("step", ["UNAVAILABLE", Fault("UNAVAILABLE", after=1)], ids=["before", "after"])
async def test_it_takes_no_step_of_a_script_of_faults(own_shop, name, step):
    server, events = await own_shop.replica(), []
    server.faults.script(name, [step])
    assert await server.stub(policy=QUICK.replace(hooks=events.append), once=METHODS).Get(Note()) == Note(
        number=1
    )
    assert [event.kind for event in events] == ["retry", "recovered"] and server.calls == 2


async def test_a_wait_for_the_connection_is_not_taken_for_the_length_of_an_attempt(monkeypatch):
    """A call that a gate makes sit out a turn does so for as long as its attempt took."""

    async def sit_out(self, run, retry):
        took.append(retry.took)
        return Admission.NO

    took = []
    monkeypatch.setattr(Budget, "admit", lambda *_: Admission.LATER)
    monkeypatch.setattr(Budget, "wait", sit_out)
    plain = grpc.aio.insecure_channel(free_address())
    async with wrap_channel(plain, retrying(wait=0.001), once=METHODS, reconnect_timeout=0.5) as channel:
        await failure(Stub(channel).Get(Note()))
    assert len(took) == 1 and took[0] < 0.5
