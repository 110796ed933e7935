"""A throwaway PostgreSQL server. Import the `postgres` fixture, or use `with Postgres() as server:`."""

import glob
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import Daemon


class Postgres(Daemon):
    stop_signal = signal.SIGINT  # A fast shutdown: sessions are ended with SQLSTATE 57P01.

    def __init__(self):
        super().__init__()
        debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        initdb = shutil.which("initdb", path=os.pathsep.join([*os.get_exec_path(), *debian]))
        if not initdb:
            pytest.skip("PostgreSQL's initdb is not installed")
        self._programs = Path(initdb).resolve().parent
        # PostgreSQL refuses to run as root. Popen(user=) would fork, which can crash a process that has gRPC.
        self._as_user = ["setpriv", "--reuid=nobody"] if os.geteuid() == 0 else []
        self.url = f"postgresql://anew@{self.host}:{self.port}/postgres"

    def prepare(self):
        if self._as_user:
            shutil.chown(self.directory, "nobody")
        command = [
            *self._as_user,
            self._programs / "initdb",
            "-D",
            "data",
            "-U",
            "anew",
            "-A",
            "trust",
            "-E",
            "UTF8",
        ]
        command += "--no-locale", "--no-sync"
        subprocess.run(command, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        settings = dict(listen_addresses=self.host, port=self.port, unix_socket_directories="", fsync="off")
        options = [f"--{name}={value}" for name, value in settings.items()]
        self.spawn([*self._as_user, self._programs / "postgres", "-D", "data", *options])
        self.wait_until(lambda: self.state() == "ready")

    def state(self):
        """What the server last said of itself: starting, ready or stopping."""
        try:
            return (self.directory / "data" / "postmaster.pid").read_text().splitlines()[7].strip()
        except (FileNotFoundError, IndexError):
            return None


@pytest.fixture(scope="module")
def postgres():
    """One server for a module's tests. A test that stops it starts it again."""
    with Postgres() as server:
        yield server
