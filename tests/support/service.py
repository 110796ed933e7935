"""A real loopback server with one method of each shape, and its protoc-generated stub."""

import asyncio
import importlib
import subprocess
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import grpc
import pytest

from anew import retrying
from anew.grpc import client_interceptors, wrap_channel
from anew.testing import inject_faults
from tests.support.ports import free_address as free_address


def generate(proto):
    """Compile a .proto file of this folder with the installed protoc, and import its two modules."""
    with tempfile.TemporaryDirectory() as out:
        options = [f"-I{Path(__file__).parent}", f"--python_out={out}", f"--grpc_python_out={out}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, f"{proto}.proto"], check=True)
        sys.path.insert(0, out)
        try:
            return importlib.import_module(f"{proto}_pb2"), importlib.import_module(f"{proto}_pb2_grpc")
        finally:
            sys.path.remove(out)


messages, services = generate("notes")
Note, Stub = messages.Note, services.NotesStub
SHAPES = ["Get", "List", "Put", "Chat"]
VIAS = ["wrapper", "interceptors", "wrapper over interceptors"]
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]  # An earlier server may have had this port.
QUICK = retrying(wait=0.001, budget=None)


class Notes(services.NotesServicer):
    async def Get(self, request, context):
        return request

    async def List(self, request, context):
        for number in range(request.number):
            yield Note(number=number)

    async def Put(self, requests, context):
        notes = [note async for note in requests]
        return Note(number=len(notes), data=bytes(note.number for note in notes))

    async def Chat(self, requests, context):
        async for note in requests:
            yield note


def numbered(count):
    return (Note(number=number) for number in range(count))


def start(stub, shape, **options):
    return getattr(stub, shape)(numbered(3) if shape in ("Put", "Chat") else Note(number=3), **options)


async def finish(call):
    """[0, 1, 2] for a call from `start` that went well."""
    if hasattr(call, "read"):
        return [note.number async for note in call]
    note = await call
    return list(note.data or range(note.number))


def passthrough(seen=None):
    async def intercept(self, continuation, details, request):
        if seen is not None:
            seen.append(request)
        return await continuation(details, request)

    return interceptors(intercept)


def interceptors(intercept):
    """One for each shape."""
    return [
        type("Interceptor", (base,), {f"intercept_{shape}": intercept})()
        for shape, base in [
            ("unary_unary", grpc.aio.UnaryUnaryClientInterceptor),
            ("unary_stream", grpc.aio.UnaryStreamClientInterceptor),
            ("stream_unary", grpc.aio.StreamUnaryClientInterceptor),
            ("stream_stream", grpc.aio.StreamStreamClientInterceptor),
        ]
    ]


@asynccontextmanager
async def resetting_server():
    """The address of an HTTP/2 server that answers each call with RST_STREAM(CANCEL), as a proxy may."""

    def frame(kind, flags=0, stream=bytes(4), payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + stream + payload

    async def talk(reader, writer):
        writers.append(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            await reader.readexactly(24)
            writer.write(frame(4) + frame(4, 1))  # Our settings, and an acknowledgement of the client's.
            while head := await reader.readexactly(9):
                await reader.readexactly(int.from_bytes(head[:3]))
                if head[3] == 1:
                    writer.write(frame(3, 0, head[5:], (8).to_bytes(4)))

    writers = []
    async with await asyncio.start_server(talk, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        for writer in writers:
            writer.close()
            await writer.wait_closed()


async def frees_ended_calls(server):
    """Whether this grpcio lets go of a call's done callbacks, with the cycle collector off."""
    call = server.stub("bare").Get(Note())
    call.add_done_callback(id)
    await call
    call = weakref.ref(call)
    await asyncio.sleep(0)
    return call() is None


async def eventually(condition, seconds=10):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)


class Server(grpc.aio.ServerInterceptor):
    def __init__(self, stack):
        self._stack = stack
        self.faults = inject_faults()
        self.metadata, self.contacts = [], []

    async def intercept_service(self, continuation, details):
        seen = self.contacts if details.method.endswith("-anew-once") else self.metadata
        seen.append(dict(details.invocation_metadata))
        return await continuation(details)

    @property
    def calls(self):
        return self.faults.calls.total()

    def fail(self, *steps):
        self.faults.script("/test.Notes/", steps)

    def channel(self, via="wrapper", policy=QUICK, *, secure=False, inner=(), outer=(), **options):
        interceptors = [*outer, *inner]
        if via == "interceptors":
            interceptors = [*outer, *client_interceptors(policy, **options), *inner]
        elif via == "wrapper over interceptors":
            interceptors += passthrough()
        if secure:
            credentials = grpc.local_channel_credentials()
            channel = grpc.aio.secure_channel(self.secure_address, credentials, interceptors=interceptors)
        else:
            channel = grpc.aio.insecure_channel(self.address, OWN_CONNECTION, interceptors=interceptors)
        if via.startswith("wrapper"):
            channel = wrap_channel(channel, policy, **options)
        self._stack.push_async_callback(channel.close)
        return channel

    def stub(self, *args, **options):
        return Stub(self.channel(*args, **options))


@pytest.fixture
async def serve():
    """Starts servers. Keywords replace methods. At the end, none of our tasks may be left."""
    async with AsyncExitStack() as stack:

        async def serve(*interceptors, **methods):
            handle = Server(stack)
            pool = ThreadPoolExecutor(4)
            stack.callback(pool.shutdown, wait=False)
            server = grpc.aio.server(pool, interceptors=[handle, handle.faults, *interceptors])
            servicer = Notes()
            vars(servicer).update(methods)
            services.add_NotesServicer_to_server(servicer, server)
            handle.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            handle.secure_address = (
                f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', grpc.local_server_credentials())}"
            )
            await server.start()
            stack.push_async_callback(server.stop, None)
            return handle

        yield serve
    await eventually(lambda: not our_tasks(), 2)


def our_tasks():
    ours = ("Driver.", "Requests.", "_Race.", "Connection.", "_watch_")
    return [
        task for task in asyncio.all_tasks() if getattr(task.get_coro(), "__qualname__", "").startswith(ours)
    ]
