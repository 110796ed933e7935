"""A call that has ended keeps nothing alive, and does not need the cycle collector for that."""

import asyncio
import gc
from contextlib import suppress

import pytest
from grpc.aio import AioRpcError

from anew import retrying
from anew.grpc.client.logical import LogicalCall
from anew.grpc.client.rpc import Rpc
from anew.grpc.client.sender import Sender
from anew.retry.run import Run
from anew.testing import Fault
from tests.rpc.test_retries import DOWN, vias
from tests.support.service import SHAPES, eventually, finish, frees_ended_calls, start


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
