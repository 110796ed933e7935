"""What a wrapped client costs, beside httpx-retries and a bare client."""

import asyncio
import logging
import socket
import statistics
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
from httpx_retries import RetryTransport

from anew import retrying
from anew.http import wrap_client
from benchmarks.timing import added, header, interleave, table, verdict

HEADERS = {"server": "bench", "date": "Mon, 04 Jan 2027 00:00:00 GMT", "content-type": "application/json"}
MEGABYTE = 1 << 20


class Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Unread when the response comes, as a real one is."""

    def __iter__(self):
        yield b"{}"

    async def __aiter__(self):
        yield b"{}"


async def success(title, kind, method="GET", headers=HEADERS, policy=None, read=False, count=100):
    """`send` alone, on a mock transport: over loopback, the difference is lost in the noise."""
    body = (lambda: {"content": b"{}"}) if read else (lambda: {"stream": Body()})
    mock = httpx.MockTransport(lambda request: httpx.Response(200, headers=headers, **body()))
    clients = {
        "bare": kind(transport=mock),
        "anew": wrap_client(kind(transport=mock), policy),
        "httpx-retries": kind(transport=RetryTransport(mock)),
    }
    request = clients["bare"].build_request(method, "http://shop.test/items/7")

    def batch(send, default=httpx.USE_CLIENT_DEFAULT):
        async def run():
            for _ in range(count):
                sent = send(request, auth=default, follow_redirects=default)  # As `client.get()` calls it.
                if kind is httpx.AsyncClient:
                    await sent
            await asyncio.sleep(0)

        return run

    samples = await interleave({name: batch(client.send) for name, client in clients.items()}, 400)
    cost = added(samples, "bare", count)
    table(f"{title}, over a bare send of {statistics.median(samples['bare']) / count * 1e6:.0f} µs", cost)
    verdict("anew / httpx-retries", cost["anew"] / cost["httpx-retries"], 0.6)


def serve():
    """Each request's path is a number of megabytes, which it gets with a strong ETag."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        print(server.getsockname()[1], flush=True)
        while True:
            with server.accept()[0] as connection, suppress(OSError):
                size = int(connection.recv(65536).split()[1][1:])
                head = 'HTTP/1.1 200 OK\r\nETag: "1"\r\nConnection: close\r\nContent-Length: %d\r\n\r\n'
                connection.sendall((head % (size * MEGABYTE)).encode())
                for _ in range(size):
                    connection.sendall(bytes(MEGABYTE))


async def downloads(kind, url):
    def batch(client, size):
        async def run():
            if kind is httpx.Client:
                with client.stream("GET", f"{url}/{size}") as response:
                    got = sum(map(len, response.iter_bytes()))
            else:
                async with client.stream("GET", f"{url}/{size}") as response:
                    got = sum([len(chunk) async for chunk in response.aiter_bytes()])
            assert got == size * MEGABYTE

        return run

    bare, ours = kind(trust_env=False), wrap_client(kind(trust_env=False))
    samples = await interleave({"bare": batch(bare, 32), "anew": batch(ours, 32)}, 100)
    rate = statistics.median(theirs / own for theirs, own in zip(*samples.values(), strict=True))
    print(f"\n{kind.__name__}: a bare download runs at {32 / statistics.median(samples['bare']):,.0f} MB/s")
    verdict("anew's rate / bare", rate, 0.95, at_least=True)
    before = psutil.Process().memory_info().rss
    await batch(ours, 1024)()
    grown = (psutil.Process().memory_info().rss - before) / MEGABYTE
    print(f"  Resident memory grew by {grown:.1f} MB over 1 GB")


async def main():
    header()
    logging.disable()
    for kind in (httpx.AsyncClient, httpx.Client):
        await success(f"{kind.__name__}: a GET", kind)
        await success(f"{kind.__name__}: a POST", kind, "POST")
    await success("A GET whose mock body is read already", httpx.AsyncClient, read=True)
    await success("A GET with a strong ETag", httpx.AsyncClient, headers=HEADERS | {"etag": '"1"'})
    await success("A GET under timeout=", httpx.AsyncClient, policy=retrying(timeout=30))
    command = [sys.executable, "-m", "benchmarks.http_speed", "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            for kind in (httpx.AsyncClient, httpx.Client):
                await downloads(kind, url)
        finally:
            server.kill()


if __name__ == "__main__":
    serve() if sys.argv[1:] else asyncio.run(main())
