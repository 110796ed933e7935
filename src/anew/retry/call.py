"""The driver for a call."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from anew.retry import clock
from anew.retry.events import Reason
from anew.retry.hedge import hedging
from anew.retry.inputs import has_one_shot_input
from anew.retry.operation import operation_of
from anew.retry.options import Options
from anew.retry.run import Run, budget_of, restore_retries
from anew.retry.runtime import current_task
from anew.retry.scope import current


def calling(
    options: Options, function: Callable[..., Awaitable[Any]]
) -> Callable[..., Coroutine[Any, Any, Any]]:
    """`function` with retries. A first try that needs no guard allocates nothing for them."""
    operation = operation_of(function)
    if options.hedge_after is not None:
        return hedging(options, operation, function)
    budget, guarded = budget_of(options, operation), options.guarded

    async def retried(*args: Any, **kwargs: Any) -> Any:
        started = clock.now()
        task = current_task()
        cancels = 0 if task is None else task.cancelling()
        run = Run(options, operation, started, task, cancels) if guarded else None
        while True:
            try:
                if run is None:  # Passing on empty keywords would cost a tenth of a first try.
                    result = await (function(*args, **kwargs) if kwargs else function(*args))
                else:
                    with run.attempt():
                        result = await function(*args, **kwargs)
            except Exception as error:
                if run is None:
                    run = Run(options, operation, started, task, cancels, 1)
                if type(error) is TypeError and error.__traceback__ and not error.__traceback__.tb_next:
                    run.abandon()
                    raise  # Raised in this frame: the arguments are wrong, or the function is not async.
                if run.stop is None and has_one_shot_input(function, args, kwargs):
                    run.stop = Reason.SPENT_INPUT
                if not await run.failed(error):
                    raise
            else:
                if run is None:
                    if budget is not None:
                        budget.successes += 1
                    if current.get() is not None:
                        restore_retries(current.get(), operation)
                elif hooks := run.succeeded():
                    await hooks
                return result
            await run.rest()

    return retried
