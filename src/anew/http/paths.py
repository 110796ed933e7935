"""The paths that `idempotent=` and `once=` name."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote


class Paths:
    def __init__(self, option: str, given: str | Iterable[str]) -> None:
        if not isinstance(given, Iterable):
            raise TypeError(
                f"{option} must be a list of paths{', or True' * (option == 'idempotent')}; not {given!r}"
            )
        self.entries, patterns = [], []
        for path in [given] if isinstance(given, str | bytes) else given:
            if not (isinstance(path, str) and re.fullmatch(r"/(?!/)[^?#\r\n]*", path.strip())):
                raise ValueError(
                    f'{option} takes paths such as "/orders", with no host or query; got {path!r}'
                )
            self.entries.append(path.strip())
            parts = re.split(r"\*|\{[^/{}]*\}", path.strip().rstrip("/"))
            patterns.append("(" + "[^/]+".join(re.escape(unquote(part)) for part in parts) + ")")
        self._pattern = re.compile(f"(?:{'|'.join(patterns)})/?")

    def entry_for(self, request: Any, client: Any) -> str | None:
        """A path may be written as it is given to the client, without that of its `base_url`."""
        if not self.entries:
            return None
        path = request.url.path
        match = self._pattern.fullmatch(path) or self._pattern.fullmatch(
            path.removeprefix(client.base_url.path.rstrip("/"))
        )
        return self.entries[match.lastindex - 1] if match and match.lastindex else None
