"""One blocking interface to the async and the blocking clients of httpx and httpx2."""

import asyncio
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from anew import retrying
from anew.http import wrap_client
from tests.support import virtual
from tests.support.origin import Origin

QUICK = retrying(wait=0.001)
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the usual certificates takes 20 ms.
KINDS = ["httpx.AsyncClient", "httpx.Client", "httpx2.AsyncClient", "httpx2.Client"]


class Driven:
    """`streamed` calls put their chunks in `got`, which keeps them if the call then fails."""

    def __init__(self, library, client, run):
        self.library, self.client, self._run, self.got = library, client, run, bytearray()

    def send(self, method, url, *, streamed=False, **options):
        self.got.clear()
        if self._run is None:
            if not streamed:
                return self._whole(self.client.request(method, url, **options))
            with self.client.stream(method, url, **options) as response:
                for chunk in response.iter_bytes():
                    self.got += chunk
            return response

        async def send():
            if not streamed:
                return self._whole(await self.client.request(method, url, **options))
            async with self.client.stream(method, url, **options) as response:
                async for chunk in response.aiter_bytes():
                    self.got += chunk
            return response

        return self._run(send())

    @contextmanager
    def meanwhile(self, url, has_arrived):
        """Have a GET of `url` under way during the block."""

        async def start():
            task = asyncio.create_task(self.client.get(url))
            while not has_arrived():
                await asyncio.sleep(0.001)
            return task

        if self._run is not None:
            task = self._run(start())
            yield
            self._run(asyncio.wait([task]))
            return
        with ThreadPoolExecutor() as pool:
            pool.submit(self.client.get, url)
            while not has_arrived():
                time.sleep(0.001)
            yield

    def one_shot(self, chunks):
        async def relay():
            for chunk in chunks:
                yield chunk

        return iter(chunks) if self._run is None else relay()

    def hook(self, function):
        async def hook(value):
            function(value)

        return function if self._run is None else hook

    def _whole(self, response):
        self.got += response.content
        return response


@contextmanager
def driven(kind, wrap=lambda client: wrap_client(client, QUICK), *, http2=False, **settings):
    package, name = kind.split(".")
    library = pytest.importorskip(package)
    settings = (
        dict(verify=NO_TLS, trust_env=False, http1=not http2, http2=http2, follow_redirects=True) | settings
    )
    client = wrap(getattr(library, name)(**settings))
    if name == "Client":
        with client:
            yield Driven(library, client, None)
        return
    with asyncio.Runner(
        loop_factory=pytest.importorskip("uvloop").new_event_loop if virtual.use_uvloop else None
    ) as runner:
        try:
            yield Driven(library, client, runner.run)
        finally:
            runner.run(client.aclose())


@pytest.fixture
def origin():
    with Origin() as server:
        yield server


@pytest.fixture(params=[pytest.param(k, marks=[pytest.mark.interop] * ("httpx2" in k)) for k in KINDS])
def kind(request):
    return request.param


@pytest.fixture
def http(kind, origin):
    with driven(kind) as client:
        yield client
