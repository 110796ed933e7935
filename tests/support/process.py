import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path


@asynccontextmanager
async def running(*command, announces=True):
    """Run a process, and kill it when the block ends. One that `announces` prints a line once ready."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            if announces:
                assert await asyncio.to_thread(process.stdout.readline), f"{command} did not start"
            yield process
        finally:
            process.kill()


def echo_server(address):
    return running(sys.executable, str(Path(__file__).with_name("echo_server.py")), address)


def run_python(*arguments):
    """Run a Python program to a clean end, with warnings as errors."""
    command = [sys.executable, "-W", "error", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return done
