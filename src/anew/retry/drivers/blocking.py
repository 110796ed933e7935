"""The driver for a plain function. Its run's coroutines block instead of yielding, so it needs no loop."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import lru_cache
from math import inf
from typing import Any

from anew.retry import scope as scopes
from anew.retry.matching import truth
from anew.retry.plan import Plan
from anew.retry.run import Run, failure_of, first_try_succeeded
from anew.retry.safety import effects
from anew.retry.scope import Scope, Timed
from anew.retry.timing import clock


def blocking(plan: Plan) -> Callable[..., Any]:
    function, until = plan.function, plan.options.until
    has_breaker = plan.options.breaker is not None

    def retried(*args: Any, **kwargs: Any) -> Any:
        started = clock.now()
        run = Run(plan, (started, None, 0), args, kwargs) if has_breaker else None
        try:
            while True:
                if run is not None:
                    scope = run.begin_cheaply()
                elif plan.is_timed:
                    scope = Timed(plan, started + plan.options.timeout, inf)
                else:
                    scope = Scope() if effects.in_use else None
                try:
                    if scope is None:
                        result = function(*args, **kwargs)
                    else:
                        with scope:
                            result = function(*args, **kwargs)
                except Exception as error:
                    run = run or Run(plan, (started, None, 0), args, kwargs, 1, scope)
                    if not complete(run.failed(failure_of(error, scope))):
                        raise
                else:
                    if _is_awaitable(result.__class__):
                        raise _not_blocking(plan, result)
                    if until is None or truth(until(result)):
                        if run is not None:
                            complete(run.succeeded())
                        elif plan.budget.listening or scopes.current.get() is not None:
                            first_try_succeeded(plan, args, kwargs)
                        return result
                    run = run or Run(plan, (started, None, 0), args, kwargs, 1, scope)
                    complete(run.not_ready(result, scope))
                complete(run.rest())
        finally:
            if run is not None:
                run.close()

    return retried


def complete(step: Awaitable[Any] | None) -> Any:
    """The result of a coroutine that never yields."""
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
        f"{plan.name} gave an awaitable, whose errors `blocking` would never see; "
        "use @policy or policy.call(f) for async code"
    )
