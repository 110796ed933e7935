from math import inf

import pytest

from anew import Reason
from anew.errors.reading import Reading
from anew.retry.decision import decide, outcome_of
from anew.retry.failure import Ending
from anew.retry.gates.gate import Outcome

RETRIED = dict(
    ending=Ending.ERROR,
    objection=None,
    reading=Reading(),
    attempts_left=1,
    scheduled=2.0,
    time_left=inf,
    longest_hint=60,
)

# In order of precedence: each change alone gives its reason, and so it does beside all the later ones.
STOPS = [
    ({"ending": Ending.TIMEOUT}, Reason.TIMEOUT),
    ({"objection": Reason.NOT_RETRYABLE}, Reason.NOT_RETRYABLE),
    ({"objection": Reason.SEND_ONCE}, Reason.SEND_ONCE),
    ({"reading": Reading(refused=True)}, Reason.REFUSED),
    ({"attempts_left": 0}, Reason.ATTEMPTS),
    ({"scheduled": Reason.SCHEDULE}, Reason.SCHEDULE),
    ({"time_left": 2.0}, Reason.DEADLINE),
]


@pytest.mark.parametrize("index", range(len(STOPS)))
def test_each_reason_stops_the_retries_and_beats_the_later_ones(index):
    change, reason = STOPS[index]
    later = {name: value for other, _ in reversed(STOPS[index:]) for name, value in other.items()}
    assert decide(**RETRIED | change) is decide(**RETRIED | later) is reason


@pytest.mark.parametrize(
    ("change", "wait"),
    [
        ({}, 2.0),
        ({"ending": Ending.ATTEMPT_TIMEOUT}, 2.0),
        ({"attempts_left": inf}, 2.0),
        ({"attempts_left": -1}, Reason.ATTEMPTS),
        ({"scheduled": 0.0}, 0.0),
        ({"scheduled": 600.0}, 600.0),
        ({"scheduled": Reason.CALLBACK}, Reason.CALLBACK),
        ({"time_left": 2.001}, 2.0),
        ({"time_left": 1.0}, Reason.DEADLINE),
        ({"time_left": 0.0, "scheduled": 0.0}, Reason.DEADLINE),
        ({"reading": Reading(delay=60.0), "scheduled": 65.0}, 65.0),
        ({"reading": Reading(delay=60.5), "scheduled": 65.0}, Reason.DEADLINE),
        ({"reading": Reading(delay=90.0), "scheduled": 95.0, "time_left": 100.0}, 95.0),
        ({"reading": Reading(delay=90.0), "scheduled": 95.0, "time_left": 92.0}, 90.0),
        ({"reading": Reading(delay=90.0), "scheduled": 95.0, "time_left": 90.0}, Reason.DEADLINE),
        ({"reading": Reading(delay=90.0), "scheduled": 95.0, "time_left": 80.0}, Reason.DEADLINE),
    ],
)
def test_waits_and_their_limits(change, wait):
    assert decide(**RETRIED | change) == wait


@pytest.mark.parametrize(
    ("ending", "objection", "reading", "outcome"),
    [
        (Ending.ERROR, None, Reading(), Outcome.FAILURE),
        (Ending.ERROR, None, Reading(timed_out=True), Outcome.OVERLOAD),
        (Ending.ERROR, None, Reading(throttled=True), Outcome.OVERLOAD),
        (Ending.ERROR, Reason.NOT_RETRYABLE, Reading(), Outcome.ANSWER),
        (Ending.ERROR, Reason.NOT_RETRYABLE, Reading(throttled=True), Outcome.ANSWER),
        (Ending.ERROR, Reason.NOT_RETRYABLE, Reading(timed_out=True), Outcome.HUNG),
        (Ending.ERROR, Reason.CALLBACK, Reading(), None),
        (Ending.ATTEMPT_TIMEOUT, None, Reading(), Outcome.OVERLOAD),
        (Ending.TIMEOUT, None, Reading(), Outcome.HUNG),
        (Ending.FINAL, Reason.NOT_RETRYABLE, Reading(timed_out=True), Outcome.ANSWER),
        (Ending.NOT_READY, None, Reading(), Outcome.SUCCESS),
        (Ending.NOT_MADE, None, Reading(), None),
    ],
)
def test_what_a_failure_shows(ending, objection, reading, outcome):
    assert outcome_of(ending, objection, reading) is outcome
