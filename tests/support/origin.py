"""A real server on loopback that speaks HTTP/1.1 and HTTP/2, and answers each request by a script."""

import itertools
import re
import socket
import socketserver
import struct
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h11


@dataclass(frozen=True)
class Step:
    """What becomes of one request."""

    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes | Iterable[bytes] = b"ok"  # An iterable is sent without a length.
    cut: int | None = None  # The connection ends after so many bytes of the body.
    # In place of a reply: "reset", "close" or "stall"; or for HTTP/2 "refuse", "goaway" or "goaway at 0".
    fault: str | None = None
    runs: bool = True  # Whether the request has its effect.


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes = b""
    ran: bool = False


def file(data, etag='"v1"', cut=None, **headers):
    """A step that serves `data` as a file server does, with `Range` and `If-Range`."""

    def serve(request):
        own = {name.replace("_", "-"): value for name, value in headers.items()} | (
            {"etag": etag} if etag else {}
        )
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
        if not asked or request.headers.get("if-range", etag) != etag:
            return Step(200, own, data, cut)
        start, end = int(asked[1]), int(asked[2] or len(data) - 1)
        return Step(
            206, {"content-range": f"bytes {start}-{end}/{len(data)}"} | own, data[start : end + 1], cut
        )

    return serve


class Origin(socketserver.ThreadingTCPServer):
    """A step is a `Step`, a status, a fault's name, or a function of the request that gives one of these."""

    request_queue_size = 512

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Connection)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.closing, self.sockets = threading.Event(), set()
        self.play()

    def play(self, *steps, then=200):
        self._script, self.requests = itertools.chain(steps, itertools.repeat(then)), []
        return self.url

    @property
    def methods(self):
        return [request.method for request in self.requests]

    def step_for(self, request):
        self.requests.append(request)
        step = next(self._script)
        step = step(request) if callable(step) else step
        step = Step(step) if isinstance(step, int) else Step(fault=step) if isinstance(step, str) else step
        request.ran = step.runs
        if isinstance(step.body, bytes):
            step = replace(
                step, headers={"content-length": str(len(step.body))} | step.headers, body=[step.body]
            )
        return step

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.002,)).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        for each in list(self.sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.sockets.add(self.request)
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError, h11.RemoteProtocolError, h2.exceptions.H2Error):  # The client may have gone.
            if not self.server.closing.is_set():
                is_two = self.request.recv(3, socket.MSG_PEEK | socket.MSG_WAITALL) == b"PRI"
                self.serve_two() if is_two else self.serve_one()
        self.server.sockets.discard(self.request)

    def break_off(self, fault):
        if fault == "stall":
            while self.request.recv(65536):
                pass
        elif fault == "reset":
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.request.close()

    def serve_one(self):
        parser = h11.Connection(h11.SERVER)
        while True:
            event = parser.next_event()
            if event is h11.NEED_DATA:
                parser.receive_data(self.request.recv(65536))
            elif isinstance(event, h11.Request):
                headers = {name.decode(): value.decode("latin-1") for name, value in event.headers}
                request = Request(event.method.decode(), event.target.decode(), headers)
            elif isinstance(event, h11.Data):
                request.body += event.data
            elif isinstance(event, h11.EndOfMessage) and self.reply_one(self.server.step_for(request)):
                parser = h11.Connection(h11.SERVER)
            else:
                return

    def reply_one(self, step):
        """Whether the connection goes on."""
        if step.fault:
            return self.break_off(step.fault)
        is_chunked = not step.headers.keys() & {"content-length", "connection"}
        headers = step.headers | ({"transfer-encoding": "chunked"} if is_chunked else {})
        lines = [
            f"HTTP/1.1 {step.status} X",
            *(f"{name}: {value}" for name, value in headers.items()),
            "",
            "",
        ]
        self.request.sendall("\r\n".join(lines).encode())
        for chunk in _up_to(step):
            self.request.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk)
        if is_chunked and step.cut is None:
            self.request.sendall(b"0\r\n\r\n")
        return step.cut is None and "connection" not in headers

    def serve_two(self):
        self.two = h2.connection.H2Connection(h2.config.H2Configuration(False, header_encoding="latin-1"))
        self.two.initiate_connection()
        self.open, self.whole = {}, []
        while self.receive():
            while self.whole:
                stream = self.whole.pop(0)
                if not self.reply_two(stream, self.server.step_for(self.open.pop(stream))):
                    return

    def flush(self):
        self.request.sendall(self.two.data_to_send())

    def receive(self):
        self.flush()
        for event in self.two.receive_data(data := self.request.recv(65536)):
            if isinstance(event, h2.events.RequestReceived):
                headers = dict(event.headers)
                self.open[event.stream_id] = Request(headers[":method"], headers[":path"], headers)
            elif isinstance(event, h2.events.DataReceived):
                self.open[event.stream_id].body += event.data
                self.two.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamEnded):
                self.whole.append(event.stream_id)
        return bool(data)

    def reply_two(self, stream, step):
        if step.fault == "refuse":
            self.two.reset_stream(stream, 7)
            return True
        if step.fault in ("goaway", "goaway at 0"):
            self.two.close_connection(last_stream_id=stream if step.fault == "goaway" else 0)
            self.flush()
            return self.break_off("stall")
        if step.fault:
            return self.break_off(step.fault)
        self.two.send_headers(stream, [(":status", str(step.status)), *step.headers.items()])
        for chunk in _up_to(step):
            while chunk:
                room = min(self.two.local_flow_control_window(stream), self.two.max_outbound_frame_size)
                if not (room or self.receive()):
                    return False
                self.two.send_data(stream, chunk[:room])
                self.flush()
                chunk = chunk[room:]
        self.two.end_stream(stream) if step.cut is None else self.two.reset_stream(stream, 2)
        return True


def _up_to(step):
    left = step.cut
    for chunk in step.body:
        if chunk := chunk[:left]:
            yield chunk
        if left is not None and (left := left - len(chunk)) <= 0:
            return
