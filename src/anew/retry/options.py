"""A policy's options: as users give them, and checked, as a run reads them."""

import enum
import inspect
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from math import inf
from typing import Any, TypedDict

from anew.checks import Duration, count, seconds
from anew.errors.predicates import is_retryable
from anew.retry.gates.breaker import Breaker
from anew.retry.gates.budget import Budget
from anew.retry.matching import On, Predicate, matcher, plain_predicate
from anew.retry.reporting.events import Hook
from anew.retry.schedule import Jitter, Wait, WaitGenerator, twenty_percent


class Keywords(TypedDict, total=False):
    """What `retrying()` and `replace()` take."""

    on: On
    attempts: int | None
    timeout: Duration | None
    attempt_timeout: Duration | None
    wait: Duration | Sequence[Duration] | WaitGenerator
    max_wait: Duration | None
    jitter: Jitter | None
    budget: Budget | None
    breaker: Breaker | None
    hedge_after: Duration | None
    hooks: Hook | Iterable[Hook] | None
    until: Predicate | None
    idempotent: bool
    per: Callable[..., Hashable] | None
    name: str | None


class Default(enum.Enum):
    BUDGET = "the budget of whatever is called"


def _option(default: object, check: Callable[[str, Any], object], if_none: object = ...) -> Any:
    """`check(name, value)` raises, or gives what a run reads. `None` is allowed if it has a meaning."""
    return default, check, if_none


def _instance(kind: Any, described: str) -> Callable[[str, Any], object]:
    def check(name: str, value: object) -> object:
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be {described}, not {value!r}")
        return value

    return check


def _positive_seconds(name: str, value: object) -> float:
    if not (result := seconds(name, value)):
        raise ValueError(f"{name} must be more than zero; for no limit, pass None")
    return result


def _wait(name: str, wait: object) -> Wait:
    if callable(wait):
        return _wait_generator(wait)
    if type(wait) is not float and isinstance(wait, Generator):
        raise TypeError(
            "wait takes the generator function, as in backoff.fibo or partial(backoff.expo, factor=2)"
        )
    if isinstance(wait, list | tuple | range):
        if not wait:
            raise ValueError("wait is empty; give at least one time")
        return tuple(_finite_seconds(name, each) for each in wait)
    return _finite_seconds(name, wait)


def _finite_seconds(name: str, value: object) -> float:
    if (result := seconds(name, value)) == inf:
        raise ValueError(f"{name} must be finite")
    return result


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


def _per(name: str, per: object) -> object:
    if not callable(per) or inspect.iscoroutinefunction(per):
        raise TypeError(f"{name} must be a plain function of the call's arguments, not {per!r}")
    return per


def _name(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {value!r}")
    if not (0 < len(text := value.strip()) <= 200 and text.isprintable()):
        raise ValueError(f"{name} must be one line of 1 to 200 characters, not {value!r:.80}")
    return text


def _hooks(name: str, hooks: Hook | Iterable[Hook]) -> tuple[Hook, ...]:
    found = tuple(hooks) if isinstance(hooks, Iterable) and not callable(hooks) else (hooks,)
    if not all(map(callable, found)):
        raise TypeError(f"{name} must be callables that take an Event, not {hooks!r}")
    return found


class _Table:
    """Each option's type once it is checked, its default, and its check. An absent limit is infinity."""

    on: Callable[[Any], bool] = _option(is_retryable, lambda _, on: matcher(on))
    attempts: float = _option(5, count, inf)
    timeout: float = _option(inf, seconds, inf)
    attempt_timeout: float = _option(inf, _positive_seconds, inf)
    wait: Wait = _option(0.1, _wait)
    max_wait: float | None = _option(None, seconds, None)
    jitter: Jitter | None = _option(
        twenty_percent, _instance(Callable, "a function such as backoff.full_jitter, or None"), None
    )
    budget: Budget | Default | None = _option(Default.BUDGET, _instance(Budget, "a Budget() or None"), None)
    breaker: Breaker | None = _option(None, _instance(Breaker, "a Breaker() or None"), None)
    hedge_after: float | None = _option(None, seconds, None)
    hooks: tuple[Hook, ...] = _option((), _hooks, ())
    until: Predicate | None = _option(None, plain_predicate, None)
    idempotent: bool = _option(False, _instance(bool, "True or False"))
    per: Callable[..., Hashable] | None = _option(None, _per, None)
    name: str | None = _option(None, _name, None)


_TABLE = {name: row for name, row in vars(_Table).items() if not name.startswith("_")}
_DEFAULTS = {name: default for name, (default, _, _) in _TABLE.items()}


class Options(_Table):
    """Never changed once made."""

    def __init__(self, given: Mapping[str, object], base: "Options | None" = None) -> None:
        values = self.__dict__ = (_DEFAULTS if base is None else vars(base)).copy()
        for name, value in given.items():
            if name not in _TABLE:
                raise TypeError(f"{name} is not an option of retrying(); they are {', '.join(_TABLE)}")
            _, check, if_none = _TABLE[name]
            values[name] = if_none if value is None and if_none is not ... else check(name, value)

    def only_for_calls(self, what: str, *names: str) -> None:
        """Refuse the named options, which `what` cannot honour."""
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(
                    f"{name} is for calls, and {what} cannot honour it; use replace({name}=None)"
                )
