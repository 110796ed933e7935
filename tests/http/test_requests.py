"""Which requests a wrapped client sends again, and what its caller gets."""

import asyncio
import collections
import copy
import io
import time
from functools import partial

import anyio
import httpx
import pytest

from anew import Breaker, BreakerOpenError, retrying
from anew.http import wrap_client
from benchmarks.http_faults import play, rows, with_anew
from tests.support.clients import NO_TLS, QUICK, driven
from tests.support.flaky import note
from tests.support.origin import Origin, Step

KEY = {"Idempotency-Key": "k"}
ROWS = [(row, http2) for row in rows(hint=0.02) for http2 in (False, True) if http2 or not row.only_http2]


def wrapped(kind, policy=QUICK, settings={}, **options):  # noqa: B006
    return driven(kind, partial(wrap_client, policy=policy, **options), **settings)


@pytest.mark.parametrize(("row", "http2"), ROWS, ids=[f"{row.name}, h{1 + two}" for row, two in ROWS])
def test_the_table_of_faults(kind, row, http2):
    pytest.importorskip(kind.partition(".")[0])
    with with_anew(row, http2, kind, wait=0.1 if "Refused" in row.name else 0.02) as client:
        assert play(row, client) == row.right


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("status", "requests"), [(503, 5), (500, 1), (404, 1)])
def test_the_last_response_is_returned_whole(http, origin, status, requests, streamed):
    response = http.send("GET", origin.play(then=Step(status, {"x-a": "b"}, b"why")), streamed=streamed)
    assert (response.status_code, response.headers["x-a"], http.got) == (status, "b", b"why")
    assert len(origin.requests) == requests and response.is_closed and response.elapsed.total_seconds() > 0
    assert "x-should-retry" not in response.headers


@pytest.mark.parametrize("on", [Exception, (502, 500, OSError), lambda error: True])
@pytest.mark.parametrize("step", [502, 500, "reset"])
def test_no_on_lifts_the_rule(kind, origin, on, step):
    with wrapped(kind, QUICK.replace(on=on)) as http:
        try:
            assert http.send("POST", origin.play(step)).status_code == step
        except http.library.ReadError as error:
            assert on is not Exception or "wrap_client(idempotent=)" in note(error)
        assert origin.methods == ["POST"]
        assert http.send("POST", origin.play(500), headers=KEY).status_code == 200


@pytest.mark.parametrize(
    ("idempotent", "path", "requests"),
    [
        (["/graphql"], "/graphql?x=1", 2),
        (" /graphql/ ", "/graphql", 2),
        (["/v1/graphql"], "/graphql", 2),
        (["/{index}/_search", "/a"], "/books/_search", 2),
        (["/*/_search"], "/a/b/_search", 1),
        (["/caf%C3%A9"], "/café", 2),
        (["/graphql"], "/graphql/pay", 1),
        (["/a.b"], "/axb", 1),
        (True, "/pay", 2),
        (False, "/pay", 1),
    ],
)
def test_idempotent_names_the_paths_whose_posts_are_safe(origin, idempotent, path, requests):
    with wrapped(
        "httpx.Client", settings={"base_url": origin.play(502) + "/v1"}, idempotent=idempotent
    ) as http:
        http.send("POST", path)
    assert len(origin.requests) == requests


@pytest.mark.parametrize(("steps", "status"), [([409], 409), (["reset", 409, 409], 200)])
def test_a_conflict_is_retried_only_after_an_attempt_that_may_still_run(http, origin, steps, status):
    assert http.send("POST", origin.play(*steps), headers=KEY).status_code == status


def test_a_hook_that_raises_for_status_is_retried_and_then_raises(http, origin):
    http.client.event_hooks["response"] = [http.hook(lambda response: response.raise_for_status())]
    assert http.send("GET", origin.play(503, 502)).status_code == 200
    with pytest.raises(http.library.HTTPStatusError):
        http.send("GET", origin.play(then=503))
    assert len(origin.requests) == 5


def test_a_hooks_own_failure_to_connect_does_not_send_a_post_again(http, origin):
    def report(response):
        with httpx.Client(verify=NO_TLS) as other:
            other.post("http://127.0.0.1:1/")

    http.client.event_hooks["response"] = [http.hook(report)]
    with pytest.raises(httpx.ConnectError):
        http.send("POST", origin.url)
    assert origin.methods == ["POST"]


def test_the_client_keeps_its_type_settings_and_proxy(kind, origin):
    settings = {"proxy": origin.play(502, "reset"), "headers": {"x-a": "b"}, "auth": ("me", "dummy")}
    with wrapped(kind, settings=settings) as http:
        assert type(http.client) is getattr(http.library, kind.partition(".")[2])
        assert http.send("GET", "http://shop.test/a").status_code == 200
    assert {(r.path, r.headers["x-a"], r.headers["authorization"][:5]) for r in origin.requests} == {
        ("http://shop.test/a", "b", "Basic")
    }


def test_a_call_that_waits_to_retry_holds_no_connection(origin):
    async def main():
        limits, timeout = httpx.Limits(max_connections=1), httpx.Timeout(5, pool=0.3)
        client = httpx.AsyncClient(verify=NO_TLS, limits=limits, timeout=timeout)
        async with wrap_client(client, retrying(wait=60, breaker=Breaker())):
            waiting = asyncio.create_task(client.get(origin.play(503)))
            while not origin.requests:
                await asyncio.sleep(0.001)
            assert (await asyncio.wait_for(client.get(origin.url), 5)).status_code == 200
            waiting.cancel()
            with pytest.raises(asyncio.CancelledError):
                await waiting

    asyncio.run(main())


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize(("method", "requests"), [("GET", 2), ("POST", 1)])
def test_attempt_timeout_repeats_only_what_is_safe(origin, backend, method, requests):
    async def main():
        async with wrap_client(
            httpx.AsyncClient(verify=NO_TLS), QUICK.replace(attempt_timeout=0.3)
        ) as client:
            await client.get(origin.url)
            try:
                await client.request(method, origin.play("stall"))
            except TimeoutError as error:
                assert "may have run" in note(error)

    anyio.run(main, backend=backend)
    assert len(origin.requests) == requests


@pytest.mark.parametrize("policy", [QUICK, QUICK.replace(timeout=60)])
async def test_a_cancellation_that_a_hook_turns_into_an_error_still_wins(origin, policy):
    async def converts(request):
        try:
            asyncio.current_task().cancel()
            await asyncio.sleep(9)
        finally:
            raise ConnectionError

    async with wrap_client(
        httpx.AsyncClient(verify=NO_TLS, event_hooks={"request": [converts]}), policy
    ) as client:
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(client.get(origin.url))


def test_a_timeout_ends_a_stalled_attempt_also_of_a_blocking_client(kind, origin):
    began = time.monotonic()
    with wrapped(kind, QUICK.replace(timeout=0.1), {"timeout": None}) as http:
        with pytest.raises((TimeoutError, http.library.TimeoutException)):
            http.send("GET", origin.play(then="stall"))
    assert time.monotonic() - began < 5


@pytest.mark.parametrize(
    ("method", "streamed", "requests"), [("GET", False, 2), ("GET", True, 1), ("POST", False, 1)]
)
def test_only_whole_reads_are_hedged(origin, method, streamed, requests):
    with wrapped("httpx.AsyncClient", QUICK.replace(hedge_after=0.02, attempts=2)) as http:
        http.send(method, origin.play(lambda request: time.sleep(0.2) or 200), streamed=streamed)
    assert len(origin.requests) == requests and http.got == b"ok"


def test_a_breaker_has_a_count_for_each_origin(kind, origin):
    with Origin() as other, wrapped(kind, QUICK.replace(breaker=Breaker(2))) as http:
        assert http.send("GET", origin.play(then=503)).status_code == 503
        with pytest.raises(BreakerOpenError):
            http.send("POST", origin.url + "/other")
        assert http.send("GET", other.url).status_code == 200 and len(origin.requests) == 2


def test_events_and_the_log_name_the_method_and_the_origin_alone(kind, origin, caplog):
    events = []
    caplog.set_level("DEBUG", "anew")
    with wrapped(kind, QUICK.replace(hooks=events.append)) as http:
        url = origin.play(503, "reset").replace("//", "//me:secret@") + "/secret?secret"
        http.send("GET", url, headers={"x-api-key": "secret"})
    assert {event.operation for event in events} == {f"GET {origin.url}"} and len(events) == 3
    logged = [vars(record) for record in caplog.records if record.name == "anew"]
    assert logged and "secret" not in str(logged) + repr(events)


def test_each_hop_of_a_redirect_is_retried_and_is_in_the_history(http, origin):
    steps = 429, Step(307, {"location": "/b"}), 429, Step(303, {"location": "/c"}), 502
    response = http.send("POST", origin.play(*steps) + "/a", content=http.one_shot([b"x", b"y"]))
    sent = [(request.method, request.path, request.body) for request in origin.requests]
    assert sent == [("POST", "/a", b"xy")] * 2 + [("POST", "/b", b"xy")] * 2 + [("GET", "/c", b"")] * 2
    assert [(hop.status_code, hop.content, hop.next_request) for hop in response.history] == [
        (307, b"ok", None),
        (303, b"ok", None),
    ]
    unfollowed = http.send("GET", origin.play(Step(302, {"location": "/b"})), follow_redirects=False)
    assert unfollowed.next_request.url.path == "/b" and http.got == b"ok"


@pytest.mark.parametrize("how", [{"auth": ("me", "dummy")}, {"headers": {"Authorization": "dummy"}}])
def test_a_redirect_to_another_origin_carries_no_credential(kind, origin, how):
    with Origin() as other, wrapped(kind, settings=how) as http:
        other.play(503, Step(302, {"location": origin.url}))
        http.send("GET", origin.play(Step(302, {"location": "/b"}), Step(302, {"location": other.url})))
    seen = ["authorization" in request.headers for request in origin.requests + other.requests]
    assert seen == [True, True, False, False, False]


def logs_in(library, url):
    class Auth(library.Auth):
        def auth_flow(self, request):
            if (yield request).url.path == "/login":
                yield library.Request("POST", url + "/token")
                yield request

    return Auth()


def test_an_auth_flow_sees_only_the_end_of_a_chain_of_redirects(http, origin):
    steps = 503, Step(302, {"location": "/login"}), 200, Step(307, {"location": "/token/"})
    response = http.send("GET", origin.play(*steps), auth=logs_in(http.library, origin.url))
    assert [request.path for request in origin.requests] == ["/", "/", "/login", "/token", "/token/", "/"]
    assert response.url.path == "/"


def test_an_auth_flows_own_post_is_not_sent_again(http, origin):
    with pytest.raises(http.library.ReadError):
        http.send("GET", origin.play(200, "reset") + "/login", auth=logs_in(http.library, origin.url))
    assert origin.methods == ["GET", "POST"]


def test_a_signed_copy_of_a_post_is_sent_again_if_it_was_turned_away(http, origin):
    class Signs(http.library.Auth):
        def auth_flow(self, request):
            yield http.library.Request("POST", request.url.copy_add_param("signature", "s"))

    assert http.send("POST", origin.play(429, 502), auth=Signs()).status_code == 502


def test_a_subclasss_send_gets_its_callers_arguments(origin):
    class Client(httpx.Client):
        def send(self, request, **options):
            texts.append((response := super().send(request, **options)).text)
            return response.raise_for_status()

    texts = []
    with wrap_client(Client(verify=NO_TLS, follow_redirects=True), QUICK) as client:
        client.get(origin.play(Step(503, body=b"busy"), Step(302, {"location": "/b"})))
    assert texts == ["busy", "ok"]


def test_a_copy_has_retries_and_its_own_credentials(origin):
    with wrap_client(httpx.Client(verify=NO_TLS, auth=("admin", "dummy")), QUICK) as client:
        (guest := copy.copy(client)).auth = None
        guest.get(origin.play(503))
    assert ["authorization" in request.headers for request in origin.requests] == [False, False]


def test_a_retry_carries_the_cookies_that_the_failure_set(http, origin):
    http.send("GET", origin.play(Step(503, {"set-cookie": "node=2"})), headers={"cookie": "me=a; node=1"})
    assert origin.requests[1].headers["cookie"] == "me=a; node=2"


async def test_an_apps_own_failure_to_connect_does_not_send_a_post_again():
    async def app(scope, receive, send):
        runs.append(scope["method"])
        async with httpx.AsyncClient(verify=NO_TLS) as other:
            await other.get("http://127.0.0.1:1/")

    runs = []
    async with wrap_client(httpx.AsyncClient(transport=httpx.ASGITransport(app)), QUICK) as client:
        with pytest.raises(httpx.ConnectError):
            await client.post("http://app.test/")
    assert runs == ["POST"]


def test_the_response_that_a_post_was_redirected_to_tells_an_sdk_not_to_retry(http, origin):
    url = origin.play(Step(303, {"location": "/receipt"}), 500)
    assert (
        http.send("POST", url, headers={"x-stainless-retry-count": "0"}).headers["x-should-retry"] == "false"
    )


def test_a_blocking_stream_may_pause_for_longer_than_the_timeout(origin):
    def body():
        yield b"a"
        time.sleep(0.6)
        yield b"b"

    with wrapped("httpx.Client", QUICK.replace(timeout=0.5)) as http:
        http.send("POST", origin.play(Step(body=body())), streamed=True)
    assert http.got == b"ab"


async def test_a_call_that_is_cancelled_in_a_hook_leaves_no_response_open(origin):
    async def cancels(event):
        if event.kind == "recovered":
            asyncio.current_task().cancel()
            await asyncio.sleep(9)

    async def keeps(response):
        responses.append(response)

    responses, client = [], httpx.AsyncClient(verify=NO_TLS, event_hooks={"response": [keeps]})
    async with wrap_client(client, QUICK.replace(hooks=cancels)):
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(client.send(client.build_request("GET", origin.play(503)), stream=True))
        assert responses[1].is_closed


def endless():
    while True:
        yield b"x" * 65536


def test_a_broken_server_gets_a_bounded_failure(http, origin):
    with pytest.raises(http.library.TooManyRedirects):
        http.send("GET", origin.play(then=Step(302, {"location": "/"})))
    assert len(origin.requests) == 21
    with pytest.raises(http.library.RemoteProtocolError, match="did not end"):
        http.send("GET", origin.play(Step(404, body=endless())))
    assert http.send("GET", origin.play(Step(503, body=endless()))).status_code == 200


def test_an_errors_body_that_stalls_is_not_waited_for_without_end(kind, origin, monkeypatch):
    def stalls():
        yield b"x"
        origin.closing.wait(20)

    monkeypatch.setattr("anew.http.downloads._MOST_SECONDS", 0.05)
    with wrapped(kind, settings={"timeout": None}) as http, pytest.raises(http.library.ReadTimeout):
        http.send("POST", origin.play(Step(404, body=stalls())), streamed=True)


@pytest.mark.parametrize(("size", "requests"), [(100, 3), (101, 1)])
def test_a_one_shot_body_is_replayed_up_to_the_limit(kind, origin, size, requests):
    events = []
    with wrapped(kind, QUICK.replace(hooks=events.append), buffer_limit=100) as http:
        http.send("PUT", origin.play(503, 502), content=http.one_shot([b"x" * 60, b"y" * (size - 60)]))
    assert [len(request.body) for request in origin.requests] == [size] * requests
    assert requests > 1 or events[0].reason == "committed"


def test_past_the_limit_a_redirect_gets_only_a_body_that_can_start_again(origin):
    with wrapped("httpx.Client", buffer_limit=1) as http:
        http.send("PUT", origin.play(Step(307, {"location": "/b"})), content=collections.deque([b"a", b"b"]))
        assert [request.body for request in origin.requests] == [b"ab"] * 2
        with pytest.raises(httpx.StreamConsumed):
            http.send("PUT", origin.play(Step(307, {"location": "/b"})), content=iter([b"a", b"b"]))


def test_a_body_whose_source_fails_is_not_sent_again_cut_short(http, origin):
    def source():
        yield b"half"
        raise ConnectionResetError

    with pytest.raises((ConnectionResetError, http.library.TransportError)):
        http.send("PUT", origin.url, content=http.one_shot(source()))
    assert not origin.requests


def test_files_are_rewound_whatever_their_size(kind, origin):
    with wrapped(kind, buffer_limit=0) as http:
        (file := io.BytesIO(b"skip\nbody\n")).readline()
        content = anyio.wrap_file(file) if "Async" in kind else file
        http.send("PUT", origin.play(503), content=content, headers={"content-length": "5"})
        assert [request.body for request in origin.requests] == [b"body\n"] * 2
        http.send("PUT", origin.play(503), files={"f": file}, data={"a": "b"})
        first, second = (request.body for request in origin.requests)
        assert first == second and b"skip\nbody" in first


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda client: wrap_client(wrap_client(client)), "already"),
        (lambda client: wrap_client(httpx), "takes a Client"),
        (lambda client: wrap_client(httpx.Client), "takes a Client"),
        (lambda client: wrap_client(client, 3), "policy must"),
        (lambda client: wrap_client(client, retrying(until=bool)), "until"),
        (lambda client: wrap_client(client, retrying(attempt_timeout=1)), "attempt_timeout"),
        (lambda client: wrap_client(client, buffer_limit=-1), "buffer_limit"),
        (lambda client: wrap_client(client, idempotent=None), "list of paths"),
        *(
            (lambda client, path=path: wrap_client(client, idempotent=[path]), "takes paths")
            for path in ("graphql", "http://a.test/b", "//a.test/b", "/a?b", "POST", "", 1)
        ),
    ],
)
def test_a_mistake_is_refused_at_once(make, message):
    with httpx.Client(verify=NO_TLS) as client, pytest.raises((TypeError, ValueError), match=message):
        make(client)
