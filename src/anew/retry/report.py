"""Handing an event to the log and the hooks."""

from collections.abc import Awaitable
from math import inf

from anew.retry import clock, events, logs
from anew.retry.events import Event
from anew.retry.invocation import Invocation
from anew.retry.scope import Deadline


def publish(call: Invocation, event: Event, *, polling: bool) -> Awaitable[None] | None:
    """The caller awaits the result, if any: it runs the hooks."""
    logs.log(event, polling=polling)
    hooks = call.plan.options.hooks + events.process_hooks
    return events.call_hooks(hooks, event, can_await=not call.plan.blocking) if hooks else None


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
    return True
