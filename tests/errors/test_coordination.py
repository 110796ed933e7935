import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anew
from anew import COORDINATION_ERROR_PAYLOAD_KEY as KEY
from anew import (
    BarrierPayload,
    CoordinationPayload,
    PayloadLayout,
    Status,
    make_coordination_error,
    status_of,
)
from anew.errors.retryable import DETAILS_KEY
from anew.errors.trailer import write_status
from tests.support.flaky import rpc_error

DATA = Path(__file__).parents[1] / "data"
RECORDED = json.loads((DATA / "coordination.json").read_text())
DOWN = Status("UNAVAILABLE", "down", {"other": b"1"})


@pytest.mark.parametrize("vector", RECORDED["vectors"], ids=lambda v: f"{v['layout']}-{v['name']}")
def test_recorded_payloads_decode_and_encode(vector):
    fields = vector["fields"]
    source = fields.get("source_task", {})
    task = fields.get("task") or fields.get("source_task_id") or source.get("task_id", 0)
    expected = CoordinationPayload(
        fields.get("job") or source.get("job_name", ""), task, fields.get("is_reported_error", False)
    )
    assert CoordinationPayload.from_bytes(bytes.fromhex(vector["hex"])) == expected
    error = rpc_error("UNAVAILABLE", (DETAILS_KEY, bytes.fromhex(vector["trailer"])))
    assert anew.coordination_payload(error) == expected
    assert anew.is_grpc_retryable_error(error) and not anew.is_retryable(error)
    assert not anew.is_retryable(anew.RetryableGRPCError(error))
    if (vector["layout"], vector["name"]) not in [
        ("TENSORFLOW", "recoverable"),
        ("TENSORFLOW", "empty_job_task_0"),
    ]:
        assert expected.to_bytes(PayloadLayout[vector["layout"]]).hex() == vector["hex"]


@pytest.mark.parametrize("vector", RECORDED["barriers"])
def test_recorded_barriers_decode_and_encode(vector):
    status = Status(4, "", {"type.googleapis.com/tensorflow.BarrierError": bytes.fromhex(vector["hex"])})
    assert anew.barrier_payload(status) == BarrierPayload(**vector["fields"])
    assert BarrierPayload(**vector["fields"]).to_bytes().hex() == vector["hex"]


@given(
    st.text(st.characters(codec="utf-8")),
    st.integers(-(2**31), 2**31 - 1),
    st.booleans(),
    st.sampled_from(PayloadLayout),
)
def test_payloads_round_trip(job, task, reported, layout):
    data = CoordinationPayload(job, task, reported).to_bytes(layout)
    assert CoordinationPayload.from_bytes(data) == CoordinationPayload(
        job * (layout.name != "XLA"), task, reported
    )


def test_the_three_builders():
    assert make_coordination_error(DOWN) == Status(14, "down", {"other": b"1", KEY: b""})
    built = make_coordination_error(DOWN, "worker", 7, True)
    assert built.payloads[KEY].hex() == "1801220a0a06776f726b65721007"
    payload = CoordinationPayload("worker", 7, True)
    assert built == make_coordination_error(DOWN, payload) == make_coordination_error(DOWN, payload=payload)
    assert make_coordination_error(DOWN, payload, layout="xla").payloads[KEY].hex() == "18012007"
    assert make_coordination_error(Status("OK"), "worker", 7) == Status("OK")
    assert KEY not in DOWN.payloads


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("w", 2**31), "32-bit"),
        (("w", "7"), "integer"),
        (("w",), "task number"),
        (("\ud800", 1), "surrogate"),
    ],
)
def test_a_bad_origin_is_refused(arguments, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make_coordination_error(DOWN, *arguments)


def test_a_damaged_payload_still_marks_the_error():
    status = Status(14, "", {KEY: bytes.fromhex("220e0a0a")})
    assert anew.is_coordination_error(status) and anew.coordination_payload(status) is None
    with pytest.raises(ValueError, match="not a coordination payload"):
        CoordinationPayload.from_bytes(status.payloads[KEY])


URLS = st.sampled_from(
    [
        KEY,
        *(
            f"type.googleapis.com/{name}"
            for name in ("google.rpc.RetryInfo", "google.rpc.ErrorInfo", "tensorflow.BarrierError")
        ),
    ]
)
STATUSES = st.builds(
    Status,
    st.integers(1, 16),
    st.text(max_size=50),
    st.dictionaries(URLS | st.text(max_size=9), st.binary(max_size=40), max_size=5),
)


@given(STATUSES)
def test_statuses_round_trip_through_the_trailer(status):
    message, details = write_status(status)
    assert status_of(rpc_error(status.code.name, (DETAILS_KEY, details), details=message)) == status


@given(
    STATUSES,
    st.integers(0, 300),
    st.lists(st.binary(max_size=60) | st.text() | st.none(), max_size=3),
    st.binary(max_size=9),
)
def test_no_trailer_makes_a_reader_raise_or_changes_the_code(status, cut, noise, tail):
    values = [write_status(status)[1][:cut] + tail, *noise]
    error = rpc_error("UNAVAILABLE", *[(DETAILS_KEY, value) for value in values])
    assert (status_of(error).code.name, status_of(error).message) == ("UNAVAILABLE", "down")
    assert anew.is_retryable(error) is not anew.is_coordination_error(error)
    assert anew.has_retry_hint(error) in (True, False) and anew.debugger_error(error) is None
    assert isinstance(anew.coordination_payload(error), CoordinationPayload | None)
    assert isinstance(anew.barrier_payload(error), BarrierPayload | None)


@pytest.mark.parametrize(
    "record", json.loads((DATA / "jax_errors.json").read_text())["errors"], ids=lambda r: r["client"]
)
def test_recorded_jax_errors(record):
    module, _, name = record["type"].rpartition(".")
    error = type(name, (RuntimeError,), {"__module__": module})(record["text"])
    status = status_of(error)
    assert status.code.name == record["name"].split("_")[0].upper() and "[type." not in status.message
    has_payloads = record["client"] != "jaxlib 0.5.3"
    if record["name"] == "unavailable_reported" and has_payloads:
        assert anew.coordination_payload(error) == CoordinationPayload("jax_worker", 1, True)
        assert not anew.is_retryable(error)
    elif record["name"] == "cancelled":
        assert len(status.payloads) == 2 * has_payloads
    else:
        assert anew.is_retryable(error)


@pytest.mark.parametrize(
    ("code", "payloads", "origin", "retryable"),
    [
        (14, {}, None, True),
        # What TensorFlow's coordination client raised for a StatusError sent by server_interceptor().
        (
            9,
            {b"x/y": b"\xff", KEY.encode(): b'\x18\x01"\n\n\x06worker\x10\x07'},
            CoordinationPayload("worker", 7, True),
            False,
        ),
        (10, {KEY.encode(): b""}, CoordinationPayload(), False),
        (
            9,
            {KEY.encode(): b'\x18\x01"\x0e\n\njax_worker\x10\x01'},
            CoordinationPayload("jax_worker", 1, True),
            False,
        ),
        (10, {KEY.encode(): b'"\x06\n\x01w\x10\xc8\x01'}, CoordinationPayload("w", 200), False),
    ],
)
def test_values_recorded_from_tensorflow_2_22(code, payloads, origin, retryable):
    error = type("OpError", (Exception,), {"__module__": "tensorflow.python.framework.errors_impl"})()
    error.error_code, error.message, error.experimental_payloads = code, "disk on fire", payloads
    assert (status_of(error).code.value[0], status_of(error).message) == (code, "disk on fire")
    assert (anew.coordination_payload(error), anew.is_retryable(error)) == (origin, retryable)
