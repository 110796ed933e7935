"""The one clock. Read it as `clock.now()`, so that tests can replace it."""

import time

# Monotonic, shared by all threads and event loops, and finer than time.monotonic on Windows.
now = time.perf_counter

# How many `anew.testing.instant()` blocks are open.
instant = 0
