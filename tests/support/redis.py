"""A throwaway Redis server. Import the `redis_server` fixture, or use `with Redis() as server:`."""

import shutil
import signal
import socket

import pytest

from tests.support.daemon import Daemon


class Redis(Daemon):
    """`options` go to redis-server. It keeps nothing over a restart, unless given `"--appendonly", "yes"`."""

    stop_signal = signal.SIGTERM

    def __init__(self, *options):
        super().__init__()
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not on PATH")
        self._options = options
        self.url = f"redis://{self.host}:{self.port}"

    def start(self, *options, loaded=True):
        """Return once the server has loaded its data, or with `loaded=False` as soon as it answers."""
        address = "--bind", self.host, "--port", str(self.port)
        self.spawn(["redis-server", *address, "--save", "", *self._options, *options])
        self.wait_until(lambda: (reply := self._ping()) and not (loaded and reply.startswith(b"-LOADING")))

    def _ping(self):
        try:
            with socket.create_connection((self.host, self.port), timeout=5) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(100)
        except OSError:
            return b""


@pytest.fixture
def redis_server():
    with Redis() as server:
        yield server
