"""Sentry and OpenTelemetry, around `server_interceptor()`."""

import pytest

from anew import Status, StatusError
from anew.grpc import MemoryStore, Once, server_interceptor
from tests.support.once import failure, key
from tests.support.rpcs import handler, raising
from tests.support.service import Note, eventually, finish, start

pytestmark = pytest.mark.interop


def interceptor():
    return server_interceptor(once=Once(["/test.Notes/Get"], caller=None, store=MemoryStore()))


@pytest.mark.parametrize("metadata", [None, key("a")], ids=["ordinary", "once-only"])
async def test_sentry_gets_a_bug_and_not_a_status(serve, metadata):
    sentry_sdk = pytest.importorskip("sentry_sdk")
    from sentry_sdk.integrations.grpc.aio.server import ServerInterceptor

    errors = []

    class Nowhere(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                errors.append(event["exception"]["values"][-1]["type"])

    client = sentry_sdk.Client("http://key@127.0.0.1:9/1", transport=Nowhere, default_integrations=False)
    sentry_sdk.get_global_scope().set_client(client)
    try:
        for error in StatusError(Status("NOT_FOUND")), KeyError("password"):
            server = await serve(ServerInterceptor(), interceptor(), Get=handler("coroutine", raising(error)))
            assert "password" not in str(await failure(server.stub("bare").Get(Note(), metadata=metadata)))
        await eventually(lambda: errors)
        assert errors == ["KeyError"]
    finally:
        sentry_sdk.get_global_scope().set_client(None)
        client.close()


@pytest.mark.parametrize(
    ("shape", "style", "metadata"),
    [
        ("Get", "coroutine", None),
        ("Get", "coroutine", key("a")),
        ("Put", "coroutine", None),
        ("Chat", "async generator", None),
    ],
)
async def test_a_span_has_the_bug(serve, shape, style, metadata):
    instrumentation = pytest.importorskip("opentelemetry.instrumentation.grpc")
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    tracing = instrumentation.aio_server_interceptor(provider)
    server = await serve(tracing, interceptor(), **{shape: handler(style, raising(KeyError("password")))})
    assert "password" not in str(await failure(finish(start(server.stub("bare"), shape, metadata=metadata))))
    await eventually(spans.get_finished_spans)
    (span,) = spans.get_finished_spans()
    assert {event.attributes["exception.type"] for event in span.events} == {"KeyError"}
    assert not span.status.is_ok


async def test_grpcio_status_accepts_an_empty_message_after_set_details(serve):
    rpc_status = pytest.importorskip("grpc_status.rpc_status")

    async def stubborn(request, context):
        context.set_details("x")
        raise StatusError(Status("NOT_FOUND"))

    call = (await serve(server_interceptor(), Get=stubborn)).stub("bare").Get(Note())
    assert (await rpc_status.aio.from_call(call)).code == 5
