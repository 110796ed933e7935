"""What `Once` needs of a store. To a store, a record is only bytes."""

from contextvars import ContextVar
from typing import Final, Literal, Protocol, runtime_checkable

WON: Final = "won"  # The key had no record, and now has the claim.
FOUND: Final = "found"
ABANDONED: Final = "abandoned"  # The record is a claim whose process has gone silent.
ABSENT: Final = "absent"  # The key has no record, and has not been claimed.

State = Literal["won", "found", "abandoned", "absent"]
# The store's id, which changes whenever records may have been lost; the key's state; and its record.
Lookup = tuple[str, State, bytes]

NO_KEY = "0" * 32  # The name that is read only to learn the store's id.

DOWN = "the store of once-only records cannot be reached"
BACK = "once-only calls are accepted again"
FULL = "the store of once-only records is full"


class StoreError(ConnectionError):
    """The store cannot be used now. The text goes to the client, so it holds nothing from elsewhere."""


class RolledBackError(Exception):
    """A handler's transaction has certainly not committed. The cause says why."""


@runtime_checkable
class Store(Protocol):
    async def claim(self, name: str, claim: bytes, expected: str | None, seconds: float) -> Lookup:
        """In one step, give the record of `name`, or else keep `claim` as its record for `seconds`.

        It makes no claim if `expected` is the id of another store. If it raises or is cancelled the claim
        may have been made, and the caller settles it.
        """

    async def settle(self, name: str, claim: bytes, record: bytes | None, seconds: float) -> None:
        """If the record of `name` is `claim`, replace it with `record`, or free the key for `None`."""

    async def read(self, name: str) -> Lookup:
        """Like `claim`, but it changes nothing."""

    async def remove(self, name: str, record: bytes) -> bool:
        """Free the key if its record is `record`, and say whether it was."""

    async def flush(self) -> None:
        """Finish the writes that are waiting, and let go of connections."""


class Holder(Protocol):
    @property
    def claim(self) -> bytes | None:
        """That of the handler which is running, if it has one."""


holder: ContextVar[Holder | None] = ContextVar("anew.once", default=None)
