"""The driver for a plain function. Its run's coroutines block instead of yielding, so it needs no loop."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache
from math import inf
from typing import Any

from anew.retry import clock, effects, scope
from anew.retry.guard import Guard, failure_of
from anew.retry.matching import truth
from anew.retry.plan import Plan
from anew.retry.run import Run, first_try_succeeded


def blocking(plan: Plan) -> Callable[..., Any]:
    function, until = plan.function, plan.options.until
    has_breaker = plan.options.breaker is not None

    def retried(*args: Any, **kwargs: Any) -> Any:
        started = clock.now()
        run = Run(plan, started, None, 0, args, kwargs) if has_breaker else None
        try:
            while True:
                guard: scope.Scope | None = None
                if run is not None:
                    guard = run.begin()
                elif plan.is_timed:
                    guard = Guard(plan, started + plan.options.timeout, inf)
                elif effects.in_use or not plan.operation.has_succeeded:
                    guard = scope.Scope()
                try:
                    if guard is None:
                        result = function(*args, **kwargs)
                    else:
                        with guard:
                            result = function(*args, **kwargs)
                except Exception as error:
                    run = run or Run(plan, started, None, 0, args, kwargs, 1, guard)
                    if not _complete(run.failed(failure_of(error, guard))):
                        raise
                else:
                    if _is_awaitable(result.__class__):
                        raise _not_blocking(plan, result)
                    if until is not None and not truth(until(result)):
                        run = run or Run(plan, started, None, 0, args, kwargs, 1, guard)
                        _complete(run.wait_to_poll(result, guard))
                        continue
                    if run is not None:
                        _complete(run.succeeded())
                    elif (
                        not plan.operation.has_succeeded
                        or plan.budget.listening
                        or scope.current.get() is not None
                    ):
                        first_try_succeeded(plan, args, kwargs)
                    return result
                _complete(run.rest())
        except BaseException:
            if run is not None:
                run.abandon()
            raise

    return retried


def _complete(step: Awaitable[Any] | None) -> Any:
    try:
        return None if step is None else next(step.__await__())
    except StopIteration as finished:
        return finished.value


@lru_cache(maxsize=1024)
def _is_awaitable(kind: Any) -> bool:
    return issubclass(kind, Awaitable)


def _not_blocking(plan: Plan, result: Any) -> TypeError:
    if isinstance(result, Coroutine):
        result.close()
    return TypeError(
        f"{plan.operation.name} gave an awaitable, whose errors `blocking` would never see; "
        "use @policy or policy.call(f) for async code"
    )
