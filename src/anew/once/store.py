"""What `Once` needs of a store. To a store, a record is only bytes."""

from enum import Enum, auto
from typing import NamedTuple, Protocol


class StoreError(Exception):
    """The store takes no claim now. The text goes to the client, so it holds nothing from elsewhere."""


class State(Enum):
    WON = auto()  # The key had no record, and now has the claim.
    FOUND = auto()
    ABANDONED = auto()  # The record is a claim whose process has gone silent.
    OTHER_STORE = auto()  # The key has no record, and this is not the store that was expected.


class Lookup(NamedTuple):
    store: str  # Changes whenever records may have been lost.
    state: State
    record: bytes = b""


class Store(Protocol):
    async def claim(self, name: str, claim: bytes, expected: str | None, seconds: float) -> Lookup:
        """In one step, return the record of `name`, or else keep `claim` as its record for `seconds`.

        If this raises or is cancelled the claim may have been made, and the caller must settle it.
        """

    def settle(self, name: str, claim: bytes, record: bytes | None, seconds: float) -> None:
        """Replace `claim` with `record`, or free the key. The write may follow later, before any other."""

    async def flush(self) -> None:
        """Finish the writes that are waiting, and let go of connections."""
