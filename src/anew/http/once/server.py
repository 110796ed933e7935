"""`Once` and its middleware."""

import re
import sys
from typing import Any
from urllib.parse import unquote

from anew import checks
from anew.http.once import django, wire
from anew.http.once.exchange import Exchange
from anew.http.once.visit import Visit
from anew.http.once.wire import FIELDS, App, Message, Receive, Send
from anew.once.keeper import LEFT_OUT, Keeper, KeyState
from anew.once.keys import STORE, Caller
from anew.once.store import Store, holder


class Once:
    """Makes the handlers that call `claim()` start at most once for each `Idempotency-Key`.

    Args:
        store: Where records are kept: an `SqlStore`, a `RedisStore`, or a `MemoryStore` for one process.
        keep: Seconds for which a response is kept. By default ten minutes, but a day for a caller's own
            key in any store other than a `MemoryStore`.
        timeout: Seconds after its claim at which a handler is cancelled.
        require_key: If false, a request without a key runs unprotected. A transactional store needs one.
        max_running: How many handlers may run at once.
        max_response: The bytes of the largest response that is kept, with its headers.
    """

    __module__ = "anew.http"

    def __init__(
        self,
        *,
        store: Store = LEFT_OUT,
        keep: checks.Duration | None = None,
        timeout: checks.Duration = 60,
        require_key: bool = True,
        max_running: int = 1000,
        max_response: int = 1024 * 1024,
    ) -> None:
        self._keeper = Keeper(store, keep, timeout, max_running, max_response, require_key)

    async def claim(self, *, caller: Caller | None) -> str:
        """Return only if this request is the one that runs. A repeat leaves here, with the first reply.

        Call it after authentication and before any effect. `caller` says whose key it is, with the tenant if
        there are several; `None` trusts all callers alike. The result stands for this route, caller and key:
        use it as the key of a call further down.
        """
        _check(caller)
        visit = holder.get()
        while isinstance(visit, Visit) and visit.keeper is not self._keeper:
            visit = visit.outer
        if not isinstance(visit, Visit):
            raise RuntimeError(
                "claim() is outside a request of this Once's middleware; call "
                "app.add_middleware(OnceMiddleware, once=once), or use OnceMiddleware(app, once=once)"
            )
        return await visit.enter(caller)

    async def state(self, *, method: str, caller: Caller | None, key: str) -> KeyState:
        """What the store has for a key: "absent", "running", "done" or "unknown". It runs nothing.

        `method` is such as "POST /payments", and `caller` is what the handler gives to `claim()`.
        """
        _check(caller)
        return await self._keeper.state(_route(method), caller, _key(key))

    async def release(self, *, method: str, caller: Caller | None, key: str) -> bool:
        """Free a key that you have found to have had no effect, if it is unknown. Says whether it was."""
        _check(caller)
        return await self._keeper.release(_route(method), caller, _key(key))

    async def drain(self) -> None:
        """Wait until the running handlers have ended and their outcomes are stored, as at a shutdown."""
        await self._keeper.drain()


class OnceMiddleware:
    """ASGI middleware that `once.claim()` needs around the app. It leaves other routes as they are."""

    __module__ = "anew.http"

    def __init__(self, app: App, *, once: Once) -> None:
        if not isinstance(once, Once):
            raise TypeError(f"once must be an anew.http.Once(store=...), not {once!r}")
        self.app, self._keeper = app, once._keeper
        django.listen_for_errors(_note_error)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await (self._live if scope["type"] == "lifespan" else self.app)(scope, receive, send)
        for name, _ in scope["headers"]:
            if name in FIELDS:
                return await self._serve_keyed(scope, receive, send)
        token = holder.set(visit := Visit(self._keeper, send))
        try:
            await self.app(scope, receive, send)
        except BaseException as error:
            if not visit.excuses(error):
                raise
        finally:
            holder.reset(token)
            visit.close()

    async def _serve_keyed(self, scope: Message, receive: Receive, send: Send) -> None:
        ours = [(name, value) for name, value in scope["headers"] if name in FIELDS]
        if scope["method"] != "OPTIONS" or [FIELDS[name] for name, _ in ours] != [STORE]:
            return await Exchange(self._keeper, scope, receive, send, ours).serve(self.app)
        for message in wire.introduction(await self._keeper.introduce()):
            await send(message)

    async def _live(self, scope: Message, receive: Receive, send: Send) -> None:
        """Drain before the app hears of the shutdown, and closes what its handlers need."""
        has_listened = False

        async def listen() -> Message:
            nonlocal has_listened
            has_listened = True
            if (message := await receive())["type"] == "lifespan.shutdown":
                await self._keeper.drain()
            return message

        try:
            await self.app(scope, listen, send)
        except Exception:  # That is how an app says that it has no lifespan, as Django's does.
            if has_listened:
                raise
        if not has_listened:
            for _ in "startup", "shutdown":
                await send({"type": (await listen())["type"] + ".complete"})


def _note_error(**_: Any) -> None:
    visit, error = holder.get(), sys.exception()
    while isinstance(visit, Visit) and error is not None:
        visit.note(error)
        visit = visit.outer


def _check(caller: object) -> None:
    if caller in ("", b""):
        raise ValueError("caller is empty; refuse a request whose caller is not known before you claim it")


def _route(method: str) -> str:
    if not (isinstance(method, str) and (match := re.fullmatch(r"\s*([A-Za-z-]+)\s+(/[^?{}]*?)\s*", method))):
        raise ValueError(
            f'method must be such as "POST /orders/7", with no host, query or pattern; got {method!r}'
        )
    return f"{match[1].upper()} {unquote(match[2])}"


def _key(key: str) -> str:
    return wire.key_in(key) if isinstance(key, str) else key
