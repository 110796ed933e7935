import asyncio
import logging
import threading

import pytest

from anew import RetryableError, retrying
from anew.retry import logs
from tests.support.flaky import Flaky, rpc_error
from tests.support.virtual import on_asyncio, on_both

SECRET = "http://user:password@host/?key=SECRET"


def reraises(event):
    raise LookupError from event.error


@pytest.mark.parametrize("error", [RetryableError(SECRET), rpc_error(details=SECRET)])
@pytest.mark.parametrize(
    "options", [{}, {"hooks": lambda event: 1 / 0}, {"on": lambda error: 1 / 0}, {"hooks": reraises}]
)
@on_both
async def test_no_text_and_no_argument_is_logged_at_info_or_above(caplog, error, options):
    caplog.set_level("INFO")
    with pytest.raises(type(error)):
        await retrying(**options).call(Flaky(error=error), SECRET)
    assert "gave up" in caplog.text and type(error).__name__ in caplog.text
    assert "password" not in caplog.text + str([vars(record) for record in caplog.records])


@on_both
async def test_a_record_has_the_events_fields_and_the_errors_code(caplog):
    await retrying(jitter=None).call(Flaky(2, rpc_error))
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    assert {name: value for name, value in vars(caplog.records[1]).items() if name.startswith("anew_")} == {
        "anew_kind": "retry",
        "anew_operation": "tests.support.flaky.Flaky",
        "anew_attempt": 2,
        "anew_error": "AioRpcError(UNAVAILABLE)",
        "anew_wait": 0.2,
        "anew_elapsed": 0.1,
        "anew_reason": "backoff",
    }


@on_both
async def test_debug_has_every_event_with_its_text_on_one_line(caplog):
    caplog.set_level("DEBUG", "anew")
    await retrying(attempts=9).call(
        Flaky(8, rpc_error(details="a\nERROR \x1b[31m%s {x} \ud800" + "x" * 9000))
    )
    lines = [record.getMessage() for record in caplog.records if record.levelname == "DEBUG"]
    assert len(lines) == 8 and all(line.isprintable() and len(line) < 500 for line in lines)
    assert r"a\nERROR" in lines[0]


def summaries(caplog):
    return [record.anew_counts for record in caplog.records if getattr(record, "anew_kind", "") == "summary"]


@on_asyncio
async def test_a_storm_is_a_few_lines_and_then_counts_that_add_up(caplog):
    policy = retrying(attempts=2, budget=None)
    for _ in range(12):
        await asyncio.gather(*(policy.call(Flaky()) for _ in range(100)), return_exceptions=True)
        await asyncio.sleep(1)
    logs.start_afresh()
    assert len(caplog.records) == 10 + len(summaries(caplog)) == 13
    for sort in ("retries", "give-ups"):
        assert sum(counts[sort] for counts in summaries(caplog)) == 1200 - 5
    assert "more; the last error was RetryableError" in caplog.records[-1].getMessage()


@on_asyncio
async def test_each_operation_has_its_own_first_lines_and_gets_them_back_after_a_quiet_time(caplog):
    async def other():
        raise RetryableError

    await retrying(attempts=None, wait=0).call(Flaky(50))
    with pytest.raises(RetryableError):
        await retrying(attempts=1).call(other)
    assert len(caplog.records) == 6
    await asyncio.sleep(60)
    await retrying().call(Flaky(1))
    assert summaries(caplog) == [{"retries": 45}] and caplog.records[-1].anew_kind == "retry"


def test_the_last_summary_needs_no_further_event(caplog, monkeypatch):
    written = threading.Event()

    class Watcher(logging.Filter):
        def filter(self, record):
            if record.anew_kind == "summary":
                written.set()
            return True

    monkeypatch.setattr(logs, "_PERIOD", 0.2)
    monkeypatch.setattr(logs, "_timer", None)
    monkeypatch.setattr(logs.logger, "filters", [Watcher()])
    asyncio.run(retrying(attempts=None, wait=0).call(Flaky(50)))
    assert written.wait(30)


@on_asyncio
async def test_a_broken_hook_does_not_flood_the_log(caplog):
    await retrying(attempts=None, wait=0, hooks=lambda event: 1 / 0).call(Flaky(100))
    assert sum(record.levelname == "ERROR" for record in caplog.records) == 5
