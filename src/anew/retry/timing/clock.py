"""The one clock. Read it as `clock.now()`, so that tests can replace it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# Monotonic, shared by all threads and event loops, and finer than time.monotonic on Windows.
now = time.perf_counter

# Timers that were set for the same moment, ours and gRPC's, fire within this many seconds of each other.
TOLERANCE = 0.01

# How many `skipping_waits()` blocks are open.
skips_waits = 0


@contextmanager
def skipping_waits() -> Iterator[None]:
    """For users' tests: retries in every task and thread go on without their waits."""
    global skips_waits
    skips_waits += 1
    try:
        yield
    finally:
        skips_waits -= 1
