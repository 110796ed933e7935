"""What a layer leaves on the error that it gave up on: a note for people, and a record for outer layers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from anew.errors.chain import related
from anew.errors.reading import Doubt
from anew.retry.gates.identity import Identity
from anew.retry.reporting.events import Reason
from anew.retry.timing import clock

# The call has used up what it was given.
USED_UP = (Reason.ATTEMPTS, Reason.SCHEDULE, Reason.DEADLINE, Reason.TIMEOUT)
# It would have gone on, but what it calls is in too poor a state.
_HELD_BACK = (Reason.REFUSED, Reason.BUDGET, Reason.BREAKER, Reason.CONNECTION, Reason.LAYERS)

_ATTRIBUTE = "_anew_give_up"
_PREFIX = "anew: "
_WHY: dict[Reason | Doubt, str] = {
    Reason.ATTEMPTS: "no attempts were left",
    Reason.SCHEDULE: "the wait generator ended",
    Reason.DEADLINE: "the next wait would have passed the deadline",
    Reason.TIMEOUT: "the timeout expired",
    Reason.NOT_RETRYABLE: "this error is not one to retry",
    Reason.REFUSED: "the server asked not to be retried",
    Reason.SEND_ONCE: (
        "it may have sent something that is never sent twice (a POST through a wrapped client, a method "
        "mapped to None, or a once-only call without a key of yours); retry the steps around that, or pass "
        "idempotent=True if a repeat is safe"
    ),
    Reason.UNSAFE_REQUEST: (
        "the request may have run; send an Idempotency-Key, or name its path in wrap_client(idempotent=) if "
        "a repeat is safe"
    ),
    Reason.LAYERS: "its retries ran out in an earlier attempt of an outer layer, so it skipped most of them",
    Reason.BUDGET: "so many calls are failing that the retry budget held this one back",
    Reason.BREAKER: "the breaker is open",
    Reason.CONNECTION: "the channel did not connect in time",
    Reason.COMMITTED: (
        "the call had committed, so a retry could repeat or lose part of a stream; a generator of your own "
        "can resume with policy.stream()"
    ),
    Reason.SPENT_INPUT: (
        "a file or an iterator that it uses may be half spent, or it is a compiled block whose inputs cannot "
        "be seen; make it inside the call, or pass idempotent=True if a repeat is safe"
    ),
    Reason.CALLBACK: (
        "the `on`, `wait` or `jitter` function failed (the `anew` log has its error), "
        "or the call had wrong arguments or gave the wrong kind of result"
    ),
    Reason.CANCELLED: "the task was cancelled",
    Doubt.REQUEST: (
        "a POST or a like request may have run; send an Idempotency-Key, or pass idempotent=True if a repeat "
        "is safe"
    ),
    Doubt.COMMIT: (
        "it failed in or after a COMMIT, which may have gone through; check before you run it again, "
        "or pass idempotent=True if a repeat is safe"
    ),
    Doubt.STATEMENT: "a command or a statement may have run; pass idempotent=True if a repeat is safe",
    Doubt.UNSEEN: (
        "the error does not show what was under way, and that may have had its effect; "
        "pass idempotent=True if a repeat is safe"
    ),
}


@dataclass(frozen=True, slots=True)
class GiveUp:
    at: float
    ran_out: bool  # Whether retries ran out, were held back or were refused, here or further in.
    exhausted: tuple[Identity, ...]  # The calls, this one or inner ones, that have had their retries.

    def __reduce__(self) -> tuple[object, ...]:
        """A record means nothing in another process, and its error must unpickle where anew is absent."""
        return tuple, ()


def is_remarkable(reason: Reason, attempts: int) -> bool:
    """False if the error is simply the call's own outcome: nothing was retried or held back."""
    return attempts > 1 or reason not in (Reason.ATTEMPTS, Reason.TIMEOUT, Reason.NOT_RETRYABLE)


def has_run_out(reason: Reason, attempts: int) -> bool:
    return is_remarkable(reason, attempts) and reason in USED_UP + _HELD_BACK


def leave_record(error: BaseException, ran_out: bool, exhausted: tuple[Identity, ...], since: float) -> None:
    """Replace the record of an inner layer, which is one that was left after `since`."""
    inner = record_on(error)
    ran_out = ran_out or (inner is not None and inner.at >= since and inner.ran_out)
    vars(error)[_ATTRIBUTE] = GiveUp(clock.now(), ran_out, exhausted)


def record_on(error: BaseException) -> GiveUp | None:
    """Its own, or that of the response from which it was raised."""
    state = error.__dict__
    if _ATTRIBUTE not in state and "response" in state:
        state = getattr(state["response"], "__dict__", state)
    return state.get(_ATTRIBUTE) or None


def pass_record(error: BaseException, response: object) -> GiveUp | None:
    """The caller gets `response` in place of `error`, and may raise an error of its own from that."""
    if record := record_on(error):
        vars(response)[_ATTRIBUTE] = record
    return record


def records_behind(error: BaseException, since: float) -> list[GiveUp]:
    """The records on `error` and the errors behind it. One from before `since` is another call's."""
    return [record for other in related(error) if (record := record_on(other)) and record.at >= since]


def exhausted_behind(error: BaseException, since: float) -> list[Identity]:
    records = records_behind(error, since)
    return [call for record in records for call in record.exhausted] if records else []


def set_note(error: BaseException, text: str) -> None:
    """Give `error` our one note."""
    state = vars(error)  # add_note() fails on a frozen dataclass.
    with suppress(TypeError):  # Its `__notes__` is something else.
        others = [note for note in state.get("__notes__") or () if not str(note).startswith(_PREFIX)]
        state["__notes__"] = [*others, _PREFIX + text]


def explain(
    operation: str, attempts: int, elapsed: float, reason: Reason | Doubt, earlier: Sequence[str]
) -> str:
    count = f"{attempts} attempt{'' if attempts == 1 else 's'}"
    text = f"gave up on {operation} after {count} in {elapsed:.2f} s: {_WHY[reason]}."
    return f"{text} Earlier errors include: {'; '.join(earlier)}." if earlier else text
