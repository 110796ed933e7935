"""For daphne, which cancels an app whose client has gone. The handler waits until that has happened."""

import asyncio
import os

from tests.support.asgi import Till

till = Till()
inner, cancelled = till.app(os.environ["FRAMEWORK"]), asyncio.Event()
till.steps.append(cancelled.wait)


async def app(scope, receive, send):
    try:
        await inner(scope, receive, send)
    except asyncio.CancelledError:
        cancelled.set()
        raise
