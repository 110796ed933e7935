"""Deploys behind a real nginx, which adds headers of its own and answers with pages."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest

from anew import retrying
from anew.grpc import MemoryStore, Once, server_interceptor, wrap_channel
from tests.support.nginx import Nginx
from tests.support.once import METHODS
from tests.support.service import (
    OWN_CONNECTION,
    SHAPES,
    Note,
    Notes,
    Stub,
    eventually,
    finish,
    free_address,
    services,
    start,
)

pytestmark = pytest.mark.interop
PATIENT = retrying(attempts=200, wait=0.01, budget=None)


@asynccontextmanager
async def serving(address, servicer, store, methods):
    once = Once(methods, caller=None, store=store)
    server = grpc.aio.server(interceptors=[server_interceptor(once=once)])
    services.add_NotesServicer_to_server(servicer, server)
    server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        await server.stop(10)
        await once.drain()


async def deploy_under(work, servicer, methods):
    """Sixteen callers repeat `work(address, number)` through five graceful restarts."""
    address, store, done = free_address(), MemoryStore(), []

    async def call(number):
        while going:
            done.append(await work(nginx.address, number))

    with Nginx(address) as nginx:
        async with AsyncExitStack() as last, asyncio.TaskGroup() as callers:
            going = True
            for number in range(16):
                callers.create_task(call(number))
            for _ in range(5):
                async with serving(address, servicer, store, methods):
                    await eventually(lambda goal=len(done) + 40: len(done) > goal)
                await asyncio.sleep(0.02)
            await last.enter_async_context(serving(address, servicer, store, methods))
            going = False
    return done


def connect(address, **options):
    return wrap_channel(grpc.aio.insecure_channel(address, OWN_CONNECTION), PATIENT, **options)


@pytest.mark.parametrize("once", [[], METHODS], ids=["ordinary", "once-only"])
async def test_a_graceful_deploy_fails_no_call_of_any_shape(once):
    async with AsyncExitStack() as stack:
        stubs = {}

        async def work(address, number):
            if address not in stubs:
                stubs[address] = Stub(await stack.enter_async_context(connect(address, once=once)))
            return await finish(start(stubs[address], SHAPES[number % 4]))

        assert all(result == [0, 1, 2] for result in await deploy_under(work, Notes(), once))


async def test_clients_that_make_one_call_each_have_no_unknown():
    charges, numbers = Counter(), iter(range(10**6))

    class Billing(Notes):
        async def Get(self, request, context):
            charges[request.number] += 1
            return request

    async def work(address, _):
        async with connect(address, once=METHODS) as channel:
            return (await Stub(channel).Get(Note(number=next(numbers)))).number

    assert Counter(await deploy_under(work, Billing(), METHODS)) == charges
