"""Real HTTP clients and SDKs against a real server."""

import asyncio
import json
import socket
import ssl
from functools import partial
from http import HTTPStatus
from importlib import import_module

import pytest

from anew import caused_by, has_retry_hint, is_retryable, is_transient, retrying
from anew.testing import instant
from tests.support.errors import Hints, code_of, hints_of
from tests.support.flaky import rpc_error
from tests.support.http_clients import CLIENTS, TRUSTS_NOBODY, client
from tests.support.peers import failure, peer, unresolved
from tests.support.peers import no_settings_from_outside as no_settings_from_outside
from tests.support.service import free_address
from tests.support.web import Web
from tests.support.web import web as web

pytestmark = pytest.mark.interop

KEY = {"idempotency-KEY": "7"}
BREAKS = ["hang_up", "reset", "cut_body"]
STALLS = ["stall", "stall_body"]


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
            assert is_transient(await failure(send(web.play(status), method))) is (status in (429, 529))
        assert is_transient(await failure(send(web.play(status), "POST", KEY)))
    assert is_transient(await failure(send(web.play(502), "PUT")))
    assert is_transient(await failure(send(web.play((503, {"Retry-After": "0"})), "POST")))
    assert is_transient(await failure(send(web.play(502), "POST", {"X-IDEMPOTENCY-KEY": "7"})))


@pytest.mark.parametrize("name", ["httpx", "aiohttp", "requests", "urllib"])
async def test_only_the_methods_that_are_defined_as_idempotent_are_safe(name, web):
    for method in ("HEAD", "OPTIONS", "DELETE", "QUERY", "MKCOL", "LOCK"):
        error = await failure(client(name)(web.play((502, {}, b"")), method))
        assert is_transient(error) is (method not in ("MKCOL", "LOCK")), method


async def test_a_conflict_is_transient_while_the_first_attempt_of_its_key_runs(send, web):
    replayed = 409, {"Idempotent-Replayed": "true"}
    for step, headers, expected in (409, KEY, True), (409, {}, False), (replayed, KEY, False):
        assert is_transient(await failure(send(web.play(step), "POST", headers))) is expected


@pytest.mark.parametrize("status", [500, "500", HTTPStatus.INTERNAL_SERVER_ERROR])
async def test_on_takes_http_statuses(send, web, status):
    policy = retrying(on=(is_transient, status), wait=0)
    assert code_of(await failure(policy.call(send, web.play(500, 502, 500, 501)))) == "501"
    await failure(policy.call(send, web.play((500, {"x-should-retry": "false"}))))
    assert len(web.methods) == 1


@pytest.mark.parametrize(
    "unrelated", [ssl.SSLCertVerificationError(), socket.gaierror(socket.EAI_NONAME, "")]
)
async def test_an_error_inside_an_unrelated_except_block_is_judged_by_itself(send, web, unrelated):
    try:
        raise unrelated
    except OSError:
        error = await failure(send(web.play("hang_up", "hang_up")))
    assert is_transient(error)


@pytest.mark.parametrize("fault", BREAKS + STALLS)
async def test_a_broken_or_silent_connection_is_transient_unless_a_post_may_have_run(send, web, fault):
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
    await failure(policy.call(send, web.play(429, "reset"), "POST"))
    assert web.methods == ["POST"] * 2


async def test_a_body_that_cannot_be_decoded_is_not_transient(web):
    for name in ("httpx", "aiohttp", "requests", "openai"):
        assert not is_transient(await failure(client(name)(web.play((200, {"Content-Encoding": "gzip"})))))


@pytest.mark.parametrize("header", [{"x-should-retry": "false"}, {"Stripe-Should-Retry": "False"}])
async def test_an_api_that_says_not_to_retry_is_believed(send, web, header):
    assert not is_transient(await failure(send(web.play((503, header)))))


@pytest.mark.parametrize(
    ("name", "kind", "requests"),
    [("anthropic", "overloaded_error", 2), ("openai", "server_is_overloaded", 2)]
    + [(name, "invalid_request_error", 1) for name in ("anthropic", "openai")],
)
def test_a_stream_that_opens_with_an_overload_event_is_asked_for_again(name, kind, requests, web):
    sdk = client(name) and import_module(name)
    event = f"event: error\ndata: {json.dumps({'type': 'error', 'error': {'type': kind}})}\n\n".encode()
    url = web.play(*[(200, {"Content-Type": "text/event-stream"}, event)] * 2)
    make = getattr(sdk, "OpenAI", None) or sdk.Anthropic
    with make(base_url=url, api_key="dummy", max_retries=0) as api, pytest.raises(sdk.APIError):
        create = (api.chat.completions if name == "openai" else api.messages).create
        retrying(on=is_transient, attempts=2, wait=0).blocking(
            lambda: list(create(model="m", max_tokens=1, messages=[], stream=True))
        )()
    assert len(web.methods) == requests


def test_googles_errors_go_by_their_http_status(web):
    google, requests = peer("google.api_core.exceptions"), peer("requests")
    for method, passing in ("GET", (429, 502, 503, 504)), ("POST", (429,)):
        for status in (400, 429, 500, 502, 503, 504):
            error = google.from_http_response(requests.request(method, web.play(status)))
            assert is_transient(error) is (status in passing), (method, status)
    assert is_transient(google.ResourceExhausted("", response=rpc_error("RESOURCE_EXHAUSTED")))
    assert not is_transient(google.DeadlineExceeded("", response=rpc_error("DEADLINE_EXCEEDED")))
    assert all(is_transient(google.from_http_status(status, "")) for status in (429, 502, 503, 504))


@pytest.mark.parametrize("status", [407, 502])
async def test_a_tunnel_that_a_proxy_could_not_open_has_carried_nothing(web, status):
    target, httpx, aiohttp = f"https://{free_address()}", peer("httpx"), peer("aiohttp")
    web.play(*[status] * 3)
    async with httpx.AsyncClient(proxy=web.url, verify=TRUSTS_NOBODY) as one, aiohttp.ClientSession() as two:
        calls = one.post(target), two.post(target, proxy=web.url)
        calls += (client("requests")(target, "POST", proxies={"https": web.url}),)
        assert [is_transient(await failure(call)) for call in calls] == [status == 502] * 3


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


async def test_a_post_that_is_not_repeated_says_why(send, web):
    with pytest.raises(Exception) as caught:
        await retrying(on=is_transient).call(send, web.play(502), "POST")
    assert "Idempotency-Key" in caught.value.__notes__[-1] and len(web.methods) == 1
