"""Blips, outages and slow tails, on the real clock. Draws docs/load.png, and takes about ten minutes."""

import asyncio
import json
import logging
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import tenacity
from matplotlib.figure import Figure

from anew import RetryableError, is_retryable, retrying
from anew.grpc import server_interceptor, wrap_channel
from benchmarks.server import Backend, running
from benchmarks.timing import header

RETRY_POLICY = {
    "maxAttempts": 5,
    "initialBackoff": "0.1s",
    "maxBackoff": "5s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE"],
}
NATIVE = [
    ("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": RETRY_POLICY}]}))
]
IN_PROCESS = ["no retries", "tenacity", "anew decorator", "anew inline"]
OVER_GRPC = ["gRPC, no retries", "gRPC, tenacity", "gRPC, grpcio's retries", "gRPC, anew channel"]


@dataclass
class Scenario:
    name: str
    calls: int
    interval: float
    backend: dict
    hedge_after: float | None = None


SCENARIOS = [
    Scenario("1,000 at once, 200 ms blip", 1000, 0, {"blip": 0.2}),
    Scenario("10,000 at once, 200 ms blip", 10_000, 0, {"blip": 0.2}),
    Scenario("Total outage, 1,000/s for 30 s", 30_000, 0.001, {"failing": 1}),
    Scenario("30% of attempts fail, 1,000/s for 10 s", 10_000, 0.001, {"failing": 0.3}),
    Scenario(
        "Hedging: 5% take 500 ms, 1,000/s for 10 s", 10_000, 0.001, {"slow": 0.05, "takes": 0.002}, 0.02
    ),
    Scenario("Hedging: all take 500 ms, 1,000/s for 30 s", 30_000, 0.001, {"slow": 1}, 0.02),
]
LONE = Scenario("One call a minute, each meets a 300 ms blip", 6, 60, {"blip": 0.3, "period": 60})


def with_tenacity(function):
    return tenacity.retry(
        retry=tenacity.retry_if_exception(is_retryable),
        stop=tenacity.stop_after_attempt(5),
        wait=tenacity.wait_exponential(0.1),
        reraise=True,
    )(function)


def new_function(backend):
    """A function with code of its own, so that each run starts with a fresh default budget."""

    async def work():
        if not await backend.serve():
            raise RetryableError

    work.__code__ = work.__code__.replace()
    return work


async def offer(scenario, call):
    """Make the calls on schedule, whatever becomes of them. Gives each one's start, latency and success."""
    results = []

    async def one(due):
        try:
            await call()
            results.append((due, time.time() - due, True))
        except (RetryableError, grpc.RpcError):
            results.append((due, time.time() - due, False))

    began = time.time()
    async with asyncio.TaskGroup() as group:
        for index in range(scenario.calls):
            due = began + index * scenario.interval
            if scenario.interval and due > time.time():
                await asyncio.sleep(due - time.time())
            group.create_task(one(due))
    return results


async def run(scenario, contender, address):
    if contender in IN_PROCESS:
        backend = Backend(**scenario.backend)
        work = new_function(backend)
        call = {
            "no retries": work,
            "tenacity": with_tenacity(work),
            "anew decorator": retrying(hedge_after=scenario.hedge_after)(work),
            "anew inline": lambda: retrying(hedge_after=scenario.hedge_after).call(work),
        }[contender]
        return await offer(scenario, call), backend.arrivals
    async with grpc.aio.insecure_channel(address, options=NATIVE if "grpcio" in contender else ()) as raw:
        key = await raw.unary_unary("/bench/create")(json.dumps(scenario.backend).encode())
        channel = (
            wrap_channel(raw, retrying(hedge_after=scenario.hedge_after)) if "anew" in contender else raw
        )
        method = channel.unary_unary("/bench/work")

        async def work():
            await method(key)

        results = await offer(scenario, with_tenacity(work) if "tenacity" in contender else work)
        return results, json.loads(await raw.unary_unary("/bench/arrivals")(key))


def report(scenario, outcomes):
    print(f"\n{scenario.name:48}{'succeed':>9}{'load':>9}{'p99':>11}")
    for contender, (results, arrivals) in outcomes.items():
        success = sum(ok for _, _, ok in results) / len(results)
        p99 = sorted(latency for _, latency, _ in results)[len(results) * 99 // 100]
        print(
            f"  {contender:46}{success:9.2%}{len(arrivals) / len(results):8.3f}x{p99 * 1000:8,.0f} ms",
            flush=True,
        )


async def layers():
    """Attempts that reach a dead server, for one request."""
    calls = 0

    async def down(request, context):
        nonlocal calls
        calls += 1
        await context.abort(grpc.StatusCode.UNAVAILABLE, "down")

    async with AsyncExitStack() as stack:

        async def serve(handler):
            server = grpc.aio.server(interceptors=[server_interceptor()])
            handlers = {"work": grpc.unary_unary_rpc_method_handler(handler)}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", handlers)])
            channel = wrap_channel(
                grpc.aio.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
            )
            await server.start()
            stack.push_async_callback(server.stop, None)
            return (await stack.enter_async_context(channel)).unary_unary("/bench/work")

        def forwarding(method):
            async def forward(request, context):
                return await method(request)

            return forward

        last = await serve(down)
        first = await serve(forwarding(await serve(forwarding(last))))
        print("\nCalls that reach a dead server, for one request")
        for name, call in [
            ("two decorators over a channel", retrying(retrying(last))),
            ("a chain of three servers", first),
        ]:
            calls = 0
            with suppress(grpc.RpcError):
                await call(b"")
            print(f"  {name:46}{calls:9}")


def draw(everything):
    panels = [(SCENARIOS[0], 0.05), (SCENARIOS[2], 1), (SCENARIOS[3], 1)]
    figure = Figure(figsize=(12, 6), layout="constrained")
    for (scenario, step), (load, success) in zip(panels, figure.subplots(2, 3, sharex="col").T, strict=True):
        for contender in OVER_GRPC:
            results, arrivals = everything[scenario.name][contender]
            began = min(due for due, _, _ in results)
            sent = Counter(int((at - began) / step) for at in arrivals)
            steps = range(max(sent) + 2)
            style = {
                "label": contender.removeprefix("gRPC, "),
                "linewidth": 2.5 if "anew" in contender else 1.2,
            }
            load.plot([index * step for index in steps], [sent[index] / step for index in steps], **style)
            done = sorted(due + latency - began for due, latency, ok in results if ok)
            shares = [100 * count / len(results) for count in range(len(done) + 1)]
            success.plot([0, *done, steps[-1] * step], [*shares, shares[-1]], drawstyle="steps-post", **style)
        load.set(title=scenario.name, ylabel="attempts a second at the server")
        success.set(xlabel="seconds", ylabel="% of calls that have succeeded", ylim=(-3, 103))
    figure.axes[0].legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "load.png", dpi=80)


async def main():
    header()
    logging.disable()
    everything = {}
    async with running() as address:
        lone = {
            name: asyncio.create_task(run(LONE, name, address)) for name in ("anew decorator", OVER_GRPC[-1])
        }
        await asyncio.sleep(1)
        for scenario in SCENARIOS:
            # tenacity has no hedging, and grpcio ignores a hedgingPolicy.
            names = [
                n
                for n in IN_PROCESS + OVER_GRPC
                if not scenario.hedge_after or "anew" in n or "no retries" in n
            ]
            outcomes = everything[scenario.name] = {
                name: await run(scenario, name, address) for name in names
            }
            report(scenario, outcomes)
        report(LONE, {name: await task for name, task in lone.items()})
    await layers()
    draw(everything)


if __name__ == "__main__":
    asyncio.run(main())
