"""`wrap_client(once=...)`, against real servers."""

import asyncio
import pickle
from contextlib import AsyncExitStack
from uuid import uuid4

import pytest

from anew import RetryableError
from anew.http import NotAppliedError, OutcomeUnknownError, wrap_client
from tests.support.asgi import Till, uvicorn
from tests.support.peers import failure, peer
from tests.support.proxy import Proxy
from tests.support.service import QUICK, eventually

pytestmark = pytest.mark.interop
MINE = {"Idempotency-Key": "mine"}


class Shop:
    """A client behind a proxy, which may be async or blocking. `seen` has the requests that arrived."""

    def __init__(self, stack, library, is_blocking):
        self._stack, self.library, self._is_blocking, self.seen = stack, library, is_blocking, []

    async def serve(self, app):
        async def noting(scope, receive, send):
            if scope["type"] == "http":
                self.seen.append((scope["method"], dict(scope["headers"])))
            await app(scope, receive, send)

        return await self._stack.enter_async_context(uvicorn(noting))

    async def open(self, app, policy=QUICK, **options):
        self.proxy = await self._stack.enter_async_context(Proxy(await self.serve(app)))
        kind = self.library.Client if self._is_blocking else self.library.AsyncClient
        plain = kind(base_url=f"http://127.0.0.1:{self.proxy.port}", verify=False, **options)
        self.client = wrap_client(plain, policy, once="/pay")
        self._stack.callback(plain.close) if self._is_blocking else self._stack.push_async_callback(
            plain.aclose
        )

    def call(self, name, *arguments, **options):
        function = getattr(self.client, name)
        return (
            asyncio.to_thread(function, *arguments, **options)
            if self._is_blocking
            else function(*arguments, **options)
        )

    def post(self, url="/pay", **options):
        return self.call("post", url, **options)

    @property
    def methods(self):
        return [method for method, _ in self.seen]


@pytest.fixture(params=["httpx.AsyncClient", "httpx.Client", "httpx2.AsyncClient"])
async def web(request):
    async with AsyncExitStack() as stack:
        yield Shop(stack, peer(request.param.split(".")[0]), request.param.endswith(".Client"))


async def test_a_lost_response_is_replayed(web):
    await web.open((till := Till()).app())
    for number in 1, 2:
        web.proxy.lose_reply_to(b"POST /pay")
        response = await web.post(content=b"5 EUR")
        assert (response.content, response.headers["idempotent-replayed"]) == (b"receipt %d" % number, "true")
    assert web.methods == ["OPTIONS", *["POST"] * 4] and till.bodies == [b"5 EUR"] * 2
    assert len({headers.get(b"idempotency-key") for _, headers in web.seen[1:]}) == 2


async def test_a_request_that_is_sent_again_is_another_call(web):
    await web.open((till := Till()).app())
    request = web.client.build_request("POST", "/pay")
    assert [(await web.call("send", request)).content for _ in range(2)] == [b"receipt 1", b"receipt 2"]
    assert "idempotency-key" not in request.headers and till.charges == 2


async def test_a_first_contact_is_retried_and_one_that_fails_is_a_plain_error(web):
    await web.open((till := Till()).app())
    web.proxy.loses_replies = True
    assert not isinstance(await failure(web.post()), OutcomeUnknownError)
    web.proxy.loses_replies = False
    assert (
        (await web.post()).status_code == 201
        and web.methods == [*["OPTIONS"] * 6, "POST"]
        and till.charges == 1
    )


async def test_not_applied_is_retried_and_a_recorded_error_is_returned(web):
    await web.open((till := Till()).app())
    till.steps += NotAppliedError(), NotAppliedError()
    assert (await web.post("/pay?status=503")).content == b"receipt 3" and web.methods.count("POST") == 3
    till.steps += [NotAppliedError()] * 5
    assert (await web.post()).headers["anew-once"] == "refused"
    till.revoked.add("ann")
    assert [(await web.post(headers=MINE)).status_code for _ in range(2)] == [401, 401]
    till.revoked.clear()
    assert [(await web.post(headers=MINE, content=body)).status_code for body in (b"a", b"b")] == [201, 422]


@pytest.mark.parametrize("headers", [{}, MINE], ids=["random key", "own key"])
async def test_an_unknown_outcome_is_the_librarys_error_and_no_layer_retries_it(web, headers):
    await web.open((till := Till()).app())
    till.steps.append(KeyError())
    error = await failure(QUICK.replace(on=Exception).call(lambda: web.post(headers=headers)))
    assert isinstance(error, OutcomeUnknownError) and isinstance(error, web.library.RequestError)
    assert error.key == web.seen[-1][1][b"idempotency-key"].decode() and error.response.status_code == 500
    assert web.methods == ["OPTIONS", "POST"]
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.key) == (type(error), error.key)


async def test_after_a_timeout_the_key_of_the_error_fetches_the_outcome(web):
    await web.open((till := Till()).app(), QUICK.replace(timeout=0.3))
    till.gate.clear()
    error = await failure(web.post())
    till.gate.set()
    assert (await web.post(headers={"Idempotency-Key": error.key})).content == b"receipt 1"


async def test_a_new_store_is_adopted_only_by_keys_that_cannot_have_run(web):
    old, new = Till(), Till()
    await web.open(old.app())
    await web.post(headers=MINE)
    old.gate.clear()
    running = asyncio.ensure_future(web.post())
    await eventually(lambda: old.charges == 2)
    web.proxy.targets = [await web.serve(new.app())]
    web.proxy.cut()
    assert isinstance(await failure(running), OutcomeUnknownError)
    old.gate.set()
    assert isinstance(await failure(web.post(headers=MINE)), OutcomeUnknownError)
    assert (await web.post()).content == b"receipt 1"


async def test_a_restart_between_calls_costs_no_attempt(web):
    await web.open(Till().app(), QUICK.replace(attempts=1), headers={"Connection": "close"})
    await web.post()
    web.proxy.targets = [await web.serve(Till().app())]
    assert (await web.post()).content == b"receipt 1"


async def test_a_server_that_does_not_deduplicate_gets_the_request_once(web, caplog):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await peer("starlette.responses").Response(status_code=200)(scope, receive, send)

    await web.open(app)
    assert (await web.post()).status_code == 200 and "does not de-duplicate" in caplog.text
    web.proxy.lose_reply_to(b"POST /pay")
    assert isinstance(await failure(web.post()), OutcomeUnknownError) and web.methods.count("POST") == 2


async def test_a_redirect_keeps_the_key_and_the_promise(web):
    await web.open((till := Till()).app(), follow_redirects=True)
    web.proxy.lose_reply_to(b"POST /pay ")
    assert (await web.post("/pay/")).content == b"receipt 1"
    assert (await web.post("/pay?status=303")).status_code == 404 and till.charges == 2
    assert b"anew-once-store" not in web.seen[-1][1]


@pytest.mark.parametrize(
    ("make_key", "runs"), [(dict, 1), (lambda: MINE, 5), (lambda: {"Idempotency-Key": uuid4().hex}, 1)]
)
async def test_a_function_is_run_again_only_with_the_same_key(web, make_key, runs):
    await web.open((till := Till()).app())
    receipts = []

    async def checkout():
        receipts.append((await web.post(headers=make_key())).content)
        raise RetryableError

    await failure(QUICK.call(checkout))
    assert receipts == [b"receipt 1"] * runs and till.charges == 1


async def test_a_hook_that_raises_for_a_status_changes_nothing(web):
    async def check(response):
        response.raise_for_status()

    hook = web.library.Response.raise_for_status if web._is_blocking else check
    await web.open((till := Till()).app(), event_hooks={"response": [hook]})
    till.steps += NotAppliedError(), None, KeyError()
    assert (await web.post()).content == b"receipt 2"
    assert isinstance(await failure(web.post()), OutcomeUnknownError)
    assert (
        await failure(web.post("/pay?status=402", headers={"Connection": "close"}))
    ).response.status_code == 402


@pytest.mark.parametrize("status", [302, 307, 308])
async def test_a_redirect_from_before_the_handler_does_not_hide_an_attempt_in_doubt(web, status):
    async def front(scope, receive, send):
        if till.charges and scope.get("path") == "/pay":
            return await peer("starlette.responses").RedirectResponse("/free", status)(scope, receive, send)
        await app(scope, receive, send)

    app = (till := Till()).app()
    await web.open(front, follow_redirects=True)
    web.proxy.lose_reply_to(b"POST /pay")
    assert isinstance(await failure(web.post()), OutcomeUnknownError) and till.charges == 1


async def test_an_own_key_can_be_brought_again_through_a_redirect(web):
    await web.open(Till().app(), follow_redirects=True)
    for _ in range(2):
        response = await QUICK.call(lambda: web.post("/pay/", headers=MINE, content=b"5 EUR"))
        assert response.content == b"receipt 1"


async def test_a_request_that_could_not_be_sent_has_its_own_error(web):
    await web.open(Till().app())
    await web.post()
    assert isinstance(await failure(web.post(headers={"note": "a\nb"})), web.library.LocalProtocolError)
    await web.call("close" if web._is_blocking else "aclose")
    assert type(await failure(web.post())) is RuntimeError


async def test_an_sdks_own_retries_bring_the_key_of_its_first_request():
    openai, till = peer("openai"), Till()
    till.steps.append(KeyError())
    async with uvicorn(till.app()) as port:
        http = wrap_client(
            openai.DefaultAsyncHttpxClient(headers={"Connection": "close"}), QUICK, once="/pay"
        )
        async with openai.AsyncOpenAI(
            api_key="dummy", base_url=f"http://127.0.0.1:{port}", http_client=http, max_retries=1
        ) as sdk:
            assert isinstance((await failure(sdk.post("/pay", cast_to=str))).__cause__, OutcomeUnknownError)
            assert await sdk.post("/pay", cast_to=str) == "receipt 2"
