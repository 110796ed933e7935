"""The ways to run one attempt function under a policy."""

import contextlib

import pytest


async def as_call(policy, body):
    return await policy.call(body)


async def as_block(policy, body):
    async for attempt in policy:
        async with attempt:
            return await body()


async def as_stream(policy, body):
    async def items(last):
        yield await body()

    return [item async for item in policy.stream(items)][0]


async def as_generator(policy, body):
    @policy
    async def items():
        yield await body()

    return [item async for item in items()][0]


async def as_manager(policy, body):
    @policy
    @contextlib.asynccontextmanager
    async def entered():
        yield await body()

    async with entered() as value:
        return value


async def as_hedged(policy, body):
    """With a hedge that never comes due."""
    return await policy.replace(hedge_after=1e6).call(body)


FORMS = pytest.mark.parametrize("form", [as_call, as_block, as_stream])
EVERY_FORM = [as_call, as_block, as_stream, as_generator, as_manager, as_hedged]
every_form = pytest.mark.parametrize("form", EVERY_FORM)
