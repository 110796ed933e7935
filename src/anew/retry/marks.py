"""What a layer leaves on the error that it gave up on: a note for people and a mark for outer layers."""

from collections.abc import Iterator, Sequence

from anew.errors.chain import related
from anew.errors.retryable import is_retryable
from anew.retry.events import Reason

MARK = "_anew_mark"

# When it was made; whether retries ran out or were held back; whether no layer may retry; and the
# numbers of the operations given up on. Plain values, so that a marked error unpickles anywhere.
Mark = tuple[float, bool, bool, tuple[int, ...]]

_PREFIX = "anew: "
_WHY = {
    Reason.ATTEMPTS: "no attempts were left",
    Reason.SCHEDULE: "the wait generator ended",
    Reason.DEADLINE: "the next wait would have passed the deadline, or 60 s for a hint without one",
    Reason.TIMEOUT: "the timeout expired",
    Reason.NOT_RETRYABLE: "this error is not one that `on` accepts",
    Reason.REFUSED: "the server asked not to be retried",
    Reason.SEND_ONCE: "it involves an RPC method that is mapped to None, which is never sent twice",
    Reason.LAYERS: "its retries ran out in an earlier attempt of an outer layer, so it gets one try",
    Reason.BUDGET: "so many calls are failing that the retry budget held this one back",
    Reason.BREAKER: "the breaker is open",
    Reason.CONNECTION: "the channel did not connect in time",
    Reason.COMMITTED: "the call had committed, so a retry could repeat or lose items; see policy.stream()",
    Reason.SPENT_INPUT: "an iterator or file among the arguments may be half spent; make it inside the call",
    Reason.CALLBACK: "the `on`, `wait` or `jitter` function failed; the `anew` log has its error",
    Reason.CANCELLED: "the task was cancelled",
}


def set_note(error: BaseException, text: str) -> None:
    """Give `error` our one note."""
    state = vars(error)  # add_note() fails on a frozen dataclass.
    others = [note for note in state.get("__notes__") or () if not str(note).startswith(_PREFIX)]
    state["__notes__"] = [*others, _PREFIX + text]


def explain(operation: str, attempts: int, elapsed: float, reason: Reason, earlier: Sequence[str]) -> str:
    count = f"{attempts} attempt{'' if attempts == 1 else 's'}"
    text = f"gave up on {operation} after {count} in {elapsed:.2f} s: {_WHY[reason]}."
    return f"{text} Earlier errors include: {'; '.join(earlier)}." if earlier else text


def mark_send_once(error: BaseException, now: float) -> None:
    """No layer may retry `error`, in this process or before it."""
    vars(error)[MARK] = now, is_retryable(error), True, ()


def marks_behind(error: BaseException, since: float) -> Iterator[Mark]:
    """The marks on `error` and on the errors behind it.

    A mark from before `since` is on an error that the caller was already handling, and is skipped.
    """
    for other in related(error):
        mark = vars(other).get(MARK)
        if mark and (mark[0] >= since or other is error):
            yield mark
