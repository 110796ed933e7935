import pickle

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

import anew
from anew import COORDINATION_ERROR_PAYLOAD_KEY, Status, StatusError, is_retryable, retrying, status_of
from anew.grpc import server_interceptor
from anew.testing import Fault
from tests.support.flaky import Flaky
from tests.support.rpcs import VERDICT, error_from, failure, handler, raising
from tests.support.service import Note

pytestmark = pytest.mark.interop


async def test_the_real_absl_error():
    absl = pytest.importorskip("pybind11_abseil.status", reason="needs `pip install --no-deps ortools`")
    down = absl.BuildStatusNotOk(absl.StatusCode.UNAVAILABLE, "down")
    assert status_of(down) == Status(14, "down") and anew.is_absl_status_retryable_error(down)
    assert await retrying(wait=0).call(Flaky(2, down)) == "ok"
    assert not is_retryable(absl.BuildStatusNotOk(absl.StatusCode.NOT_FOUND, ""))

    status = absl.Status(absl.StatusCode.UNAVAILABLE, b"peer died \xff")
    status.SetPayload(COORDINATION_ERROR_PAYLOAD_KEY, bytes.fromhex("18012007"))
    verdict = absl.StatusNotOk(status)
    assert anew.coordination_payload(verdict) == anew.CoordinationPayload("", 7, True)
    assert anew.is_absl_status_retryable_error(verdict) and not is_retryable(verdict)


@pytest.mark.parametrize(
    "status", [VERDICT, Status("ABORTED", "é" * 9000, {"a": b"1"})], ids=["marked", "cut"]
)
async def test_grpcio_status_reads_what_we_write(serve, status):
    rpc_status = pytest.importorskip("grpc_status.rpc_status", reason="needs grpcio-status")
    rich = rpc_status.from_call(await error_from(serve, StatusError(status)))
    assert {detail.type_url: detail.value for detail in rich.details} == status.payloads


async def test_we_read_what_grpcio_status_writes_also_through_api_core(serve):
    rpc_status = pytest.importorskip("grpc_status.rpc_status", reason="needs grpcio-status")
    exceptions = pytest.importorskip("google.api_core.exceptions", reason="needs google-api-core")
    rich = status_pb2.Status(code=8, message="slow down")
    rich.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": 1}))

    async def limited(request, context):
        await context.abort_with_status(rpc_status.to_status(rich))

    error = await failure((await serve(Get=limited)).stub("bare").Get(Note()))
    expected = Status(8, "slow down", {rich.details[0].type_url: rich.details[0].value})
    rest = [{"@type": rich.details[0].type_url, "retryDelay": "1s"}, {"@type": "unknown"}]
    for form in (
        error,
        exceptions.from_grpc_error(error),
        exceptions.ResourceExhausted("slow down", details=rest),
    ):
        assert status_of(form) == expected and anew.has_retry_hint(form)


async def test_api_core_errors_keep_marks_and_pushback(serve):
    exceptions = pytest.importorskip("google.api_core.exceptions", reason="needs google-api-core")
    server = await serve(server_interceptor(), Get=handler("coroutine", raising(StatusError(VERDICT))))
    server.fail(Fault("UNAVAILABLE", pushback=1))
    hinted, verdict = [
        exceptions.from_grpc_error(await failure(server.stub("bare").Get(Note()))) for _ in "12"
    ]
    assert is_retryable(hinted) and anew.has_retry_hint(hinted) and not is_retryable(verdict)
    assert is_retryable(pickle.loads(pickle.dumps(exceptions.ServiceUnavailable("down"))))
    assert status_of(exceptions.NotFound("x")).code is grpc.StatusCode.NOT_FOUND
    assert status_of(exceptions.BadGateway("x")) is None
