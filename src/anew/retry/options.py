"""A policy's options, checked and in the form that a run reads."""

import enum
from collections.abc import Callable, Generator, Iterable
from math import inf
from typing import Any

from anew.errors.retryable import is_retryable
from anew.retry.checks import Duration, count, seconds
from anew.retry.events import Hook
from anew.retry.gates.breaker import Breaker
from anew.retry.gates.budget import Budget
from anew.retry.matching import On, Predicate, matcher, plain_predicate
from anew.retry.schedule import Jitter, WaitGenerator


class Default(enum.Enum):
    BUDGET = "the budget of whatever is called"


OWN_BUDGET = Default.BUDGET


class Options:
    """Never changed once made. An absent limit is infinity, so comparing with it needs no special case."""

    __slots__ = (
        "attempt_timeout",
        "attempts",
        "breaker",
        "budget",
        "hedge_after",
        "hooks",
        "idempotent",
        "jitter",
        "max_wait",
        "on",
        "timeout",
        "until",
        "wait",
    )

    def __init__(
        self,
        on: On,
        attempts: int | None,
        timeout: Duration | None,
        attempt_timeout: Duration | None,
        wait: Duration | WaitGenerator,
        max_wait: Duration | None,
        jitter: Jitter | None,
        budget: Budget | Default | None,
        breaker: Breaker | None,
        hedge_after: Duration | None,
        hooks: Hook | Iterable[Hook] | None,
        until: Predicate | None,
        idempotent: bool,
    ) -> None:
        self.on: Callable[[Any], bool] = is_retryable if on is is_retryable else matcher(on)
        self.attempts = inf if attempts is None else count("attempts", attempts)
        self.timeout = inf if timeout is None else seconds("timeout", timeout)
        self.attempt_timeout = inf if attempt_timeout is None else seconds("attempt_timeout", attempt_timeout)
        if not self.attempt_timeout:
            raise ValueError("attempt_timeout must be more than zero; for no limit, pass None")
        self.wait = _wait_generator(wait) if callable(wait) else _first_wait(wait)
        self.max_wait = None if max_wait is None else seconds("max_wait", max_wait)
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
        self.until = None if until is None else plain_predicate("until", until)
        if not isinstance(idempotent, bool):
            raise TypeError(f"idempotent must be True or False, not {idempotent!r}")
        self.idempotent = idempotent

    def replace(self, changes: dict[str, Any]) -> "Options":
        settings = {name: getattr(self, name) for name in self.__slots__}
        if unknown := changes.keys() - settings.keys():
            raise TypeError(f"{min(unknown)} is not an option of retrying(); they are {', '.join(settings)}")
        if self.attempts == inf:
            settings["attempts"] = None
        return Options(**settings | changes)

    def only_for_calls(self, what: str, *names: str) -> None:
        """Refuse the named options, which `what` cannot honour."""
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(
                    f"{name} is for calls, and {what} cannot honour it; use replace({name}=None)"
                )


def _first_wait(wait: object) -> float:
    if type(wait) is not float and isinstance(wait, Generator):
        raise TypeError(
            "wait takes the generator function, as in backoff.fibo or partial(backoff.expo, factor=2)"
        )
    first = seconds("wait", wait)
    if first == inf:
        raise ValueError("wait must be finite")
    return first


def _wait_generator(wait: WaitGenerator) -> WaitGenerator:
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
