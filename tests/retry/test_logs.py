import asyncio
import logging
import threading

import pytest

from anew import Breaker, RetryableError, retrying
from anew.retry.reporting import logs
from tests.support.flaky import Flaky, note, rpc_error
from tests.support.process import run_python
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
        "anew_origin": None,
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


@on_asyncio
async def test_the_last_summary_needs_no_further_event_and_no_thread(caplog):
    threads = set(threading.enumerate())
    await retrying(attempts=None, wait=0).call(Flaky(50))
    assert set(threading.enumerate()) <= threads and not summaries(caplog)
    await asyncio.sleep(5.1)
    assert summaries(caplog) == [{"retries": 45}]


AT_EXIT = """
from anew import retrying
left = [OSError] * 7
@retrying(on=OSError, wait=0, attempts=10).blocking
def flush():
    if left:
        raise left.pop()
class Client:
    def __del__(self):
        flush()
        print("flushed")
client = Client()
"""


def test_retries_work_as_the_interpreter_exits_and_nothing_is_logged_after_the_program():
    assert run_python("-c", AT_EXIT).stdout == "flushed\n"
    ended = run_python("-c", AT_EXIT + "import sys; flush(); print('the end', file=sys.stderr)")
    assert ended.stderr.endswith("the end\n") and ended.stderr.count("retrying") == 5


@on_both
async def test_a_log_handler_that_raises_changes_no_outcome(monkeypatch):
    seen = []
    monkeypatch.setattr(logging.getLogger("anew"), "filters", [lambda record: seen.append(record) or 1 / 0])
    assert await retrying(hooks=lambda event: 1 / 0).call(Flaky(2)) == "ok"
    with pytest.raises(RetryableError):
        await retrying(breaker=Breaker(2)).call(Flaky())
    assert any("has opened" in record.getMessage() for record in seen)


@pytest.mark.parametrize("error", [RetryableError(SECRET), rpc_error(details=SECRET)])
@on_both
async def test_the_note_has_no_errors_text(error):
    with pytest.raises(type(error)) as caught:
        await retrying().call(Flaky(error=error))
    assert type(error).__name__ in note(caught.value) and "password" not in note(caught.value)


@on_asyncio
async def test_a_broken_hook_does_not_flood_the_log(caplog):
    await retrying(attempts=None, wait=0, hooks=lambda event: 1 / 0).call(Flaky(100))
    assert sum(record.levelname == "ERROR" for record in caplog.records) == 5
