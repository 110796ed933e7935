"""A hook that reports retries to OpenTelemetry."""

from collections.abc import Callable

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError(
        "anew.otel needs OpenTelemetry: install anew's `otel` extra, or run `pip install opentelemetry-api`"
    ) from error

from anew.errors.sources import read_own, status_of
from anew.retry.reporting.events import Event, EventKind

__all__ = ["hook"]

_MOST_VALUES = 200
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


def hook(meter_provider: metrics.MeterProvider | None = None) -> Callable[[Event], None]:
    """A hook for `add_hook()` or `hooks=` that records metrics, and adds events to the current span."""
    meter = metrics.get_meter("anew", meter_provider=meter_provider)
    counters = {
        EventKind.RETRY: meter.create_counter("anew.retries", "{retry}", "Retries and hedges."),
        EventKind.RECOVERED: meter.create_counter("anew.recoveries", "{call}", "Calls that a retry saved."),
        EventKind.GAVE_UP: meter.create_counter("anew.give_ups", "{call}", "Calls whose retries stopped."),
    }
    delay = meter.create_histogram(
        "anew.retry.delay", "s", "The wait before a retry.", explicit_bucket_boundaries_advisory=_BUCKETS
    )
    operations: set[str] = set()
    error_types: set[str] = set()
    codes: set[str] = set()

    def record(event: Event) -> None:
        attributes = {"anew.operation": _bounded(event.operation, operations)}
        if event.reason is not None:
            attributes["anew.reason"] = event.reason.value
        if event.error is not None:
            status = status_of(event.error)
            kind = _class_of(event.error) if status is None else status.code.name
            attributes["error.type"] = _bounded(kind, error_types)
            if code := read_own(event.error).code:
                attributes["anew.error.code"] = _bounded(code, codes)
        counters[event.kind].add(1, attributes)
        if event.kind is EventKind.RETRY:
            delay.record(event.wait, attributes)
        span = trace.get_current_span()
        if span.is_recording():
            details = {"anew.attempt": event.attempt, "anew.wait": event.wait, "anew.elapsed": event.elapsed}
            span.add_event(f"anew.{event.kind}", {**attributes, **details, "anew.operation": event.operation})

    return record


def _class_of(error: Exception) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")


def _bounded(value: str, seen: set[str]) -> str:
    if len(seen) < _MOST_VALUES:
        seen.add(value)
    return value if value in seen else "_OTHER"
