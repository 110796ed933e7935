"""A plain `OSError` or `TimeoutError`, which means what the library that it came through makes of it."""

from dataclasses import replace
from inspect import CO_COROUTINE

from anew.errors.readers import http, redis, sql
from anew.errors.readers.sockets import NEVER_CONNECTED, read_os_error
from anew.errors.readers.table import Reader
from anew.errors.readers.trail import HTTP, SQL, TIMERS, Trail, beneath, entries_of, package_of, words_at
from anew.errors.reading import Doubt, Reading

_TIMERS = TIMERS | {"anew"}


def _read(error: OSError) -> Reading:
    reason = getattr(error, "reason", None)  # urllib wraps a socket's error.
    reading = read_os_error(reason if isinstance(reason, OSError) else error)
    if not reading.transient:
        return reading
    trail = Trail(error)
    is_cut = reading.timed_out and (trail.was_cut or _is_from_a_timer(error))
    if not SQL.isdisjoint(trail.frames):
        reading = replace(reading, doubt=sql.doubt_after_loss(error, trail, timed_out=reading.timed_out))
    elif "redis" in trail.frames:
        reading = replace(reading, doubt=redis.doubt_after_loss(trail))
    elif not HTTP.isdisjoint(trail.frames):
        reading = http.unanswered(reading, trail, sent=reading.code not in NEVER_CONNECTED)
    elif (is_cut and not trail.was_connecting()) or _is_from_another_process(error, reading):
        return replace(reading, doubt=Doubt.UNSEEN)
    if is_cut and reading.doubt is None and _had_several_tasks(error):
        return replace(reading, doubt=Doubt.UNSEEN)
    return reading


def _is_from_a_timer(error: BaseException) -> bool:
    """Whether something stopped waiting for work that may go on, as `Future.result(timeout)` does."""
    packages = [package_of(entry.tb_frame) for entry in entries_of(error)]
    return bool(packages) and packages[-1] in _TIMERS and not getattr(error, "errno", None)


def _is_from_another_process(error: BaseException, reading: Reading) -> bool:
    """A process pool sends an error without its frames."""
    return type(error.__cause__).__name__.endswith("RemoteTraceback") and reading.code not in NEVER_CONNECTED


def _had_several_tasks(error: BaseException) -> bool:
    """A cancellation shows the frames of only one of the tasks in a group or a `gather()`."""
    for entry in (entry for each in beneath(error) for entry in entries_of(each)):
        frame, code = entry.tb_frame, entry.tb_frame.f_code
        if code.co_qualname.startswith(("TaskGroup.", "NurseryManager.")):
            return True
        # `gather()` leaves no frame of its own. It is in a variable, or named where it is awaited, or
        # returned by the function that a driver of ours has called.
        variables = frame.f_locals
        called = getattr(variables.get("function"), "__code__", None) if package_of(frame) == "anew" else None
        if (
            any(type(value).__name__ == "_GatheringFuture" for value in variables.values())
            or ("gather" in code.co_names and "gather" in words_at(entry))
            or (called and "gather" in called.co_names and not called.co_flags & CO_COROUTINE)
        ):
            return True
    return False


READERS: dict[str, Reader] = {"builtins.OSError": _read}
