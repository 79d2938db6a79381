"""Interleaved timing, so that a machine's changing speed hits every contender alike."""

import random
import statistics
import timeit
from collections.abc import Callable, Mapping

BATCH_SECONDS = 0.002


def interleave(calls: Mapping[str, Callable[[], object]], seconds: float = 0.3, rounds: int = 5) -> dict[str, float]:
    """The median seconds per call, over at least `rounds` rounds that together take about `seconds`."""
    timers = {name: timeit.Timer(call) for name, call in calls.items()}
    costs = {name: min(timer.repeat(2, 1)) for name, timer in timers.items()}
    counts = {name: max(1, int(BATCH_SECONDS / max(cost, 1e-7))) for name, cost in costs.items()}
    round_seconds = sum(costs[name] * (counts[name] + 1) for name in calls)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)  # or one contender would always follow the slowest, and start the coldest
    for _ in range(max(rounds, int(seconds / round_seconds))):
        for name, timer in order.sample(list(timers.items()), len(timers)):
            if costs[name] < 10 * BATCH_SECONDS:
                calls[name]()  # the one before left the caches full of its own data
            samples[name].append(timer.timeit(counts[name]) / counts[name])
    return {name: statistics.median(values) for name, values in samples.items()}


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} µs"
