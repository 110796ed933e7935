"""Checked by mypy and pyright, not run. A needless ignore is an error, so each marks a real one."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from typing import Literal, assert_type

import backoff
import grpc

import anew
from anew import Event, Policy, retrying
from anew.grpc import CHANNEL_OPTIONS, client_interceptors, server_interceptor, wrap_channel
from anew.testing import Fault, inject_faults


@retrying
async def bare(key: str) -> bytes:
    return key.encode()


@retrying(on=(OSError, "unavailable", 9, anew.has_retry_hint), timeout=timedelta(seconds=1))
async def configured(key: str, *, fresh: bool = False) -> int:
    return len(key)


@retrying(wait=partial(backoff.constant, interval=1), jitter=backoff.full_jitter)
async def numbers(after: int | None) -> AsyncIterator[int]:
    yield after or 0


class Client:
    @retrying(wait=backoff.fibo, on=lambda error: error.status == 503)
    async def get(self, key: str) -> str:
        return key


@retrying(on=anew.caused_by(anew.is_transient, OSError), idempotent=True)
@asynccontextmanager
async def connection(name: str) -> AsyncGenerator[int]:
    yield len(name)


@retrying(until=lambda size: size > 0, attempts=None).blocking
def size_of(path: str) -> int:
    return len(path)


async def hook(event: Event) -> None:
    assert_type(event.wait, float)
    assert_type(event.reason, anew.Reason | None)
    print(event.args[0], event.kwargs["key"])


async def examples() -> None:
    policy = retrying(hooks=[hook, print], budget=anew.Budget(), breaker=anew.Breaker())
    assert_type(policy, Policy)
    assert_type(await bare("k"), bytes)
    assert_type(await configured("k", fresh=True), int)
    assert_type(await Client().get("k"), str)
    assert_type(await policy.call(configured, "k", fresh=True), int)
    assert_type(numbers(1), AsyncGenerator[int, None])
    assert_type(policy.stream(numbers), AsyncGenerator[int, None])
    async for attempt in policy:
        async with attempt:
            assert_type(attempt.number, int)
    async with policy as retry:
        assert_type(await retry.call(bare, "k"), bytes)
        assert_type(anew.time_left(), float | None)

    async with connection("db") as number:
        assert_type(number, int)
    assert_type(size_of("a"), int)
    assert_type(policy.replace(attempts=1), Policy)
    assert_type(anew.add_hook(hook)(), None)
    assert_type(anew.Breaker().state, Literal["closed", "open", "half_open"])
    print(anew.NotReadyError(1).result, anew.RetryableError("busy", retry_after=timedelta(seconds=1)))

    size_of(1)  # type: ignore[arg-type]
    policy.replace(tries=1)  # type: ignore[call-arg]
    await bare(1)  # type: ignore[arg-type]
    await configured("k", stale=True)  # type: ignore[call-arg]
    await policy.call(bare, 1)  # type: ignore[arg-type]
    retrying(attempts="3")  # type: ignore[call-overload]

    status = anew.make_coordination_error(anew.Status("unavailable"), "worker", 7)
    assert_type(anew.coordination_payload(status), anew.CoordinationPayload | None)
    raw = grpc.aio.insecure_channel(
        "target", options=CHANNEL_OPTIONS, interceptors=client_interceptors(policy)
    )
    assert_type(wrap_channel(raw, policy, methods={"/a.B/C": None}), grpc.aio.Channel)
    grpc.aio.server(
        interceptors=[inject_faults({"/a.B/C": [14, Fault(delay=1), None]}), server_interceptor()]
    )
