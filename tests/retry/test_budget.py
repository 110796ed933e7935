"""The budget's two rules, step by step, on a clock that the test moves."""

import copy
import gc
import pickle
import threading
import weakref
from functools import partial
from math import inf
from operator import add
from types import SimpleNamespace

import pytest

from anew import Budget
from anew.retry.gates.gate import Admission, Outcome, Retry, RunKey
from anew.retry.timing import clock

YES, NO, LATER, SKIP = Admission.YES, Admission.NO, Admission.LATER, Admission.SKIP
SUCCESS, FAILURE, OVERLOAD = Outcome.SUCCESS, Outcome.FAILURE, Outcome.OVERLOAD


class Signal(threading.Event):
    def wait(self, seconds):
        self.until = clock.now() + seconds
        return self

    def __await__(self):
        yield self


class Call:
    place = address = origin = type(None)
    name, runtime = "work", SimpleNamespace(signal=Signal)

    def __init__(self, attempts=1):
        self.attempts, self.verdict, self.wakes, self.key = attempts, None, 0, RunKey(None)


class Scene:
    """Plays the run's part. A call's `verdict` is LATER for as long as the budget holds it."""

    def __init__(self):
        self.budget, self.now, self._held = Budget(), 100.0, {}

    def fail(self, after=OVERLOAD, call=None, took=0.005, schedule=2, deadline=inf):
        call = call or Call()
        self.budget.hear(call, after)
        call.verdict = self.budget.admit(call, after, self.now)
        if call.verdict is LATER:
            retry = Retry(after, took, partial(add, self.now, schedule), self.now + deadline)
            self._resume(call, self.budget.wait(call, retry))
        self.wait(0)
        return call

    def end(self, outcome=SUCCESS, call=None, times=1):
        for _ in range(times):
            self.budget.hear(call or Call(5 if outcome is Outcome.EXHAUSTED else 1), outcome)
        self._held.pop(call, None)
        self.wait(0)

    def wait(self, seconds):
        until = self.now + seconds
        while self._held:
            wakes = {c: self.now if s.is_set() else s.until for c, (_, s) in self._held.items()}
            call = min(wakes, key=wakes.get)
            if wakes[call] > until:
                break
            self.now = wakes[call]
            self._resume(call, self._held.pop(call)[0])
        self.now = until

    def _resume(self, call, waiting):
        call.wakes += 1
        try:
            self._held[call] = waiting, waiting.send(None)
        except StopIteration as stop:
            call.verdict = stop.value

    def hedges(self):
        """Empties the bucket, and counts its tokens."""
        return [self.budget.admit(Call(), Outcome.SLOW, self.now) for _ in range(99)].count(YES)

    def queue(self, count, **retry):
        """The bucket's ten retries, a probe, and then so many held calls."""
        calls = [self.fail(**retry) for _ in range(11 + count)]
        return calls[:10], calls[10], calls[11:]


@pytest.fixture
def scene(monkeypatch):
    scene = Scene()
    monkeypatch.setattr(clock, "now", lambda: scene.now)
    return scene


def verdicts(calls):
    return {call.verdict for call in calls}


def admitted(calls):
    return sum(call.verdict is YES for call in calls)


@pytest.mark.parametrize(("exhausted", "verdict"), [(15, YES), (16, SKIP), (17, SKIP)])
def test_sixteen_exhausted_calls_prove_futility_but_for_a_probe(scene, exhausted, verdict):
    scene.end(Outcome.EXHAUSTED, times=exhausted)
    probe, other = scene.fail(FAILURE), scene.fail(FAILURE)
    assert other.verdict is verdict and scene.fail(FAILURE, probe).verdict is YES


@pytest.mark.parametrize(
    ("outcome", "attempts", "verdict"),
    [
        (Outcome.EXHAUSTED, 2, SKIP),
        (Outcome.EXHAUSTED, 1, YES),
        (Outcome.ABANDONED, 5, YES),
        (Outcome.HUNG, 5, YES),
    ],
)
def test_only_calls_whose_retries_ran_out_are_proof(scene, outcome, attempts, verdict):
    scene.end(outcome, Call(attempts), times=16)
    assert [scene.fail(FAILURE).verdict for _ in range(2)] == [YES, verdict]


@pytest.mark.parametrize("answer", [SUCCESS, Outcome.ANSWER])
def test_an_answer_lifts_the_limit_and_the_proof_starts_again(scene, answer):
    scene.end(Outcome.EXHAUSTED, times=16)
    _, sitting = scene.fail(FAILURE), scene.fail(FAILURE)
    scene.end(answer, times=60)
    scene.end(Outcome.EXHAUSTED, times=15)
    assert admitted([scene.fail(FAILURE), scene.fail(FAILURE), scene.fail(FAILURE, sitting)]) == 3
    scene.end(Outcome.EXHAUSTED)
    assert [scene.fail(FAILURE).verdict for _ in range(2)] == [YES, SKIP]


@pytest.mark.parametrize(
    ("ended", "attempts", "proof"), [(1, 1, 28), (10, 1, 136), (1, 3, 114), (999, 1, 400)]
)
def test_streaks_that_an_answer_has_ended_raise_the_proof(scene, ended, attempts, proof):
    scene.end(Outcome.EXHAUSTED, times=ended)
    scene.end(call=Call(attempts))
    scene.end(Outcome.EXHAUSTED, times=proof - 1)
    assert admitted([scene.fail(FAILURE), scene.fail(FAILURE)]) == 2
    scene.end(Outcome.EXHAUSTED)
    assert [scene.fail(FAILURE).verdict for _ in range(2)] == [YES, SKIP]


def test_nobody_sits_out_turns_for_more_than_thirty_seconds(scene):
    scene.end(Outcome.EXHAUSTED, times=16)
    scene.fail(FAILURE)
    sitting, turns = Call(2), []
    for _ in range(8):
        turns.append(scene.fail(FAILURE, sitting).verdict)
        scene.wait(5)
        scene.end(Outcome.EXHAUSTED)
    assert turns == [SKIP] * 6 + [YES, SKIP]


def test_nobody_queues_for_more_than_thirty_seconds_while_nothing_is_answered(scene):
    _, _, held = scene.queue(20, took=99, schedule=inf)
    scene.wait(29.9)
    assert verdicts(held) == {LATER}
    scene.wait(0.2)
    assert verdicts(held) == {YES}


@pytest.mark.parametrize(("exhausted", "verdict"), [(7, YES), (8, Admission.LAST)])
def test_where_retries_have_been_in_vain_a_call_ends_with_its_schedule(scene, exhausted, verdict):
    first, _, held = scene.queue(5, took=9)
    for call in first[:exhausted]:
        scene.end(Outcome.EXHAUSTED, call)
    scene.wait(2.01)
    assert verdicts(held) == {verdict}


@pytest.mark.parametrize(("seconds", "verdict"), [(9.9, SKIP), (10.1, YES)])
def test_proof_lapses(scene, seconds, verdict):
    scene.end(Outcome.EXHAUSTED, times=16)
    scene.wait(seconds)
    assert [scene.fail(FAILURE).verdict for _ in range(2)] == [YES, verdict]


def test_a_call_probes_every_ten_seconds_or_when_alone(scene):
    scene.end(Outcome.EXHAUSTED, times=16)
    probe, sitting = scene.fail(FAILURE), scene.fail(FAILURE)
    scene.wait(9.9)
    scene.end(Outcome.EXHAUSTED, probe)
    late = scene.fail(FAILURE)
    scene.wait(0.2)
    halfway, probe, other = scene.fail(FAILURE, Call(2)), scene.fail(FAILURE), scene.fail(FAILURE)
    assert verdicts([sitting, late, halfway, other]) == {SKIP} and probe.verdict is YES
    for call in late, halfway, other, probe:
        scene.end(Outcome.ABANDONED, call)
    assert scene.fail(FAILURE, sitting).verdict is YES


def test_hedges_spend_a_bucket_of_ten_that_successes_refill_and_time_does_not(scene):
    assert scene.hedges() == 10
    scene.wait(60)
    assert scene.hedges() == 0
    scene.end(times=51)
    scene.end(Outcome.ABANDONED, times=50)
    assert scene.hedges() == 5
    scene.end(times=500)
    assert not scene.budget.listening and scene.hedges() == 10


def test_an_ordinary_blip_leaves_the_budget_at_rest(scene):
    assert admitted([scene.fail(FAILURE) for _ in range(50)]) == 50 and not scene.budget.listening


@pytest.mark.parametrize(
    ("took", "latency", "clean", "released"),
    [(0.005, 0.001, 6, 17), (1, 0.2, 5, 29), (1, 0.3, 4, 13), (1, 0.3, 5, 4), (1, 1.1, 5, 13), (8, 3, 5, 4)],
)
def test_answered_retries_release_more_the_less_backlog_they_show(scene, took, latency, clean, released):
    first, _, held = scene.queue(40, took=took, schedule=inf)
    scene.wait(latency)
    scene.end(times=clean)
    for call in first:
        scene.end(SUCCESS, call)
    assert admitted(held) == admitted(held[:released]) == released


def test_an_ordinary_failure_returns_its_token(scene):
    first, _, held = scene.queue(20)
    for call in first:
        scene.fail(FAILURE, call)
    assert admitted(held) == 9


@pytest.mark.parametrize(("took", "released"), [(0.005, 16), (1, 2)])
def test_first_tries_pay_more_where_failures_are_prompt(scene, took, released):
    first, _, held = scene.queue(30, took=took)
    scene.wait(took / 2)
    scene.end(SUCCESS, first[0])
    scene.end(times=20)
    assert admitted(held) == released


def test_probes_go_one_at_a_time_after_pauses_that_double_to_five_seconds(scene):
    _, probe, held = scene.queue(12, schedule=inf)
    for call, pause in zip(held, [min(0.02 * 2**n, 5.12) for n in range(12)], strict=True):
        scene.end(Outcome.EXHAUSTED, probe)
        scene.wait(pause - 0.002)
        assert call.verdict is LATER
        scene.wait(0.004)
        assert call.verdict is YES
        probe = call


def test_a_retry_that_outlasts_the_failures_counts_as_answered_once(scene):
    _, probe, held = scene.queue(5, took=1, schedule=inf)
    scene.wait(2.01)
    assert admitted(held) == 0
    scene.wait(0.02)
    assert admitted(held) == 1
    scene.end(SUCCESS, probe)
    assert admitted(held) == 1


def test_a_call_that_fails_again_keeps_its_place_three_times(scene):
    _, probe, held = scene.queue(5, schedule=inf)
    for turn in range(4):
        assert probe.verdict is YES and verdicts(held) == {LATER}
        scene.fail(call=probe, schedule=inf)
        scene.wait(0.021 * 2**turn)
    assert (probe.verdict, held[0].verdict) == (LATER, YES)


@pytest.mark.parametrize(("answered", "deadline", "until"), [(False, inf, 2), (True, inf, 5), (True, 4, 3.5)])
def test_a_batch_that_pacing_does_not_serve_gets_its_attempts(scene, answered, deadline, until):
    first, _, held = scene.queue(20, took=9, deadline=deadline)
    scene.end(SUCCESS if answered else Outcome.EXHAUSTED, first[0])
    scene.wait(until - 0.01)
    assert verdicts(held[3:]) == {LATER}
    scene.wait(0.02)
    assert verdicts(held) == {YES}


@pytest.mark.parametrize(
    ("late", "took", "served", "verdict"),
    [(10, 2, 0, LATER), (11, 2, 0, NO), (11, 2, 1, LATER), (12, 2, 1, NO), (30, 9, 0, LATER)],
)
def test_overdue_calls_give_up_when_new_ones_outnumber_those_served(scene, late, took, served, verdict):
    first, _, held = scene.queue(5, took=9)
    scene.wait(1.9)
    scene.fail(took=9)
    scene.wait(0.6)
    scene.fail(took=took)
    scene.end(Outcome.EXHAUSTED if served else Outcome.ABANDONED, first[0])
    newcomers = [scene.fail(took=took) for _ in range(late - 1)]
    assert held[-1].verdict is verdict and newcomers[-1].verdict is LATER


def test_a_schedule_ends_behind_an_endless_call(scene):
    scene.queue(1, took=9, schedule=inf)
    call = scene.fail(took=9)
    scene.wait(2.01)
    assert call.verdict is YES


def test_held_calls_wake_rarely(scene):
    first, _, held = scene.queue(5, took=99)
    scene.wait(1)
    for _ in range(10):
        scene.fail(took=99)
    assert held[0].wakes == 1
    for call in first:
        scene.end(SUCCESS, call)
        scene.wait(4)
        held.append(scene.fail(took=99))
    assert max(call.wakes for call in held) <= 6  # In 40 s, with 30 outcomes and arrivals.


def test_a_success_is_heard_after_one_exhausted_call(scene):
    scene.end(Outcome.EXHAUSTED)
    assert scene.budget.listening


def test_a_call_is_not_alone_beside_the_probe(scene):
    scene.end(Outcome.EXHAUSTED, times=16)
    probe = scene.fail(FAILURE)
    scene.end(Outcome.ABANDONED)
    assert scene.fail(FAILURE).verdict is SKIP and scene.fail(FAILURE, probe).verdict is YES


def test_a_deadline_ends_a_wait_behind_an_endless_call(scene):
    scene.queue(1, took=9, schedule=inf)
    call = scene.fail(took=9, deadline=1)
    scene.wait(0.7)
    scene.fail(took=9)
    assert call.verdict is LATER
    scene.wait(0.1)
    assert call.verdict is NO


@pytest.mark.parametrize(("seconds", "count"), [(4.9, 2), (5.1, 11)])
def test_debt_is_forgotten_after_a_quiet_spell(scene, seconds, count):
    for _ in range(10):
        scene.end(Outcome.EXHAUSTED, scene.fail())
    scene.wait(seconds)
    assert admitted([scene.fail() for _ in range(20)]) == count


def test_no_call_is_kept_after_its_end(scene):
    first, probe, held = scene.queue(3)
    scene.end(Outcome.EXHAUSTED, times=16)
    calls = [*first, probe, *held, scene.fail(FAILURE), scene.fail(FAILURE)]
    references = list(map(weakref.ref, calls))
    del first, probe, held
    while calls:
        scene.end(Outcome.ABANDONED, calls.pop())
    gc.collect()
    assert not any(reference() for reference in references)


def test_it_warns_once_when_it_begins_to_limit_and_once_after_a_calm(scene, caplog):
    for _ in range(3):
        scene.end(Outcome.EXHAUSTED, times=16)
        scene.fail(FAILURE), scene.fail(FAILURE)
        scene.wait(9.9)
        scene.end(times=60)
    assert caplog.messages == ["work: the budget is limiting retries, since retrying has been futile"]
    assert scene.budget.listening
    scene.wait(0.2)
    scene.end(times=2)
    assert caplog.messages[1:] == ["work: the budget no longer limits retries"] and not scene.budget.listening
    scene.queue(3)
    assert len(caplog.messages) == 3 and "time out or are throttled" in caplog.messages[2]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda budget: pickle.loads(pickle.dumps(budget))])
def test_a_copy_starts_fresh(scene, clone):
    scene.hedges()
    scene.budget = clone(scene.budget)
    assert scene.hedges() == 10
