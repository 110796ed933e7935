"""What the tests against other libraries share."""

import os
import socket

import pytest


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")) or name.lower() in (
            "http_proxy",
            "https_proxy",
            "all_proxy",
        ):
            monkeypatch.delenv(name)


async def failure(call):
    with pytest.raises(Exception) as caught:
        await call
    return caught.value


def unresolved(number, *arguments, **options):
    raise socket.gaierror(number, "the test's resolver")


def peer(name):
    return pytest.importorskip(name, reason=f"needs {name}")
