"""`python -m anew`: the same calls to a flaky loopback server, without anew and with it."""

import asyncio
import logging
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from importlib.util import find_spec
from typing import Any

import grpc

from anew import (
    Event,
    EventKind,
    Status,
    StatusError,
    coordination_payload,
    make_coordination_error,
    retrying,
)
from anew.grpc import MemoryStore, Once, server_interceptor, wrap_channel
from anew.http import wrap_client
from anew.testing import Fault, inject_faults


async def greet(request: bytes, context: Any) -> bytes:
    return b"hello, " + request


async def join(requests: AsyncIterator[bytes], context: Any) -> bytes:
    return b"".join([request async for request in requests])


async def barrier(request: bytes, context: Any) -> bytes:
    raise StatusError(make_coordination_error(Status("UNAVAILABLE", "a peer has died"), "worker", 7))


charges: list[bytes] = []


async def charge(request: bytes, context: Any) -> bytes:
    charges.append(request)
    return b"paid"


HANDLERS: dict[str, Any] = {
    "Greet": grpc.unary_unary_rpc_method_handler(greet),
    "Join": grpc.stream_unary_rpc_method_handler(join),
    "Barrier": grpc.unary_unary_rpc_method_handler(barrier),
    "Charge": grpc.unary_unary_rpc_method_handler(charge),
}
CHARGE = "/demo.Flaky/Charge"

# What the server does, the method, its script, the call, and what the call must give with anew.
SCENES: list[tuple[str, str, list[Fault], Callable[[Any, str], Awaitable[bytes]], str]] = [
    (
        "The server fails twice.",
        "/demo.Flaky/Greet",
        [Fault("UNAVAILABLE")] * 2,
        lambda channel, method: channel.unary_unary(method)(b"world"),
        "hello, world",
    ),
    (
        "The server drops an upload half-way, and asks for 0.3 s of peace.",
        "/demo.Flaky/Join",
        [Fault("UNAVAILABLE", after=2, pushback=0.3)],
        lambda channel, method: channel.stream_unary(method)(iter([b"every ", b"chunk ", b"just ", b"once"])),
        "every chunk just once",
    ),
    (
        "The coordinator reports a dead worker, which no retry can mend.",
        "/demo.Flaky/Barrier",
        [],
        lambda channel, method: channel.unary_unary(method)(b""),
        "UNAVAILABLE from worker 7",
    ),
]


def narrate(event: Event) -> None:
    if event.kind is EventKind.RETRY:
        print(f"    attempt {event.attempt} failed; waiting {event.wait:.2f} s ({event.reason})")


async def outcome(call: Awaitable[bytes]) -> str:
    try:
        return (await call).decode()
    except grpc.aio.AioRpcError as error:
        origin = coordination_payload(error)
        return error.code().name + (f" from {origin.job} {origin.task}" if origin else "")


async def lose_a_response(faults: Any, plain: grpc.aio.Channel, wrapped: grpc.aio.Channel) -> bool:
    """Returns whether the once-only call succeeded with one charge."""
    print("\nThe server charges a card, and its response is lost.")
    retry = retrying(hooks=narrate)
    # A once-only call begins with an RPC that only learns of the server's store, so that one passes.
    for label, channel, policy, passing in (
        ("a plain retry", plain, retry, 0),
        ("once-only", wrapped, None, 1),
    ):
        faults.script(CHARGE, [None] * passing + [Fault("UNAVAILABLE", after=1)])
        charges.clear()
        pay: Any = channel.unary_unary(CHARGE)
        result = await outcome(policy.call(pay, b"9 EUR") if policy else pay(b"9 EUR"))
        print(f"  {label + ':':15}{result}  [charges: {len(charges)}]")
    return result == "paid" and len(charges) == 1


async def cut_a_download() -> bool:
    """Returns whether the wrapped client got the whole file."""
    import httpx

    data, asked = b"every byte just once", []

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A file server whose connections all end after eight bytes."""
        match = re.search(rb"range: bytes=(\d+)", (await reader.readuntil(b"\r\n\r\n")).lower())
        asked.append(start := int(match[1]) if match else 0)
        lines = [f"HTTP/1.1 {206 if start else 200} OK", 'ETag: "v1"', f"Content-Length: {len(data) - start}"]
        lines += [f"Content-Range: bytes {start}-{len(data) - 1}/{len(data)}"] if start else []
        writer.write("\r\n".join([*lines, "", ""]).encode() + data[start : start + 8])
        writer.close()

    print("\nAn HTTP server cuts every response after eight bytes.")
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        plain, wrapped = (httpx.AsyncClient(trust_env=False) for _ in range(2))
        for label, client in (
            ("without anew", plain),
            ("with anew", wrap_client(wrapped, retrying(hooks=narrate))),
        ):
            asked.clear()
            async with client:
                try:
                    result = (await client.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")).text
                except httpx.TransportError as error:
                    result = type(error).__name__
            print(f"  {label + ':':15}{result}  [requests: {len(asked)}]")
    return result == data.decode()


async def main() -> int:
    logging.getLogger("anew").setLevel(logging.ERROR)
    faults = inject_faults()
    server = grpc.aio.server(
        interceptors=[faults, server_interceptor(once=Once([CHARGE], caller=None, store=MemoryStore()))]
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("demo.Flaky", HANDLERS)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    print(f"A flaky gRPC server is listening on {address}.")
    wrong = 0
    plain = grpc.aio.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
    async with wrap_channel(plain, retrying(hooks=narrate), once=[CHARGE]) as wrapped:
        for story, method, script, call, expected in SCENES:
            print(f"\n{story}")
            for label, channel in (("without anew", plain), ("with anew", wrapped)):
                faults.script(method, script)
                faults.calls.clear()
                result = await outcome(call(channel, method))
                print(f"  {label + ':':15}{result}  [RPCs: {faults.calls[method]}]")
            wrong += result != expected
        wrong += not await lose_a_response(faults, plain, wrapped)
    await server.stop(1)
    if find_spec("httpx"):
        wrong += not await cut_a_download()
    return wrong


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
