"""The manual's recipes, as they are printed, against real peers."""

import ast
import asyncio
import json

import httpx
import pytest

from anew.testing import instant
from tests.support.manual import ROOT, code_blocks
from tests.support.peers import no_settings_from_outside as no_settings_from_outside
from tests.support.peers import peer
from tests.support.postgres import postgres as postgres
from tests.support.web import web as web

pytestmark = pytest.mark.interop


@pytest.fixture
def recipes():
    """The page's definitions, without the examples that call them."""
    page = ast.parse("\n".join(code_blocks(ROOT / "docs" / "recipes.md")))
    page.body = [node for node in page.body if not isinstance(node, ast.AsyncWith | ast.Assert)]
    names = {"__name__": "recipes"}
    exec(compile(page, "recipes.md", "exec"), names)
    return names


async def test_the_http_recipes_ride_through_resets(recipes, web):
    done = 200, {}, b'{"done": true}'
    async with httpx.AsyncClient(trust_env=False) as client:
        with instant():
            await recipes["get"](client, web.play("reset", (503, {"Retry-After": "1"})))
            assert web.methods == ["GET"] * 3
            await recipes["pay"](client, web.play("reset", 502), {"amount": 5}, "order-7")
            assert web.methods == ["POST"] * 3
            assert await recipes["finished"](client, web.play((200, {}, b'{"done": false}'), "reset", done))
            assert web.methods == ["GET"] * 3


async def test_the_llm_recipe_does_not_multiply_retries(recipes, web):
    openai = peer("openai")
    answer = json.dumps({"choices": [{"message": {"content": "42"}}]}).encode()
    transport = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=web.url, api_key="dummy", http_client=transport) as client:
        with instant():
            web.play((429, {"retry-after-ms": "20000"}), (503, {"Retry-After": "1"}), (200, {}, answer))
            assert await recipes["ask"](client, "model", "why?") == "42"
            web.play(*[429] * 20)
            with pytest.raises(openai.RateLimitError):
                await recipes["ask"](client, "model", "why?")
    assert len(web.methods) == 5


async def test_the_transaction_recipe_loses_no_update_and_never_overdraws(recipes, postgres):
    async with peer("asyncpg").create_pool(postgres.url, min_size=8, max_size=8) as pool:
        await pool.execute("CREATE TABLE accounts AS SELECT 1 AS id, 60 AS balance")
        calls = [recipes["withdraw"](pool, 1, 10) for _ in range(8)]
        results = await asyncio.gather(*calls, return_exceptions=True)
        assert await pool.fetchval("SELECT balance FROM accounts") == 0
    assert [type(result) for result in results if result] == [ValueError] * 2
