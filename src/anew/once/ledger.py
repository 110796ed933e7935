"""What a client remembers between its once-only calls."""

from collections import OrderedDict

from anew.retry.reporting.logs import logger
from anew.retry.timing import clock

NO_STORE = "none"  # The server does not de-duplicate, or has yet to say that it does.

_KEYS_REMEMBERED = 10_000


class Ledger:
    """What a client knows of one once-only method: the server's store and clock, and where keys went."""

    def __init__(self, method: str) -> None:
        self._method, self._has_warned = method, False
        self.store = NO_STORE
        self._offset = 0.0
        # A later call may bring a caller's own key again, and must not take it to another store. So each
        # has its store, and the number of attempts that are not known to have been refused there.
        self._keys: OrderedDict[str, tuple[str, float]] = OrderedDict()

    def hear(self, store: str, time: str) -> None:
        """Take in the store that a reply names, and the server's Unix time in milliseconds."""
        self.store = store
        if self.store == NO_STORE and not self._has_warned:
            self._has_warned = True
            logger.warning("%s is in once=, but its server does not de-duplicate it", self._method)
        if time.isdecimal():
            self._offset = float(time) - clock.now() * 1000

    def server_time(self) -> str:
        return f"{max(0.0, clock.now() * 1000 + self._offset):.0f}"

    def whereabouts(self, key: str) -> tuple[str, float]:
        return self._keys.get(key, (self.store, 0))

    def count(self, key: str, store: str, change: float) -> None:
        """Count an attempt in with 1, or out with -1. `inf` says that the key stays with its store."""
        if store != NO_STORE:
            store, attempts = self._keys.pop(key, (store, 0))
            if attempts + change > 0:
                self._keys[key] = store, attempts + change
            if len(self._keys) > _KEYS_REMEMBERED:
                self._keys.popitem(last=False)
