"""Retries for httpx and httpx2 clients. Neither library is imported until a client is handed over."""

from anew.http.client import wrap_client
from anew.retry.safety import effects

effects.announce()

__all__ = ["wrap_client"]
