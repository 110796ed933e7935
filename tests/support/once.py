"""What the tests of once-only calls share."""

import grpc
import pytest

from anew.grpc import RedisStore

METHODS = ["/test.Notes/Get", "/test.Notes/Put"]


def redis_store(url, prefix="anew:", **options):
    return RedisStore(pytest.importorskip("redis.asyncio").from_url(url), prefix=prefix, **options)


def key(text, **more):
    return [("idempotency-key", text), *((name.replace("_", "-"), value) for name, value in more.items())]


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value


async def refused(call):
    """The code, the verdict and the pushback of a call that fails."""
    error = await failure(call)
    trailers = error.trailing_metadata()
    return error.code().name, trailers.get("anew-once"), trailers.get("grpc-retry-pushback-ms")


UNKNOWN = "UNKNOWN", "unknown", "-1"

TRY_LATER = "UNAVAILABLE", "refused", None

STALE = "UNAVAILABLE", "stale", None

INVALID = "INVALID_ARGUMENT", "refused", "-1"
