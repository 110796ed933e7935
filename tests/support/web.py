"""A real HTTP server on loopback that plays a script, one step for each request."""

import socket
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Web(ThreadingHTTPServer):
    """A step is a status, `(status, headers)`, `(status, headers, body)` or the name of a `_Handler` fault.

    Once the script has ended, `answer(handler)` gives each step.
    """

    daemon_threads = False
    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.script, self.methods, self.closing = [], [], threading.Event()

    def server_bind(self):
        self.socket.bind(self.server_address)  # HTTPServer's would also ask the resolver for our name.
        self.server_port = self.socket.getsockname()[1]

    def answer(self, handler):
        return 200

    def play(self, *steps):
        self.script, self.methods = list(steps), []
        return self.url

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,)).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(OSError):  # The client may have given up.
            super().handle()

    def serve(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.methods.append(self.command)
        step = self.server.script.pop(0) if self.server.script else self.server.answer(self)
        if isinstance(step, str):
            getattr(self, step)()
        else:
            self.answer(*step if isinstance(step, tuple) else (step,))

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self.serve

    def answer(self, status, headers=(), body=b"{}"):
        self.send_response_only(status)
        defaults = {"Content-Type": "application/json", "Content-Length": len(body), "Connection": "close"}
        for name, value in (defaults | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def hang_up(self):
        pass

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()

    def stall(self):
        self.server.closing.wait()

    def cut_body(self):
        self.answer(200, {"Content-Length": 100})

    def stall_body(self):
        self.cut_body()
        self.stall()

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with Web() as server:
        yield server
