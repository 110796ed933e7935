"""What a client remembers between its once-only calls."""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from anew.once.keys import KEEP, NO_STORE, STORE, TIME
from anew.retry.reporting.logs import logger
from anew.retry.timing import clock

_SETTLED_KEYS = 10_000
_MARGIN = 1.2  # A server's records stay somewhat longer than its `keep`.


@dataclass(slots=True)
class Trace:
    """Where one key has been. A later call may bring it again, and must not take it to another store."""

    store: str = NO_STORE
    doubts: int = 0  # Attempts that are under way, or whose end told nothing.
    is_pinned: bool = False  # An attempt has ended without being refused.
    has_run: bool = False

    @property
    def may_have_run(self) -> bool:
        return self.has_run or self.doubts > 0


class Ledger:
    """What a client knows of one once-only method: the server's store and clock, and where keys went."""

    def __init__(self, method: str) -> None:
        self.method, self._has_warned = method, False
        self.store = NO_STORE
        self.has_met = False  # Whether a server has answered a first contact, in whatever way.
        self._offset, self._keep = 0.0, 86400.0
        self._lock = threading.Lock()
        self._settled: OrderedDict[str, Trace] = OrderedDict()  # The latest keys whose fate the caller knows.
        self._open: OrderedDict[str, tuple[Trace, float]] = OrderedDict()  # All others, and since when.

    def hear(self, fields: Mapping[str, str]) -> None:
        """Take in what a reply says of the store and the time. One that names no store has none."""
        self.store, self.has_met = fields.get(STORE, NO_STORE), True
        if self.store == NO_STORE and not self._has_warned:
            self._has_warned = True
            logger.warning("%s is in once=, but its server does not de-duplicate it", self.method)
        if (time := fields.get(TIME, "")).isdecimal():
            self._offset = float(time) - clock.now() * 1000
        if KEEP in fields and fields[KEEP].isdecimal():
            self._keep = float(fields[KEEP]) + 1

    def meet_stranger(self) -> None:
        """The server does not know of first contacts. Its reply to a call will show what it does."""
        self.has_met = True

    def server_time(self) -> str:
        return f"{max(0.0, clock.now() * 1000 + self._offset):.0f}"

    def trace_of(self, key: str) -> Trace:
        with self._lock:
            self._forget()
            return self._open[key][0] if key in self._open else self._settled.setdefault(key, Trace())

    def file(self, key: str, trace: Trace, *, is_open: bool) -> None:
        with self._lock:
            self._forget()
            self._open.pop(key, None)
            self._settled.pop(key, None)
            if is_open:
                self._open[key] = trace, clock.now()
            else:
                self._settled[key] = trace

    def _forget(self) -> None:
        before = clock.now() - self._keep * _MARGIN
        while self._open and next(iter(self._open.values()))[1] < before:
            self._open.popitem(last=False)
        while len(self._settled) > _SETTLED_KEYS:
            self._settled.popitem(last=False)
