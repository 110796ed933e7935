"""A plain `OSError` or `TimeoutError`, which means what the library that it came through makes of it."""

from dataclasses import replace

from anew.errors.readers import http, redis, sql
from anew.errors.readers.sockets import NEVER_CONNECTED, read_os_error
from anew.errors.readers.table import Reader
from anew.errors.readers.trail import HTTP, SQL, TIMERS, Trail, package_of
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
    elif is_cut and not trail.was_connecting():
        return replace(reading, doubt=Doubt.UNSEEN)
    if is_cut and reading.doubt is None and _had_several_tasks(trail):
        return replace(reading, doubt=Doubt.UNSEEN)
    return reading


def _is_from_a_timer(error: BaseException) -> bool:
    """Whether something stopped waiting for work that may go on, as `Future.result(timeout)` does."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry is not None and package_of(entry.tb_frame) in _TIMERS and not getattr(error, "errno", None)


def _had_several_tasks(trail: Trail) -> bool:
    """A cancellation shows the frames of only one of the tasks in a group or a `gather()`.

    `gather()` leaves no frame of its own, so look for its name: in the callers, and in the function that a
    driver of ours has called, which may have returned its future.
    """
    for package, frames in trail.frames.items():
        for frame in frames:
            code = frame.f_code
            if package == "anew":
                code = getattr(frame.f_locals.get("function"), "__code__", code)
            if "gather" in code.co_names or code.co_qualname.startswith(("TaskGroup.", "NurseryManager.")):
                return True
    return False


READERS: dict[str, Reader] = {"builtins.OSError": _read}
