"""Where Django differs from other ASGI apps. Nothing here imports it."""

import sys
from typing import Any

# Django cleans up after a view that it cancels itself, which it does when it hears that the client has gone.
# After any other cancellation it keeps the request's database connections and files.
TIME_TO_CANCEL = 0.25  # It needs a few turns of the event loop.


def is_in_use() -> bool:
    return "django.core.handlers.asgi" in sys.modules


def listen_for_errors(note: Any) -> None:
    """Django makes a response of a view's exception, and raises nothing."""
    if signals := sys.modules.get("django.core.signals"):
        signals.got_request_exception.connect(note)
