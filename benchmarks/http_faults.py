"""Faults of real HTTP/1.1 and HTTP/2 servers, through a wrapped client and its peers."""

import logging
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module

import httpx

from anew import retrying
from anew.http import wrap_client
from benchmarks.timing import header
from tests.support.clients import NO_TLS, Driven, driven
from tests.support.origin import Origin, Step, file
from tests.support.ports import free_address

DATA = random.Random(0).randbytes(1 << 20)
UPLOAD = [b"a" * 1000, b"b" * 1000]
UNREAD = Step(fault="reset", runs=False)
STALE = Step(fault="close", runs=False)  # The server closes a connection that was idle as the request comes.
HINT = 1  # Seconds. urllib3 reads whole numbers only.


@dataclass(frozen=True)
class Row:
    name: str
    method: str
    steps: tuple
    right: str = "ok"  # Or "stop".
    options: dict = field(default_factory=dict)
    prepare: Callable | None = None  # A context manager around the call, which gives its URL.
    only_http2: bool = False


@contextmanager
def not_listening_yet(origin, client):
    address, servers = free_address(), ExitStack()

    def listen():
        late = servers.enter_context(Origin(int(address.rpartition(":")[2])))
        late.requests = origin.requests

    (timer := threading.Timer(0.05, listen)).start()
    with servers:
        try:
            yield f"http://{address}"
        finally:
            timer.join()


@contextmanager
def warmed(origin, client):
    client.send("GET", origin.url)
    origin.requests.clear()
    yield origin.url


@contextmanager
def pool_taken(origin, client):
    """The client's only connection is busy elsewhere for a moment."""
    with Origin() as other:
        other.play(lambda request: time.sleep(0.15) or 200)
        with client.meanwhile(other.url, lambda: other.requests):
            yield origin.url


def refusal(status, hint=HINT):
    return Step(status, {"retry-after": str(hint)}, runs=False)


def rows(hint=HINT):
    yield Row("Refused, POST", "POST", (), prepare=not_listening_yet)
    yield Row("GET, reset unread", "GET", (UNREAD,))
    yield Row("GET, reset after the handler", "GET", ("reset",))
    yield Row("GET, stale keep-alive", "GET", (200, STALE), prepare=warmed)
    yield Row("POST, stale keep-alive", "POST", (200, STALE), "stop", prepare=warmed)
    yield Row("POST ran, then a reset", "POST", ("reset",), "stop")
    yield Row("POST ran, then a 504", "POST", (504,), "stop")
    yield Row("POST ran, then a bare 503", "POST", (503,), "stop")
    yield Row("Keyed POST, reset", "POST", (UNREAD,), options={"headers": {"Idempotency-Key": "k"}})
    yield Row("POST, 429 with Retry-After", "POST", (refusal(429, hint),))
    yield Row("GET, 503 with Retry-After", "GET", (refusal(503, hint),))
    yield Row("Body cut once", "GET", (Step(cut=1),))
    cuts = (*[file(DATA, cut=300_000)] * 3, file(DATA))
    yield Row("Streamed download cut three times", "GET", cuts, options={"streamed": True})
    yield Row("One-shot PUT body, 503", "PUT", (Step(503, runs=False),))
    yield Row("POST, 303, then the GET is reset", "POST", (Step(303, {"location": "/receipt"}), "reset"))
    for name, fault in ("GOAWAY at stream 0", "goaway at 0"), ("REFUSED_STREAM", "refuse"):
        yield Row(f"POST, {name}", "POST", (Step(fault=fault, runs=False),), only_http2=True)
    yield Row("POST ran, then GOAWAY", "POST", ("goaway",), "stop", only_http2=True)
    yield Row("POST, pool timeout", "POST", (), prepare=pool_taken)
    yield Row("503 with x-should-retry: false", "GET", (Step(503, {"x-should-retry": "false"}),) * 5, "stop")


def play(row, client):
    """ok: recovered. stop: rightly not repeated. The other words are faults, which `main` explains."""
    options = row.options | ({"content": b"pay"} if row.method == "POST" else {})
    if row.method == "PUT":
        options["content"] = client.one_shot(UPLOAD)
    with Origin() as origin, ExitStack() as stack:
        url = origin.play(*row.steps)
        url = stack.enter_context(row.prepare(origin, client)) if row.prepare else url
        began = time.monotonic()
        try:
            succeeded = client.send(row.method, url, **options).status_code == 200
        except Exception:
            succeeded = False
        took = time.monotonic() - began
    own = [request for request in origin.requests if request.method == row.method]
    if row.method == "POST" and sum(request.ran for request in own) > 1:
        return "DUP"
    if row.right == "stop":
        return "stop" if len(own) == 1 else "again"
    if not succeeded:
        return "no"
    if row.method == "PUT" and own[-1].body != b"".join(UPLOAD):
        return "EMPTY"
    if "Retry-After" in row.name and took < float(row.steps[0].headers["retry-after"]):
        return "early"
    return "ok" if client.got == (DATA if "download" in row.name else b"ok") else "WRONG"


def pool_for(row, library):
    size = 1 if row.prepare is pool_taken else 10
    return {"limits": library.Limits(max_connections=size), "timeout": library.Timeout(10, pool=0.05)}


def with_anew(row, http2, kind="httpx.Client", wait=0.1):
    wrap = partial(wrap_client, policy=retrying(wait=wait))
    return driven(kind, wrap, http2=http2, **pool_for(row, import_module(kind.partition(".")[0])))


def with_httpx_retries(row, http2):
    from httpx_retries import Retry, RetryTransport

    limits, timeout = pool_for(row, httpx).values()
    inner = httpx.HTTPTransport(NO_TLS, http1=not http2, http2=http2, limits=limits)
    transport = RetryTransport(inner, Retry(total=4, backoff_factor=0.05, backoff_jitter=0))
    return driven("httpx.Client", lambda client: client, transport=transport, timeout=timeout)


@contextmanager
def with_urllib3(row, http2):
    import urllib3

    class Pool:
        """In the form of an httpx client."""

        def request(self, method, url, content=None, **options):
            answer = pool.request(method, url, body=content, pool_timeout=0.05, **options)
            return httpx.Response(answer.status, content=answer.data)

        @contextmanager
        def stream(self, method, url):
            answer = pool.request(method, url, preload_content=False)
            yield httpx.Response(answer.status, content=answer.stream())

    retries = urllib3.Retry(4, backoff_factor=0.1, status_forcelist=[429, 502, 503, 504])
    with urllib3.PoolManager(retries=retries, maxsize=1, block=True) as pool:
        yield Driven(urllib3.exceptions, Pool(), None)


def main():
    header()
    logging.disable()
    columns = {
        "anew": (with_anew, False),
        "anew, h2": (with_anew, True),
        "httpx-retries": (with_httpx_retries, False),
        "the same, h2": (with_httpx_retries, True),
        "urllib3": (with_urllib3, False),
    }
    print(f"\n{'':36}" + "".join(f"{name:>15}" for name in columns))
    scores = {name: [] for name in columns}
    for row in rows():
        cells = []
        for name, (connect, http2) in columns.items():
            # urllib3 has a pool for each host, so another host cannot take its connection.
            if (row.only_http2 and not http2) or (row.prepare is pool_taken and name == "urllib3"):
                cells.append("")
                continue
            with connect(row, http2) as client:
                cells.append(play(row, client))
            scores[name].append(cells[-1] == row.right)
        print(f"{row.name:36}" + "".join(f"{cell:>15}" for cell in cells), flush=True)
    print(f"{'Right':36}" + "".join(f"{f'{sum(s)}/{len(s)}':>15}" for s in scores.values()))
    print(
        "\nno: gave up, though a retry was safe. again: repeated what it should not. DUP: the POST ran twice."
        "\nearly: ignored Retry-After. EMPTY: sent the body again empty. WRONG: gave other bytes."
    )
    return not all(scores["anew"] + scores["anew, h2"])


if __name__ == "__main__":
    sys.exit(main())
