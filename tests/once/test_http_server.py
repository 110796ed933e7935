"""`OnceMiddleware`, as a plain HTTP client sees it."""

import asyncio
import contextvars
import logging
import sys
import tracemalloc
from contextlib import AsyncExitStack
from functools import partial
from importlib.util import find_spec
from uuid import uuid4

import httpx
import pytest

import anew
from anew.http import MemoryStore, NotAppliedError, Once, OnceMiddleware, SqlStore
from anew.once.store import holder
from tests.support.asgi import FRAMEWORKS, Till, uvicorn
from tests.support.once import execute
from tests.support.peers import peer
from tests.support.process import running
from tests.support.service import eventually, free_address

pytestmark = pytest.mark.interop
frameworks = pytest.mark.parametrize("framework", FRAMEWORKS)
KEY = {"Idempotency-Key": "a"}


@pytest.fixture
async def host(engines):
    """Serves an app, and gives a client for it."""
    async with AsyncExitStack() as stack:

        async def host(app):
            port = await stack.enter_async_context(uvicorn(app))
            client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", verify=False, timeout=20)
            return await stack.enter_async_context(client)

        yield host


def told(response):
    """The status and the verdict of one of our own errors."""
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    return response.status_code, response.headers.get("anew-once")


async def send_raw(port, head, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"POST /pay HTTP/1.1\r\nhost: 127.0.0.1\r\n%b\r\n\r\n%b" % (head, body))
    return reader, writer


def passing(app):
    async def dispatch(request, call_next):
        try:
            return await call_next(request)
        except Exception:
            logging.getLogger("app").exception("the app's own middleware saw an error")
            raise

    return peer("starlette.middleware.base").BaseHTTPMiddleware(app, dispatch)


def gzip(app):
    return peer("starlette.middleware.gzip").GZipMiddleware(app, minimum_size=1)


SIDES = {"alone": {}, "inside": {"inner": [passing, gzip]}, "outside": {"outer": [passing, gzip]}}
sides = pytest.mark.parametrize("side", SIDES)


@frameworks
@sides
async def test_every_kind_of_response_is_replayed_whole_and_without_its_cookie(host, framework, side, caplog):
    till = Till()
    client = await host(till.app(framework, **SIDES[side]))
    queries = ["status=201", "status=204", "status=303", "status=402", "status=500", "status=503", "chunks=3"]
    for number, query in enumerate(queries, 1):
        post = partial(client.post, f"/pay?{query}", content=b"5 EUR")
        first = await post(headers={"Idempotency-Key": f'"{query}"'})
        assert first.content == b"receipt %d" % number * {"status=204": 0, "chunks=3": 3}.get(query, 1)
        assert "set-cookie" in first.headers and "idempotent-replayed" not in first.headers
        for encoding in "gzip", "identity":
            again = await post(headers={"Idempotency-Key": query, "Accept-Encoding": encoding})
            assert (again.status_code, again.content) == (first.status_code, first.content)
            assert again.headers.get("content-encoding", encoding) == encoding
            assert again.headers["idempotent-replayed"] == "true" and "set-cookie" not in again.headers
            assert all(again.headers[name] == first.headers[name] for name in ("location", "till-bin"))
            assert ("x-should-retry" in again.headers) == (first.status_code >= 400)
    assert till.bodies == [b"5 EUR"] * len(queries)
    quiet = ["uvicorn.error", "anew"] + ["app"] * ((framework, side) != ("django", "inside"))
    assert not [record for record in caplog.records if record.name in quiet]


async def test_duplicates_on_two_replicas_wait_for_the_one_response(host, make_store):
    tills = Till(make_store()), Till(make_store())
    clients = [await host(till.app()) for till in tills]
    for till in tills:
        till.gate.clear()
    posts = asyncio.gather(*(client.post("/pay", headers=KEY) for client in clients * 10))
    await eventually(lambda: any(till.charges for till in tills))
    for client in clients:
        assert told(await client.post("/pay", headers=KEY, content=b"other")) == (422, "refused")
    for till in tills:
        assert await till.once.state(method="post /pay", caller="ann", key="a") == "running"
    for till in tills:
        till.gate.set()
    assert {response.content for response in await posts} == {b"receipt 1"}
    assert sum(till.charges for till in tills) == 1
    assert told(await clients[0].post("/pay?other", headers=KEY)) == (422, "refused")


@frameworks
async def test_callers_share_nothing_and_a_refusal_before_the_claim_is_not_kept(host, framework):
    till = Till()
    post = partial((await host(till.app(framework))).post, "/pay")
    till.revoked = {"bob"}
    assert (await post(headers=KEY | {"user": "bob"})).status_code == 401
    assert (await post(headers=KEY)).content == b"receipt 1"
    till.revoked = {"ann"}
    assert (await post(headers=KEY | {"user": "bob"}, content=b"other")).content == b"receipt 2"
    assert (await post(headers=KEY)).status_code == 401


@frameworks
@sides
@pytest.mark.parametrize("how", ["raises", "cuts its stream", "hangs"])
async def test_a_handler_without_an_outcome_is_unknown_until_it_is_released(host, framework, side, how):
    async def hang():
        try:
            await asyncio.sleep(60)
        finally:
            ended.append(anew.time_left())

    till, ended = Till(timeout=0.1 if how == "hangs" else 60), []
    till.steps = {"raises": [KeyError("secret")], "hangs": [hang]}.get(how, [])
    client = await host(till.app(framework, **SIDES[side]))
    url, close = "/pay?chunks=2&cut" if how == "cuts its stream" else "/pay", {"Connection": "close"}
    for _ in range(2):
        response = await client.post(url, headers=KEY | close)
        assert told(response) == (500, "unknown") and "secret" not in response.text
        assert response.headers["x-should-retry"] == response.headers["stripe-should-retry"] == "false"
    assert till.charges == 1 and len(ended) == (how == "hangs")
    assert await till.once.release(method="POST /pay", caller="ann", key='"a"')
    assert (await client.post("/pay", headers=KEY)).content == b"receipt 2"


@frameworks
@sides
async def test_not_applied_frees_the_key(host, framework, side):
    till = Till()
    till.steps.append(NotAppliedError("secret", retry_after=1.5))
    post = partial((await host(till.app(framework, **SIDES[side]))).post, "/pay", headers=KEY)
    response = await post()
    assert told(response) == (503, "refused") and response.headers["retry-after"] == "2"
    assert (await post()).content == b"receipt 2"


@frameworks
@sides
async def test_a_handler_runs_on_when_its_client_goes(host, framework, side):
    till = Till()
    client = await host(till.app(framework, **SIDES[side]))
    till.gate.clear()
    gone = asyncio.create_task(client.post("/pay?chunks=50", headers=KEY))
    await eventually(lambda: till.charges)
    gone.cancel()
    await asyncio.sleep(0.03)
    till.gate.set()
    assert (await client.post("/pay?chunks=50", headers=KEY)).content == b"receipt 1" * 50


@pytest.mark.parametrize("framework", ["fastapi", "django"])
async def test_and_when_daphne_cancels_it(framework, monkeypatch):
    if not (peer(framework) and find_spec("daphne")):  # Importing it would install its event loop here.
        pytest.skip("needs daphne")
    monkeypatch.setenv("FRAMEWORK", framework)
    port = free_address().split(":")[1]
    options = (
        "-b",
        "127.0.0.1",
        "-p",
        port,
        "--application-close-timeout",
        "0",
        "tests.support.daphne_app:app",
    )
    async with (
        running(sys.executable, "-m", "daphne", "-v", "0", *options, announces=False),
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=20) as client,
    ):
        await anew.retrying(on=httpx.ConnectError, attempts=None, wait=0.05, budget=None).call(
            client.get, "/"
        )
        with pytest.raises(httpx.ReadTimeout):
            await client.post("/pay", headers=KEY, timeout=0.3)
        response = await client.post("/pay", headers=KEY)
        assert (response.content, response.headers["idempotent-replayed"]) == (b"receipt 1", "true")


@frameworks
async def test_a_shutdown_waits_for_handlers_that_the_server_has_given_up(framework):
    async def receive():
        return await messages.get()

    async def send(message):
        sent.append(message["type"])

    till, messages, sent = Till(), asyncio.Queue(), []
    app = till.app(framework)
    till.gate.clear()
    scope = dict(
        type="http", method="POST", path="/pay", query_string=b"", headers=[(b"idempotency-key", b"a")]
    )
    messages.put_nowait({"type": "http.request"})
    request = asyncio.create_task(app(scope, receive, send))
    await eventually(lambda: till.charges)
    request.cancel()
    await asyncio.wait([request])
    events = iter(["lifespan.startup", "lifespan.shutdown"])
    life = asyncio.create_task(
        app({"type": "lifespan"}, lambda: asyncio.sleep(0, {"type": next(events)}), send)
    )
    await asyncio.wait([life], timeout=0.05)
    assert request.cancelled() and sent == ["lifespan.startup.complete"]
    till.gate.set()
    await life
    assert await till.once.state(method="POST /pay", caller="ann", key="a") == "done"
    await eventually(lambda: len(asyncio.all_tasks()) == 1)


@pytest.mark.parametrize("framework", ["fastapi", "starlette"])
@pytest.mark.parametrize("query", ["", "status=500", "chunks=1"])
async def test_a_background_task_does_not_hold_up_the_reply_and_has_no_deadline(host, framework, query):
    async def later():
        await release.wait()
        seen.append(anew.time_left())
        await asyncio.sleep(0.35)
        seen.append("ended")

    till, seen, release = Till(timeout=0.3), [], asyncio.Event()
    till.later.append(later)
    post = partial(
        (await host(till.app(framework))).post, f"/pay?{query}", headers=KEY | {"Connection": "close"}
    )
    assert (await post()).content == (await post()).content == b"receipt 1"
    release.set()
    await eventually(lambda: seen == [None, "ended"])


@frameworks
@pytest.mark.parametrize("headers", [{}, KEY, {"Idempotency-Key": ""}], ids=str)
async def test_a_route_that_never_claims_streams_and_has_no_limit(host, framework, headers):
    till = Till()
    client = await host(till.app(framework))
    for _ in range(2):
        till.gate.clear()
        async with client.stream("POST", "/free", content=bytes(5_000_000), headers=headers) as response:
            chunks = response.aiter_raw()
            assert await anext(chunks) == b"5000000" and "anew-once" not in response.headers
            till.gate.set()
            assert [chunk async for chunk in chunks] == [b" bytes"]
    assert till.charges == 2


async def test_and_is_cancelled_with_its_request():
    async def app(scope, receive, send):
        try:
            await asyncio.sleep(60)
        finally:
            ended.append(True)

    scope, ended = dict(type="http", method="POST", path="/", headers=[(b"idempotency-key", b"a")]), []
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(OnceMiddleware(app, once=Once(store=MemoryStore()))(scope, None, None), 0.01)
    assert ended


@frameworks
@sides
async def test_a_bad_key_is_a_400_that_does_not_quote_it(host, framework, side, caplog):
    till = Till()
    client = await host(till.app(framework, **SIDES[side]))
    bad = [], [""], ['""'], ["k" * 256], ["k" * 9000], ["a", "a"], ['"a", "b"'], ['"<b>'], ["é<b>".encode()]
    for values in bad:
        response = await client.post("/pay", headers=[("Idempotency-Key", value) for value in values])
        assert told(response) == (400, "refused") and "<b>" not in response.text
    assert told(await client.post("/pay", headers=KEY | {"anew-once-time": "soon"})) == (400, "refused")
    assert not till.charges and not [each for each in caplog.records if each.name == "uvicorn.error"]


@frameworks
async def test_a_body_that_is_too_large_or_cut_claims_nothing(host, framework):
    async def chunks():
        for _ in range(5):
            yield bytes(1024 * 1024)

    till = Till()
    client = await host(till.app(framework))
    for body in bytes(4 * 1024 * 1024 + 1), chunks():
        assert told(await client.post("/pay", headers=KEY, content=body)) == (413, "refused")
    _, writer = await send_raw(client.base_url.port, b"idempotency-key: a\r\ncontent-length: 10", b"half")
    await asyncio.sleep(0.02)
    writer.close()
    await asyncio.sleep(0.02)
    assert (await client.post("/pay", headers=KEY, content=b"whole")).content == b"receipt 1"


async def test_a_form_that_is_built_again_is_the_same_request(host):
    post = partial((await host(Till().app())).post, "/pay", headers=KEY)
    assert [(await post(files={"scan": scan})).status_code for scan in (b"a", b"a", b"b")] == [201, 201, 422]


@frameworks
async def test_a_response_too_large_to_keep_streams_in_bounded_memory_and_its_repeat_is_unknown(
    host, framework
):
    till = Till()
    client, url = await host(till.app(framework)), "/pay?times=10000&chunks=200"
    tracemalloc.start()
    async with client.stream("POST", url, headers=KEY) as response:
        size = sum([len(chunk) async for chunk in response.aiter_raw()])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 18_000_000 and peak < 9_000_000
    assert told(await client.post(url, headers=KEY)) == (500, "unknown") and till.charges == 1


async def test_a_store_that_is_full_or_another_is_a_503(host):
    post = partial((await host(Till(MemoryStore(1024)).app())).post, "/pay")
    assert told(await post(headers=KEY | {"anew-once-store": "other"})) == (503, "stale")
    await post(headers=KEY)
    assert told(await post(headers={"Idempotency-Key": "b"})) == (503, "refused")


async def test_a_key_can_be_optional(host):
    till = Till(require_key=False)
    client = await host(till.app())
    assert [(await client.post("/pay", headers=each)).content[-1:] for each in ({}, {}, KEY, KEY)] == [
        b"1",
        b"2",
        b"3",
        b"3",
    ]


async def test_django_gives_back_the_connections_of_a_request_that_leaves_or_times_out(host):
    till, ended = Till(timeout=0.05), []
    client = await host(till.app("django"))
    signal = peer("django.core.signals").request_finished
    signal.connect(note := lambda **_: ended.append(True))
    for headers in KEY, KEY, {}:
        await client.post("/pay", headers=headers)
    till.gate.clear()
    await client.post("/pay", headers={"Idempotency-Key": "hangs"})
    await eventually(lambda: len(ended) == 4)
    signal.disconnect(note)


@frameworks
async def test_in_a_transaction_only_a_success_commits(host, engines, database, framework):
    async def insert():
        await store.session().execute(
            peer("sqlalchemy").text(f"INSERT INTO t{id(till)} VALUES ({till.charges})")
        )

    async def insert_and_fail():
        await insert()
        raise KeyError

    store = SqlStore(engine := engines.make(database), transactional=True, table=f"o{uuid4().hex}")
    till = Till(store)
    await execute(engine, f"DROP TABLE IF EXISTS t{id(till)}; CREATE TABLE t{id(till)} (n integer)")
    post = partial((await host(till.app(framework))).post, headers=KEY | {"Connection": "close"})
    till.steps += insert_and_fail, insert, insert
    assert told(await post("/pay")) == (500, "refused")
    declined = await post("/pay?status=402")
    assert (declined.content, declined.headers["anew-once"]) == (b"receipt 2", "refused")
    assert (await post("/pay")).content == (await post("/pay")).content == b"receipt 3"
    assert await execute(engine, f"SELECT n FROM t{id(till)}") == [(3,)]


@pytest.mark.parametrize("sdk", ["stripe", "openai"])
@pytest.mark.parametrize("end", ["is slow", "raises"])
async def test_the_stock_sdks_get_one_run(host, sdk, end, monkeypatch):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            attempts.append(scope["path"])
            await till.admit("ann")
            await till.charge(b"")
            await peer("starlette.responses").JSONResponse({"id": "paid"})(scope, receive, send)

    till, attempts, module = Till(), [], peer(sdk)
    till.steps.append(KeyError() if end == "raises" else lambda: eventually(lambda: len(attempts) > 1))
    url = str((await host(OnceMiddleware(app, once=till.once))).base_url)
    if sdk == "stripe":
        monkeypatch.setattr(module, "enable_telemetry", False)
        monkeypatch.setattr(module.HTTPClient, "INITIAL_DELAY", 0.01)
        http = module.HTTPXClient(timeout=0.3)
        client = module.StripeClient(
            "sk_dummy", base_addresses={"api": url}, max_network_retries=3, http_client=http
        )
        call, close = client.v1.charges.create_async({"amount": 5}), http.close_async
    else:
        client = module.AsyncOpenAI(api_key="dummy", base_url=url, timeout=0.3, max_retries=3)
        call, close = client.batches.cancel("b", extra_headers=KEY), client.close
    (result,) = await asyncio.gather(call, return_exceptions=True)
    await close()
    assert (isinstance(result, Exception) and len(attempts) == 1) if end == "raises" else result.id == "paid"
    assert till.charges == 1


async def test_a_request_leaves_its_variables_to_outer_middleware_and_nothing_to_the_next():
    async def app(scope, receive, send):
        user.set(scope["path"])
        visits.append((holder.get(), contextvars.copy_context()))
        await receive()

    async def receive():
        return {"type": "http.request", "body": bytes(100)}

    user, visits = contextvars.ContextVar("user"), []
    middleware = OnceMiddleware(app, once=Once(store=MemoryStore()))
    for headers in [[(b"idempotency-key", b"a")], []] * 2:
        scope = dict(type="http", method="POST", path=f"/{len(visits)}", headers=headers)
        # As on a connection of uvicorn's, each request begins in the context of the one before.
        context = visits[-1][1] if visits else contextvars.copy_context()
        await asyncio.create_task(middleware(scope, receive, None), context=context)
        assert context[user] == scope["path"]
    assert not any(visit.outer for visit, _ in visits) and not visits[0][0]._intake._chunks


async def test_a_route_is_named_without_the_prefix_of_a_proxy(host):
    async def proxied(scope, receive, send):
        await app(scope | ({"root_path": "/api"} if scope["type"] == "http" else {}), receive, send)

    app = (till := Till()).app()
    await (await host(proxied)).post("/api/pay", headers=KEY)
    assert await till.once.state(method="POST /pay", caller="ann", key="a") == "done"


async def test_an_apps_own_page_for_exceptions_does_not_make_them_outcomes(host):
    app = (till := Till()).app()
    app.app.add_exception_handler(Exception, lambda *_: peer("starlette.responses").Response(status_code=503))
    till.steps += NotAppliedError(), KeyError()
    post = partial((await host(app)).post, "/pay", headers=KEY)
    assert [told(await post()) for _ in range(2)] == [(503, "refused"), (500, "unknown")]


async def test_the_log_names_a_route_that_fails_or_that_should_claim(host, caplog):
    till = Till()
    till.steps.append(KeyError("secret"))
    client = await host(till.app("fastapi"))
    await client.post("/pay?secret", headers=KEY | {"Connection": "close"})
    await client.post("/free", headers=KEY)
    await client.post("/free", headers=KEY | {"anew-once-store": "mine"})
    failed, unclaimed = [record.message for record in caplog.records if record.name == "anew"]
    assert failed == "POST /pay ended with KeyError, so its outcome is unknown"
    assert unclaimed.startswith("POST /free: ") and "did not call claim()" in unclaimed


async def test_mistakes_are_refused_by_name():
    once = Once(store=MemoryStore())
    for act, message in [
        (lambda: Once(), "needs a store"),
        (lambda: OnceMiddleware(None, once=MemoryStore()), r"Once\("),
        (lambda: once.claim(caller="ann"), "OnceMiddleware"),
        (lambda: once.claim(caller=""), "caller is empty"),
        (lambda: once.state(method="/pay", caller=None, key="a"), "POST /orders/7"),
        (lambda: once.state(method="POST /orders/{id}", caller=None, key="a"), "pattern"),
        (lambda: once.state(method="POST /pay", caller=object(), key="a"), "caller must be"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            await act()
