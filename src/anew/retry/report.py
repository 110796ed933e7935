"""Handing an event to the log and the hooks."""

import inspect
from collections.abc import Awaitable, Iterable
from math import inf

from anew.retry import cancellation, clock, events, logs
from anew.retry.events import Event, Hook
from anew.retry.invocation import Invocation
from anew.retry.runtime import current_task
from anew.retry.scope import Deadline


def publish(call: Invocation, event: Event, *, polling: bool) -> Awaitable[None] | None:
    """The caller awaits the result, if any: it runs the hooks."""
    logs.log(event, polling=polling)
    hooks = call.plan.options.hooks + events.process_hooks
    return _call_hooks(hooks, event, can_await=not call.plan.blocking) if hooks else None


async def in_time(call: Invocation, hooks: Awaitable[None] | None) -> bool:
    """Await the hooks of a retry. False if they ran into the call's deadline."""
    if hooks is None:
        return True
    cutoff = max(call.deadline() - clock.TOLERANCE, clock.now() + clock.TOLERANCE)
    try:
        with Deadline(inf, inf if call.plan.blocking else cutoff):
            await hooks
    except TimeoutError:
        return False
    return clock.now() < call.deadline()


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
            if task and cancellation.was_cancelled(task, cancels, error):
                await cancellation.restore(error)
