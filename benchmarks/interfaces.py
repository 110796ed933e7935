"""Every other interface without gRPC, beside its nearest peer or a hand-written loop."""

import asyncio
import logging
from contextlib import asynccontextmanager
from functools import partial

import grpc
import stamina
import tenacity
from google.api_core.retry import AsyncRetry, AsyncStreamingRetry
from google.rpc import status_pb2
from grpc_status import rpc_status

import anew
from anew import Status, retrying
from anew.errors.retryable import DETAILS_KEY
from anew.errors.trailer import write_status
from benchmarks.overhead import asking, compare, succeed
from benchmarks.retries import flaky
from benchmarks.timing import added, header, interleave, table


def rpc_error(code, *trailers):
    return grpc.aio.AioRpcError(grpc.StatusCode[code], None, grpc.aio.Metadata(*trailers), "down")


async def calls_and_blocks():
    policy, api_core, looping = retrying(), AsyncRetry(), tenacity.AsyncRetrying()
    await compare(
        "Calling a function through a policy",
        {
            "policy.call(f)": partial(policy.call, succeed),
            "google-api-core retry(f)()": lambda value: api_core(succeed)(value),
            "tenacity AsyncRetrying(f)": partial(looping, succeed),
            "inline: retrying(attempts=3).call(f)": lambda value: retrying(attempts=3).call(succeed, value),
            "inline: retrying(attempts=3)(f)()": lambda value: retrying(attempts=3)(succeed)(value),
            "inline: google-api-core AsyncRetry()(f)()": lambda value: AsyncRetry()(succeed)(value),
        },
    )

    async def ours(value):
        async for attempt in policy:
            async with attempt:
                await succeed(value)

    async def theirs(attempts, value):
        async for attempt in attempts():
            with attempt:
                await succeed(value)

    async def within(scope, value):
        async with scope():
            await succeed(value)

    timed = retrying(timeout=30)
    await compare(
        "Blocks",
        {
            "async for attempt in policy": ours,
            "tenacity": partial(theirs, lambda: looping),
            "stamina": partial(theirs, partial(stamina.retry_context, on=KeyError)),
            "async with policy (timeout=30)": partial(within, lambda: timed),
            "asyncio.timeout(30)": partial(within, partial(asyncio.timeout, 30)),
        },
        200,
    )


async def hedging_and_hooks():
    async def by_hand(value):
        done, _ = await asyncio.wait([asyncio.create_task(succeed(value))], timeout=1)
        return done.pop().result()

    await compare(
        "A hedged call that needs no hedge",
        {"anew": retrying(hedge_after=1)(succeed), "task and asyncio.wait": by_hand},
        100,
    )
    await compare(
        "One retry with a hook",
        {
            "anew (retry and recovered events)": retrying(wait=0, hooks=id)(flaky()),
            "google-api-core (on_error)": AsyncRetry(bool, initial=0, maximum=0, on_error=id)(flaky()),
            "tenacity (before_sleep)": tenacity.retry(before_sleep=id)(flaky()),
        },
        100,
    )


async def streams(count=2000):
    async def items(last=None):
        for item in range(count):
            yield item

    async def relay():
        async for item in items():
            yield item

    async def drain(make):
        stream = make()
        async for _ in stream if hasattr(stream, "__aiter__") else await stream:
            pass

    makers = {
        "bare": items,
        "decorated generator": retrying(items),
        "policy.stream": partial(retrying().stream, items),
        "policy.stream, timeout=30": partial(retrying(timeout=30).stream, items),
        "hand-written relay": relay,
        "google-api-core AsyncStreamingRetry": AsyncStreamingRetry()(items),
        "stamina": stamina.retry(on=KeyError)(items),
    }
    samples = await interleave({name: partial(drain, make) for name, make in makers.items()}, 20)
    table("A stream, for each item", added(samples, "bare", count))


async def statuses(count=200):
    for size in (10, 2000):
        status = Status("UNAVAILABLE", "down", {"type.googleapis.com/x": bytes(size)})
        marked = anew.make_coordination_error(status, "worker", 7)
        plain_error, marked_error = (
            rpc_error("UNAVAILABLE", (DETAILS_KEY, write_status(s)[1])) for s in (status, marked)
        )
        payload = anew.coordination_payload(marked)

        def by_hand(status):
            details = [{"type_url": url, "value": value} for url, value in status.payloads.items()]
            return rpc_status.to_status(status_pb2.Status(code=14, message=status.message, details=details))

        work = {
            "loop": (id, None),
            "status_of": (anew.status_of, plain_error),
            "grpcio-status from_call": (rpc_status.from_call, plain_error),
            "is_retryable, unmarked": (anew.is_retryable, plain_error),
            "is_retryable, marked": (anew.is_retryable, marked_error),
            "writing the trailer, cut to fit": (write_status, status),
            "grpcio-status to_status": (by_hand, status),
            "CoordinationPayload.to_bytes": (type(payload).to_bytes, payload),
            "CoordinationPayload.from_bytes": (payload.from_bytes, payload.to_bytes()),
        }
        samples = await interleave({name: asking(*job, count) for name, job in work.items()}, 30)
        table(f"Errors with a payload of {size:,} B", added(samples, "loop", count))


async def arguments():
    """A failure costs more with large arguments, since they are searched for spent input."""
    row = {"id": 1, "tags": ["a", "b"], "owner": {"name": "x"}}
    retried, policy = retrying(wait=0)(flaky()), retrying(wait=0)

    async def block(value, call=flaky()):
        async for attempt in policy:
            async with attempt:
                await call(value)

    await compare(
        "One retry",
        {
            "a number as the argument": retried,
            "a small JSON argument": lambda _: retried(row),
            "JSON with 100,000 rows": lambda _, rows=[row] * 100_000: retried(rows),
            "policy.call(lambda)": lambda value, call=flaky(): policy.call(lambda: call(value)),
            "async for attempt": block,
        },
        50,
    )


async def derived():
    @asynccontextmanager
    async def manager():
        yield

    async def entering(make, value):
        async with make():
            pass

    policy = retrying()
    await compare(
        "Context managers and derived policies",
        {
            "a plain @asynccontextmanager": partial(entering, manager),
            "the same under @retrying": partial(entering, policy(manager)),
            "policy.replace(attempts=1).call(f)": lambda value: policy.replace(attempts=1).call(
                succeed, value
            ),
            "tenacity retry_with": lambda value, f=tenacity.retry(succeed): f.retry_with(reraise=True)(value),
        },
        200,
    )


async def main():
    header()
    logging.disable()
    for measure in (calls_and_blocks, hedging_and_hooks, streams, statuses, arguments, derived):
        await measure()


if __name__ == "__main__":
    asyncio.run(main())
