import asyncio
from datetime import timedelta
from functools import partial

import backoff
import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo

from anew import Breaker, Budget, RetryableError, Status, StatusError, has_retry_hint, is_retryable, retrying
from tests.support.flaky import Flaky, note, pushback, rpc_error
from tests.support.virtual import now, on_asyncio, on_both

NAN = float("nan")
BAD = {
    "attempts": [0, -1, 1.5, True, "3"],
    "timeout": [-1, NAN, "5", timedelta(seconds=-1)],
    "attempt_timeout": [0, -1, NAN],
    "wait": [-1, NAN, float("inf"), None, backoff.expo(), backoff.runtime, lambda: 1],
    "max_wait": [-1, NAN],
    "jitter": [0.2, False],
    "on": [
        "UNAVALABLE",
        [],
        17,
        "OK",
        None,
        True,
        int,
        asyncio.CancelledError,
        asyncio.sleep,
        KeyError(),
        b"x",
    ],
    "budget": [10, Budget],
    "breaker": [5, Breaker],
    "hedge_after": [-1, NAN],
    "hooks": [1, [1], "print"],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in BAD.items() for value in values]
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        retrying(**{name: value})


@pytest.mark.parametrize("value", [3, OSError, None])
def test_options_are_keywords(value):
    with pytest.raises(TypeError, match="keywords"):
        retrying(value)


def test_a_policy_is_immutable():
    with pytest.raises(AttributeError):
        retrying().attempts = 2


@pytest.mark.parametrize(
    "on", ["unavailable", 14, "14", [grpc.StatusCode.UNAVAILABLE], {KeyError, 14}, iter([14])]
)
@on_asyncio
async def test_codes_match_however_they_are_given(on):
    policy = retrying(on=on)
    assert await policy.call(Flaky(2, rpc_error)) == "ok"
    with pytest.raises(grpc.RpcError):
        await policy.call(Flaky(1, rpc_error("FAILED_PRECONDITION")))


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({}, [0.1, 0.2, 0.4, 0.8]),
        ({"wait": timedelta(seconds=2)}, [2, 4, 5, 5]),
        ({"wait": 30}, [30] * 4),
        ({"wait": 1, "max_wait": 3, "jitter": lambda wait: wait * 2}, [2, 4, 6, 6]),
        ({"wait": backoff.fibo}, [1, 1, 2, 3]),
        ({"wait": partial(backoff.constant, interval=[1, 2])}, [1, 2]),
        ({"wait": partial(backoff.runtime, value=lambda error: error.args[0])}, [0.7] * 4),
    ],
)
@on_both
async def test_schedules(options, waits):
    flaky = Flaky(error=RetryableError(0.7))
    with pytest.raises(RetryableError):
        await retrying(**{"jitter": None, **options}).call(flaky)
    assert flaky.waits == waits


@on_asyncio
async def test_default_jitter_is_a_fifth_either_way():
    flaky = Flaky(500)
    await retrying(wait=5, attempts=None, budget=None).call(flaky)
    assert 4 <= min(flaky.waits) < 4.2 and 5.8 < max(flaky.waits) <= 6


@pytest.mark.parametrize("wait", [0, backoff.expo, partial(backoff.expo, factor=0.1)])
@on_asyncio
async def test_an_uncapped_schedule_does_not_overflow(wait):
    assert await retrying(wait=wait, attempts=None, budget=None).call(Flaky(1100)) == "ok"


def broken(_):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    "options",
    [
        {"on": broken},
        {"jitter": broken},
        {"wait": partial(backoff.runtime, value=broken)},
        {"jitter": lambda _: NAN},
    ],
)
@on_both
async def test_a_broken_callback_does_not_hide_the_error(options, caplog):
    with pytest.raises(RetryableError) as caught:
        await retrying(**options).call(Flaky())
    assert "function failed" in note(caught.value) and caplog.records[0].exc_info


def retry_info(seconds, code="UNAVAILABLE"):
    info = RetryInfo(retry_delay={"seconds": seconds}).SerializeToString()
    return StatusError(Status(code, "", {"type.googleapis.com/google.rpc.RetryInfo": info}))


@on_both
async def test_pushback_sets_the_wait_and_restarts_the_schedule():
    errors = iter([rpc_error(), rpc_error(), pushback("7000"), rpc_error()])
    flaky = Flaky(4, lambda: next(errors))
    await retrying(attempts=6, max_wait=1, jitter=lambda wait: wait / 2).call(flaky)
    assert flaky.waits == [0.05, 0.1, 7, 0.05]


@pytest.mark.parametrize("value", ["-1", "", "soon", "1.5", "nan", "9" * 5000, "٣", "60001", str(-(2**63))])
@on_asyncio
async def test_a_refusal_or_a_hostile_hint_ends_the_retries_at_once(value):
    flaky = Flaky(error=pushback(value))
    with pytest.raises(grpc.RpcError):
        await retrying().call(flaky)
    assert (flaky.calls, now()) == (1, 0)


@on_both
async def test_a_long_hint_is_followed_only_within_the_deadline():
    assert await retrying(timeout=100).call(Flaky(1, retry_info(90))) == "ok"
    with pytest.raises(StatusError):
        await retrying(timeout=5).call(Flaky(1, retry_info(6)))


@on_both
async def test_a_hint_alone_makes_nothing_retryable():
    with pytest.raises(StatusError):
        await retrying().call(Flaky(1, retry_info(1, "RESOURCE_EXHAUSTED")))
    assert await retrying(on=(is_retryable, has_retry_hint)).call(Flaky(1, retry_info(1, 8))) == "ok"
    assert not has_retry_hint(pushback("-1")) and not has_retry_hint(rpc_error())
