import asyncio
import contextlib

import backoff
from hypothesis import given, settings
from hypothesis import strategies as st

from anew import Breaker, Budget, RetryableError, retrying
from tests.support.flaky import pushback
from tests.support.forms import as_block, as_call, as_stream
from tests.support.virtual import VirtualLoop, now, run_asyncio

TIMES = st.sampled_from([0.01, 0.1, 0.33, 1, 2.5, 7])
ERRORS = [None, RetryableError, RetryableError, KeyError, lambda: pushback("1500"), lambda: pushback("-1")]


OPTIONS = st.fixed_dictionaries(
    {"attempts": st.integers(1, 6), "jitter": st.sampled_from([None, lambda wait: wait * 1.2])},
    optional={
        "on": st.just(Exception),
        "timeout": TIMES,
        "attempt_timeout": TIMES,
        "wait": TIMES | st.sampled_from([0, backoff.fibo]),
        "max_wait": TIMES,
        "budget": st.none() | st.builds(Budget),
        "breaker": st.builds(Breaker, st.integers(1, 3), TIMES),
        "hedge_after": TIMES,
        "hooks": st.just(lambda event: asyncio.sleep(0.05 * (event.kind == "retry"))),
    },
)


@settings(max_examples=600)
@given(
    OPTIONS,
    st.sampled_from([as_call, as_block, as_stream]),
    st.lists(st.tuples(TIMES, st.sampled_from(ERRORS), st.booleans()), min_size=7, max_size=7),
    st.none() | TIMES,
)
def test_no_mix_of_options_breaks_the_limits(options, form, script, cancel_at):
    started, running, cancelled = [], [], []

    async def attempt():
        takes, error, converts = script[len(started)]
        started.append((now(), bool(cancelled)))
        running.append(1)
        try:
            await asyncio.sleep(takes)
        except asyncio.CancelledError:
            if converts:
                raise RetryableError from None
            raise
        finally:
            running.pop()
        if error:
            raise error()

    async def main():
        task = asyncio.create_task(
            (as_call if "hedge_after" in options else form)(retrying(**options), attempt)
        )
        if cancel_at:
            asyncio.get_running_loop().call_later(
                cancel_at + 0.0007, lambda: task.cancel() and cancelled.append(1)
            )
        with contextlib.suppress(Exception, asyncio.CancelledError):
            await task
        assert 1 <= len(started) <= options["attempts"] and not running
        assert now() <= options.get("timeout", 1e9) + 1e-6
        assert not any(after_cancel for _, after_cancel in started)
        assert task.cancelled() == bool(cancelled)

    run_asyncio(main, VirtualLoop)
