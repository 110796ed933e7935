import copy
import pickle
import time
from dataclasses import dataclass
from datetime import timedelta
from email.utils import formatdate

import pytest
from google.rpc.error_details_pb2 import RetryInfo
from hypothesis import given
from hypothesis import strategies as st

import anew
from anew import RetryableError, Status, StatusError, has_retry_hint, is_retryable
from anew.errors.retry_after import delay_in
from anew.errors.retryable import DETAILS_KEY
from anew.errors.trailer import write_status
from tests.support.errors import Hints, Hostile, HostileStatus, hints_of
from tests.support.flaky import pushback, rpc_error


def retry_info(seconds, url="type.googleapis.com/google.rpc.RetryInfo"):
    return StatusError(Status(8, "", {url: RetryInfo(retry_delay={"seconds": seconds}).SerializeToString()}))


def translated(cause, error=None):
    error = error or LookupError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (TimeoutError(), Hints(timed_out=True)),
        (rpc_error("DEADLINE_EXCEEDED"), Hints(timed_out=True)),
        (rpc_error("RESOURCE_EXHAUSTED"), Hints(throttled=True)),
        (pushback("1500"), Hints(delay=1.5, restarts_schedule=True)),
        (pushback("-1"), Hints(refused=True)),
        (retry_info(3), Hints(throttled=True, delay=3)),
        (RetryableError(retry_after=0), Hints(delay=0)),
        (translated(translated(retry_info(3))), Hints(throttled=True, delay=3)),
        (
            translated(pushback("2000"), RetryableError(retry_after=1)),
            Hints(delay=2, restarts_schedule=True),
        ),
        (translated(pushback("2000"), RetryableError(retry_after=3)), Hints(delay=3)),
        (ExceptionGroup("", [TimeoutError(), retry_info(3), pushback("1")]), Hints(True, True, 3)),
        (ExceptionGroup("", [retry_info(3), pushback("-1")]), Hints(throttled=True, refused=True)),
    ],
)
def test_what_errors_advise(error, advice):
    assert hints_of(error) == advice


def test_an_error_that_says_nothing_gives_no_hint():
    circular, handling = LookupError(), KeyError()
    circular.__cause__, handling.__context__ = translated(circular), retry_info(3)
    quiet = [KeyError(), RetryableError(), rpc_error(), OSError(), Hostile(), HostileStatus()]
    for error in [*quiet, circular, handling] * 2:
        assert hints_of(error) == Hints()


def test_as_a_predicate_has_retry_hint_judges_the_error_itself():
    assert has_retry_hint(ExceptionGroup("", [retry_info(3)])) and has_retry_hint(retry_info(3).status)
    assert not has_retry_hint(translated(retry_info(3)))


@pytest.mark.parametrize("prefix", ["", "/", "types.example.com/v1/"])
def test_only_the_last_segment_of_a_type_url_names_the_type(prefix):
    def moved(status):
        payloads = {prefix + url.partition("/")[2]: value for url, value in status.payloads.items()}
        return Status(status.code, status.message, payloads)

    assert hints_of(retry_info(3, f"{prefix}google.rpc.RetryInfo")).delay == 3
    assert hints_of(retry_info(3, f"{prefix}not.google.rpc.RetryInfo")).delay is None
    assert (
        anew.debugger_error(moved(anew.DebuggerError("TENSOR_HIT_ERROR").status)).code.name
        == "TENSOR_HIT_ERROR"
    )
    barrier = anew.BarrierPayload("b", 2)
    assert (
        anew.barrier_payload(Status(14, "", {f"{prefix}tensorflow.BarrierError": barrier.to_bytes()}))
        == barrier
    )

    verdict = moved(anew.make_coordination_error(Status(14), "worker", 7))
    received = rpc_error("UNAVAILABLE", (DETAILS_KEY, write_status(verdict)[1]))
    for error in (StatusError(verdict), received):
        assert not is_retryable(error) and anew.coordination_payload(error).task == 7
    assert anew.coordination_payload(anew.make_coordination_error(verdict, "worker", 8)).task == 8
    large = Status(14, "", {f"{prefix}tensorflow.CoordinationServiceError": bytes(9000)})
    assert not is_retryable(rpc_error("UNAVAILABLE", (DETAILS_KEY, write_status(large)[1])))


@pytest.mark.parametrize(
    ("value", "delay"),
    [
        (" 120 ", 120),
        ("0", 0),
        (".5", 0.5),
        ("3, 5", 5),
        ("9" * 150, 1e10),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 0),
    ]
    + [(value, None) for value in ("", "-1", "nan", "inf", "1e3", "1_0", "٣", "5 s", "9" * 10**6)]
    + [("Sun, 31 Feb 2099 08:49:37 GMT", None), (f"Sun, 06 Nov {'9' * 30} 08:49:37 GMT", None)],
    ids=lambda value: str(value)[:30],
)
def test_retry_after_values(value, delay):
    assert delay_in({"retry-after": value, "retry-after-ms": "unreadable"}) == delay


def test_a_date_without_a_readable_date_header_is_measured_from_our_clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    assert delay_in({"retry-after": formatdate(1e9 + 30, usegmt=True), "date": "today"}) == 30


@given(
    st.text()
    | st.from_regex(r"\w{3},? \d{1,3}[ -]Nov[ -]\d{1,6} \d\d:\d\d(:\d\d)? [+-]?\w{0,6}", fullmatch=True)
)
def test_any_header_gives_a_usable_delay_or_none(value):
    delay = delay_in({"retry-after": value, "date": value[::-1]})
    assert delay is None or 0 <= delay < float("inf")


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (2, 2),
        (timedelta(minutes=1), 60),
        ("2.5", 2.5),
        (-3, 0),
        (10**400, 1e10),
        ("soon", None),
        (None, None),
    ],
    ids=lambda value: str(value)[:10],
)
def test_retry_after_takes_seconds_a_timedelta_or_a_header(given, seconds):
    error = RetryableError("busy", retry_after=given)
    assert (error.retry_after, hints_of(error).delay, str(error)) == (seconds, seconds, "busy")


@pytest.mark.parametrize("bad", [True, [1], float("nan")])
def test_a_bad_retry_after_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="retry_after"):
        RetryableError(retry_after=bad)


class OwnInit(RetryableError):
    def __init__(self, shard):
        self.shard, self.retry_after = shard, timedelta(seconds=2)
        super().__init__(shard)


@dataclass
class NoSuper(RetryableError):
    shard: int


class Disk(RetryableError, OSError):
    pass


class Plugin(RetryableError, ImportError):
    pass


@pytest.mark.parametrize("clone", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_subclasses_keep_their_own_arguments_and_pickle(clone):
    errors = (
        RetryableError("x", retry_after=2),
        OwnInit(1),
        Disk(5, "io", retry_after=2),
        Plugin("x", name="p"),
    )
    plain, own, disk, plugin, bare = map(clone, (*errors, NoSuper(1)))
    assert [hints_of(error).delay for error in (plain, own, disk, plugin, bare)] == [2, 2, 2, None, None]
    assert (own.shard, bare.shard, disk.errno, plugin.name) == (1, 1, 5, "p")
