"""Method names as users write them."""

import re


def method_key(key: object) -> str:
    """A method's or a service's name as users write it, in the form that RPCs carry."""
    if not (isinstance(key, str) and re.fullmatch(r"/?[^\s/*]+/[^\s/*]*", key.strip())):
        raise ValueError(
            f'methods are named "/package.Service/Method", or "/package.Service/" for all of a service; '
            f"got {key!r}"
        )
    return "/" + key.strip().removeprefix("/")
