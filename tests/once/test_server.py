"""The server, as a bare channel sees it."""

import asyncio
import contextvars
import threading
import time
from uuid import UUID

import grpc
import pytest
from google.protobuf.struct_pb2 import Struct, Value
from grpc import StatusCode

import anew
from anew import RetryableError, Status, StatusError, status_of
from anew.grpc import MemoryStore, NotAppliedError, Once, RedisStore, server_interceptor
from tests.support.once import INVALID, STALE, TRY_LATER, UNKNOWN, failure, key, refused
from tests.support.service import Note, eventually, numbered


def raising(error, runs):
    async def handler(request, context):
        runs.append(request)
        raise error

    return handler


async def test_duplicates_on_two_replicas_all_get_the_one_response(shop):
    replicas = [await shop.replica(), await shop.replica()]
    stubs = [replica.stub("bare") for replica in replicas]
    shop.gate.clear()
    calls = [stub.Get(Note(), metadata=key("a")) for stub in stubs * 25]
    await eventually(lambda: shop.charges and sum(replica.calls for replica in replicas) == 50)
    shop.gate.set()
    assert await asyncio.gather(*calls) == [Note(number=1)] * 50
    assert [(await stub.Get(Note(), metadata=key("a"))).number for stub in stubs] == [1, 1]
    assert (await stubs[0].Get(Note(), metadata=key("b"))).number == 2


HEADERS, TRAILERS = (("h", "1"), ("h-bin", b"\xff\n")), (("t", "2"), ("t", "3"), ("t-bin", b"\x00\xfe"))


def styled(style, end, runs):
    """A handler that notes the numbers that it was sent, sends metadata, and calls `end`."""

    def finish(numbers, context):
        runs.append(numbers)
        context.set_trailing_metadata(TRAILERS)
        return end(context)

    async def unary(request, context):
        await context.send_initial_metadata(HEADERS)
        return await finished([request.number], context)

    async def iterating(requests, context):
        await context.send_initial_metadata(HEADERS)
        return await finished([note.number async for note in requests], context)

    async def reading(requests, context):
        await context.send_initial_metadata(HEADERS)
        numbers = []
        while (note := await context.read()) is not grpc.aio.EOF:
            numbers.append(note.number)
        return await finished(numbers, context)

    async def finished(numbers, context):
        result = finish(numbers, context)
        return await result if asyncio.iscoroutine(result) else result

    def sync(request, context):
        assert threading.current_thread() is not threading.main_thread()
        context.send_initial_metadata(HEADERS)
        return finish([request.number], context)

    def sync_iterating(requests, context):
        context.send_initial_metadata(HEADERS)
        return finish([note.number for note in requests], context)

    return locals()[style]


def _raise_status(context):
    raise StatusError(Status("NOT_FOUND", "no é"))


ENDINGS = {
    "return": lambda context: Note(data=b"\n\x00"),
    "abort": lambda context: context.abort(StatusCode.NOT_FOUND, "no é"),
    "set_code": lambda context: (context.set_code(StatusCode.NOT_FOUND), context.set_details("no é")),
    "StatusError": _raise_status,
}


@pytest.mark.parametrize("style", ["unary", "iterating", "reading", "sync", "sync_iterating"])
async def test_status_metadata_and_bytes_are_replayed_for_every_style(shop, style):
    streams = style not in ("unary", "sync")
    for ending, end in ENDINGS.items():
        runs = []
        first, other = [await shop.bare(styled(style, end, runs)) for _ in range(2)]
        for stub in (first, first, other):
            method, request = (stub.Put, numbered(3)) if streams else (stub.Get, Note(number=7))
            call = method(request, metadata=key(ending))
            if ending == "return":
                assert await call == Note(data=b"\n\x00")
            else:
                assert await refused(call) == ("NOT_FOUND", "done", "-1") and await call.details() == "no é"
            assert tuple(item for item in await call.trailing_metadata() if item[0][0] == "t") == TRAILERS
            # grpcio can lose headers that arrive together with an error.
            assert ending != "return" or tuple(await call.initial_metadata()) == HEADERS
        assert runs == [[0, 1, 2] if streams else [7]]


async def test_a_key_with_another_request_is_refused_while_it_runs_and_afterwards(shop):
    stubs = [await shop.bare(), await shop.bare()]
    shop.gate.clear()
    first = stubs[0].Get(Note(number=1), metadata=key("a"))
    await eventually(lambda: shop.charges)
    for _ in range(2):
        assert [await refused(stub.Get(Note(number=2), metadata=key("a"))) for stub in stubs] == [INVALID] * 2
        shop.gate.set()
        await first
    await stubs[0].Put(iter([Note(number=1), Note(data=b"x")]), metadata=key("a"))
    assert await refused(stubs[0].Put(iter([Note(number=1, data=b"x")]), metadata=key("a"))) == INVALID
    assert shop.charges == 2


async def test_the_order_of_a_map_does_not_make_another_request():
    async def handler(request, context):
        runs.append(dict(request))
        return b"ok"

    runs, server = (
        [],
        grpc.aio.server(
            interceptors=[server_interceptor(once=Once("x.Y/", caller=None, store=MemoryStore()))]
        ),
    )
    handlers = {"Z": grpc.unary_unary_rpc_method_handler(handler, Struct.FromString)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("x.Y", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    entries = [Struct(fields={name: Value(bool_value=True)}).SerializeToString() for name in "ab"]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        for order in (entries, entries[::-1]):
            assert await channel.unary_unary("/x.Y/Z")(b"".join(order), metadata=key("k")) == b"ok"
    await server.stop(None)
    assert runs == [{"a": True, "b": True}]


USER = contextvars.ContextVar("user")


class Login(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation, details):
        USER.set(dict(details.invocation_metadata).get("user"))
        return await continuation(details)


async def test_a_handler_outlives_its_caller_with_its_context_and_a_deadline_of_its_own(shop):
    seen, called_back = [], []

    async def handler(request, context):
        context.add_done_callback(called_back.append)
        response = await shop.charge(request, context)
        seen.extend([context.peer()[:5], context.auth_context()["transport_security_type"], USER.get()])
        seen.extend([context.peer_identities(), dict(context.invocation_metadata())["user"]])
        seen.extend([round(anew.time_left(), -2), round(context.time_remaining(), -2)])
        return response

    stub = await shop.bare(handler, outer=[Login()], timeout=900)
    shop.gate.clear()
    call = stub.Get(Note(), metadata=key("a", user="ann"), timeout=60)
    await eventually(lambda: shop.charges)
    call.cancel()
    assert await stub.Get(Note(), metadata=key("a"), timeout=0.05).code() is StatusCode.DEADLINE_EXCEEDED
    await shop.drain()
    assert seen == ["ipv4:", [b"insecure"], "ann", None, "ann", 900, 900] and len(called_back) == 1
    assert await stub.Get(Note(), metadata=key("a")) == Note(number=1)


async def test_not_applied_frees_the_key_for_one_of_those_who_wait(shop):
    async def handler(request, context):
        if (response := await shop.charge(request, context)).number == 1:
            raise NotAppliedError("secret", retry_after=0.25)
        return response

    first, other = await shop.bare(handler), await shop.replica(handler)
    shop.gate.clear()
    call = first.Get(Note(), metadata=key("a"))
    await eventually(lambda: shop.charges)
    waiting = [other.stub("bare").Get(Note(), metadata=key("a")) for _ in range(3)]
    await eventually(lambda: other.calls == 3)
    shop.gate.set()
    assert await refused(call) == ("UNAVAILABLE", "refused", "250") and "secret" not in await call.details()
    assert await asyncio.gather(*waiting) == [Note(number=2)] * 3


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (KeyError("secret"), UNKNOWN),
        (asyncio.CancelledError("secret"), UNKNOWN),
        (RetryableError("secret", retry_after=1), ("UNAVAILABLE", "done", "-1")),
        (
            ExceptionGroup("a sibling may have had an effect", [NotAppliedError("secret")]),
            ("UNAVAILABLE", "done", "-1"),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_no_other_exception_frees_the_key(shop, error, expected):
    runs = []
    for stub in [await shop.bare(raising(error, runs)) for _ in range(2)]:
        call = stub.Get(Note(), metadata=key("a"))
        assert await refused(call) == expected and "secret" not in await call.details()
    assert len(runs) == 1


@pytest.mark.parametrize(
    "mistake",
    [
        lambda context: None,
        lambda context: context.set_details(7),
        lambda context: context.abort(5, "", [("Key", "")]),
        lambda context: context.abort(5, "", [("key", "é")]),
    ],
)
async def test_a_response_or_a_status_that_cannot_be_sent_is_unknown(shop, mistake):
    runs = []
    stub = await shop.bare(styled("unary", mistake, runs))
    assert [await refused(stub.Get(Note(), metadata=key("a"))) for _ in range(2)] == [UNKNOWN] * 2
    assert len(runs) == 1


async def test_a_handler_that_passes_its_timeout_is_unknown(shop, caplog):
    shop.gate.clear()
    for stub in [await shop.bare(timeout=0.03) for _ in range(2)]:
        assert await refused(stub.Get(Note(), metadata=key("a"))) == ("DEADLINE_EXCEEDED", "unknown", "-1")
    assert shop.charges == 1 and "timeout of 0.03 s, so its outcome is unknown" in caplog.text


async def test_a_record_expires(shop):
    stub = await shop.bare(keep=0.1)
    await stub.Get(Note(), metadata=key("a"))
    async with asyncio.timeout(10):
        while shop.charges == 1:
            await stub.Get(Note(), metadata=key("a")).code()


async def test_an_attempt_for_another_store_or_time_is_refused_and_told_the_right_ones(shop):
    stub = await shop.bare()
    call = stub.Get(Note(), metadata=key("a", anew_once_store="none"))
    assert await refused(call) == STALE
    trailers = await call.trailing_metadata()
    store, now = trailers["anew-once-store"], int(trailers["anew-once-time"])
    assert now / 1000 == pytest.approx(time.time(), abs=60)

    def attempt(store, began):
        return stub.Get(Note(), metadata=key("a", anew_once_store=store, anew_once_time=str(began)))

    for wrong in [("other", now), (store, now - 601_000), (store, now + 300_000)]:
        assert await refused(attempt(*wrong)) == STALE
    assert shop.charges == 0
    assert await attempt(store, now - 300_000) == await attempt("other", 0) == Note(number=1)


async def test_a_call_without_a_key_is_ordinary_unless_it_is_a_retry(shop):
    stub = await shop.bare()
    assert [(await stub.Get(Note())).number for _ in range(2)] == [1, 2]
    call = stub.Get(Note(), metadata=[("anew-previous-attempts", "1")])
    assert await refused(call) == ("UNKNOWN", "refused", "-1") and "once=" in await call.details()


async def test_a_server_that_does_not_deduplicate_refuses_a_client_that_thinks_so(own_shop):
    stub = await own_shop.bare(methods=[])
    assert await refused(stub.Get(Note(), metadata=key("a", anew_once_store="abc"))) == STALE
    assert await stub.Get(Note(), metadata=key("a", anew_once_store="none")) == Note(number=1)


@pytest.mark.parametrize(
    "metadata",
    [
        key(""),
        key("  "),
        key("k" * 256),
        key("k" * 7000),
        key("a") + key("a"),
        key("a", anew_once_store=""),
        key("a", anew_once_time="1.5"),
        key("a", anew_once_time="9" * 5000),
        [("anew-once-store", "none")],
    ],
    ids=lambda metadata: str(metadata)[:60],
)
async def test_bad_headers_are_invalid(own_shop, metadata):
    stub = await own_shop.bare()
    assert await refused(stub.Get(Note(), metadata=metadata)) == INVALID and not own_shop.charges


async def test_callers_and_methods_do_not_share_keys(shop):
    async def caller(context):
        return USER.get()

    stub = await shop.bare(outer=[Login()], caller=caller)
    pairs = [("a", "k"), ("b", "k"), ("a", "1:bk"), ("a1:b", "k"), ("a", ":k"), ("a:", "k"), ("a", "K")]
    for _ in range(2):
        notes = [await stub.Get(Note(), metadata=key(text, user=user)) for user, text in pairs]
        assert [note.number for note in notes] == [1, 2, 3, 4, 5, 6, 7]
    assert (await stub.Put(iter([Note()]), metadata=key("k", user="a"))).number == 8
    assert await refused(stub.Get(Note(), metadata=key("k"))) == ("UNAUTHENTICATED", "refused", "-1")


async def test_a_caller_must_be_the_same_on_every_attempt(own_shop, caplog):
    for who in (7, b"\xff", UUID(int=1)):
        await (await own_shop.bare(caller=lambda context, who=who: who)).Get(Note(), metadata=key("a"))
    for caller, hint in [
        (lambda context: object(), "not a object"),
        (lambda context: context.peer(), "peer()"),
    ]:
        stub = await own_shop.bare(caller=caller)
        assert await refused(stub.Get(Note(), metadata=key("a"))) == ("UNKNOWN", "refused", "-1")
        assert hint in caplog.text
    assert own_shop.charges == 3


async def test_too_many_handlers_are_refused_and_their_keys_stay_free(shop):
    stub = await shop.bare(max_running=1)
    await stub.Get(Note(), metadata=key("done"))
    shop.gate.clear()
    running = stub.Get(Note(), metadata=key("a"))
    await eventually(lambda: shop.charges == 2)
    assert await refused(stub.Get(Note(), metadata=key("b"))) == TRY_LATER
    assert await stub.Get(Note(), metadata=key("done")) == Note(number=1)
    shop.gate.set()
    await running
    assert await stub.Get(Note(), metadata=key("b")) == Note(number=3)


async def test_an_oversized_request_stream_is_refused_before_its_end(own_shop):
    call = (await own_shop.bare()).Put(metadata=key("a"))
    for _ in range(2):
        await call.write(Note(data=bytes(2_100_000)))
    assert await refused(call) == ("RESOURCE_EXHAUSTED", "refused", "-1") and not own_shop.charges


async def test_a_cut_upload_claims_nothing(shop):
    server = await shop.replica()
    stub = server.stub("bare")
    for number in range(1, 21):
        call = stub.Put(metadata=key("a"))
        await call.write(Note())
        await eventually(lambda: server.calls == number)  # noqa: B023
        call.cancel()
    assert await stub.Put(numbered(3), metadata=key("a")) == Note(number=1)


async def test_a_response_too_large_to_keep_is_delivered_and_its_repeat_is_unknown(shop):
    runs = []
    stub = await shop.bare(styled("unary", lambda context: Note(data=bytes(2000)), runs), max_response=1000)
    assert len((await stub.Get(Note(), metadata=key("a"))).data) == 2000
    assert await refused(stub.Get(Note(), metadata=key("a"))) == UNKNOWN and len(runs) == 1


async def test_a_full_memory_store_refuses_new_keys_and_evicts_nothing(own_shop):
    stub = await own_shop.bare(store=MemoryStore(4000))
    codes = [await stub.Get(Note(), metadata=key(str(number))).code() for number in range(20)]
    kept = codes.count(StatusCode.OK)
    assert 0 < kept == own_shop.charges < 20
    assert await refused(stub.Get(Note(), metadata=key("new"))) == TRY_LATER
    assert [(await stub.Get(Note(), metadata=key(str(n)))).number - 1 for n in range(kept)] == [*range(kept)]


async def test_an_outcome_that_a_memory_store_has_no_room_for_keeps_its_key(own_shop):
    runs = []
    stub = await own_shop.bare(
        styled("unary", lambda _: Note(data=bytes(5000)), runs), store=MemoryStore(4000)
    )
    await stub.Get(Note(), metadata=key("a"))
    assert await refused(stub.Get(Note(), metadata=key("a"))) == UNKNOWN and len(runs) == 1


@pytest.mark.parametrize(
    "methods", [["test.Notes/Get"], ["/TEST.notes/get "], ["/test.Notes/"], "/test.Notes/Get"]
)
async def test_methods_are_named_as_users_write_them(own_shop, methods):
    stub = await own_shop.bare(methods=methods)
    assert await stub.Get(Note(), metadata=key("a")) == await stub.Get(Note(), metadata=key("a"))
    assert len([note async for note in stub.List(Note(number=2), metadata=key("a"))]) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Once(["a.B/C"]), "caller"),
        (lambda: Once(["a.B/C"], caller=None), "needs a store.*SqlStore.*RedisStore.*MemoryStore"),
        (lambda: Once(["a.B/C"], caller=None, store=MemoryStore), "not a store"),
        (lambda: Once(["Charge"], caller=None), "package.Service/Method"),
        (lambda: Once(["/test.Notes/Gte"], caller=None), "did you mean ./test.Notes/Get"),
        (lambda: Once(["/test.Notes/List"], caller=None), "response stream"),
        (lambda: Once(["a.B/C"], caller="user"), "function of the context"),
        (lambda: Once(["a.B/C"], caller=None, store="redis://localhost"), "RedisStore"),
        (lambda: Once(["a.B/C"], caller=None, store=MemoryStore(), keep=0), "keep must be more than zero"),
        (lambda: Once(["a.B/C"], caller=None, store=MemoryStore(), timeout=float("inf")), "timeout must be"),
        (lambda: Once(["a.B/C"], caller=None, store=MemoryStore(), max_running=0), "max_running"),
        (lambda: MemoryStore("1 GB"), "max_bytes"),
        (lambda: server_interceptor(once=["a.B/C"]), r"Once\("),
        (lambda: RedisStore(pytest.importorskip("redis").Redis()), "redis.asyncio.Redis"),
    ],
)
def test_bad_options_are_refused_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


async def test_a_mistake_that_only_a_call_can_show_fails_that_call(own_shop):
    call = (await own_shop.bare(methods=["/test.notes/list"])).List(Note(number=1))
    assert await call.code() is StatusCode.UNIMPLEMENTED and "response stream" in await call.details()
    call = (await own_shop.bare(methods=["/Notes/Get"])).Get(Note(), metadata=key("a"))
    assert 'did you mean "/test.Notes/Get"' in await call.details() and not own_shop.charges


async def test_a_status_with_payloads_is_replayed_whole(shop):
    status = Status("FAILED_PRECONDITION", "declined", {"type.example/Why": b"\x00\xff"})
    runs = []
    for stub in [await shop.bare(raising(StatusError(status), runs)) for _ in range(2)]:
        assert status_of(await failure(stub.Get(Note(), metadata=key("a")))) == status
    assert len(runs) == 1
