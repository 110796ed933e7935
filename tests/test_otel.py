import subprocess
import sys

import pytest
from opentelemetry.instrumentation.grpc import aio_client_interceptors
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import anew.otel
from anew import RetryableError, retrying
from anew.testing import Fault, instant
from tests.support.flaky import Flaky
from tests.support.service import SHAPES, Note, finish, start


class Telemetry:
    def __init__(self):
        self.reader, self.spans, self.tracing = (
            InMemoryMetricReader(),
            InMemorySpanExporter(),
            TracerProvider(),
        )
        self.tracing.add_span_processor(SimpleSpanProcessor(self.spans))
        self.hook = anew.otel.hook(MeterProvider([self.reader]))

    def points(self):
        (resource,) = self.reader.get_metrics_data().resource_metrics
        return {metric.name: metric.data.data_points for metric in resource.scope_metrics[0].metrics}


async def test_retries_give_ups_and_delay_are_recorded():
    telemetry = Telemetry()
    with instant(), pytest.raises(RetryableError):
        await retrying(hooks=telemetry.hook, jitter=None).call(Flaky())
    points = telemetry.points()
    assert (points["anew.retries"][0].value, points["anew.retry.delay"][0].sum) == (4, pytest.approx(1.5))
    assert dict(points["anew.give_ups"][0].attributes) == {
        "anew.operation": "tests.support.flaky.Flaky",
        "anew.reason": "attempts",
        "error.type": "anew.RetryableError",
    }


async def test_attribute_values_are_bounded():
    telemetry = Telemetry()
    policy = retrying(hooks=telemetry.hook, wait=0)
    for number in range(300):
        await policy.call(
            type(f"Call{number}", (Flaky,), {})(1, type(f"Error{number}", (RetryableError,), {}))
        )
    points = telemetry.points()["anew.retries"]
    assert len(points) == 201 and sum(point.value for point in points) == 300


@pytest.mark.parametrize(
    ("via", "place"), [("wrapper", "inner"), ("interceptors", "inner"), ("interceptors", "outer")]
)
@pytest.mark.parametrize("shape", SHAPES)
async def test_beside_opentelemetrys_own_interceptors(serve, via, place, shape):
    server, telemetry = await serve(), Telemetry()
    server.fail("UNAVAILABLE", Fault("UNAVAILABLE", after=2 if shape == "Put" else 0))
    theirs = {place: aio_client_interceptors(tracer_provider=telemetry.tracing)}
    stub = server.stub(via, retrying(wait=0, hooks=telemetry.hook), **theirs)
    with telemetry.tracing.get_tracer("test").start_as_current_span("request"):
        assert await finish(start(stub, shape)) == [0, 1, 2]
    spans = telemetry.spans.get_finished_spans()
    events = [event.name for span in spans for event in span.events if event.name.startswith("anew")]
    if place == "inner":
        assert events == ["anew.retry", "anew.retry", "anew.recovered"]
    assert telemetry.points()["anew.retries"][0].attributes["error.type"] == "UNAVAILABLE"
    assert server.calls == 3 and all("traceparent" in metadata for metadata in server.metadata)


@pytest.mark.parametrize("via", ["wrapper", "interceptors"])
async def test_their_interceptor_does_not_hide_a_fast_writers_status(serve, via):
    server = await serve()
    stub = server.stub(via, inner=aio_client_interceptors(tracer_provider=TracerProvider()))
    for attempt in range(100):
        server.fail(Fault("NOT_FOUND", after=attempt % 3))
        assert (await stub.Put(Note() for _ in range(10**6)).code()).name == "NOT_FOUND"


def test_without_the_extra_the_import_says_what_to_install():
    code = "import sys; sys.modules['opentelemetry'] = None; import anew.otel"
    assert (
        "`otel` extra" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
