"""A policy's options, checked and in the form that the decision reads."""

import enum
import os
import random
from collections.abc import Callable, Generator, Iterable
from math import inf
from typing import Any

from anew.errors.retryable import is_retryable
from anew.retry.breaker import Breaker
from anew.retry.budget import Budget
from anew.retry.checks import Duration, count, seconds
from anew.retry.events import Hook
from anew.retry.matching import On, Predicate, matcher

Waits = Generator[Any, Any, Any]
Schedule = Callable[[], Waits]
Jitter = Callable[[float], float]

# Our own generator: workers that all call random.seed(0), or that were forked, must not retry in step.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def twenty_percent(wait: float) -> float:
    return wait * (0.8 + 0.4 * _random.random())


class Default(enum.Enum):
    BUDGET = "the budget of whatever is called"


OWN_BUDGET = Default.BUDGET


class Options:
    """Never changed once made. An absent limit is infinity, so comparing with it needs no special case."""

    __slots__ = (
        "accepts",
        "attempt_timeout",
        "attempts",
        "breaker",
        "budget",
        "guarded",
        "hedge_after",
        "hooks",
        "jitter",
        "max_wait",
        "timeout",
        "wait",
    )

    def __init__(
        self,
        on: On,
        attempts: int | None,
        timeout: Duration | None,
        attempt_timeout: Duration | None,
        wait: Duration | Schedule,
        max_wait: Duration | None,
        jitter: Jitter | None,
        budget: Budget | Default | None,
        breaker: Breaker | None,
        hedge_after: Duration | None,
        hooks: Hook | Iterable[Hook] | None,
    ) -> None:
        self.accepts: Predicate = is_retryable if on is is_retryable else matcher(on)
        self.attempts = inf if attempts is None else count("attempts", attempts)
        self.timeout = inf if timeout is None else seconds("timeout", timeout)
        self.attempt_timeout = inf if attempt_timeout is None else seconds("attempt_timeout", attempt_timeout)
        if not self.attempt_timeout:
            raise ValueError("attempt_timeout must be more than zero; for no limit, pass None")
        self.wait = wait = _schedule(wait) if callable(wait) else _first_wait(wait)
        if max_wait is not None:
            self.max_wait = seconds("max_wait", max_wait)
        else:
            self.max_wait = wait if isinstance(wait, float) and wait > 5.0 else 5.0
        if not (jitter is None or callable(jitter)):
            raise TypeError(f"jitter must be a function such as backoff.full_jitter, or None, not {jitter!r}")
        self.jitter = jitter
        if not (budget is OWN_BUDGET or budget is None or isinstance(budget, Budget)):
            raise TypeError(f"budget must be a Budget() or None, not {budget!r}")
        self.budget = budget
        if not (breaker is None or isinstance(breaker, Breaker)):
            raise TypeError(f"breaker must be a Breaker() or None, not {breaker!r}")
        self.breaker = breaker
        self.hedge_after = None if hedge_after is None else seconds("hedge_after", hedge_after)
        self.hooks = () if hooks is None else _hooks(hooks)
        # Whether even a first try needs a Run.
        self.guarded = not (timeout is None and attempt_timeout is None and breaker is None)

    def refuse_hedging(self, what: str) -> None:
        if self.hedge_after is not None:
            raise ValueError(f"hedge_after is for calls and unary RPCs; give {what} a policy without it")


def _first_wait(wait: object) -> float:
    if type(wait) is not float and isinstance(wait, Generator):
        raise TypeError(
            "wait takes the generator function, as in backoff.fibo or partial(backoff.expo, factor=2)"
        )
    first = seconds("wait", wait)
    if first == inf:
        raise ValueError("wait must be finite")
    return first


def _schedule(wait: Schedule) -> Schedule:
    try:
        waits = wait()
    except TypeError as error:
        raise TypeError(
            f"wait must be callable without arguments; bind them with partial(): {error}"
        ) from None
    if not isinstance(waits, Generator):
        raise TypeError(f"wait must be a time or a wait generator such as backoff.fibo, not {wait!r}")
    return wait


def _hooks(hooks: Hook | Iterable[Hook]) -> tuple[Hook, ...]:
    found = tuple(hooks) if isinstance(hooks, Iterable) and not callable(hooks) else (hooks,)
    if not all(map(callable, found)):
        raise TypeError(f"hooks must be callables that take an Event, not {hooks!r}")
    return found
