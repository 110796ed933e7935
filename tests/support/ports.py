import itertools
import os
import socket
from contextlib import suppress

# Below the ports that the system hands out, and apart for each of pytest-xdist's workers.
_ports = itertools.count(10_000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]))


def free_address():
    """One that no other test gets. gRPC remembers a refused connection for every channel of the process."""
    for port in _ports:
        with socket.socket() as listener, suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return f"127.0.0.1:{port}"
