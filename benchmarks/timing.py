"""Timing contenders side by side."""

import gc
import platform
import random
import statistics
import time

import grpc


def header():
    print(f"Python {platform.python_version()}, grpcio {grpc.__version__}, {platform.machine()}")


async def interleave(batches, rounds, clock=time.perf_counter):
    """Seconds that each batch took in each round. A round runs every batch once, in shuffled order."""
    order, samples, rng = list(batches), {name: [] for name in batches}, random.Random(0)
    for name in order:
        await batches[name]()
    gc.collect()
    for _ in range(rounds):
        rng.shuffle(order)
        for name in order:
            began = clock()
            await batches[name]()
            samples[name].append(clock() - began)
    return samples


def added(samples, base, count):
    """The median of what each batch took beyond `base` in the same round, for one of `count` calls."""
    return {
        name: statistics.median(ours - theirs for ours, theirs in zip(times, samples[base], strict=True))
        / count
        for name, times in samples.items()
        if name != base
    }


def repeat(call, count):
    async def batch():
        for _ in range(count):
            await call(1)

    return batch


def table(title, values, unit="ns", scale=1e9):
    print(f"\n{title}")
    for name, value in values.items():
        print(f"  {name:46}{value * scale:12,.{0 if unit in ('ns', 'B') else 2}f} {unit}")


def verdict(label, ratio, target, at_least=False):
    met = ratio >= target if at_least else ratio <= target
    bound = "at least" if at_least else "at most"
    print(f"  => {label}: {ratio:.2f} (target {bound} {target}: {'met' if met else 'MISSED'})")
