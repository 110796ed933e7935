"""Keys, the names of their records, and the fields that carry them over either protocol."""

import os
import re
from collections.abc import Mapping
from hashlib import blake2b
from uuid import UUID

KEY = "idempotency-key"
VERDICT = "anew-once"
STORE = "anew-once-store"  # In a request, the store that it expects. In a reply, the server's.
TIME = "anew-once-time"  # Unix milliseconds by the server's clock: when the call began, or now.
KEEP = "anew-once-keep"  # The seconds for which the server keeps a caller's own key.

NO_STORE = "none"  # The server does not de-duplicate, or has yet to say that it does.
BAD_KEY = f"{KEY} must have from 1 to 255 characters of printable ASCII"
REQUEST_LIMIT = 4 * 1024 * 1024  # For a request stream or a body, which both ends hold whole.

Caller = str | bytes | int | UUID

_RANDOM = "anew-"  # Before 32 hex digits, it marks a key that anew has made.

is_random = re.compile(_RANDOM + "[0-9a-f]{32}").fullmatch
_is_store_id = re.compile(r"\w{1,64}", re.ASCII).fullmatch
_is_time = re.compile(r"[0-9]{1,18}").fullmatch


def random_key() -> str:
    return _RANDOM + os.urandom(16).hex()


def key_for(name: str, is_random: bool) -> str:
    """The key of a call that a handler makes further down. It is kept there as long as the handler's own."""
    return _RANDOM + name if is_random else name


def is_key(value: object) -> bool:
    is_text = isinstance(value, str) and len(value) <= 255 and value.isascii() and value.isprintable()
    return is_text and bool(str(value).strip())


def fault_in(fields: Mapping[str, str], count: int) -> str:
    """What is wrong with an attempt's fields, which came in `count` headers. The text never quotes them."""
    if len(fields) < count:
        return f"{KEY}, {STORE} and {TIME} may each be given only once"
    if not is_key(fields.get(KEY)):
        return BAD_KEY
    if not _is_store_id(fields.get(STORE, NO_STORE)):
        return f"{STORE} must be the id that the server gave, or {NO_STORE}"
    if not _is_time(fields.get(TIME, "0")):
        return f"{TIME} must be a Unix time in whole milliseconds"
    return ""


def name_of(method: str, caller: object, key: str) -> str:
    """Each part has its length before it, so no key can be made to stand for another caller's."""
    what, who = method.encode(errors="surrogatepass"), b"" if caller is None else _as_bytes(caller)
    return blake2b(
        b"%d:%b%d:%b%b" % (len(what), what, len(who), who, key.encode()), digest_size=16
    ).hexdigest()


def _as_bytes(caller: object) -> bytes:
    """Only values that come out the same on every attempt: with any other, a retry would be a new call."""
    if isinstance(caller, bool) or not isinstance(caller, Caller):
        raise TypeError(f"a caller must be text, bytes, a number or a UUID, not a {type(caller).__name__}")
    return caller if isinstance(caller, bytes) else str(caller).encode(errors="surrogatepass")
