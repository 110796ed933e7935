"""What is known of one call. Gates and reports read it, and only the `Run` that it is part of changes it."""

from collections.abc import Hashable, Mapping
from types import FunctionType
from typing import Any

from anew.errors.reading import NOTHING, Doubt
from anew.retry.failure import Failure
from anew.retry.gates.destination import Address, address_of, origin_among, origin_of, url_of
from anew.retry.gates.gate import Outcome, RunKey
from anew.retry.gates.identity import Identity
from anew.retry.gates.layers import GiveUps
from anew.retry.plan import Plan
from anew.retry.reporting.events import Reason
from anew.retry.reporting.logs import log_callback_error
from anew.retry.safety import captures, effects, inputs
from anew.retry.safety.captures import Captures
from anew.retry.schedule import Schedule
from anew.retry.scope import current, nearest_deadline
from anew.retry.timing import clock
from anew.retry.timing.runtime import ASYNCIO, THREAD, TRIO, Runtime, Start

_UNKNOWN = object()


class RunState:
    """Defaults are on the class, so that a run does not pay for what it never changes."""

    attempts = 0  # Those that have been started.
    heard: Outcome | None = None  # What the gates have heard since the latest attempt began.
    failed_with: type[BaseException]
    reading = NOTHING  # Of the latest error.
    doubt: Doubt | None = None  # Why the latest error, though it may pass, was not safe to retry.
    earlier: tuple[str, ...] = ()  # Labels of errors, for the note. They keep no error's frames alive.
    captures: Captures | None = None  # A block shows its variables only once it has failed.
    give_ups: GiveUps | None = None  # Those of the layers inside.
    _place: Hashable = _UNKNOWN
    _key: RunKey | None = None

    def __init__(
        self,
        plan: Plan,
        start: Start,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        deadline: float | None,
    ) -> None:
        options = plan.options
        self.plan, self.args, self.kwargs = plan, args, kwargs
        self.started, self.task, self.cancels = start
        self.own_deadline = self.started + options.timeout if deadline is None else deadline
        self.schedule = Schedule(options.wait, options.max_wait, options.jitter)

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def runtime(self) -> Runtime:
        return ASYNCIO if self.task is not None else THREAD if self.plan.blocking else TRIO

    @property
    def key(self) -> RunKey:
        if self._key is None:
            self._key = RunKey(self.task.get_loop() if self.task else None)
        return self._key

    def elapsed(self) -> float:
        return clock.now() - self.started + self.schedule.skipped

    def deadline(self) -> float:
        """The nearer of its own deadline and the inherited one."""
        scope = current.get()
        return self.own_deadline if scope is None else min(self.own_deadline, nearest_deadline(scope))

    def identity(self) -> Identity:
        if self.plan.function is None and not self.args:
            return Identity(self.plan.operation, (self.captures and self.captures.constants) or None)
        return self.plan.identity_of(self.args, self.kwargs)

    def place(self) -> Hashable:
        if self._place is _UNKNOWN:
            try:
                self._place = self.plan.place_of(self.args, self.kwargs)
            except Exception as error:
                log_callback_error(self.name, "the `per` function", error)
                self._place = object()  # Like no other call's, so this one gets plain retries.
        return self._place

    def address(self) -> Address | None:
        if not self.plan.infers_destinations:
            return None
        if self.reading.request is not None:
            return address_of(self.reading.request)
        # A block shows its variables only when it fails, so for any code they count only then.
        has_failed = self.attempts > 1 or self.heard not in (None, Outcome.SUCCESS, Outcome.ANSWER)
        origin = origin_among(self._variables()) if has_failed and self.place() is None else None
        return Address(origin, 0) if origin else None

    def _variables(self) -> list[object]:
        """What a block, a lambda or a nested function takes from around it."""
        function = self.plan.function
        if type(function) is FunctionType and function.__closure__:
            return captures.values_of(function, function.__code__.co_freevars)
        return self.captures.constants if self.captures else []

    def circuit(self) -> Hashable:
        has_own = self.plan.options.per is not None and type(self.place()) is not object
        return self.place() if has_own else self.plan.shared_circuit()

    def origin(self) -> str | None:
        if self.reading.request is not None:
            return origin_of(url_of(self.reading.request))
        return origin_among((*self.args, *self.kwargs.values()) if self.kwargs else self.args)

    def bar(self, failure: Failure, has_history: bool) -> Reason | None:
        """Why the attempt must not be repeated, whatever its error."""
        function = self.plan.function
        if failure.bar is not None or self.plan.options.idempotent:
            return failure.bar
        if failure.sent_once or (has_history and effects.is_attached(failure.error, self.started)):
            return Reason.SEND_ONCE
        # A thread that a timeout has left behind may yet move a file that it has not touched so far.
        moved_only = not (self.reading.timed_out and self.reading.doubt is Doubt.UNSEEN)
        if function is not None:
            spent = inputs.of_call(function, self.args, self.kwargs, failure.error, moved_only=moved_only)
        else:
            spent = inputs.of_block(failure.captures, moved_only=moved_only)
        return Reason.SPENT_INPUT if spent else None
