"""Method names as users write them, and as RPCs carry them."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher, get_close_matches

# A trailer: the handler of this RPC may have sent a method that must not be sent again.
SENT_ONCE_KEY = "anew-sent-once"


def method_key(key: object) -> str:
    """A method's or a service's name as users write it, in the form that RPCs carry."""
    if not (isinstance(key, str) and re.fullmatch(r"/?[^\s/*]+/[^\s/*]*", key.strip())):
        raise ValueError(
            f'methods are named "/package.Service/Method", or "/package.Service/" for all of a service; '
            f"got {key!r}"
        )
    return "/" + key.strip().removeprefix("/")


def checked_key(key: object) -> str:
    """Like `method_key`, but if protobuf has loaded the service, the method must be one of its own."""
    name = method_key(key)
    check_keys([name], name)
    return name


def spelt(name: str, known: Iterable[str]) -> str:
    """`name` in the letter case that RPCs carry, if protobuf has its service or it is among `known`."""
    service = split(name)[0]
    names = *(f"/{service}/{method}" for method in _methods_of(service)), *known
    return next((other for other in names if other.lower() == name.lower()), name)


def split(name: str) -> tuple[str, str]:
    service, _, method = name.removeprefix("/").rpartition("/")
    return service, method


def check_keys(keys: Iterable[str], name: str, methods: Collection[str] = ()) -> None:
    """Raise `ValueError` for a key that was meant for the service of `name`, a real method, but misses.

    Call it when a method is first seen: by then its descriptors have loaded, and its service's exact
    name is known. `methods` are all of the service's, for one that has no descriptor.
    """
    service, method = split(name)
    methods = _methods_of(service) or methods
    spellings = {known.lower(): known for known in methods or [method]}
    for key in keys:
        their_service, their_method = split(key)
        exists = not their_method or their_method.lower() in spellings
        same = their_service.lower() == service.lower()
        if same and (exists or not methods):
            continue
        if same or (_is_slip(their_service, service, exists) and not _methods_of(their_service)):
            nearest = get_close_matches(their_method.lower(), spellings, 1, 0)[0]
            meant = f"/{service}/{their_method and spellings[nearest]}"
            other = "" if same else f" If {their_service} is another service, import its _pb2 module first."
            raise ValueError(f'there is no "{key}"; did you mean "{meant}"?{other}')


def _methods_of(service: str) -> Collection[str]:
    pools = sys.modules.get("google.protobuf.descriptor_pool")  # Without the module there is no descriptor.
    try:
        return list(pools.Default().FindServiceByName(service).methods_by_name) if pools else ()
    except KeyError:
        return ()


def _is_slip(typed: str, service: str, has_the_method: bool) -> bool:
    """Whether `typed` is `service` without its package, or with a slip of a letter. v2 is no slip of v1."""
    typed, service = typed.lower(), service.lower()
    if service.endswith("." + typed):
        return True
    ours, theirs = Counter(service), Counter(typed)
    changed = "".join(((ours - theirs) + (theirs - ours)).elements())
    return (
        has_the_method
        and len(changed) <= 2
        and not any(map(str.isdigit, changed))
        and SequenceMatcher(None, typed, service).ratio() >= 0.85
    )
