"""The same failures give the same attempts, waits and events through every driver and RPC shape."""

import asyncio
import random
from functools import partial

import pytest

from anew import Breaker, BreakerOpenError, retrying, status_of
from anew.testing import Fault, instant
from tests.support.flaky import rpc_error
from tests.support.forms import EVERY_FORM, as_call
from tests.support.service import SHAPES, VIAS, finish, start

# A step is a code and a pushback in seconds. After the last one, attempts succeed.
STEPS = [("UNAVAILABLE", None)] * 12 + [
    ("FAILED_PRECONDITION", None),
    ("RESOURCE_EXHAUSTED", None),
    ("NOT_FOUND", None),
    ("UNAVAILABLE", 25),
    ("UNAVAILABLE", 70),
    ("UNAVAILABLE", -1),
]


def story(seed):
    """Waits are multiples of 5 s, so the real time that RPCs take cannot tip a decision."""
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=rng.choice([1, 2, 4, 7, 20]))
    options = dict(attempts=rng.choice([1, 3, 5]), wait=10, max_wait=rng.choice([10, 40]), jitter=None)
    options |= rng.choice([{}, {}, {"timeout": 104}, {"on": (8, 14)}, {"budget": None}, {"breaker": 3}])
    return steps, options


def name_of(error):
    return "open" if isinstance(error, BreakerOpenError) else status_of(error).code.name


async def play(run, options, nested):
    """How the call ends, and each layer's events."""
    events = []

    def hook(layer, event):
        code = event.error and name_of(event.error)
        events.append((layer, event.kind, event.attempt, round(event.wait, 6), event.reason, code))

    breaker = {"breaker": Breaker(options["breaker"], cooldown=1e4)} if "breaker" in options else {}
    with instant():
        call = run(retrying(**options | breaker, hooks=partial(hook, "inner")))
        outer = retrying(on=lambda e: not isinstance(e, BreakerOpenError), attempts=7, wait=0)
        try:
            await (outer.replace(hooks=partial(hook, "outer")).call(call) if nested else call())
        except Exception as error:
            return name_of(error), events
    return "OK", events


class Backend:
    def __init__(self, steps):
        self.steps, self.calls = steps, 0

    def answer(self):
        self.calls += 1
        if self.calls <= len(self.steps):
            code, pushback = self.steps[self.calls - 1]
            trailers = [] if pushback is None else [("grpc-retry-pushback-ms", str(pushback * 1000))]
            raise rpc_error(code, *trailers)

    async def __call__(self):
        self.answer()


async def as_blocking(policy, backend):
    await asyncio.to_thread(policy.blocking(backend.answer))


async def through_driver(form, seed, nested):
    steps, options = story(seed)
    backend = Backend(steps)
    return *await play(lambda policy: partial(form, policy, backend), options, nested), backend.calls


nesting = pytest.mark.parametrize("nested", [False, True], ids=["alone", "nested"])


async def test_the_stories_reach_every_reason_that_they_can():
    stories = [await through_driver(as_call, seed, True) for seed in range(40)]
    reasons = {event[4] for _, events, _ in stories for event in events}
    assert reasons == {
        None,
        *["backoff", "hint", "attempts", "deadline", "not_retryable", "refused", "layers", "breaker"],
    }


@nesting
@pytest.mark.parametrize("form", [*EVERY_FORM[1:], as_blocking])
async def test_every_driver_behaves_as_a_call_does(form, nested):
    for seed in range(80):
        assert await through_driver(form, seed, nested) == await through_driver(as_call, seed, nested), seed


@nesting
@pytest.mark.parametrize("via", VIAS)
@pytest.mark.parametrize("shape", SHAPES)
async def test_every_rpc_shape_behaves_as_a_call_does(serve, shape, via, nested):
    server = await serve()

    def rpc(policy):
        stub = server.stub(via, policy)
        return lambda: finish(start(stub, shape))

    for seed in range(40):
        steps, options = story(seed)
        server.fail(*(Fault(code, pushback=pushback) for code, pushback in steps))
        before = server.calls
        outcome = *await play(rpc, options, nested), server.calls - before
        assert outcome == await through_driver(as_call, seed, nested), seed
