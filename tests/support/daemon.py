"""A real server process on loopback, which a test can stop and start again on the same port."""

import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.ports import free_address


class Daemon:
    """Use as `with Postgres() as server:`. The methods block, so async tests may want `asyncio.to_thread`."""

    host = "127.0.0.1"

    def __init__(self):
        self.port = int(free_address().rpartition(":")[2])
        self._process = None

    def __enter__(self):
        self._directory = tempfile.TemporaryDirectory(prefix="anew-")
        self.directory = Path(self._directory.name)
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self._directory.cleanup()

    def prepare(self):
        """Fill the directory before the first start."""

    def spawn(self, command, **options):
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory, **options)

    def wait_until(self, ready):
        deadline = time.monotonic() + 60
        while not ready():
            assert self._process.poll() is None, (self.directory / "log").read_text()
            assert time.monotonic() < deadline, "the server did not get there in a minute"
            time.sleep(0.01)

    def signal(self, number):
        self._process.send_signal(number)

    def stop(self):
        """Stop the server and wait until it has gone. Its data stays."""
        if self._process:
            self.signal(self.stop_signal)
            self._process.wait(60)
            self._process = None

    def restart(self):
        self.stop()
        self.start()
