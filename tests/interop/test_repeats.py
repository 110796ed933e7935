"""Each HTTP client, under each spelling of a timeout, against a server that counts its requests."""

import asyncio
import contextlib
from functools import partial

import anyio
import pytest

from anew import caused_by, is_transient, retrying
from tests.support.flaky import note
from tests.support.http_clients import CLIENTS, client
from tests.support.peers import failure, peer
from tests.support.peers import no_settings_from_outside as no_settings_from_outside
from tests.support.web import web as web

pytestmark = pytest.mark.interop

POLICY = retrying(on=is_transient, wait=0, attempts=2)
BLOCKING = ("requests", "urllib")
LIMIT = 10  # Seconds. The event loop's clock jumps by as much, once the server has the request.


def cut(policy, work):
    return policy.replace(attempt_timeout=LIMIT).call(work)


async def timeout(work):
    async with asyncio.timeout(LIMIT):
        await work()


async def fail_after(work):
    with anyio.fail_after(LIMIT):
        await work()


async def in_a_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work())


async def gathered(work):
    await asyncio.gather(work())


async def after_a_gather(work):
    await asyncio.gather()
    await work()


# Each with whether its error always shows the request.
SPELLINGS = {
    "attempt_timeout": (cut, True),
    "an own predicate": (lambda policy, work: cut(policy.replace(on=lambda e: is_transient(e)), work), True),
    "caused_by": (
        lambda policy, work: cut(policy.replace(on=(caused_by(is_transient), KeyError)), work),
        True,
    ),
    "an outer layer": (lambda policy, work: cut(policy, partial(retrying().call, work)), True),
    "timeout": (lambda policy, work: policy.call(timeout, work), True),
    "wait_for": (lambda policy, work: policy.call(lambda: asyncio.wait_for(work(), LIMIT)), True),
    "fail_after": (lambda policy, work: policy.call(fail_after, work), True),
    "after a gather": (lambda policy, work: cut(policy, partial(after_a_gather, work)), True),
    "a task group": (lambda policy, work: cut(policy, partial(in_a_group, work)), False),
    "gather": (lambda policy, work: cut(policy, partial(gathered, work)), False),
    "gather, returned": (lambda policy, work: cut(policy, lambda: asyncio.gather(work())), False),
}


class JumpingLoop(asyncio.SelectorEventLoop):
    ahead = 0

    def time(self):
        return super().time() + self.ahead


@pytest.fixture
def play(web):
    """Runs a call whose first request stalls, and makes its timeout ring then. Gives the call's error."""

    def play(start, fault="stall"):
        async def main():
            loop = asyncio.get_running_loop()
            call = asyncio.create_task(start(web.play(fault)))
            while not web.methods and not call.done():
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.01)
            loop.ahead = LIMIT
            (result,) = await asyncio.gather(call, return_exceptions=True)
            web.closing.set()
            return result if isinstance(result, Exception) else None

        with asyncio.Runner(loop_factory=JumpingLoop) as runner:
            try:
                return runner.run(main())
            finally:
                web.closing.clear()

    return play


def request(name, url, method, headers):
    send = client(name)

    async def work():
        if name not in BLOCKING:
            return await send(url, method, headers)

        def in_a_thread():
            with contextlib.suppress(StopIteration):
                send(url, method, headers).send(None)

        await asyncio.to_thread(in_a_thread)

    return work


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", CLIENTS)
def test_a_request_that_a_timeout_cuts_is_sent_again_only_if_that_is_shown_to_be_safe(
    name, spelling, web, play
):
    run, shows = SPELLINGS[spelling]
    shows = shows and name not in BLOCKING  # A thread is still running, out of sight.
    for method, headers, idempotent, requests in [
        ("POST", {}, False, 1),
        ("POST", {}, True, 2),
        ("POST", {"Idempotency-Key": "k"}, False, 2 if shows else 1),
        ("GET", {}, False, 2 if shows else 1),
    ]:
        policy = POLICY.replace(idempotent=idempotent)
        error = play(lambda url: run(policy, request(name, url, method, headers)))  # noqa: B023
        assert len(web.methods) == requests, (method, headers, idempotent, error)
        assert error is None if requests == 2 else "idempotent=True" in note(error)


@pytest.mark.parametrize("name", ["httpx", "aiohttp", "openai"])
@pytest.mark.parametrize("fault", ["stall", "stall_body"])
@pytest.mark.parametrize(("method", "requests"), [("GET", 2), ("POST", 1)])
def test_under_any_on_a_cut_that_shows_a_post_is_not_retried(name, fault, method, requests, web, play):
    policy = POLICY.replace(on=TimeoutError)
    play(lambda url: cut(policy, request(name, url, method, {})), fault)
    assert len(web.methods) == requests


async def test_an_error_that_is_named_in_on_is_retried_whatever_it_shows(web):
    await POLICY.replace(on=peer("httpx").ReadError).call(client("httpx"), web.play("reset"), "POST")
    assert web.methods == ["POST"] * 2


async def httpx_lines(url, method):
    async with peer("httpx").AsyncClient() as http, http.stream(method, url) as response:
        return [line async for line in response.aiter_lines()]


async def aiohttp_chunks(url, method):
    async with peer("aiohttp").ClientSession() as http, http.request(method, url) as response:
        return [chunk async for chunk in response.content.iter_chunked(9)]


async def requests_chunks(url, method):
    with peer("requests").request(method, url, stream=True) as response:
        return list(response.iter_content(9))


async def requests_raw(url, method):
    with peer("requests").request(method, url, stream=True) as response:
        return response.raw.read()


async def httpx_transport(url, method):
    httpx = peer("httpx")
    async with httpx.AsyncHTTPTransport() as transport:
        await (await transport.handle_async_request(httpx.Request(method, url))).aclose()


@pytest.mark.parametrize(
    "read", [httpx_lines, aiohttp_chunks, requests_chunks, requests_raw, httpx_transport]
)
@pytest.mark.parametrize(("method", "requests"), [("GET", 2), ("POST", 1)])
async def test_an_error_that_names_no_request_is_judged_by_the_one_behind_it(read, method, requests, web):
    peer(read.__name__.partition("_")[0])  # Skip here, since gather() would swallow that.
    url = web.play("hang_up" if read is httpx_transport else "cut_body")
    await asyncio.gather(POLICY.call(read, url, method), return_exceptions=True)
    assert len(web.methods) == requests


@pytest.mark.parametrize("name", CLIENTS)
async def test_the_cut_receipt_of_a_post_does_not_send_the_post_again(name, web):
    await failure(POLICY.call(client(name), web.play((303, {"Location": "/receipt"}), "cut_body"), "POST"))
    assert web.methods == ["POST", "GET"]


@pytest.mark.parametrize(("method", "transient"), [("GET", True), ("POST", False)])
def test_a_status_on_which_urllib3_has_given_up_is_judged_like_any_other(method, transient, web):
    requests, retry = peer("requests"), peer("urllib3").Retry(0, status_forcelist=[502], allowed_methods=None)
    with requests.Session() as session, pytest.raises(requests.exceptions.RetryError) as caught:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.request(method, web.play(502))
    assert is_transient(caught.value) is transient
