"""Retries for httpx and httpx2 clients, and once-only requests for them and for ASGI apps.

No client library, framework or database driver is imported until it is handed over.
"""

from anew.http.client import wrap_client
from anew.http.once.client import OutcomeUnknownError
from anew.http.once.server import Once, OnceMiddleware
from anew.once.answers import NotAppliedError
from anew.once.memory import MemoryStore
from anew.once.redis import RedisStore
from anew.once.sql import SqlStore
from anew.retry.safety import effects

effects.announce()

__all__ = [
    "MemoryStore",
    "NotAppliedError",
    "Once",
    "OnceMiddleware",
    "OutcomeUnknownError",
    "RedisStore",
    "SqlStore",
    "wrap_client",
]
