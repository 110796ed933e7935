"""The default budget beside plain retries. Draws docs/load.png, and fails if a workload misses its goal."""

import argparse
import asyncio
import json
import logging
import sys
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import grpc
from matplotlib.figure import Figure

from anew import retrying
from anew.grpc import server_interceptor, wrap_channel
from benchmarks.server import CODES, SCALE, running
from benchmarks.timing import header
from benchmarks.traffic import offer, result, simulate
from benchmarks.workloads import TABLES, by_name

RETRY_POLICY = {
    "maxAttempts": 5,
    "initialBackoff": "0.1s",
    "maxBackoff": "5s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": [code.name for code in CODES.values()],
}
NATIVE = [
    ("grpc.service_config", json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": RETRY_POLICY}]}))
]
OVER_GRPC = [
    "500 a second, each fails four times",
    "An outage of 3 s at 1,000 a second",
    "1,000 at once swamp a server of 200 a second; callers wait 1 s",
    "2,000 at once against a limit of 100 a second",
    "5% of attempts take 500 ms",
]
DRAWN = {
    "An outage of 3 s at 1,000 a second": "An outage of 3 s",
    "A 2 s stall; 1,000 of 1,500 a second; callers wait 0.25 s: after 20 s": "A server stalls for 2 s",
    "2,000 at once against a limit of 100 a second": "2,000 calls against 100 a second",
}


def heading(title, *contenders):
    print(f"\n{title:72}" + "".join(f"{name:>26}" for name in contenders))


def report(workload, plain, ours, *others):
    """Print each one's successes, attempts for each call and p99 latency, and judge ours."""
    met = workload.goal.is_met(ours, plain)
    cells = "".join(f"{outcome!s:>26}" for outcome in (plain, ours, *others))
    print(f"  {workload.name:70}{cells}{'' if met else '  MISSED'}", flush=True)
    return met


def simulated(drawn):
    """Every workload, through the decorator on a virtual clock."""
    for title, table in TABLES.items():
        heading(title, "budget=None", "default")
        for workload in table(1):
            plain, ours = simulate(workload, budget=None), simulate(workload)
            if workload.name in DRAWN:
                drawn[DRAWN[workload.name]] = {"budget=None": plain, "default": ours}
            yield workload.name, report(workload, plain, ours)


async def over_grpc(workload, address, native=False, **options):
    async with grpc.aio.insecure_channel(address, options=NATIVE if native else ()) as raw:
        await raw.unary_unary("/bench/create")(workload.name.encode())
        policy = retrying(on=CODES.values(), **workload.options, **options)
        work = (raw if native else wrap_channel(raw, policy)).unary_unary("/bench/work")
        jobs = await offer(workload, [lambda job: work(b"%d" % job)], grpc.RpcError)
        return result(workload, jobs, json.loads(await raw.unary_unary("/bench/arrivals")(b"")))


async def real():
    """A sample of the workloads, through a channel to a server in another process, on the real clock."""
    heading(f"Through a channel, at {SCALE:.0%} of the size", "budget=None", "default", "grpcio's retries")
    verdicts = []
    async with running() as address:
        for workload in map(by_name(SCALE).get, OVER_GRPC):
            plain, ours = await over_grpc(workload, address, budget=None), await over_grpc(workload, address)
            # grpcio has no timeout for an attempt, and ignores a hedgingPolicy.
            native = "" if workload.options else await over_grpc(workload, address, native=True)
            verdicts.append((f"{workload.name}, through a channel", report(workload, plain, ours, native)))
    return verdicts + [verdict async for verdict in layers()]


async def layers():
    """Count the attempts that reach a dead server, for one request."""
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
        for name, call, expected in [
            ("two decorators over a channel", retrying(retrying(last)), 29),
            ("a chain of three servers", first, 5),
        ]:
            calls = 0
            with suppress(grpc.RpcError):
                await call(b"")
            print(f"  {name:46}{calls:9}")
            yield name, calls == expected


def draw(drawn):
    figure = Figure(figsize=(12, 6), layout="constrained")
    for (title, results), (load, success) in zip(
        drawn.items(), figure.subplots(2, 3, sharex="col").T, strict=True
    ):
        for label, outcome in results.items():
            sent = Counter(int(at) for at in outcome.arrivals)
            done = Counter(int(job.ended) for job in outcome.every_job if job.answered)
            seconds = range(min(20, int(results["default"].arrivals[-1]) + 1) + 1)
            for axes, counts in (load, sent), (success, done):
                axes.stairs(
                    [counts[second] for second in seconds[:-1]],
                    seconds,
                    baseline=None,
                    label=label,
                    linewidth=2,
                )
        load.set(title=title, ylabel="attempts a second at the server", ylim=(0, None))
        success.set(xlabel="seconds", ylabel="calls that succeed, a second")
    figure.axes[0].legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "load.png", dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["virtual", "real"], help="the clock whose workloads to run")
    only = parser.parse_args().only
    header()
    logging.disable()
    verdicts, drawn = [], {}
    if only != "real":
        verdicts += simulated(drawn)
        draw(drawn)
    if only != "virtual":
        verdicts += asyncio.run(real())
    if missed := [name for name, met in verdicts if not met]:
        sys.exit("\n  ".join(["Missed:", *missed]))


if __name__ == "__main__":
    main()
