"""The batch queue's own cost per item, measured inside a real replica."""

import asyncio
import statistics
import time
from collections.abc import Iterator

from ray import serve

from benchmarks.report import Row
from testkit import apps
from testkit.cluster import Cluster


async def _echo(items):
    return items


@serve.deployment(max_ongoing_requests=1000, **apps.QUICK_EXIT)
class Timer:
    async def __call__(self, size):
        """The two take turns of a few milliseconds, so that drift in the machine hits both."""
        stock, ours = (serve.batch(max_batch_size=size)(_echo) for _ in range(2))
        holder = stock.set_max_batch_size.__self__
        holder.__class__ = type(
            "Unhooked", (type(holder),), {"queue": type(holder).queue.__wrapped__}
        )
        rounds, costs = max(1, 100 // size), {stock: [], ours: []}
        for _ in range(400):
            for function, times in costs.items():
                start = time.perf_counter()
                for _ in range(rounds):
                    await asyncio.gather(*map(function, range(size)))
                times.append((time.perf_counter() - start) / rounds / size * 1e6)
        baseline = statistics.median(costs[stock])
        ratio = statistics.median(b / a for a, b in zip(costs[stock], costs[ours], strict=True))
        return baseline, baseline * ratio


def queue_cost(cluster: Cluster) -> Iterator[Row]:
    with cluster.serving(Timer.bind, plugin=True) as handle:
        for size in (1, 32, 256):
            costs = handle.remote(size).result()
            yield Row(f"queue cost at size {size}", "microseconds an item", *costs, at_most=1)
