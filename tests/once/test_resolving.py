"""`state()` and `release()`, how long keys are kept, and what `Once` asks of a store."""

import asyncio
import threading
import time

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from anew.grpc import MemoryStore, Once, OutcomeUnknownError, SqlStore, server_interceptor
from anew.once import keeper
from tests.support.once import INVALID, METHODS, TRY_LATER, UNKNOWN, failure, key, redis_store, refused
from tests.support.proxy import Proxy
from tests.support.service import Note, eventually

GET = "/test.Notes/Get"


async def test_only_an_unknown_key_is_released_and_its_next_attempt_runs(shop):
    async def handler(request, context):
        if (note := await shop.charge(request, context)).number == 1:
            raise KeyError
        return note

    async def each(action, **which):
        await shop.flush()
        return [
            await getattr(once, action)(method=GET, **dict(caller=7, key="a") | which) for once in shop.onces
        ]

    stub = (await shop.replica(handler, caller=lambda context: 7)).stub(once=METHODS)
    await shop.replica(handler, caller=lambda context: 7)
    assert (await each("state"), await each("release")) == (["absent"] * 2, [False] * 2)
    shop.gate.clear()
    call = stub.Get(Note(), metadata=key("a"))
    await eventually(lambda: shop.charges)
    assert (await each("state"), await each("release")) == (["running"] * 2, [False] * 2)
    shop.gate.set()
    assert isinstance(await failure(call), OutcomeUnknownError)
    assert await each("state", caller="7") == ["unknown"] * 2
    assert await each("state", caller=8) == await each("state", key="b") == ["absent"] * 2
    assert await each("release") == [True, False] and shop.charges == 1
    assert await stub.Get(Note(), metadata=key("a")) == Note(number=2)
    assert (await each("state"), await each("release")) == (["done"] * 2, [False] * 2)


async def test_a_slip_in_a_question_is_not_answered_with_absent(own_shop):
    stub = await own_shop.bare(methods=["/test.notes/"])
    await stub.Get(Note(), metadata=key("a"))
    (once,) = own_shop.onces
    for method in "test.Notes/Get", " /TEST.notes/get":
        assert await once.state(method=method, caller=None, key="a") == "done"
    for wrong, message in [
        (dict(method="/test.Notes/Gte"), "did you mean"),
        (dict(method="/other.Service/Get"), "not one of"),
        (dict(method="/test.Notes/"), "not one of"),
        (dict(caller="ann"), "caller=None"),
        (dict(key=""), "printable ASCII"),
    ]:
        with pytest.raises(ValueError, match=message):
            await once.state(**dict(method=GET, caller=None, key="a") | wrong)
    with pytest.raises(ValueError, match="caller must be"):
        await Once(GET, caller=id, store=MemoryStore()).release(method=GET, caller=None, key="a")


class DictStore:
    """A user's own store, written from the manual."""

    def __init__(self):
        self.records, self.lives, self.is_down = {}, [], False

    async def claim(self, name, claim, expected, seconds):
        if self.is_down:
            raise OSError("secret")
        if name in self.records or expected not in (None, "mine"):
            return await self.read(name)
        self.records[name] = claim
        return "mine", "won", b""

    async def settle(self, name, claim, record, seconds):
        if await self.remove(name, claim) and record is not None:
            self.records[name] = record
            self.lives.append(round(seconds))

    async def read(self, name):
        return "mine", "found" if name in self.records else "absent", self.records.get(name, b"")

    async def remove(self, name, record):
        return self.records.get(name) == record and self.records.pop(name) == record

    async def flush(self):
        pass


@pytest.mark.parametrize(("options", "lives"), [({}, [660, 95_040]), ({"keep": 100}, [110, 110])])
async def test_an_own_key_is_kept_for_a_day_and_a_random_one_too_if_it_is_unknown(own_shop, options, lives):
    stub = (await own_shop.replica(store=(store := DictStore()), **options)).stub(once=METHODS)
    await stub.Get(Note())
    assert [await stub.Get(Note(), metadata=key("0" * 32)) for _ in range(2)] == [Note(number=2)] * 2
    failing = await own_shop.replica(lambda request, context: 1 / 0, store=store, **options)
    await failure(failing.stub(once=METHODS).Get(Note()))
    assert store.lives == [*lives, lives[-1]]


async def test_memory_keeps_an_own_key_for_ten_minutes(own_shop):
    await (await own_shop.bare(store=(store := MemoryStore()))).Get(Note(), metadata=key("a"))
    assert [round(life) for life, records in store._queues.items() if records] == [660]


async def test_any_error_of_a_store_is_a_refusal_that_does_not_quote_it(own_shop, caplog):
    stub = await own_shop.bare(store=(store := DictStore()))
    store.is_down = True
    for _ in range(3):
        call = stub.Get(Note(), metadata=key("a"))
        assert await refused(call) == TRY_LATER and "secret" not in await call.details()
    store.is_down = False
    await stub.Get(Note(), metadata=key("a"))
    down, back = caplog.messages
    assert down.endswith("cannot be reached (OSError)") and "accepted again" in back


async def test_a_key_can_be_required(own_shop):
    server = await own_shop.replica(require_key=True)
    call = server.stub("bare").Get(Note())
    assert await refused(call) == INVALID and "needs an idempotency-key" in await call.details()
    assert await server.stub(once=METHODS).Get(Note()) == Note(number=1)


async def test_a_memory_store_says_when_it_is_full_or_taken_for_another(own_shop, caplog):
    stub = await own_shop.bare(store=MemoryStore(2000))
    await stub.Get(Note(), metadata=key("a", anew_once_store="none")).code()
    assert not caplog.messages
    for number in range(20):
        await stub.Get(Note(), metadata=key(str(number))).code()
        await stub.Get(Note(), metadata=key("b", anew_once_store="theirs")).code()
    other, full = caplog.messages
    assert "several processes each have a MemoryStore" in other and "max_bytes" in full


async def test_a_replica_whose_clock_is_ahead_waits_for_a_healthy_handler(shop, monkeypatch):
    first, other = [await shop.bare(timeout=5) for _ in range(2)]
    shop.gate.clear()
    running = first.Get(Note(), metadata=key("a"))
    await eventually(lambda: shop.charges)
    monkeypatch.setattr(keeper, "time", type("Ahead", (), {"time": lambda: time.time() + 29}))
    assert (await other.Get(Note(), metadata=key("a"), timeout=0.1).code()).name == "DEADLINE_EXCEEDED"
    assert await shop.onces[1].state(method=GET, caller=None, key="a") == "running"
    monkeypatch.setattr(keeper, "time", type("Ahead", (), {"time": lambda: time.time() + 40}))
    assert await refused(other.Get(Note(), metadata=key("a"))) == UNKNOWN
    shop.gate.set()
    await running


def schema(*numbers):
    """A message with those text fields, and a map as field 20."""
    file = descriptor_pb2.FileDescriptorProto(name="x.proto", syntax="proto3")
    kind = file.message_type.add(name="R")
    entry = kind.nested_type.add(name="TagsEntry", options={"map_entry": True})
    for into, name, number in *((kind, f"f{n}", n) for n in numbers), (entry, "key", 1), (entry, "value", 2):
        into.field.add(name=name, number=number, type=9, label=1)
    kind.field.add(name="tags", number=20, type=11, label=3, type_name="TagsEntry")
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("R"))


@pytest.mark.parametrize("tags", ["", "ab", "ba"])
@pytest.mark.parametrize("order", [1, -1], ids=["old first", "new first"])
async def test_the_same_bytes_are_the_same_request_whatever_fields_a_replica_knows(order, tags):
    async def handler(request, context):
        runs.append(request)
        await gate.wait()
        return b"ok"

    kinds, store, runs, gate, servers, calls = (
        (schema(1, 10), schema(1, 2, 10)),
        MemoryStore(),
        [],
        asyncio.Event(),
        [],
        [],
    )
    for kind in kinds[::order]:
        servers.append(
            grpc.aio.server(interceptors=[server_interceptor(once=Once("x.Y/", caller=None, store=store))])
        )
        handlers = {"Z": grpc.unary_unary_rpc_method_handler(handler, kind.FromString)}
        servers[-1].add_generic_rpc_handlers([grpc.method_handlers_generic_handler("x.Y", handlers)])
        channel = grpc.aio.insecure_channel(f"127.0.0.1:{servers[-1].add_insecure_port('127.0.0.1:0')}")
        await servers[-1].start()
        calls.append(channel.unary_unary("/x.Y/Z"))
    parts = kinds[1](f1="9", f2="EUR", f10="x"), *(kinds[1](tags={tag: "1"}) for tag in tags)
    data = b"".join(part.SerializeToString() for part in parts)
    first = calls[0](data, metadata=key("k"))
    await eventually(lambda: runs)
    assert (await calls[1](data, metadata=key("k"), timeout=0.05).code()).name == "DEADLINE_EXCEEDED"
    gate.set()
    assert await first == await (replay := calls[1](data, metadata=key("k"))) == b"ok" and len(runs) == 1
    assert "anew-once-exact" not in await replay.trailing_metadata()
    assert await refused(calls[1](data.replace(b"EUR", b"USD"), metadata=key("k"))) == INVALID
    for server in servers:
        await server.stop(None)


async def test_one_once_serves_the_event_loops_of_two_threads(make_store):
    async def handler(request, context):
        runs.append(request)
        await asyncio.sleep(0.01)
        return request

    async def serve():
        server = grpc.aio.server(interceptors=[server_interceptor(once=once)])
        handlers = {"Z": grpc.unary_unary_rpc_method_handler(handler)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("x.Y", handlers)])
        async with grpc.aio.insecure_channel(
            f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        ) as channel:
            await server.start()
            together.wait(10)
            call = channel.unary_unary("/x.Y/Z")
            replies = await asyncio.gather(
                *(call(b"%d" % n, metadata=key(str(n)), timeout=20) for n in range(20))
            )
        await server.stop(None)
        await once.drain()
        return replies

    once, runs, together = Once("x.Y/", caller=None, store=make_store()), [], threading.Barrier(2)
    await once.state(
        method="/x.Y/Z", caller=None, key="first"
    )  # SQLAlchemy's first connection takes one loop.
    replies = await asyncio.gather(*(asyncio.to_thread(asyncio.run, serve()) for _ in range(2)))
    await once.drain()
    assert replies == [[b"%d" % number for number in range(20)]] * 2 and len(runs) == 20


@pytest.mark.interop
@pytest.mark.parametrize("kind", ["redis", "postgres"])
async def test_an_owner_that_goes_silent_is_never_replaced(request, engines, own_shop, kind):
    def store_at(port):
        url = server.url.replace(str(server.port), str(port))
        if kind == "redis":
            return redis_store(url, "silent:", heartbeat=0.15)
        return SqlStore(engines.make(url.replace(":", "+asyncpg:", 1)), table="silent", heartbeat=0.15)

    server = request.getfixturevalue(f"shared_{kind}")
    async with Proxy(server.port) as proxy:
        owner, other = [await own_shop.bare(store=store_at(each.port)) for each in (proxy, server)]
        own_shop.gate.clear()
        running = owner.Get(Note(), metadata=key("a"))
        await eventually(lambda: own_shop.charges)
        # Longer than four heartbeats: a live owner is waited for.
        assert (await other.Get(Note(), metadata=key("a"), timeout=0.8).code()).name == "DEADLINE_EXCEEDED"
        proxy.held = []
        assert await refused(other.Get(Note(), metadata=key("a"))) == UNKNOWN
        assert await own_shop.onces[1].state(method=GET, caller=None, key="a") == "unknown"
        proxy.held = None
        proxy.cut()
        await own_shop.drain()
        assert await running == await other.Get(Note(), metadata=key("a")) == Note(number=1)
