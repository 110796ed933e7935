"""The manual's recipes, as they are printed, against real peers."""

import asyncio
import json

import pytest

from anew.testing import instant
from tests.support.clients import origin as origin
from tests.support.flaky import Flaky
from tests.support.manual import definitions
from tests.support.once import Engines, execute
from tests.support.origin import Step, file
from tests.support.peers import no_settings_from_outside as no_settings_from_outside
from tests.support.peers import peer
from tests.support.postgres import postgres as postgres
from tests.support.virtual import on_asyncio
from tests.support.web import web as web

pytestmark = pytest.mark.interop


@pytest.fixture
def recipes():
    return definitions("recipes.md")


async def test_the_http_recipes_ride_through_resets(recipes, web):
    with instant(), peer("requests").Session() as blocking:
        async with peer("aiohttp").ClientSession() as session:
            assert await recipes["get"](session, web.play((503, {"Retry-After": "1"}), 502)) == b"{}"
        recipes["pay"](blocking, web.play("reset", 502), {"amount": 5}, "order-7")
        assert web.methods == ["POST"] * 3


async def test_the_download_and_the_batch_are_whole(recipes, origin, tmp_path):
    with instant():
        await recipes["download"](origin.play(then=file(b"0123456789", cut=4)), tmp_path / "file")
        responses = await recipes["fetch_all"]([origin.play(*[429] * 9)] * 3)
    assert (tmp_path / "file").read_bytes() == b"0123456789" and all(each.is_success for each in responses)


async def test_the_llm_recipe_retries_until_the_first_word_and_no_further(recipes, origin):
    def stream(*items):
        events = "".join(f"data: {json.dumps(item)}\n\n" for item in items)
        return Step(200, {"content-type": "text/event-stream"}, events.encode())

    openai, word = peer("openai"), {"choices": [{"delta": {"content": "42"}}]}
    overload = {"error": {"code": "server_is_overloaded"}}
    async with recipes["llm_client"](base_url=origin.url, api_key="dummy") as client:
        with instant():
            origin.play(Step(429, {"retry-after-ms": "20000"}), stream(overload), stream(word, word))
            assert [text async for text in recipes["ask"](client, "model", "why?")] == ["42", "42"]
            origin.play(stream(word, overload))
            with pytest.raises(openai.APIError):
                _ = [text async for text in recipes["ask"](client, "model", "why?")]
    assert len(origin.requests) == 1


@on_asyncio
async def test_the_waits_depend_on_the_error(recipes):
    flaky = Flaky(4, [ConnectionError(), ConnectionError(), TimeoutError(), ConnectionError()].pop)
    await recipes["patient"].replace(jitter=None).call(flaky)
    assert flaky.waits == [0.1, 30, 0.2, 0.4]


async def test_the_session_recipe_rides_out_a_restart_and_never_overdraws(recipes, postgres):
    async with Engines() as engines:
        engine = engines.make(postgres.url.replace(":", "+asyncpg:", 1))
        await execute(engine, "CREATE TABLE accounts AS SELECT 1 AS id, 60 AS balance")
        postgres.restart()  # The event loop is blocked meanwhile, so the pool is stale.
        sessions = peer("sqlalchemy.ext.asyncio").async_sessionmaker(engine)
        calls = [recipes["withdraw"](sessions, 1, 10) for _ in range(8)]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert await execute(engine, "SELECT balance FROM accounts") == [(0,)]
    assert [type(result) for result in results if result] == [ValueError] * 2
