import asyncio
import inspect
import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode

import anew
from anew import (
    DebuggerError,
    RetryableError,
    Status,
    StatusError,
    make_coordination_error,
    retrying,
    status_of,
)
from anew.grpc import server_interceptor
from anew.grpc.server.handlers import rebuild
from anew.testing import Fault
from tests.support.rpcs import DOWN, VERDICT, Hanging, error_from, failure, handler, raising, vias
from tests.support.service import QUICK, Note, eventually, finish, services, start

STYLES = [("Get", "coroutine"), ("Put", "coroutine"), ("Get", "sync"), ("Put", "sync")]
STYLES += [
    (shape, style) for shape in ("List", "Chat") for style in ("writer", "async generator", "generator")
]
styles = pytest.mark.parametrize(("shape", "style"), STYLES)


@styles
async def test_success_and_the_deadline_pass_through(serve, shape, style):
    left = []
    end = handler(style, lambda context: left.append(anew.time_left()))
    stub = (await serve(server_interceptor(), **{shape: end})).stub("bare")
    assert await finish(start(stub, shape)) == await finish(start(stub, shape, timeout=30)) == [0, 1, 2]
    assert left == [None, pytest.approx(30, abs=2)]


@styles
async def test_a_status_error_arrives_whole(serve, shape, style):
    error = await error_from(serve, StatusError(VERDICT), shape, style)
    assert status_of(error) == VERDICT and error.trailing_metadata()["mine"] == "kept"
    assert anew.coordination_payload(error) == anew.CoordinationPayload("worker", 7)


@styles
async def test_an_unexpected_error_is_logged_and_its_text_stays_home(serve, shape, style, caplog):
    error = await error_from(serve, KeyError("password"), shape, style)
    assert error.code() is StatusCode.UNKNOWN and "password" in caplog.text
    assert "password" not in f"{error} {error.trailing_metadata()}"


@styles
async def test_faults_can_be_injected_into_every_style(serve, shape, style):
    server = await serve(server_interceptor(), **{shape: handler(style, id)})
    server.fail(Fault("ABORTED", after=1), Fault("DATA_LOSS"), None)
    stub = server.stub()
    call = start(stub, shape)
    if shape in ("List", "Chat"):
        assert await call.read() == Note(number=0)
        with pytest.raises(grpc.RpcError):
            await call.read()
    assert [await call.code(), await start(stub, shape).code()] == [StatusCode.ABORTED, StatusCode.DATA_LOSS]
    assert await finish(start(stub, shape)) == [0, 1, 2]


async def test_other_kinds_of_error(serve):
    sent = DebuggerError("DEBUGGER_SESSION_NOT_FOUND_ERROR", "é 7")
    received = anew.debugger_error(await error_from(serve, sent))
    assert (received.code, received.to_dict(), received.status) == (sent.code, sent.to_dict(), sent.status)
    assert (await error_from(serve, RetryableError())).code() is StatusCode.UNAVAILABLE
    assert status_of(await error_from(serve, ExceptionGroup("", [StatusError(VERDICT)]))) == VERDICT
    assert (await error_from(serve, grpc.aio.UsageError("internal text"))).details() == "internal error"


async def test_aborts_and_unimplemented_methods_keep_their_codes(serve):
    async def aborts(request, context):
        await context.abort(StatusCode.NOT_FOUND, "mine")

    server = await serve(server_interceptor(), Get=aborts, List=services.NotesServicer().List)
    assert (await failure(start(server.stub(), "Get"))).details() == "mine"
    assert await start(server.stub(), "List").code() is StatusCode.UNIMPLEMENTED
    assert await server.channel().unary_unary("/no.Such/Method")(b"").code() is StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize(
    "message", ["x" * 100_000, "é" * 50_000, "%\n" * 9000, "a\ud800b", "a\x00b"], ids=len
)
async def test_an_awkward_status_keeps_its_code_and_small_payloads(serve, message):
    status = Status(
        DOWN, message, {**VERDICT.payloads, "big": bytes(50_000), **{f"k{n}": bytes(99) for n in range(500)}}
    )
    stub = (await serve(server_interceptor(), Get=handler("coroutine", raising(StatusError(status))))).stub(
        "bare"
    )
    for _ in range(30):
        received = status_of(await failure(stub.Get(Note(), timeout=5)))
        assert received.code is StatusCode.UNAVAILABLE and received.message[0] == message[0]
        assert VERDICT.payloads.items() <= received.payloads.items() and "big" not in received.payloads


async def test_an_oversized_coordination_payload_still_marks_the_error(serve):
    assert anew.is_coordination_error(
        await error_from(serve, StatusError(make_coordination_error(VERDICT, "j" * 9000, 1)))
    )


@vias
async def test_clients_retry_a_session_but_not_a_verdict(serve, via):
    for error, calls in [
        (StatusError(VERDICT), 1),
        (DebuggerError("DEBUGGER_ONLINE_SESSION_UNAVAILABLE"), 5),
    ]:
        server = await serve(server_interceptor(), Get=handler("coroutine", raising(error)))
        await failure(server.stub(via).Get(Note()))
        assert server.calls == calls


async def chain(serve, last, translate=False):
    """A stub for the first of two servers that pass calls on to `last`."""
    for _ in range(2):

        async def forward(request, context, stub=last.stub()):
            try:
                return await stub.Get(request)
            except grpc.RpcError as error:
                raise StatusError(Status(DOWN, "in my words")) if translate else error  # noqa: B904

        last = await serve(server_interceptor(), Get=forward)
    return last.stub()


@pytest.mark.parametrize("translate", [False, True])
async def test_retries_do_not_multiply_along_a_chain_of_servers(serve, translate):
    last = await serve()
    last.faults.script("/test.Notes/", itertools.repeat(Fault(DOWN, "internal text")))
    stub = await chain(serve, last, translate)
    error = await failure(QUICK.call(stub.Get, Note()))
    assert last.calls == 5 and error.code() is StatusCode.UNAVAILABLE and "internal text" not in str(error)


@pytest.mark.parametrize("how", ["deadline", "cancel"])
async def test_work_stops_at_the_end_of_a_chain(serve, how, caplog):
    hanging, left = Hanging(), []

    async def work(request, context):
        left.append(anew.time_left())
        await hanging.handle(request, context)

    stub = await chain(serve, await serve(server_interceptor(), Get=work))
    call = stub.Get(Note(), timeout=0.3 if how == "deadline" else 30)
    await eventually(lambda: hanging.entered)
    if how == "cancel":
        call.cancel()
    await eventually(lambda: hanging.left)
    assert (await call.code()).name == ("CANCELLED" if how == "cancel" else "DEADLINE_EXCEEDED")
    assert 0 < left[0] <= (0.32 if how == "deadline" else 31)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_a_handler_that_only_has_a_timeout_does_not_refuse_retries(serve):
    server = await serve(
        server_interceptor(),
        Get=retrying(attempts=1, timeout=9)(handler("coroutine", raising(RetryableError()))),
    )
    await failure(server.stub().Get(Note()))
    assert server.calls == 5


async def test_details_that_the_handler_set_do_not_replace_an_empty_message(serve):
    def end(context):
        context.set_details("x")
        raise StatusError(Status("NOT_FOUND"))

    for shape, style in STYLES:
        call = start((await serve(server_interceptor(), **{shape: handler(style, end)})).stub("bare"), shape)
        error = await failure(finish(call))
        assert error.details() == "" and status_of(error) == Status("NOT_FOUND")


@pytest.mark.parametrize(
    ("retry_after", "hint"), [(2.5, "2500"), (1e-6, "1"), (1e30, "2147483647"), (None, None)]
)
async def test_retry_after_reaches_the_client_as_a_hint(serve, retry_after, hint):
    error = await error_from(serve, RetryableError("secret", retry_after=retry_after))
    assert error.trailing_metadata().get("grpc-retry-pushback-ms") == hint and "secret" not in str(error)


async def test_a_cancellation_that_the_handler_only_met_is_a_bug_and_not_a_hang(serve):
    assert (await error_from(serve, asyncio.CancelledError())).code() is StatusCode.UNKNOWN


class Watcher(grpc.aio.ServerInterceptor):
    """Notes the exceptions that pass it, as an error tracker does."""

    def __init__(self):
        self.seen = []

    async def intercept_service(self, continuation, details):
        return rebuild(await continuation(details), self._watch)

    @contextmanager
    def _noting(self):
        try:
            yield
        except Exception as error:
            self.seen.append(error)
            raise

    def _watch(self, inner, streams):
        async def async_generator(request, context):
            with self._noting():
                async for response in inner(request, context):
                    yield response

        async def coroutine(request, context):
            with self._noting():
                return await inner(request, context)

        if inspect.isasyncgenfunction(inner):
            return async_generator
        return coroutine if inspect.iscoroutinefunction(inner) else self._noting()(inner)


@pytest.mark.parametrize(("shape", "style"), [pair for pair in STYLES if pair[1] != "generator"])
async def test_interceptors_around_see_a_bug_as_itself(serve, shape, style):
    bug, watcher = KeyError("password"), Watcher()
    server = await serve(watcher, server_interceptor(), **{shape: handler(style, raising(bug))})
    error = await failure(finish(start(server.stub("bare"), shape)))
    await eventually(lambda: watcher.seen)
    assert watcher.seen == [bug] and error.details() == "internal error"


def storing(style, began, ends):
    """Reads an upload, and notes whether it seemed complete."""

    @contextmanager
    def noting():
        try:
            yield
        except BaseException:
            ends.append("cut")
            raise
        ends.append("complete")

    async def iterating(requests, context):
        with noting():
            async for note in requests:
                began.append(note)
        return Note()

    async def reading(requests, context):
        with noting():
            while (note := await context.read()) is not grpc.aio.EOF:
                began.append(note)
        return Note()

    async def shielded(requests, context):
        return await asyncio.shield(iterating(requests, context))

    async def async_generator(requests, context):
        yield await iterating(requests, context)

    def sync(requests, context):
        with noting():
            for note in requests:
                began.append(note)
        return Note()

    def generator(requests, context):
        yield sync(requests, context)

    return locals()[style]


@pytest.mark.parametrize(
    "style", ["iterating", "reading", "shielded", "async_generator", "sync", "generator"]
)
async def test_a_cut_upload_never_looks_complete(serve, style, caplog):
    began, ends, shape = [], [], "Chat" if "generator" in style else "Put"
    stub = (await serve(server_interceptor(), **{shape: storing(style, began, ends)})).stub("bare")
    for _ in range(30):
        began.clear()
        call = getattr(stub, shape)()
        await call.write(Note())
        await eventually(lambda: began)
        call.cancel()
    await eventually(lambda: len(ends) == 30)
    await finish(start(stub, shape))
    assert ends == ["cut"] * 30 + ["complete"] and not caplog.records


PAY = {"/test.Notes/Get": None}


async def test_a_declined_card_is_not_called_unavailable(serve):
    bank = await serve()

    async def relay(request, context):
        try:
            return await bank.stub(methods=PAY).Get(request)
        except grpc.aio.AioRpcError as error:
            if request.number:
                raise StatusError(status_of(error)) from error
            raise

    stub = (await serve(server_interceptor(), Get=relay)).stub()
    for fault, forwards, expected in [
        (Fault("FAILED_PRECONDITION", "declined"), 0, Status("UNKNOWN", "internal error")),
        (Fault("FAILED_PRECONDITION", "declined", pushback=-1), 0, Status("UNKNOWN", "internal error")),
        (Fault("FAILED_PRECONDITION", "declined"), 1, Status("FAILED_PRECONDITION", "declined")),
        (Fault(DOWN), 0, Status(DOWN, "unavailable further down, and not to be retried")),
    ]:
        bank.fail(fault)
        assert status_of(await failure(stub.Get(Note(number=forwards)))) == expected
    assert bank.calls == 4


def _set_code(context):
    context.set_trailing_metadata((("mine", "kept"), ("grpc-retry-pushback-ms", "1")))
    context.set_code(DOWN)


def _abort_after_trailers(context):
    context.set_trailing_metadata((("mine", "kept"),))
    return context.abort(DOWN)


FAILURES = {
    "RetryableError": raising(RetryableError(retry_after=0.001)),
    "StatusError": raising(StatusError(Status(DOWN))),
    "a bug": raising(KeyError()),
    "an error of grpcio's": raising(grpc.aio.InternalError()),
    "set_code": _set_code,
    "abort": lambda context: context.abort(DOWN, "", (("mine", "kept"),)),
    "abort after trailers": _abort_after_trailers,
    "abort_with_status": lambda context: context.abort_with_status(
        SimpleNamespace(code=DOWN, details="", trailing_metadata=(("mine", "kept"),))
    ),
}


def paying(style, pay, end):
    loop = asyncio.get_running_loop()

    async def coroutine(request, context):
        await asyncio.create_task(pay())
        if inspect.isawaitable(ending := end(context)):
            await ending

    async def async_generator(request, context):
        await coroutine(request, context)
        return
        yield

    def sync(request, context):
        asyncio.run_coroutine_threadsafe(pay(), loop).result()
        end(context)

    def generator(request, context):
        sync(request, context)
        yield from ()

    return locals()[style]


@pytest.mark.parametrize("style", ["coroutine", "async_generator", "sync", "generator"])
async def test_a_handler_that_has_paid_is_not_run_again_however_it_fails(serve, style):
    bank, shape = await serve(), "List" if "generator" in style else "Get"

    async def pay():
        await bank.stub(methods=PAY).Get(Note())

    for count, (name, end) in enumerate(FAILURES.items(), 1):
        relay = await serve(server_interceptor(), **{shape: paying(style, pay, end)})
        stub = relay.stub(policy=QUICK.replace(on=[DOWN, "UNKNOWN"]))
        trailers = (await failure(finish(start(stub, shape)))).trailing_metadata()
        assert trailers.get_all("grpc-retry-pushback-ms") == ["-1"], name
        assert (trailers["anew-sent-once"], trailers["mine"], bank.calls) == ("1", "kept", count), name


async def test_a_handler_that_has_not_paid_keeps_its_retries_and_a_success_says_that_it_has(serve):
    bank = await serve()
    stub = bank.stub(methods=PAY)

    async def relay(request, context):
        if not request.number:
            raise RetryableError
        return await stub.Get(request)

    server = await serve(server_interceptor(), Get=relay)
    paid = server.stub("bare").Get(Note(number=1))
    assert "anew-sent-once" not in (await failure(server.stub().Get(Note()))).trailing_metadata()
    assert tuple(await paid.trailing_metadata()) == (("anew-sent-once", "1"),) and server.calls == 6
