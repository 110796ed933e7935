import copy
import pickle

import grpc
import pytest
from grpc import StatusCode

import anew
from anew import RetryableError, RetryableGRPCError, Status, StatusError, is_retryable, status_of
from tests.support.errors import Hostile, HostileStatus, absl_like
from tests.support.flaky import pushback, rpc_error
from tests.support.service import Note, Stub

PREDICATES = [
    is_retryable,
    anew.is_transient,
    anew.is_grpc_retryable_error,
    anew.is_absl_status_retryable_error,
    anew.is_coordination_error,
    anew.has_retry_hint,
]


def test_the_code_getters_agree_and_give_new_sets():
    anew.get_grpc_retryable_error_codes().clear()
    anew.get_absl_status_retryable_error_codes().clear()
    assert anew.get_grpc_retryable_error_codes() == {StatusCode.UNAVAILABLE, StatusCode.FAILED_PRECONDITION}
    assert anew.get_absl_status_retryable_error_codes() == {14, 9}


@pytest.mark.parametrize("code", [code for code in StatusCode if code is not StatusCode.OK])
def test_only_two_codes_are_retryable(code):
    expected = code.value[0] in (9, 14)
    rpc, absl = rpc_error(code.name), absl_like(code.value[0])
    assert anew.is_grpc_retryable_error(rpc) is anew.is_absl_status_retryable_error(absl) is expected
    assert not anew.is_grpc_retryable_error(absl) and not anew.is_absl_status_retryable_error(rpc)
    for error in (rpc, absl, StatusError(Status(code))):
        assert is_retryable(error) is expected
        assert status_of(error).code is code


def test_retryable_classes_are_retryable_whatever_their_code():
    assert is_retryable(RetryableError()) and is_retryable(anew.RetryableAbslStatusError("x"))
    assert is_retryable(RetryableGRPCError(rpc_error("NOT_FOUND")))


def test_a_group_is_retryable_when_every_leaf_is():
    assert is_retryable(ExceptionGroup("", [RetryableError(), ExceptionGroup("", [rpc_error()])]))
    assert not is_retryable(ExceptionGroup("", [RetryableError(), ExceptionGroup("", [KeyError()])]))


class Stranger(Exception):
    code = error_code = status = 14
    grpc_status_code = StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    "make", [Stranger, Hostile, HostileStatus, grpc.RpcError, OSError, object, type(None)]
)
def test_strangers_have_no_status_and_no_predicate_raises(make):
    assert status_of(make()) is None
    assert [predicate(make()) for predicate in PREDICATES] == [False] * 6


def test_an_unknown_code_reads_as_unknown():
    assert status_of(absl_like(99)).code is StatusCode.UNKNOWN


@pytest.mark.parametrize(
    "spelling",
    [4, "4", "deadline_exceeded", "DeadlineExceeded", " deadline-exceeded ", "StatusCode.DEADLINE_EXCEEDED"],
)
def test_a_code_reads_the_same_however_it_is_spelled(spelling):
    assert Status(spelling) == Status(StatusCode.DEADLINE_EXCEEDED)


@pytest.mark.parametrize(
    "bad", [(17,), (-1,), ("-1",), ("1-4",), (True,), (14, b"x"), (14, "", {"url": "text"})]
)
def test_a_bad_status_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match=r"status code|message|payloads"):
        Status(*bad)


def test_a_status_is_frozen_and_keeps_its_own_payloads():
    payloads = {"a": b"1"}
    status = Status(14, "m", payloads)
    payloads.clear()
    assert status.payloads == {"a": b"1"} and Status(14, "m", {"a": b"1"}) in {status}
    with pytest.raises(AttributeError):
        status.code = StatusCode.OK
    with pytest.raises(ValueError, match="not an error"):
        StatusError(Status("OK"))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
@pytest.mark.parametrize(
    "make",
    [
        lambda: StatusError(anew.make_coordination_error(Status(14, "m", {"a": b"1"}), "w", 7)),
        lambda: anew.DebuggerError("PARAM_TYPE_ERROR", "{x}"),
        lambda: RetryableGRPCError(pushback("5")),
        lambda: anew.RetryableAbslStatusError("x"),
    ],
)
def test_errors_pickle_and_copy_whole(make, clone):
    error = make()
    error.add_note("kept")
    other = clone(error)
    assert (type(other), str(other), other.__notes__) == (type(error), str(error), ["kept"])
    assert status_of(other) == status_of(error) and anew.has_retry_hint(other) == anew.has_retry_hint(error)


async def test_a_real_sync_error_is_read_and_wraps_as_a_complete_call(serve):
    import asyncio

    server = await serve()
    server.fail("UNAVAILABLE")
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as caught:
        await asyncio.to_thread(Stub(channel).Get, Note())
    assert is_retryable(caught.value) and status_of(caught.value) == Status(14, "injected fault")
    call = pickle.loads(pickle.dumps(RetryableGRPCError(caught.value)))
    assert isinstance(call, grpc.Call) and (call.code(), call.details()) == (
        StatusCode.UNAVAILABLE,
        "injected fault",
    )
    assert (call.is_active(), call.cancel(), call.add_callback(print), call.time_remaining()) == (
        False,
    ) * 3 + (None,)
