"""Real HTTP clients and SDKs against a real server."""

import asyncio
import socket
import ssl
import urllib.error
import urllib.request
from functools import partial
from importlib import import_module

import pytest

from anew import caused_by, has_retry_hint, is_retryable, is_transient, retrying
from anew.testing import instant
from tests.support.errors import Hints, code_of, hints_of
from tests.support.peers import failure, unresolved
from tests.support.peers import no_settings_from_outside as no_settings_from_outside
from tests.support.service import free_address
from tests.support.web import Web
from tests.support.web import web as web

pytestmark = pytest.mark.interop

TRUSTS_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
KEY = {"idempotency-KEY": "7"}
BREAKS = ["hang_up", "reset", "cut_body"]
STALLS = ["stall", "stall_body"]


async def with_httpx(httpx, url, method, headers, timeout):
    async with httpx.AsyncClient(verify=TRUSTS_NOBODY, trust_env=False, follow_redirects=True) as client:
        timeout = httpx.Timeout(30, read=timeout)
        (await client.request(method, url, headers=headers, timeout=timeout)).raise_for_status()


async def with_aiohttp(aiohttp, url, method, headers, timeout):
    connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver())
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        timeout = aiohttp.ClientTimeout(sock_read=timeout)
        async with session.request(method, url, headers=headers, timeout=timeout) as response:
            await response.read()


async def with_requests(requests, url, method, headers, timeout, **options):
    with requests.Session() as session:
        session.trust_env = False
        session.request(method, url, headers=headers, timeout=(30, timeout), **options).raise_for_status()


async def with_urllib(_, url, method, headers, timeout):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TRUSTS_NOBODY)
    request = urllib.request.Request(url, headers=headers, method=method)
    try:
        with urllib.request.build_opener(*handlers).open(request, timeout=timeout) as response:
            response.read()
    except urllib.error.HTTPError as error:
        with error:
            raise


async def with_sdk(sdk, url, method, headers, timeout):
    kind = getattr(sdk, "AsyncOpenAI", None) or sdk.AsyncAnthropic
    transport = sdk.DefaultAsyncHttpxClient(verify=TRUSTS_NOBODY, trust_env=False)
    timeout = sdk.Timeout(30, read=timeout)
    async with kind(
        base_url=url, api_key="dummy", max_retries=0, timeout=timeout, http_client=transport
    ) as api:
        await getattr(api, method.lower())("/", cast_to=object, options={"headers": headers})


CLIENTS = {
    "httpx": with_httpx,
    "httpx2": with_httpx,
    "aiohttp": with_aiohttp,
    "requests": with_requests,
    "urllib": with_urllib,
    "openai": with_sdk,
    "anthropic": with_sdk,
}


def client(name):
    module = pytest.importorskip(name, reason=f"needs {name}")

    def send(url, method="GET", headers={}, timeout=30, **options):  # noqa: B006
        return CLIENTS[name](module, url, method, headers, timeout, **options)

    send.library = name
    return send


@pytest.fixture(params=CLIENTS)
def send(request):
    return client(request.param)


async def test_which_statuses_are_transient_and_which_are_overload(send, web):
    for status in (400, 401, 404, 408, 409, 429, 500, 501, 502, 503, 504, 529):
        error = await failure(send(web.play(status)))
        assert is_transient(error) is (status in (408, 429, 502, 503, 504, 529)), status
        assert hints_of(error) == Hints(timed_out=status in (408, 504), throttled=status in (429, 529))
        assert code_of(error) == str(status) and not is_retryable(error)


async def test_a_post_or_patch_that_may_have_run_needs_a_key(send, web):
    for status in (408, 429, 502, 503, 504, 529):
        for method in ("POST", "PATCH"):
            assert is_transient(await failure(send(web.play(status), method))) is (status in (429, 503, 529))
        assert is_transient(await failure(send(web.play(status), "POST", KEY)))
    assert is_transient(await failure(send(web.play(502), "PUT")))


@pytest.mark.parametrize("fault", BREAKS + STALLS)
async def test_a_broken_or_silent_connection_is_transient_unless_a_post_may_have_run(send, web, fault):
    if send.library == "urllib" and fault.endswith("body"):
        fault = "stall" if fault in STALLS else "hang_up"  # urllib is done before the body is read.
    timeout = 0.03 if fault in STALLS else 30
    for method, headers, expected in ("GET", {}, True), ("POST", {}, False), ("POST", KEY, True):
        # There are faults to spare, since aiohttp sends a GET a second time by itself.
        error = await failure(send(web.play(*[fault] * 6), method, headers, timeout))
        assert is_transient(error) is expected, (method, headers, error)
        assert hints_of(error).timed_out is (fault in STALLS)


async def test_a_refused_connection_has_not_run(send):
    error = await failure(send(f"http://{free_address()}", "POST"))
    assert is_transient(error) and code_of(error) == "ECONNREFUSED"


async def test_an_earlier_refusal_does_not_vouch_for_the_post_in_its_handler(send, web):
    try:
        await send(f"http://{free_address()}", "POST")
    except Exception:
        error = await failure(send(web.play("hang_up"), "POST"))
    assert not is_transient(error)


async def test_a_post_that_was_answered_with_a_redirect_has_run(send, web):
    error = await failure(send(web.play((303, {"Location": "/receipt"}), 503), "POST"))
    assert web.methods == ["POST", "GET"] and not is_transient(error)
    error = await failure(send(web.play((303, {"Location": "/receipt"}), "hang_up", "hang_up"), "POST"))
    assert web.methods[:2] == ["POST", "GET"] and not is_transient(error)
    away = {"Location": f"http://{free_address()}"}
    assert not is_transient(await failure(send(web.play((303, away)), "POST")))
    assert is_transient(await failure(send(web.play((303, {"Location": "/there"}), 503))))


@pytest.mark.parametrize("name", ["httpx", "aiohttp", "openai"])
async def test_a_timeout_around_a_post_shows_the_post(name, web):
    async def cut(method):
        async with asyncio.timeout(None) as timeout:

            async def expire():
                while not web.methods:
                    await asyncio.sleep(0.001)
                timeout.reschedule(0)

            url, _ = web.play("stall"), asyncio.create_task(expire())
            await client(name)(url, method)

    get, post = await failure(cut("GET")), await failure(cut("POST"))
    assert type(get) is type(post) is TimeoutError and is_transient(get) and not is_transient(post)


async def test_a_bad_certificate_or_a_server_without_tls_is_not_transient(send, web):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pytest.importorskip("trustme", reason="needs trustme").CA().issue_cert("127.0.0.1").configure_cert(tls)
    with Web(tls) as server:
        error = await failure(send(server.url))
    assert not is_transient(error) and code_of(error) == "SSL_ERROR_SSL"

    async def plain(reader, writer):
        await reader.read(4096)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(plain, "127.0.0.1", 0) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        assert not is_transient(await asyncio.to_thread(asyncio.run, failure(send(url))))


@pytest.mark.parametrize("url", ["127.0.0.1/no-scheme", "gopher://127.0.0.1:1", "http://"])
async def test_a_bad_url_is_not_transient(send, url, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", partial(unresolved, socket.EAI_NONAME))
    assert not is_transient(await failure(send(url)))


@pytest.mark.parametrize(("name", "expected"), [("EAI_AGAIN", True), ("EAI_NONAME", False)])
def test_only_a_temporary_dns_error_is_transient(send, monkeypatch, name, expected):
    url = f"http://{free_address().replace('127.0.0.1', 'localhost')}"
    monkeypatch.setattr(socket, "getaddrinfo", partial(unresolved, getattr(socket, name)))
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:  # uvloop has its own resolver.
        error = runner.run(failure(send(url, "POST")))
    assert is_transient(error) is expected and code_of(error) == name


async def test_retry_after_is_read_in_each_form(send, web):
    sent = {"Date": "Sun, 06 Nov 1994 08:49:30 GMT"}
    for headers, delay in [
        ({"Retry-After": "7"}, 7),
        ({"RETRY-AFTER": "0.25"}, 0.25),
        ({"Retry-After": "1", "Retry-After-Ms": "250"}, 0.25),
        ({"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT", **sent}, 7),
        ({"Retry-After": "Sunday, 06-Nov-94 08:49:37 GMT", **sent}, 7),
        ({"Retry-After": "Sun Nov  6 08:49:37 1994", **sent}, 7),
        ({"Retry-After": "soon"}, None),
    ]:
        error = await failure(send(web.play((503, headers))))
        assert hints_of(error) == Hints(delay=delay) and has_retry_hint(error) is (delay is not None)


async def test_the_hint_sets_the_wait_under_any_on_and_the_caller_gets_the_clients_error(send, web):
    events = []
    policy = retrying(on=Exception, attempts=2, hooks=events.append)
    with instant():
        error = await failure(policy.call(send, web.play((429, {"Retry-After": "20"}), 404)))
    assert 20 <= events[0].wait <= 30 and code_of(error) == "404"
    assert type(error).__module__.startswith(send.library)


async def test_a_call_rides_through_faults_and_a_payment_is_sent_once(send, web):
    policy = retrying(on=is_transient, wait=0)
    await policy.call(send, web.play(503, 429, 502))
    assert web.methods == ["GET"] * 4
    await failure(policy.call(send, web.play(503, "reset"), "POST"))
    assert web.methods == ["POST"] * 2


async def test_a_body_that_cannot_be_decoded_is_not_transient(web):
    for name in ("httpx", "aiohttp", "requests", "openai"):
        assert not is_transient(await failure(client(name)(web.play((200, {"Content-Encoding": "gzip"})))))


@pytest.mark.parametrize("name", ["openai", "anthropic"])
async def test_an_api_that_says_not_to_retry_is_believed(name, web):
    assert not is_transient(await failure(client(name)(web.play((503, {"x-should-retry": "false"})))))


async def test_an_account_without_credit_is_not_throttled(web):
    error = await failure(client("openai")(web.play((429, {}, b'{"error": {"code": "insufficient_quota"}}'))))
    assert not is_transient(error) and not hints_of(error).throttled


async def test_a_proxy_that_is_down_is_transient_and_one_that_says_no_is_not(web):
    send, target = client("requests"), f"https://{free_address()}"
    assert is_transient(await failure(send(target, "POST", proxies={"https": f"http://{free_address()}"})))
    assert not is_transient(await failure(send(target, proxies={"https": web.play(407)})))


@pytest.mark.parametrize(
    "name",
    [
        "httpx.ConnectTimeout",
        "httpx.PoolTimeout",
        "httpx.ReadTimeout",
        "requests.ConnectTimeout",
        "requests.Timeout",
        "aiohttp.ConnectionTimeoutError",
        "aiohttp.ServerTimeoutError",
    ],
)
def test_timeouts_that_a_users_test_makes_by_hand_are_read_too(name):
    library, kind = name.split(".")
    client(library)
    error = getattr(import_module(library), kind)("slow")
    assert is_transient(error) and hints_of(error).timed_out


async def test_a_post_that_waited_in_vain_for_the_pool_has_not_run(web):
    httpx = pytest.importorskip("httpx")
    async with httpx.AsyncClient(limits=httpx.Limits(max_connections=1), trust_env=False) as http:
        async with http.stream("GET", web.play("stall_body")):
            error = await failure(http.post(web.url, timeout=httpx.Timeout(30, pool=0.01)))
    assert isinstance(error, httpx.PoolTimeout) and is_transient(error)


async def test_the_plain_timeout_error_of_aiohttps_total_limit_shows_the_post(web):
    aiohttp = pytest.importorskip("aiohttp", reason="needs aiohttp")
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=0.3)) as session:
        url = web.play("stall", "stall")
        get, post = await asyncio.gather(failure(session.get(url)), failure(session.post(url)))
    assert type(get) is type(post) is TimeoutError and is_transient(get)
    assert not is_transient(post) or "POST" not in web.methods  # A busy machine may not have connected yet.


async def test_caused_by_does_not_look_beneath_a_post_that_may_have_run(send, web):
    for method, expected in (("GET", True), ("POST", False)):
        wrapped = LookupError()
        wrapped.__cause__ = await failure(send(web.play("reset", "reset"), method))
        assert caused_by(is_transient)(wrapped) is expected


@pytest.mark.parametrize("name", ["httpx", "aiohttp"])
@pytest.mark.parametrize("on", [is_transient, (caused_by(is_transient), KeyError)])
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_attempt_timeout_does_not_repeat_a_post(name, on, method, web):
    send, url, tries = client(name), web.play("stall", "stall"), []

    @retrying(on=on, attempts=2, attempt_timeout=0.15, wait=0)
    async def request():
        tries.append(1)
        await send(url, method)

    with pytest.raises(TimeoutError):
        await request()
    assert len(tries) == 2 if method == "GET" else len(web.methods) <= 1


async def test_a_post_that_is_not_repeated_says_why(send, web):
    with pytest.raises(Exception) as caught:
        await retrying(on=is_transient).call(send, web.play(502), "POST")
    assert "Idempotency-Key" in caught.value.__notes__[-1] and len(web.methods) == 1
