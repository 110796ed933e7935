"""A throwaway nginx that passes gRPC on to loopback servers."""

import shutil
import signal
import socket

import pytest

from tests.support.daemon import Daemon

_CONFIG = """
daemon off; master_process off; pid pid; error_log log;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
    upstream servers {{ {servers} keepalive 16; }}
    server {{
        listen 127.0.0.1:{port} http2;
        add_header x-request-id $request_id always;
        location / {{ grpc_pass grpc://servers; }}
    }}
}}
"""


class Nginx(Daemon):
    stop_signal = signal.SIGTERM

    def __init__(self, *addresses):
        super().__init__()
        self._program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
        if not self._program:
            pytest.skip("nginx is not installed")
        self._servers = "".join(f"server {address} max_fails=0;" for address in addresses)
        self.address = f"{self.host}:{self.port}"

    def start(self):
        (self.directory / "conf").write_text(_CONFIG.format(servers=self._servers, port=self.port))
        self.spawn([self._program, "-p", self.directory, "-c", "conf", "-e", "log"])
        self.wait_until(self._listens)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0
