"""What a run reports, and to whom: the log, the hooks, and the note and record on its error.

Each function gives what its caller must await to run the hooks, or `None` if there are none.
"""

import inspect
from collections.abc import Awaitable, Iterable
from logging import DEBUG, INFO, WARNING
from math import inf

from anew.retry.gates.gate import SUCCESS
from anew.retry.reporting import events, give_up, logs
from anew.retry.reporting.events import Event, EventKind, Hook, Reason
from anew.retry.reporting.logs import logger
from anew.retry.scope import Deadline
from anew.retry.state import RunState
from anew.retry.timing import cancellation, clock
from anew.retry.timing.runtime import current_task


def retry(run: RunState, error: Exception, wait: float, delayed_by: Reason | None) -> Awaitable[bool] | None:
    """The awaited answer is false if the hooks ran into the call's deadline."""
    if run.heard is SUCCESS:
        hooks = _emit(run, EventKind.RETRY, None, wait, Reason.NOT_READY)
    elif _is_observed(run, WARNING):
        reason = delayed_by or (Reason.BACKOFF if run.reading.delay is None else Reason.HINT)
        hooks = _emit(run, EventKind.RETRY, error, wait, reason)
    else:
        return None
    return None if hooks is None else _in_time(run, hooks)


def hedge(run: RunState) -> Awaitable[None] | None:
    return _emit(run, EventKind.RETRY, None, 0.0, Reason.HEDGE)


def recovered(run: RunState) -> Awaitable[None] | None:
    return _emit(run, EventKind.RECOVERED, None, 0.0, None) if _is_observed(run, INFO) else None


def gave_up(run: RunState, error: Exception, reason: Reason) -> Awaitable[None] | None:
    attempts = run.attempts
    if run.heard is SUCCESS:  # Polls that ran out are no give-up to the layers around.
        give_up.set_note(error, give_up.explain(run.name, attempts, run.elapsed(), reason, ()))
        return _emit(run, EventKind.GAVE_UP, error, 0.0, reason)
    if reason is Reason.NOT_RETRYABLE and attempts == 1:
        return None
    exhausted = run.give_ups.calls() if run.give_ups else ()
    if attempts and give_up.is_remarkable(reason, attempts):
        why = run.doubt if run.doubt and reason is Reason.UNSAFE_REQUEST else reason
        text = give_up.explain(run.name, attempts, run.elapsed(), why, run.earlier)
        if reason is Reason.DEADLINE and (delay := run.reading.delay) is not None:
            text += (
                f" The server asked for {delay:g} s; to wait that long, set a longer timeout= or max_wait=."
            )
        give_up.set_note(error, f"{text} An inner layer had given up too." if exhausted else text)
    ran_out = give_up.has_run_out(reason, attempts)
    had_retries = reason is not Reason.LAYERS and (attempts > 1 or reason not in give_up.USED_UP)
    if ran_out and had_retries and run.plan.options.budget is not None:
        exhausted += (run.identity(),)
    give_up.leave_record(error, ran_out, exhausted, run.started)
    return _emit(run, EventKind.GAVE_UP, error, 0.0, reason) if _is_observed(run, WARNING) else None


def _is_observed(run: RunState, level: int) -> bool:
    return logger.isEnabledFor(level) or bool(run.plan.options.hooks or events.process_hooks)


def _emit(
    run: RunState, kind: EventKind, error: Exception | None, wait: float, reason: Reason | None
) -> Awaitable[None] | None:
    label = None if error is None else logs.label(error, run.reading)
    is_a_poll = run.plan.options.until is not None and run.heard is SUCCESS
    sort = logs.sort_of(kind, reason, polling=is_a_poll and not (kind is EventKind.RECOVERED and run.earlier))
    shown, hooks = logs.is_shown(run.name, sort, label), run.plan.options.hooks + events.process_hooks
    if not (shown or hooks or logger.isEnabledFor(DEBUG)):  # In a burst, most events are only counted.
        return None
    details = run.args, dict(run.kwargs), label, run.origin()
    event = Event(kind, run.name, run.attempts, error, wait, run.elapsed(), reason, *details)
    logs.log(event, sort, shown=shown)
    return _call_hooks(hooks, event, can_await=not run.plan.blocking) if hooks else None


async def _in_time(run: RunState, hooks: Awaitable[None]) -> bool:
    cutoff = max(run.deadline() - clock.TOLERANCE, clock.now() + clock.TOLERANCE)
    try:
        with Deadline(inf, inf if run.plan.blocking else cutoff):
            await hooks
    except TimeoutError:
        return False
    return clock.now() < run.deadline()


async def _call_hooks(hooks: Iterable[Hook], event: Event, *, can_await: bool) -> None:
    """Call each hook in turn. One that fails is logged."""
    task = current_task()
    cancels = task.cancelling() if task else 0
    for hook in hooks:
        try:
            result = hook(event)
            if result is not None and inspect.isawaitable(result):
                if not can_await:
                    getattr(result, "close", bool)()
                    raise TypeError("a blocking function cannot await an async hook")
                await result
        except Exception as error:
            logs.log_callback_error(event.operation, "a hook", error)
            if task:
                await cancellation.raise_if_behind(error, task, cancels)
