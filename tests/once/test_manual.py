"""The manual's once-only examples, as they are printed."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import grpc
import httpx
import pytest

from anew.grpc import CHANNEL_OPTIONS, MemoryStore, Once, server_interceptor, wrap_channel
from anew.http import OutcomeUnknownError, wrap_client
from tests.support.asgi import uvicorn
from tests.support.manual import definitions
from tests.support.once import execute, failure, key
from tests.support.peers import peer
from tests.support.proxy import Proxy
from tests.support.service import QUICK

pytestmark = pytest.mark.interop


@pytest.fixture
async def stack(engines):
    async with AsyncExitStack() as stack:
        yield stack


async def rpc_through_a_proxy(stack, once, method, handler):
    server = grpc.aio.server(interceptors=[server_interceptor(once=once)])
    handlers = {method: grpc.unary_unary_rpc_method_handler(handler)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Billing", handlers)])
    proxy = await stack.enter_async_context(Proxy(server.add_insecure_port("127.0.0.1:0")))
    await server.start()
    stack.push_async_callback(once.drain)
    stack.push_async_callback(server.stop, None)
    plain = grpc.aio.insecure_channel(f"127.0.0.1:{proxy.port}", options=CHANNEL_OPTIONS)
    channel = await stack.enter_async_context(wrap_channel(plain, QUICK, once="/shop.Billing/"))
    return proxy, channel.unary_unary(f"/shop.Billing/{method}")


async def client_through_a_proxy(stack, app):
    proxy = await stack.enter_async_context(Proxy(await stack.enter_async_context(uvicorn(app))))
    plain = httpx.AsyncClient(base_url=f"http://127.0.0.1:{proxy.port}", verify=False)
    return proxy, await stack.enter_async_context(wrap_client(plain, QUICK, once="/payments"))


async def test_one_click_charges_once_though_both_hops_lose_replies(stack):
    async def charge(request, context):
        charges.append(request)
        if request == b"1":
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "")
        if request == b"2":
            raise KeyError
        return b"receipt %d" % len(charges)

    def current_user(user: str):
        return user

    peer("fastapi")
    charges, once = [], Once("/shop.Billing/", caller=None, store=MemoryStore())
    back, stub = await rpc_through_a_proxy(stack, once, "Charge", charge)
    app = definitions("recipes.md")["shop_front"](MemoryStore(), stub, current_user)
    front, client = await client_through_a_proxy(stack, app)

    def click(cents, user="ann"):
        return client.post("/payments", params=dict(cents=cents, user=user), headers=key(f"click {cents}"))

    back.lose_reply_to(b"170017")
    front.lose_reply_to(b"POST /payments")
    assert [response.text for response in await asyncio.gather(click(170017), click(170017))] == [
        "receipt 1"
    ] * 2
    assert (await click(170017, "bob")).text == "receipt 2" and back.marker is front.marker is None
    assert (await click(1)).status_code == 402
    with pytest.raises(OutcomeUnknownError):
        await click(2)
    assert charges == [b"170017", b"170017", b"1", b"2"]


async def test_the_http_example_replays(stack):
    async def take_payment(user, order):
        orders.append(order)
        return len(orders)

    peer("fastapi")
    orders = []
    app = definitions("once.md")["payments_app"](MemoryStore(), lambda: SimpleNamespace(id=7), take_payment)
    proxy, client = await client_through_a_proxy(stack, app)
    proxy.lose_reply_to(b"POST /payments")
    assert (await client.post("/payments", json={"cents": 5})).json() == 1 and orders == [{"cents": 5}]


async def test_the_transaction_example_deposits_once(stack, engines, tmp_path):
    await execute(
        engine := engines.make(f"sqlite+aiosqlite:///{tmp_path}/db"), "CREATE TABLE deposits (cents)"
    )
    once, deposit = definitions("once.md")["billing"](engine)
    proxy, stub = await rpc_through_a_proxy(stack, once, "Deposit", deposit)
    proxy.lose_reply_to(b"170017")
    assert await stub(b"170017") == b"done" and await execute(engine, "SELECT * FROM deposits") == [(170017,)]


async def test_the_example_of_resolving_frees_a_key_that_had_no_effect(stack):
    async def charge(request, context):
        return receipts.pop()

    receipts, once = [], Once("/shop.Billing/", caller=lambda context: "ann", store=MemoryStore())
    _, stub = await rpc_through_a_proxy(stack, once, "Charge", charge)
    error = await failure(stub(b""))
    receipts.append(b"paid")
    await definitions("once.md")["resolve"](once, "ann", error.key, lambda key: asyncio.sleep(0, False))
    assert await stub(b"", metadata=key(error.key)) == b"paid"
