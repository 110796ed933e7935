import asyncio
import shutil
from contextlib import aclosing

import grpc
import pytest

from anew.grpc import CHANNEL_OPTIONS, wrap_channel
from tests.support.manual import ROOT, code_blocks
from tests.support.process import running
from tests.support.service import eventually, free_address, generate

pytestmark = [pytest.mark.interop, pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not on PATH")]


@pytest.fixture(scope="module")
def api():
    example = {}
    exec(next(block for block in code_blocks(ROOT / "docs" / "recipes.md") if "def watch(" in block), example)
    return *generate("etcd"), example["watch"]


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def etcd(tmp_path, address):
    peer = f"http://{free_address()}"
    return lambda: running(
        "etcd",
        f"--data-dir={tmp_path / 'data'}",
        *(f"--{flag}-client-urls=http://{address}" for flag in ("listen", "advertise")),
        *(f"--{flag}-peer-urls={peer}" for flag in ("listen", "initial-advertise")),
        f"--initial-cluster=default={peer}",
        "--heartbeat-interval=20",
        "--election-timeout=200",
        announces=False,
    )


async def test_a_watch_from_now_catches_up_with_megabytes_that_it_missed(api, address, etcd):
    messages, services, watch = api
    created, caught_up = asyncio.Event(), asyncio.Event()

    class Stub:
        """Holds a reconnect back until the writes are done."""

        async def Watch(self, requests):
            if created.is_set():
                await caught_up.wait()
            async for response in services.WatchStub(channel).Watch(requests):
                yield response
                created.set()

    async with wrap_channel(grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)) as channel:
        kv, keys = services.KVStub(channel), [b"k/%d" % number for number in range(6)]
        async with aclosing(watch(Stub(), messages, b"k/", b"k0", 0)) as events:
            async with etcd():
                await kv.Put(messages.PutRequest(key=b"k/before"))
                first = asyncio.create_task(anext(events))
                await created.wait()
            async with etcd():
                for key in keys:
                    await kv.Put(messages.PutRequest(key=key, value=bytes(1_000_000)))
                caught_up.set()
                async with asyncio.timeout(30):
                    assert [(await first).kv.key, *[(await anext(events)).kv.key for _ in keys[1:]]] == keys


async def test_put_range_and_the_manuals_watch_ride_through_restarts(api, address, etcd):
    messages, services, watch = api
    async with wrap_channel(grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS)) as channel:
        kv, written, seen, resume = services.KVStub(channel), [], [], asyncio.Event()

        async def transaction(name):
            keys = [b"k/%s%d" % (name, index) for index in range(3)]
            await kv.Txn(messages.TxnRequest(success=[{"request_put": {"key": key}} for key in keys]))
            written.extend(keys)

        async def watcher():
            async for event in watch(services.WatchStub(channel), messages, b"k/", b"k0", 1):
                seen.append(event.kv.key)
                if event.kv.key == b"k/a0":  # etcd dies while we are in the middle of a revision.
                    await resume.wait()

        watching = asyncio.create_task(watcher())
        async with etcd():
            await transaction(b"a")
            await eventually(lambda: seen)
        for name in (b"b", b"c"):
            put = kv.Put(messages.PutRequest(key=b"other", value=name))
            read = kv.Range(messages.RangeRequest(key=b"k/", range_end=b"k0"))
            await asyncio.sleep(0.3)
            async with etcd():
                await put
                assert [item.key for item in (await read).kvs] == written
                await transaction(name)
                resume.set()
                await eventually(lambda: len(seen) >= len(written) or watching.done())
        watching.cancel()
        await asyncio.wait([watching])
    assert watching.cancelled() and seen == written and len(seen) == 9
