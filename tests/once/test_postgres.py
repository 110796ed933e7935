"""The manual's recipe, across processes that are killed."""

import asyncio
import sys
from contextlib import AsyncExitStack

import grpc
import pytest

from anew.grpc import CHANNEL_OPTIONS, wrap_channel
from tests.support.once import failure, key
from tests.support.postgres import postgres as postgres
from tests.support.process import running
from tests.support.proxy import Proxy
from tests.support.service import QUICK, free_address

asyncpg = pytest.importorskip("asyncpg")
pytestmark = pytest.mark.interop


async def test_a_record_in_the_same_transaction_gives_one_effect_and_a_success(postgres, monkeypatch):
    from tests.support import postgres_server

    monkeypatch.chdir(postgres_server.ROOT)
    async with AsyncExitStack() as stack:
        db = await asyncpg.connect(postgres.url)
        stack.push_async_callback(db.close)
        await db.execute(
            postgres_server.RECIPE["SCHEMA"] + "; CREATE TABLE charges (number serial, card bytea)"
        )
        ports = {dies: int(free_address().split(":")[1]) for dies in ("before", "after", "never")}
        command = sys.executable, "-m", postgres_server.__name__, postgres.url
        servers = await asyncio.gather(
            *(stack.enter_async_context(running(*command, str(port), dies)) for dies, port in ports.items())
        )
        proxy = await stack.enter_async_context(Proxy(*ports.values()))
        raw = grpc.aio.insecure_channel(f"127.0.0.1:{proxy.port}", options=CHANNEL_OPTIONS)
        charge = (await stack.enter_async_context(wrap_channel(raw, QUICK))).unary_unary(
            "/shop.Billing/Charge"
        )

        receipt = await charge(b"visa", metadata=key("a"))
        assert [server.wait(10) for server in servers[:2]] == [-9, -9]
        (other,) = set(await asyncio.gather(*(charge(b"amex", metadata=key("b")) for _ in range(20))))
        rows = await db.fetch("SELECT number, card FROM charges ORDER BY number")
        assert list(map(tuple, rows)) == [(int(receipt), b"visa"), (int(other), b"amex")]
        for metadata in key("a"), None:
            assert (await failure(charge(b"amex", metadata=metadata))).code().name == "INVALID_ARGUMENT"
