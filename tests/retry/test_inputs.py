"""Input that may be half spent is not sent again, and input that has not moved is."""

import asyncio
import collections
import contextlib
import csv
import dataclasses
import io
import itertools
import socket
import sqlite3
import sys
import tempfile
import urllib.request
import zipfile
from functools import partial
from types import SimpleNamespace
from unittest import mock

import anyio
import httpx
import pytest

from anew import RetryableError, retrying
from anew.retry.safety import inputs
from tests.support.flaky import Flaky, note
from tests.support.peers import peer
from tests.support.virtual import on_asyncio, on_both

URL = "http://127.0.0.1:1/"


async def chunks():
    yield b"a"
    yield b"b"


@dataclasses.dataclass(slots=True)
class Job:
    body: object


Part = collections.namedtuple("Part", "body")


class Uploader:
    def __init__(self, send, data):
        self.send, self.data = send, data

    async def upload(self):
        return await self.send(self.data)

    async def upload_with_help(self):
        return await self.upload()


async def in_a_block(policy, send, data):
    async for attempt in policy:
        async with attempt:
            await send(
                "a line of its own",
                data,
            )


async def past_an_assignment(policy, send, data, path=None):
    async for attempt in policy:
        async with attempt:
            if path:
                data = io.BytesIO()
            await send(data)


async def from_a_dict(policy, send, data):
    files = {"a": data}
    async for attempt in policy:
        async with attempt:
            await send([file for _, file in files.items()])


async def in_a_comprehension(policy, send, data):
    async for attempt in policy:
        async with attempt:
            await send([data for _ in "a"])


async def in_a_closure(policy, send, data):
    @policy
    async def upload():
        await send(data)

    await upload()


async def in_a_helpers_closure(policy, send, data):
    def body():
        return data

    await policy.call(lambda: send(body()))


async def on_a_class(policy, send, data):
    class Upload:
        file = data

        @policy
        async def run(self):
            await send(self.file)

    await Upload().run()


def from_globals(policy, send, data):
    exec("async def upload(): await send(data)", names := {"send": send, "data": data})
    return policy.call(names["upload"])


WAYS = {
    "positional": lambda policy, send, data: policy.call(send, 1, data),
    "keyword": lambda policy, send, data: policy.call(send, data=data),
    "partial": lambda policy, send, data: policy.call(partial(send, data)),
    "hedged": lambda policy, send, data: policy.replace(hedge_after=2).call(send, data),
    "files": lambda policy, send, data: policy.call(send, files={"f": ("a.bin", data)}),
    "list of files": lambda policy, send, data: policy.call(send, files=[("f", ("a.bin", data))]),
    "beside JSON": lambda policy, send, data: policy.call(send, [{"a": [1]}] * 10**5, [("f", (1, data))]),
    "beside rows": lambda policy, send, data: policy.call(send, [{}] * 999, files={"f": ("a.bin", data)}),
    "slot": lambda policy, send, data: policy.call(lambda job=Job(data): send(job.body)),
    "named tuple": lambda policy, send, data: policy.call(lambda part=Part(data): send(part.body)),
    "lambda": lambda policy, send, data: policy.call(lambda: send(data)),
    "lambda default": lambda policy, send, data: policy.call(lambda it=data: send(it)),
    "lambda as argument": lambda policy, send, data: policy.call(send, lambda: print(data)),
    "attribute": lambda policy, send, data: policy.call(lambda o: send(o.f), SimpleNamespace(f=data)),
    "self": lambda policy, send, data: policy.call(Uploader(send, data).upload),
    "self, in a helper": lambda policy, send, data: policy.call(Uploader(send, data).upload_with_help),
    **{
        way.__name__: way
        for way in (in_a_block, past_an_assignment, from_a_dict, in_a_comprehension, in_a_closure)
    },
    **{way.__name__: way for way in (in_a_helpers_closure, on_a_class, from_globals)},
}


def temporary(stack):
    file = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    return file, lambda: file.write(b"x")


def step(iterator):
    with contextlib.suppress(StopIteration):
        iterator.asend(None).send(None)


# Each gives an input, and a function that moves it.
SOURCES = {
    "generator": lambda stack: (rows := (row for row in "ab"), lambda: next(rows, None)),
    "async generator": lambda stack: (rows := chunks(), lambda: step(rows)),
    "file": lambda stack: (file := io.BytesIO(b"ab"), file.read),
    "async file": lambda stack: (anyio.wrap_file(file := io.BytesIO(b"ab")), file.read),
    "temporary file": temporary,
}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("source", SOURCES)
@on_asyncio
async def test_it_is_judged_by_its_state_however_it_is_passed(source, way, stack):
    data, move = SOURCES[source](stack)
    await WAYS[way](retrying(), untouched := Flaky(2), data)
    move()
    with pytest.raises(RetryableError) as caught:
        await WAYS[way](retrying(), spent := Flaky(2), data)
    await WAYS[way](retrying(idempotent=True), vouched := Flaky(2), data)
    assert (untouched.calls, spent.calls, vouched.calls) == (3, 1, 3)
    assert "make it inside the call" in note(caught.value)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("data", [b"bytes", [1], itertools.cycle("ab"), itertools.count(), mock.MagicMock()])
@on_asyncio
async def test_other_input_is_sent_again(data, way):
    await WAYS[way](retrying(), flaky := Flaky(2), data)
    assert flaky.calls == 3


@pytest.mark.parametrize("way", ["positional", "lambda", "self"])
@pytest.mark.parametrize("idempotent", [False, True])
@on_asyncio
async def test_two_hedges_never_share_a_file(way, idempotent):
    policy, slow = retrying(hedge_after=0.1, idempotent=idempotent), Flaky(2, takes=1)
    await WAYS[way](policy, slow, io.BytesIO(b"ab"))
    assert slow.calls == 3 and min(slow.waits) >= 1


def is_spent(value, code=lambda value: None):
    return inputs.of_call(code, (value,), {})


def moved():
    (file := io.BytesIO(b"ab")).read(1)
    return file


def test_what_cannot_tell_its_position_is_spent():
    near, far = socket.socketpair()
    (closed := io.BytesIO()).close()
    with near, far, near.makefile("rb") as pipe:
        assert all(map(is_spent, [iter([1]), map(str, [1]), pipe, closed, moved().read]))


def test_a_dataclass_is_searched_for_files_and_runs_no_loader():
    @dataclasses.dataclass(init=False)
    class Row:
        body: object = property(lambda self: loaded.append(1))

    loaded = []
    assert is_spent(Job(moved())) and not is_spent(Job(iter([1])))
    assert not is_spent(Row(), lambda row: row.body) and not loaded


def test_an_attribute_that_the_code_does_not_name_is_left_alone():
    owner = SimpleNamespace(file=moved(), size=1)
    assert is_spent(owner, lambda owner: owner.file.read())
    assert not is_spent(owner, lambda owner: (owner.size, owner.file.name, next(owner.file)))


class Base:
    shared = moved()

    def __init__(self):
        self._file = moved()

    @property
    def file(self):
        return self._file

    def send(self):
        return print(self._file)

    def greet(self):
        return "hello"

    @classmethod
    def send_shared(cls):
        return print(cls.shared)


class Child(Base):
    def send(self):
        return super().send()


def test_the_methods_and_properties_that_the_code_names_are_followed():
    for code in lambda it: it.send(), lambda it: print(it.file), lambda it: it.send_shared():
        assert is_spent(Child(), code)
    assert inputs.of_call(Child().send, (), {}) and inputs.of_call(Child.send_shared, (), {})
    assert not is_spent(Child(), lambda it: it.greet())


def test_a_file_that_the_code_rewinds_first_is_not_spent():
    file = moved()
    assert not is_spent(None, lambda _: (file.seek(0), print(file)))
    assert is_spent(None, lambda _: (print(file), file.seek(0)))
    assert is_spent(None, lambda _: (file.seek(1), print(file)))


def test_a_writer_is_spent_if_the_code_writes_to_it(stack):
    rows, archive = csv.writer(io.StringIO()), stack.enter_context(zipfile.ZipFile(io.BytesIO(), "w"))
    assert is_spent(rows, lambda rows: rows.writerow("a")) and is_spent(archive, lambda it: it.writestr("a"))
    assert not is_spent(archive, lambda archive: archive.namelist())


@on_both
async def test_a_lambda_does_not_lose_the_item_that_it_took():
    flaky, batches = Flaky(1), iter("ab")
    with pytest.raises(RetryableError):
        await retrying().call(lambda: flaky(next(batches)))
    assert list(batches) == ["b"]


@on_both
async def test_what_comes_after_the_failing_line_has_not_run():
    flaky, out = Flaky(2), io.StringIO("header")
    out.read()

    @retrying
    async def export():
        text = await flaky()
        out.write(text)

    await export()
    assert out.getvalue() == "headerok"


def test_output_is_spent_unless_it_is_a_log(tmp_path, stack):
    names = {"app.log": "a", "rows.csv": "w", "rows.jsonl": "a", "image.png": "wb"}
    files = [stack.enter_context((tmp_path / name).open(mode)) for name, mode in names.items()]
    assert not any(map(is_spent, files))
    for file in files:
        file.write(b"x" if "b" in file.mode else "x")
    assert [is_spent({"to": file}) for file in (*files, sys.stderr)] == [False, True, True, True, False]
    assert is_spent(files[0])  # An argument of its own is more likely where a download goes.


async def test_a_cursor_or_a_connection_is_input_only_where_the_code_does_not_ask_first(stack):
    cursor = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:"))).cursor()
    near, _ = map(stack.enter_context, socket.socketpair())
    for source, asks in [
        (cursor, lambda cursor: cursor.execute("SELECT 1").fetchall()),
        (stack.enter_context(near.makefile("rwb")), lambda port: (port.write(b"?"), port.readline())),
        (asyncio.StreamReader(), lambda reader, writer=None: (writer.drain(), reader.readline())),
    ]:
        assert is_spent(source) and not is_spent(source, asks)


def test_request_objects_are_looked_through():
    for body in ({"content": iter([b""])}, {"files": {"f": ("a", moved())}}):
        assert is_spent(httpx.Request("POST", URL, **body))
    assert is_spent(urllib.request.Request(URL, moved()))
    bodies = {"json": {"a": 1}}, {"files": {"f": b"x"}}, {"content": chunks()}
    assert not any(is_spent(httpx.Request("POST", URL, **body)) for body in bodies)


@pytest.mark.interop
async def test_so_are_the_wrappers_of_other_libraries():
    requests, aiohttp, werkzeug = peer("requests"), peer("aiohttp"), peer("werkzeug.datastructures")
    file = io.BytesIO(b"a\nb")
    form, parts = aiohttp.FormData(), aiohttp.MultipartWriter()
    form.add_field("f", file, filename="a")
    parts.append(file)
    request = requests.Request("POST", URL, data=file)
    bar = peer("tqdm").tqdm(file, disable=True)
    wrappers = [form, parts, request, request.prepare(), werkzeug.FileStorage(file), bar]
    assert not any(map(is_spent, wrappers))
    file.read(1)
    assert all(map(is_spent, wrappers))


@pytest.mark.interop
def test_a_django_request_is_spent_only_if_its_body_is_gone():
    if not (settings := peer("django.conf").settings).configured:
        settings.configure()
    factory = peer("django.test").RequestFactory()
    get, cached, streamed = factory.get("/"), factory.put("/", b"ab"), factory.put("/", b"ab")
    form = factory.post("/", {"f": io.BytesIO(b"ab")})
    assert (get.read(), cached.body, form.FILES["f"].size) == (b"", b"ab", 2)
    assert not any(map(is_spent, [get, cached, streamed, form]))
    streamed.read(1), form.FILES["f"].read(1)
    assert is_spent(streamed) and is_spent(form)


@pytest.mark.interop
def test_flasks_request_is_judged_by_what_it_stands_for():
    local, test, wrappers = peer("werkzeug.local"), peer("werkzeug.test"), peer("werkzeug.wrappers")
    real = wrappers.Request(test.create_environ(method="POST", data={"f": (io.BytesIO(b"ab"), "a")}))
    request = local.LocalProxy(lambda: real)
    with real:
        real.files["f"].read(1)
        assert not is_spent(request, lambda request: request.headers["Host"])
        assert is_spent(request, lambda request: print(request.files["f"]))


def test_the_search_is_bounded_and_refuses_where_it_fails():
    class Counted(list):
        taken = 0

        def __iter__(self):
            for item in list.__iter__(self):
                Counted.taken += 1
                yield item

    class Changing(list):
        def __iter__(self):
            raise RuntimeError("changed size during iteration")

    loop = Counted()
    loop += [loop] * 100_000
    assert not is_spent(loop) and 0 < Counted.taken <= 10_000 and is_spent(Changing())


@on_both
async def test_what_is_meant_to_advance_or_is_made_inside_is_left_alone():
    flaky, tokens, old = Flaky(2), iter(range(99)), moved()

    @retrying
    async def closes_over():
        return await flaky(next(tokens), old.getvalue())

    assert await closes_over() == "ok"
    flaky.failures, opened = flaky.calls + 2, moved()
    async for attempt in retrying():
        fresh = moved()
        async with attempt:
            with moved() as opened:
                for part in [moved()]:
                    await flaky(next(tokens), fresh, opened, part, print(end="", file=sys.stderr))
    assert attempt.number == 3


@on_both
async def test_self_may_be_an_iterator():
    flaky = Flaky(2)

    class Pages:
        @retrying
        async def __anext__(self):
            return await flaky()

    assert await Pages().__anext__() == "ok"


@on_both
async def test_a_download_into_an_open_file_is_not_written_twice():
    flaky, out = Flaky(1), io.BytesIO()
    with pytest.raises(RetryableError):
        async for attempt in retrying():
            async with attempt:
                out.write(b"half")
                await flaky()
    assert out.getvalue() == b"half"


@on_both
async def test_a_block_is_searched_to_its_end_and_no_further():
    flaky, file, earlier, later = Flaky(1), moved(), moved(), moved()
    with pytest.raises(RetryableError):
        async for attempt in retrying():
            async with attempt:
                while True:
                    await flaky()
                    if not file.read(2):
                        break
    assert earlier.read() == b"b"
    async for attempt in retrying():
        async with attempt:
            try:
                await Flaky(attempt.number < 3)()
            finally:
                await anyio.sleep(0)
    assert attempt.number == 3 and later.read() == b"b"


@pytest.mark.parametrize(("idempotent", "calls"), [(False, 1), (True, 5)])
@on_both
async def test_a_block_without_bytecode_is_repeated_only_if_vouched_for(idempotent, calls):
    """As under Cython, mypyc and Nuitka, whose frames have no table of exception handlers."""
    flaky = Flaky()
    async for attempt in retrying(idempotent=idempotent):
        await attempt.__aenter__()
        error = (await collect(flaky()))[0]
        frame = eval("__import__('sys')._getframe()")
        traceback = type(error.__traceback__)(None, frame, -1, 1)
        await attempt.__aexit__(type(error), error, traceback)
    assert flaky.calls == calls and ("compiled" in note(error)) is not idempotent


async def collect(call):
    try:
        return [await call]
    except RetryableError as error:
        return [error]
