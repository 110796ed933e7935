"""Input that may be half spent is not sent again."""

import collections
import dataclasses
import inspect
import io
import itertools
import sys
import tempfile
import urllib.request
from functools import partial
from types import SimpleNamespace
from unittest import mock

import anyio
import httpx
import pytest

from anew import RetryableError, retrying
from anew.retry.inputs import holds_one_shot
from tests.support.flaky import Flaky, note
from tests.support.virtual import on_asyncio, on_both

URL = "http://127.0.0.1:1/"


async def chunks():
    yield b""


@dataclasses.dataclass(slots=True)
class Job:
    body: object


Part = collections.namedtuple("Part", "body")


async def in_a_block(policy, send, data):
    async for attempt in policy:
        async with attempt:
            if data is None:
                data = io.BytesIO()
            await send(
                "a line of its own",
                data,
            )


WAYS = {
    "positional": lambda policy, send, data: policy.call(send, 1, data),
    "keyword": lambda policy, send, data: policy.call(send, data=data),
    "partial": lambda policy, send, data: policy.call(partial(send, data)),
    "hedged": lambda policy, send, data: policy.replace(hedge_after=0.1).call(send, data),
    "files": lambda policy, send, data: policy.call(send, files={"f": ("a.bin", data)}),
    "list of files": lambda policy, send, data: policy.call(send, files=[("f", ("a.bin", data))]),
    "beside JSON": lambda policy, send, data: policy.call(send, [{"a": [1]}] * 10**5, [("f", (1, data))]),
    "beside rows": lambda policy, send, data: policy.call(send, [{}] * 999, files={"f": ("a.bin", data)}),
    "slot": lambda policy, send, data: policy.call(lambda job=Job(data): send(job.body)),
    "named tuple": lambda policy, send, data: policy.call(lambda part=Part(data): send(part.body)),
    "lambda": lambda policy, send, data: policy.call(lambda: send(data)),
    "lambda default": lambda policy, send, data: policy.call(lambda it=data: send(it)),
    "lambda global": lambda policy, send, data: policy.call(eval("lambda: send(data)", locals())),
    "lambda as argument": lambda policy, send, data: policy.call(send, lambda: print(data)),
    "attribute": lambda policy, send, data: policy.call(lambda o=SimpleNamespace(f=data): send(o.f)),
    "block": in_a_block,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: iter([1]),
        chunks,
        io.BytesIO,
        tempfile.NamedTemporaryFile,
        lambda: anyio.wrap_file(io.BytesIO()),
    ],
)
@on_asyncio
async def test_it_is_found_however_it_is_passed(make, way):
    flaky, data = Flaky(1, takes=1), make()
    with pytest.raises(RetryableError) as caught:
        await WAYS[way](retrying(), flaky, data)
    assert flaky.calls == 1 and "make it inside the call" in note(caught.value)
    assert await WAYS[way](retrying(idempotent=True), again := Flaky(2, takes=1), data) in ("ok", None)
    assert again.waits and min(again.waits) >= 1  # Never two attempts on one file at once.
    if not inspect.iscoroutinefunction(close := getattr(data, "close", bool)):
        close()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("data", [b"bytes", [1], itertools.cycle("ab"), itertools.count(), mock.MagicMock()])
@on_asyncio
async def test_other_input_is_sent_again(data, way):
    flaky = Flaky(2)
    await WAYS[way](retrying(), flaky, data)
    assert flaky.calls == 3


def any_one_shot(values):
    return any(map(holds_one_shot, values))


def test_a_dataclass_is_searched_for_files_alone_and_runs_no_loader():
    @dataclasses.dataclass(init=False)
    class Row:
        body: object = property(lambda self: loaded.append(1))

    loaded = []
    assert holds_one_shot(Job(io.BytesIO())) and not any_one_shot([Job(iter([1])), Row()]) and not loaded


def test_logs_and_callbacks_are_not_input(tmp_path):
    ids = iter(range(9))
    with open(tmp_path / "log", "w") as log, open(tmp_path / "download", "wb") as download:
        assert not any_one_shot([sys.stderr, {"log": log}, lambda: print(file=log), lambda done: next(ids)])
        assert holds_one_shot(log) and holds_one_shot({"to": download})


def test_request_objects_are_looked_through():
    for body in ({"content": iter([b""])}, {"content": chunks()}, {"files": {"f": ("a", io.BytesIO())}}):
        assert any_one_shot([httpx.Request("POST", URL, **body)])
    assert any_one_shot([urllib.request.Request(URL, io.BytesIO())])
    whole = httpx.Request("POST", URL, json={"a": 1}), httpx.Request("POST", URL, files={"f": b"x"})
    assert not any_one_shot([*whole, urllib.request.Request(URL, b"")])


@pytest.mark.interop
async def test_so_are_those_of_requests_and_aiohttp():
    requests, aiohttp = pytest.importorskip("requests"), pytest.importorskip("aiohttp")

    def objects(data):
        form, parts = aiohttp.FormData(), aiohttp.MultipartWriter()
        form.add_field("f", data, filename="a")
        parts.append(data)
        request = requests.Request("POST", URL, data=data)
        return form, parts, request, request.prepare()

    assert [any_one_shot([value]) for value in objects(io.BytesIO(b"x"))] == [True] * 4
    assert not any_one_shot(objects(b"x"))


def test_the_search_is_bounded():
    class Counted(list):
        taken = 0

        def __iter__(self):
            for item in list.__iter__(self):
                Counted.taken += 1
                yield item

    loop = Counted()
    loop += [loop] * 100_000
    assert not any_one_shot([loop]) and Counted.taken <= 10_000


@on_both
async def test_what_is_meant_to_advance_is_left_alone():
    flaky, tokens, log = Flaky(2), iter(range(99)), io.StringIO()

    @retrying
    async def closes_over():
        return await flaky(next(tokens))

    assert await closes_over() == "ok"
    for call in (lambda: flaky(log.write("x")), partial(flaky, log=sys.stderr)):
        flaky.failures = flaky.calls + 2
        assert await retrying().call(call) == "ok"
    flaky.failures = flaky.calls + 2
    async for attempt in retrying():
        fresh = io.BytesIO()
        async with attempt:
            with io.BytesIO() as opened:
                await flaky(next(tokens), fresh, opened, log.write("x"), print(end="", file=sys.stderr))
    assert attempt.number == 3 and list(tokens)


@on_both
async def test_reading_from_a_file_spends_it_too():
    file = io.BytesIO(b"data")
    with pytest.raises(RetryableError):
        await retrying().call(lambda send=Flaky(1): send(file.read()))


@on_both
async def test_self_may_be_an_iterator():
    flaky = Flaky(2)

    class Pages:
        @retrying
        async def __anext__(self):
            return await flaky()

    assert await Pages().__anext__() == "ok"


@on_both
async def test_a_block_is_searched_to_its_end_and_no_further():
    flaky, file, later = Flaky(1), io.BytesIO(b"data"), io.BytesIO()
    with pytest.raises(RetryableError):
        async for attempt in retrying():
            async with attempt:
                while True:
                    await flaky()
                    if not file.read(2):
                        break
    async for attempt in retrying():
        async with attempt:
            try:
                await Flaky(attempt.number < 3)()
            finally:
                await anyio.sleep(0)
    assert attempt.number == 3 and later.read() == b""
