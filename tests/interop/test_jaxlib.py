"""jaxlib's real coordination service, with two tasks."""

import asyncio
import importlib.util
import sys

import grpc
import pytest

import anew
from anew.grpc import client_interceptors, wrap_channel
from tests.support.process import running
from tests.support.service import free_address, passthrough

pytestmark = [
    pytest.mark.interop,
    pytest.mark.skipif(not importlib.util.find_spec("jaxlib"), reason="needs jaxlib"),
]

SERVICE = """
import sys, time
from jaxlib import _jax
service = _jax.get_distributed_runtime_service(sys.argv[1], 2, heartbeat_timeout=1)
print(flush=True)
time.sleep(100)
"""

CLIENT = """
import sys, os, anew
from jaxlib import _jax
service = _jax.get_distributed_runtime_service(sys.argv[1], 1)
client = _jax.get_distributed_runtime_client(sys.argv[1], 0)
client.connect()
try:
    client.key_value_try_get("nope")
except Exception as error:
    print(anew.status_of(error).code.name, anew.is_coordination_error(error), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("via", ["decorator", "wrapper", "interceptors"])
async def test_the_verdict_on_a_dead_peer_is_tried_once(via):
    address, sent = free_address(), []
    interceptors = [*(client_interceptors() if via == "interceptors" else ()), *passthrough(sent)]
    async with (
        running(sys.executable, "-c", SERVICE, address),
        grpc.aio.insecure_channel(address, interceptors=interceptors) as raw,
    ):
        channel = wrap_channel(raw) if via == "wrapper" else raw

        def method(name):
            call = channel.unary_unary(f"/xla.coordination.CoordinationService/{name}")
            return anew.retrying()(call) if via == "decorator" else call

        register = method("RegisterTask")
        requests = [bytes.fromhex(f"19010000000000000028{task:02x}") for task in (0, 1)]
        replies = await asyncio.gather(*(register(request, timeout=20) for request in requests))
        sent.clear()
        # No task sends heartbeats, so the service soon declares them dead.
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await method("PollForError")(poll_request(replies[0]), timeout=20)
    assert caught.value.code() is grpc.StatusCode.UNAVAILABLE and anew.is_coordination_error(caught.value)
    assert len(sent) == 1


def poll_request(registered):
    """Task 0's request. Newer services want their incarnation back, in a header."""
    return b"\x0a\x09\x19" + registered[1:9]


async def test_the_real_clients_error_is_read():
    async with running(sys.executable, "-c", CLIENT, free_address(), announces=False) as process:
        assert (await asyncio.to_thread(process.stdout.readline)).split() == [b"NOT_FOUND", b"True"]
