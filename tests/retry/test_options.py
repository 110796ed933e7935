import asyncio
import contextlib
import itertools
from datetime import timedelta
from functools import partial

import backoff
import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo

from anew import (
    Breaker,
    Budget,
    RetryableError,
    Status,
    StatusError,
    caused_by,
    has_retry_hint,
    is_retryable,
    retrying,
)
from anew.errors.reading import NOTHING
from anew.retry.schedule import Schedule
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
    "until": [True, asyncio.sleep],
    "idempotent": ["no", 1],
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


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({"wait": partial(backoff.constant, interval=60)}, [60] * 4),
        ({"wait": partial(backoff.constant, interval=[1, 10, 60])}, [1, 10, 60]),
        ({"wait": partial(backoff.constant, interval=[timedelta(minutes=1)])}, [60]),
        ({"wait": partial(backoff.constant, interval=60), "max_wait": 7}, [7] * 4),
        ({"wait": partial(backoff.expo, factor=20)}, [20] * 4),
        ({"wait": partial(backoff.expo, factor=3, max_value=20)}, [3, 6, 12, 20]),
        ({"wait": partial(backoff.expo, factor=3)}, [3, 5, 5, 5]),
        ({"wait": partial(backoff.runtime, value=lambda _: 90), "jitter": backoff.full_jitter}, [90] * 4),
        ({"wait": partial(backoff.runtime, value=lambda _: 90), "max_wait": 7}, [7] * 4),
        ({"wait": partial(backoff.runtime, value=lambda _: -1)}, [0] * 4),
    ],
)
@on_asyncio
async def test_the_default_cap_does_not_overrule_what_the_user_wrote(options, waits):
    flaky = Flaky()
    with pytest.raises(RetryableError):
        await retrying(**{"jitter": None, **options}).call(flaky)
    assert flaky.waits == waits


@pytest.mark.parametrize(
    ("delay", "options", "waits"),
    [
        (1, {}, [1, 2, 4, 5]),
        (9, {}, [9, 9, 9, 9]),
        (9, {"max_wait": 3}, [9, 3, 3, 3]),
        (0, {}, [0, 0.1, 0.2, 0.4]),
        (1, {"wait": partial(backoff.constant, interval=3), "max_wait": 6}, [1, 3, 4, 6]),
        (1, {"wait": partial(backoff.constant, interval=3)}, [1, 3, 4, 5]),
    ],
)
@on_asyncio
async def test_waits_after_a_retry_info_grow_from_its_delay(delay, options, waits):
    errors = [retry_info(delay)]
    flaky = Flaky(4, lambda: errors.pop() if errors else rpc_error())
    await retrying(jitter=None, **options).call(flaky)
    assert flaky.waits == waits


@on_asyncio
async def test_hinted_retries_are_spread_upwards():
    flaky = Flaky(300, retry_info(10))
    await retrying(attempts=None, jitter=backoff.full_jitter).call(flaky)
    assert 10 <= min(flaky.waits) < 10.2 and 10.8 < max(flaky.waits) <= 11


async def answers(error):
    return False


@pytest.mark.parametrize(
    "options",
    [
        {"on": lambda error: answers(error)},
        {"on": lambda error: (False for _ in "x")},
        {"on": lambda error: error.with_traceback},
        {"on": lambda error: OSError},
        {"on": caused_by},
        {"jitter": lambda wait: None},
        {"jitter": lambda wait: "1"},
        {"wait": partial(backoff.runtime, value=lambda error: None)},
        {"wait": partial(backoff.runtime, value=lambda error: True)},
    ],
)
@on_asyncio
async def test_a_callback_that_gives_the_wrong_kind_of_result_is_no_reason_to_retry(options, caplog):
    flaky = Flaky()
    with pytest.raises(RetryableError):
        await retrying(**options).call(flaky)
    assert flaky.calls == 1 and caplog.records[0].exc_info[0] is TypeError


def test_caused_by_follows_explicit_causes_only():
    def chained(*errors, explicit=True):
        for outer, inner in itertools.pairwise(errors):
            setattr(outer, "__cause__" if explicit else "__context__", inner)
        return errors[0]

    matches, loop = caused_by(OSError, ["unavailable"]), KeyError()
    assert matches(OSError()) and matches(chained(KeyError(), ValueError(), rpc_error()))
    assert matches(ExceptionGroup("", [chained(KeyError(), OSError()), OSError()]))
    assert not matches(ExceptionGroup("", [KeyError(), OSError()]))
    assert not matches(chained(KeyError(), OSError(), explicit=False))
    assert not matches(chained(loop, ValueError(), loop))
    with pytest.raises(ValueError, match="empty"):
        caused_by()


@on_both
async def test_replace_derives_a_policy_and_leaves_the_original():
    policy = retrying(on=OSError, attempts=None, wait=1, jitter=None)
    flaky = Flaky(7, OSError)
    assert await policy.replace(wait=30).call(flaky) == "ok" and flaky.waits == [30] * 7
    with pytest.raises(OSError):
        await policy.replace(attempts=1).call(Flaky(1, OSError))
    assert await policy.call(Flaky(7, OSError)) == "ok"
    with pytest.raises(TypeError, match="tries is not an option"):
        policy.replace(tries=1)
    with pytest.raises(ValueError, match="attempts"):
        policy.replace(attempts=0)


@pytest.mark.parametrize(
    ("wait", "max_wait", "count", "span"),
    [
        (0.1, None, 0, 0),
        (0.1, None, 3, 1.4),
        (1.0, None, 4, 2 + 4 + 5 + 5),
        (1.0, 3.0, 3, 2 + 3 + 3),
        (0.0, None, 10**6, 0),
        (5.0, None, 10**6, 5e6),
        ((1.0, 10.0, 60.0), None, 3, 10 + 60 + 60),
        (lambda: (yield from [1, 10, 60]), None, 9, 10 + 60),
        (partial(backoff.constant, interval=2), None, 3, 6),
    ],
)
def test_gates_are_told_how_long_the_rest_of_a_schedule_takes(wait, max_wait, count, span):
    schedule = Schedule(wait, max_wait, None)
    schedule.next(None, NOTHING)
    assert schedule.span(count, None) == pytest.approx(span)


@on_asyncio
async def test_the_note_names_a_hint_that_was_too_long():
    with pytest.raises(StatusError) as caught:
        await retrying().call(Flaky(1, retry_info(120)))
    assert "asked for 120 s" in note(caught.value)


def unprimed_waits():
    for wait in (1, 10, 60, 300):  # noqa: UP028
        yield wait


def primed_waits():
    yield
    for wait in (1, 10, 60, 300):  # noqa: UP028
        yield wait


@pytest.mark.parametrize(
    ("options", "waits"),
    [
        ({"wait": primed_waits}, [1, 10, 60, 300]),
        ({"wait": unprimed_waits}, [1, 10, 60, 300]),
        ({"wait": [1, 10, 60]}, [1, 10, 60, 60]),
        ({"wait": (timedelta(minutes=1), 0), "attempts": 3}, [60, 0]),
        ({"wait": [1, 10, 60], "max_wait": 20}, [1, 10, 20, 20]),
        ({"wait": partial(backoff.expo, factor=2)}, [2, 4, 5, 5]),
    ],
)
@on_both
async def test_the_default_cap_is_only_for_schedules_that_grow_without_end(options, waits):
    with pytest.raises(RetryableError):
        await retrying(jitter=None, **options).call(flaky := Flaky())
    assert flaky.waits == waits


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, 1),
        ({"max_wait": 90}, 1),
        ({"attempts": None}, 2),
        ({"max_wait": 120}, 2),
        ({"wait": [1, 300]}, 2),
    ],
)
@on_both
async def test_a_patient_policy_waits_out_a_long_hint(options, calls):
    flaky = Flaky(1, lambda: RetryableError(retry_after=120))
    with contextlib.suppress(RetryableError):
        await retrying(jitter=None, **options).call(flaky)
    assert flaky.waits == [120] * (calls - 1)


@pytest.mark.parametrize(
    "options",
    [
        {"wait": []},
        {"wait": [1, -1]},
        {"wait": [1, "2"]},
        {"per": "host"},
        {"name": ""},
        {"name": "a\nb"},
        {"name": 1},
        {"on": 200},
        {"on": 600},
        {"on": 42},
    ],
    ids=str,
)
def test_a_bad_list_name_or_status_is_refused_by_its_name(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))}"):
        retrying(**options)


def test_a_generator_may_yield_from_a_list():
    schedule = Schedule(lambda: (yield from [1, 10, 60]), None, None)
    assert [schedule.next(OSError(), NOTHING) for _ in "abc"] == [1, 10, 60]
