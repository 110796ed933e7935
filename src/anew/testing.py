"""Helpers for users' tests."""

from collections.abc import Iterator
from contextlib import contextmanager

from anew.grpc.server.faults import Fault, inject_faults
from anew.retry.gates.breaker import all_breakers
from anew.retry.reporting import logs
from anew.retry.timing import clock

__all__ = ["Fault", "inject_faults", "instant"]


@contextmanager
def instant() -> Iterator[None]:
    """Make retries not wait, in every task and thread.

    Skipped waits still count towards deadlines, so a call gives up when it would have. Budgets are
    not consulted, and every breaker is closed on the way in and on the way out.
    """
    _forget_failures()
    try:
        with clock.skipping_waits():
            yield
    finally:
        _forget_failures()


def _forget_failures() -> None:
    logs.start_afresh()
    for breaker in list(all_breakers):
        breaker.reset()
