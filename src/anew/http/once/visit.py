"""What `claim()` finds of the request that it is called in."""

import asyncio
from collections.abc import Iterable
from typing import NoReturn

from anew.http.once import django, wire
from anew.http.once.wire import Message, Send
from anew.once.keeper import Keeper
from anew.once.keys import random_key
from anew.once.store import holder


class AnsweredError(BaseException):
    """Takes a request that has had its reply out of the app. No `except Exception` may carry on with it."""


class Visit:
    """A request without a key. It passes through the middleware as it is, unless the app claims it."""

    has_left = False

    def __init__(self, keeper: Keeper, send: Send) -> None:
        self.keeper, self._outer_send, self.outer = keeper, send, holder.get()

    @property
    def claim(self) -> bytes | None:
        return None if self.outer is None else self.outer.claim

    async def enter(self, caller: object) -> str:
        if self.keeper.requires_key:
            await self._leave(wire.bad_request(400, "this request needs an Idempotency-Key header"))
        return random_key()

    def close(self) -> None:
        """A server can hand this request's context on to the next one of its connection."""
        self.outer = None

    def note(self, error: BaseException) -> None:
        """The framework has caught this error of the handler, and will make a 500 of it."""

    def excuses(self, error: BaseException) -> bool:
        """Whether the error comes only of our leaving. An inner middleware may have made another of it."""
        return self.has_left and not isinstance(
            error, asyncio.CancelledError | KeyboardInterrupt | SystemExit
        )

    async def _leave(self, reply: Iterable[Message]) -> NoReturn:
        if not self.has_left:
            self.has_left = True
            await self._deliver(reply)
            await self._warn_the_app()
        raise AnsweredError

    async def _warn_the_app(self) -> None:
        """Once a reply is whole, a server tells an app that listens that the client has gone."""
        if django.is_in_use():
            await asyncio.sleep(django.TIME_TO_CANCEL)

    async def _deliver(self, messages: Iterable[Message]) -> None:
        try:
            for message in messages:
                await self._outer_send(message)
        except OSError:  # ASGI lets a server say so that the client has gone, which must not stop a handler.
            pass
