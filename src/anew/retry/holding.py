"""A retry that found the budget empty sits out turns of its schedule, in the queue for a token."""

from math import inf

from anew.retry import clock
from anew.retry.budget import Budget
from anew.retry.decision import State, next_wait
from anew.retry.events import Reason
from anew.retry.scope import INSTANT


async def sit_out(state: State, budget: Budget, error: Exception, took: float, deadline: float) -> bool:
    """Whether a token came before the schedule ended.

    A turn lasts as long as its attempt and its wait would have, going by the `took` seconds of
    the last attempt. So in an outage, the call fails when it would have without a budget.
    """
    took = min(max(0.0, took), 10.0)
    deadline -= 2 * INSTANT  # The caller should get the real error, not a timeout.
    least = 0.1 if state.options.attempts == inf else 0.0  # Or endless turns without a wait would spin.
    trend = budget.trend
    while True:
        state.turns += 1
        now = clock.now()
        wait = next_wait(state, error, now + took, deadline)
        if isinstance(wait, Reason):
            break
        trend = budget.trend
        if await budget.queue(min(now + max(took + wait, least), deadline)):
            return True
    state.turns -= 1  # If a token comes, the attempt is this last turn.
    # While most retries succeed, each frees two more and the queue is draining. A long one needs the time.
    while not await budget.queue(min(clock.now() + took, deadline)):
        if budget.trend <= trend or clock.now() >= deadline:
            return False
        trend, took = budget.trend, max(2 * took, 0.1)
    return True
