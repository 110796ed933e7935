"""The driver for a hedged call."""

from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from logging import INFO
from math import inf
from typing import Any

from anew.retry import clock
from anew.retry.decision import may_hedge
from anew.retry.events import EventKind, Reason
from anew.retry.inputs import has_one_shot_input
from anew.retry.operation import Operation
from anew.retry.options import Options
from anew.retry.run import Run
from anew.retry.runtime import Signal, Tasks, current_task

# These end the call at once. Any other reason only stops further attempts from starting.
_FATAL = (Reason.NOT_RETRYABLE, Reason.CALLBACK, Reason.TIMEOUT, Reason.SEND_ONCE)


def hedging(
    options: Options, operation: Operation, function: Callable[..., Awaitable[Any]]
) -> Callable[..., Coroutine[Any, Any, Any]]:
    async def hedged(*args: Any, **kwargs: Any) -> Any:
        task = current_task()
        run = Run(options, operation, clock.now(), task, task.cancelling() if task else 0)
        if has_one_shot_input(function, args, kwargs):
            run.stop = Reason.SPENT_INPUT

        async def attempt() -> Any:
            with run.attempt():
                return await function(*args, **kwargs)

        while True:
            result, error, verdict = await race(run, attempt)
            if error is None:
                if hooks := run.succeeded():
                    await hooks
                return result
            if not isinstance(error, Exception) or not await run.failed(error, verdict):
                raise error
            error = None
            await run.rest()

    return hedged


Outcome = tuple[Any, BaseException | None, float | Reason]


async def race(run: Run, attempt: Callable[[], Awaitable[Any]]) -> Outcome:
    """Start attempts beside a slow one, until one succeeds, one fails for good, or all have failed.

    Gives a result, or an error and the decision on it. The losers are cancelled and awaited.
    """
    delay = run.options.hedge_after or 0.0
    outcomes: deque[Outcome] = deque()
    signal = Signal()
    over = False

    async def contend(hedge: bool = True) -> None:
        try:
            # Hooks run here, so that a slow one delays this attempt alone.
            if hedge and (hooks := run.emit(INFO, EventKind.RETRY, None, 0.0, Reason.HEDGE)):
                await hooks
            outcomes.append((await attempt(), None, 0.0))
        except Exception as error:
            if not over:
                outcomes.append((None, error, run.judge(error, clock.now())))
        except BaseException as error:
            outcomes.append((None, error, Reason.CANCELLED))
            raise
        finally:
            signal.set()

    async with Tasks() as tasks:
        try:
            tasks.start(lambda: contend(hedge=False))
            running, due, not_before = 1, clock.now() + delay, 0.0
            chances = run.options.attempts - run.turns - 1
            while True:
                if not outcomes:
                    signal = Signal()
                    await signal.wait(max(0.0, due - clock.now()))
                now = clock.now()
                if not outcomes:
                    chances -= 1  # A hedge that the budget denies is sat out.
                    due = now + max(delay, 0.001) if chances > 0 else inf
                    allowed = chances >= 0 and not (run.sent_once or run.has_one_try())
                    if allowed and may_hedge(run, now, run.limit()):
                        run.paid = False  # Hedges earn no refund.
                        running += 1
                        tasks.start(contend)
                    continue
                result, error, verdict = (
                    next((o for o in outcomes if o[1] is None), None) or outcomes.popleft()
                )
                running -= 1
                if not isinstance(error, Exception) or verdict in _FATAL:
                    return result, error, verdict
                if not running:
                    if not isinstance(verdict, Reason):
                        verdict = max(verdict, not_before - now)
                    return None, error, verdict
                run.remember(error)
                if isinstance(verdict, Reason):
                    run.stop = run.stop or verdict
                elif run.hinted:
                    due = not_before = max(not_before, now + verdict)
                else:
                    due = max(not_before, min(due, now + verdict))
        except BaseException:
            run.abandon()
            raise
        finally:
            over = True
