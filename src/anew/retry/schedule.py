"""One call's waits: doubling, from a list or from a generator; the server's hints, the cap and the jitter."""

import os
import random
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from datetime import timedelta
from math import inf
from numbers import Real
from typing import Any

from anew.errors.reading import NOTHING, Reading

Waits = Generator[Any, Any, Any]
WaitGenerator = Callable[[], Waits]
Wait = float | tuple[float, ...] | WaitGenerator
Jitter = Callable[[float], float]

_DEFAULT_CAP = 5.0  # For schedules that would otherwise grow without end.
_LONGEST_HINT = 60.0
_HINT_SPREAD = 0.1
_MOST_REHEARSED = 100  # Later waits of a list or a generator are taken to be like the last of these.

# Our own generator: workers that all call random.seed(0), or that were forked, must not retry in step.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


def twenty_percent(wait: float) -> float:
    return wait * (0.8 + 0.4 * _random.random())


class Schedule:
    __slots__ = ("_cap", "_first", "_floor", "_jitter", "_last", "_max_wait", "_taken", "_waits", "skipped")

    def __init__(self, first: Wait, max_wait: float | None, jitter: Jitter | None) -> None:
        self._first = first
        self._cap = self._max_wait = max_wait  # The default cap is known only with the first wait.
        self._jitter = jitter
        self._waits: Waits | None = None
        self._taken = 0  # How many waits `_waits` has given.
        self._last = 0.0  # The last wait, before jitter.
        self._floor = 0.0  # A server's delay, which later waits grow from.
        self.skipped = 0.0  # The waits that instant() left out, which still count towards deadlines.

    @property
    def longest_hint(self) -> float:
        """A minute, or the longest wait that the user has named."""
        first = self._first
        own = first if isinstance(first, float) else max(first) if isinstance(first, tuple) else self._last
        return max(_LONGEST_HINT, own if self._max_wait is None else self._max_wait)

    def skip(self, wait: float) -> float:
        """Count `wait` as if it had passed, and give what is left of it."""
        self.skipped += wait
        return 0.0

    def next(self, cause: object, reading: Reading) -> float:
        """The wait after `cause`, an error or a polled result. Raises `StopIteration` when there is none."""
        if reading.delay is not None:
            return self._hinted(reading.delay, reading.restarts_schedule)
        first, shortest = self._first, 0.0
        if isinstance(first, float):
            wait = 2 * self._last if self._last > first / 2 else first
        else:
            wait = self._generated(first, cause)
            if _comes_from(self._waits, "runtime"):  # Such a delay is usually a server's.
                shortest = wait
        cap = self._cap
        if cap is None:
            cap = self._cap = wait if wait > _DEFAULT_CAP else _DEFAULT_CAP
        self._last = wait = wait if wait < cap else cap
        if self._floor:
            limit = max(self._floor, _DEFAULT_CAP) if self._max_wait is None else self._max_wait
            self._floor = min(2 * self._floor, limit)
            wait = max(wait, self._floor)
        if self._jitter is None or not wait:
            return wait
        jittered = self._jitter(wait)
        if self._jitter is not twenty_percent:
            jittered = _seconds(jittered)
        return max(jittered, min(shortest, wait)) if shortest else jittered

    def forget_hints(self) -> None:
        """The server has answered, so its earlier delay no longer lengthens the waits."""
        self._floor = 0.0

    def span(self, count: float, cause: object) -> float:
        """About how long the next `count` waits will take. A generator's are learnt from a fresh one."""
        rehearsal = Schedule(self._first, self._max_wait, None)
        total = wait = 0.0
        with suppress(Exception):  # It has ended or failed, as the real one will.
            for _ in range(min(self._taken, _MOST_REHEARSED)):
                rehearsal.next(cause, NOTHING)
            rehearsal._last, rehearsal._floor, rehearsal._cap = self._last, self._floor, self._cap
            for _ in range(int(min(count, _MOST_REHEARSED))):
                total += (wait := rehearsal.next(cause, NOTHING))
            total += wait * max(0, count - _MOST_REHEARSED)
        return total

    def _hinted(self, delay: float, is_pushback: bool) -> float:
        if is_pushback:  # gRFC A6: wait exactly that long, and then start again.
            self._waits, self._taken, self._last, self._floor = None, 0, 0.0, 0.0
            return delay
        self._floor = delay
        return delay if self._jitter is None else delay * (1 + _HINT_SPREAD * _random.random())

    def _generated(self, start: tuple[float, ...] | WaitGenerator, cause: object) -> float:
        self._taken += 1
        if self._waits is None:
            self._waits = _listed(start) if isinstance(start, tuple) else start()
            # backoff's generators begin with a bare `yield`. One of the user's own may begin with a wait.
            first = self._waits.send(None)
            if self._cap is None and not _grows_without_end(self._waits):
                self._cap = inf
            if first is not None:
                return _seconds(first)
        delegate = getattr(self._waits, "gi_yieldfrom", None)  # A list's iterator takes no value.
        try:
            return _seconds(
                self._waits.send(cause if delegate is None or hasattr(delegate, "send") else None)
            )
        except OverflowError:  # An uncapped backoff.expo of floats overflows after 1,024 steps.
            self._first = self._last
            return self._last


def _comes_from(waits: Any, name: str) -> bool:
    """Whether it is the generator of that name in `backoff`, which is loaded if it is."""
    function = getattr(sys.modules.get("backoff"), name, None)
    return function is not None and getattr(waits, "gi_code", None) is function.__code__


def _grows_without_end(waits: Any) -> bool:
    is_growing = _comes_from(waits, "expo") or _comes_from(waits, "fibo")
    return is_growing and waits.gi_frame.f_locals.get("max_value") is None


def _listed(waits: tuple[float, ...]) -> Waits:
    yield from waits
    while True:
        yield waits[-1]


def _seconds(wait: object) -> float:
    if isinstance(wait, timedelta):
        wait = wait.total_seconds()
    if isinstance(wait, bool) or not isinstance(wait, Real) or wait != wait:
        raise TypeError(f"a wait must be a number of seconds, not {wait!r:.40}")
    return max(float(wait), 0.0)  # A time computed from a date may already have passed.
