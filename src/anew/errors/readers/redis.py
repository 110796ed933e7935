"""The errors of redis-py."""

from dataclasses import replace
from typing import Any

from anew.errors.readers.sockets import read_broken_connection
from anew.errors.readers.table import Reader
from anew.errors.readers.trail import Trail
from anew.errors.reading import NOTHING, THROTTLED, TIMED_OUT, Doubt, Reading


def doubt_after_loss(trail: Trail) -> Doubt | None:
    """A failure to connect proves nothing by itself: redis-py reconnects when it repeats a command."""
    names = [frame.f_code.co_qualname for frame in trail.frames.get("redis", ())]
    if not names:  # A user's test has made the error by hand.
        return None
    is_unsent = any(name.endswith((".get_connection", ".initialize", ".discover_master")) for name in names)
    return None if is_unsent or names[0].startswith("PubSub.") else Doubt.STATEMENT


def _read_lost(error: Any) -> Reading:
    reading = TIMED_OUT if type(error).__name__ == "TimeoutError" else read_broken_connection(error)
    return replace(reading, doubt=doubt_after_loss(Trail(error)))


def _refusal(reading: Reading) -> Reader:
    """The server has turned one command away. The others of a pipeline may have run."""

    def read(error: Any) -> Reading:
        trail = Trail(error)
        in_pipeline = any("Pipeline" in frame.f_code.co_qualname for frame in trail.frames.get("redis", ()))
        return replace(reading, doubt=doubt_after_loss(trail)) if in_pipeline else reading

    return read


READERS: dict[str, Reader] = {
    "redis.ConnectionError": _read_lost,
    "redis.TimeoutError": _read_lost,
    "redis.BusyLoadingError": _refusal(Reading(True, "LOADING")),
    "redis.ReadOnlyError": _refusal(Reading(True, "READONLY")),  # The primary has become a replica.
    "redis.ClusterDownError": _refusal(Reading(True, "CLUSTERDOWN")),
    "redis.MasterDownError": _refusal(Reading(True, "MASTERDOWN")),
    "redis.TryAgainError": _refusal(Reading(True, "TRYAGAIN")),
    "redis.MaxConnectionsError": lambda error: THROTTLED,
    "redis.MaxClientsReachedError": lambda error: THROTTLED,
    # redis-py counts these as connection errors.
    "redis.AuthenticationError": lambda error: NOTHING,
    "redis.AuthorizationError": lambda error: NOTHING,
    "redis.ExternalAuthProviderError": lambda error: NOTHING,
}
