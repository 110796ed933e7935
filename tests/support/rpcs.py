"""What the tests of RPCs share."""

import asyncio
import ctypes

import grpc
import pytest
from grpc.aio import AioRpcError

from anew import Status, make_coordination_error
from anew.grpc import server_interceptor
from tests.support.service import SHAPES, VIAS, Note, finish, numbered, start

vias = pytest.mark.parametrize("via", VIAS)

DOWN = "UNAVAILABLE"


async def failure(call):
    with pytest.raises(AioRpcError) as caught:
        await finish(call)
    return caught.value


shapes = pytest.mark.parametrize("shape", SHAPES)


def all_shapes(handler):
    return dict.fromkeys(SHAPES, handler)


async def drain(request):
    return [note async for note in request] if hasattr(request, "__aiter__") else request


class Hanging:
    def __init__(self):
        self.entered = self.left = 0

    async def handle(self, request, context):
        self.entered += 1
        try:
            await asyncio.sleep(60)
        finally:
            self.left += 1


VERDICT = make_coordination_error(Status(DOWN, "peer died", {"extra": b"\x00\xff"}), "worker", 7)


def handler(style, end):
    """Reads its requests, gives notes 0, 1 and 2, and calls `end(context)`."""

    async def coroutine(request, context):
        await drain(request)
        end(context)
        return Note(number=3)

    async def writer(request, context):
        await drain(request)
        for note in numbered(3):
            await context.write(note)
        end(context)

    async def async_generator(request, context):
        await drain(request)
        for note in numbered(3):
            yield note
        end(context)

    def sync(request, context):
        isinstance(request, Note) or list(request)
        end(context)
        return Note(number=3)

    def generator(request, context):
        isinstance(request, Note) or list(request)
        yield from numbered(3)
        end(context)

    return locals()[style.replace(" ", "_")]


def raising(error):
    def end(context):
        context.set_trailing_metadata((("mine", "kept"),))
        raise error

    return end


async def error_from(serve, error, shape="Get", style="coroutine"):
    server = await serve(server_interceptor(), **{shape: handler(style, raising(error))})
    call, seen = start(server.stub("bare"), shape), []
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        if shape in ("Get", "Put"):
            await call
        async for note in call:
            seen.append(note.number)
    assert server.calls == 1 and seen == ([] if shape in ("Get", "Put") else [0, 1, 2])
    return caught.value


def malloced():
    """The bytes that C code holds, which Python's own tools do not see."""
    try:
        mallinfo = ctypes.CDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError):
        pytest.skip("needs glibc")
    mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
    sizes = mallinfo().sizes
    return sizes[4] + sizes[7]  # Mapped, and on the heap.
