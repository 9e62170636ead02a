"""The batch queue's own cost per item, measured inside a real replica."""

import asyncio
import statistics
import time
from collections.abc import Iterator

from ray import serve

import serve_ext
from benchmarks import apps
from benchmarks.cluster import Cluster
from benchmarks.report import Row


@serve.deployment(max_ongoing_requests=1000, **apps.QUICK_EXIT)
class Timer:
    async def __call__(self, size):
        async def echo(items):
            return items

        rounds = max(8, 500 // size)
        functions = {plugin: serve.batch(max_batch_size=size)(echo) for plugin in (False, True)}
        costs = {False: [], True: []}
        for _ in range(40):
            for plugin, function in functions.items():
                serve_ext.activate() if plugin else serve_ext.deactivate()
                start = time.perf_counter()
                for _ in range(rounds):
                    await asyncio.gather(*map(function, range(size)))
                costs[plugin].append((time.perf_counter() - start) / rounds / size * 1e6)
        return [statistics.median(costs[plugin]) for plugin in (False, True)]


def queue_cost(cluster: Cluster) -> Iterator[Row]:
    with cluster.serving(Timer.bind, plugin=True) as handle:
        for size in (1, 32, 256):
            costs = handle.remote(size).result()
            yield Row(f"queue cost at size {size}", "microseconds an item", *costs, at_most=1)
