"""What a wrapped client and the layers around it tell each other."""

import asyncio
import json

import httpx
import pytest

from anew import RetryableError, is_transient, retrying
from anew.grpc import server_interceptor
from anew.http import wrap_client
from anew.testing import instant
from tests.support.clients import NO_TLS, QUICK
from tests.support.flaky import note
from tests.support.origin import Step
from tests.support.peers import failure, peer
from tests.support.service import Note
from tests.support.virtual import on_asyncio

OUTER = QUICK.replace(on=(is_transient, RetryableError))


@pytest.fixture
async def client():
    async with wrap_client(httpx.AsyncClient(verify=NO_TLS), QUICK, idempotent="/search") as client:
        yield client


def post_blocking(url):
    with wrap_client(httpx.Client(verify=NO_TLS), QUICK) as client:
        client.post(url)


WAYS = {
    "directly": lambda client, url: client.post(url),
    "with a key": lambda client, url: client.post(url, headers={"Idempotency-Key": "made inside"}),
    "in a task": lambda client, url: asyncio.create_task(client.post(url)),
    "in a thread": lambda client, url: asyncio.to_thread(post_blocking, url),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{}, {"hedge_after": 0.3}])
async def test_no_layer_runs_again_after_a_post(client, origin, way, options):
    async def checkout():
        await WAYS[way](client, origin.url)
        raise RetryableError

    error = await failure(OUTER.call(OUTER.replace(**options).call, checkout))
    assert origin.methods == ["POST"] and "never sent twice" in note(error)


@pytest.mark.parametrize(("path", "step"), [("/search", 200), ("/pay", 401), ("/pay", 429)])
async def test_a_post_that_is_safe_or_was_turned_away_bars_nothing(client, origin, path, step):
    runs = []

    async def work():
        runs.append(await client.post(origin.url + path))
        raise RetryableError

    origin.play(then=step)
    await failure(OUTER.call(work))
    assert len(runs) == 5


async def test_a_post_that_a_timeout_cuts_is_not_sent_by_the_next_attempt(client, origin):
    await client.get(origin.url)
    outer = retrying(on=TimeoutError, attempt_timeout=0.2, wait=0)
    await failure(outer.call(lambda url=origin.play("stall"): asyncio.gather(client.post(url))))
    assert origin.methods == ["POST"]


@pytest.mark.parametrize("step", [503, "reset"])
async def test_layers_add_also_where_the_caller_raises_from_the_response(origin, step):
    @OUTER
    async def fetch():
        async with wrap_client(httpx.AsyncClient(verify=NO_TLS), QUICK) as client:
            (await client.get(origin.url)).raise_for_status()

    origin.play(then=step)
    with instant():
        await failure(fetch())
    assert len(origin.requests) == 5 + 4 * 2


async def test_an_enclosing_blocks_policy_and_deadline_apply(client, origin):
    async with retrying(attempts=2, wait=0):
        await client.get(origin.play(then=503))
    assert len(origin.requests) == 2
    async with retrying(timeout=5):
        response = await client.get(origin.play(Step(503, {"retry-after": "9"})))
    assert response.status_code == 503


@pytest.mark.parametrize(("method", "step"), [("POST", 200), ("GET", 503)])
async def test_a_grpc_handler_tells_its_caller_not_to_retry(client, origin, serve, method, step):
    async def handler(request, context):
        (await client.request(method, origin.play(then=step))).raise_for_status()
        raise RetryableError

    server = await serve(server_interceptor(), Get=handler)
    error = await failure(server.stub("wrapper", QUICK).Get(Note()))
    assert server.calls == 1 and error.code().name == "UNAVAILABLE"


@on_asyncio
async def test_each_origin_and_credential_has_a_budget():
    seen = []

    def answer(request):
        seen.append(who := (request.url.host, request.headers["authorization"]))
        return httpx.Response(503 if who == ("a.test", "dead") or seen.count(who) < 5 else 200)

    async with wrap_client(httpx.AsyncClient(transport=httpx.MockTransport(answer))) as client:

        def get(host="a.test", key="dead"):
            return client.get(f"http://{host}/", headers={"Authorization": key})

        await asyncio.gather(*(get() for _ in range(20)))
        *_, key, host = await asyncio.gather(*(get() for _ in range(20)), get(key="live"), get("b.test"))
    assert key.is_success and host.is_success and seen.count(("a.test", "dead")) < 100 + 30


ANSWERS = {
    "openai": {"choices": [{"message": {"content": "42"}}]},
    "anthropic": {"content": [{"type": "text", "text": "42"}]},
}


@pytest.mark.interop
@pytest.mark.parametrize("name", ANSWERS)
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("max_retries", [0, 2])
async def test_the_sdks_work_on_it_and_do_not_multiply_its_retries(origin, name, is_async, max_retries):
    sdk, prefix = peer(name), "Async" * is_async
    http = wrap_client(getattr(sdk, f"Default{prefix}HttpxClient")(verify=NO_TLS, trust_env=False), QUICK)
    make = getattr(sdk, prefix + ("OpenAI" if name == "openai" else "Anthropic"))
    api = make(base_url=origin.url, api_key="dummy", http_client=http, max_retries=max_retries)

    async def ask():
        create = (api.chat.completions if name == "openai" else api.messages).create
        answer = create(model="m", max_tokens=1, messages=[])
        return await answer if is_async else answer

    origin.play(429, 529, Step(200, {"content-type": "application/json"}, json.dumps(ANSWERS[name]).encode()))
    assert "42" in repr(await ask()) and len(origin.requests) == 3
    for step, requests in (429, 5), (502, 1):
        origin.play(then=step)
        assert (await failure(ask())).status_code == step and len(origin.requests) == requests
    origin.play(then=429)
    with instant():
        await failure(OUTER.call(ask))
    assert len(origin.requests) == 5 + 4 * 2
    await api.close() if is_async else api.close()
