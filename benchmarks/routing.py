"""Replicas that stay busy, slow probes, a frozen replica, and the cost of it all."""

import asyncio
import random
import statistics
from collections.abc import Iterator
from functools import partial
from itertools import chain

import ray
from ray import serve

from benchmarks.report import Row
from testkit import apps, faults, load
from testkit.cluster import Cluster, plugin_active

BOTH = (False, True)


def busy_percent(*results: load.Result) -> float:
    spans = [(start, end) for result in results for _, start, end in result.answers]
    elapsed = max(end for _, end in spans) - min(start for start, _ in spans)
    return 100 * sum(end - start for start, end in spans) / elapsed


def saturation(cluster: Cluster) -> Iterator[Row]:
    async def shared(handle):
        async with load.http(cluster.url) as send:
            senders = (load.by_handle(handle), send)
            return await asyncio.gather(*(load.closed_loop(each, 6, 15) for each in senders))

    def run(plugin):
        with cluster.serving(
            partial(apps.worker, 0.2, 0.6, max_ongoing_requests=1), plugin
        ) as handle:
            alone = asyncio.run(load.closed_loop(load.by_handle(handle), 6, 12))
            proxied = load.over_http(cluster.url, clients=6, seconds=12)
            both = asyncio.run(shared(handle))
        smaller = 100 * min(each.rate for each in both) / sum(each.rate for each in both)
        return busy_percent(alone), busy_percent(proxied), busy_percent(*both), smaller

    cases = (
        ("saturated replica, by handle", "% busy", 90),
        ("saturated replica, HTTP", "% busy", 90),
        ("saturated replica, two routers", "% busy", 85),
        ("the smaller router's share", "%", 25),
    )
    for (case, unit, target), stock, ours in zip(cases, *map(run, BOTH), strict=True):
        yield Row(case, unit, stock, ours, target, absolute=True)


def slow_probes(cluster: Cluster) -> Iterator[Row]:
    def run(delay_s, plugin):
        app = partial(apps.worker, 0.05, 0.15, max_ongoing_requests=2)
        with faults.watched_routers(delay_s), cluster.serving(app, plugin) as handle:
            return asyncio.run(load.closed_loop(load.by_handle(handle), 8, 10, 3)).rate

    for delay_s in (0.8, 1.5):
        rates = [run(delay_s, plugin) for plugin in BOTH]
        yield Row(f"probes {delay_s} s late", "req/s of 20", *rates, 16, absolute=True)


def frozen_replica(cluster: Cluster) -> Iterator[Row]:
    def run(plugin):
        app = partial(apps.worker, 0.1, 0.1, max_ongoing_requests=2, num_replicas=3)
        with cluster.serving(app, plugin) as handle:
            send = load.by_handle(handle)
            with faults.frozen(asyncio.run(load.closed_loop(send, 6, 1)).answers[0][0]):
                return asyncio.run(load.fixed_rate(send, 25, 15)).percentile_ms(50)

    yield Row("one of three replicas frozen", "median ms", *map(run, BOTH), at_most=0.4)


def storms(cluster: Cluster) -> Iterator[Row]:
    def run(plugin):
        app = partial(apps.batched, lambda items: 0.02, max_ongoing_requests=5)
        with faults.watched_routers() as counts, cluster.serving(app, plugin) as handle:
            asyncio.run(load.closed_loop(load.by_handle(handle), 64, 6))
        return counts["rejected"] / counts["accepted"], counts["probes"] / counts["accepted"]

    rejected, probes = zip(*map(run, BOTH), strict=True)
    yield Row("64 clients, limit 5", "rejections a request", *rejected, at_most=0.2, absolute=True)
    yield Row("64 clients, limit 5", "probes a request", *probes, at_most=1)


@ray.remote(num_cpus=0)
class _Caller:
    """A process that has the plugin only if its app has."""

    def __init__(self, app: str) -> None:
        self._send = load.by_handle(serve.get_app_handle(app))

    async def rate(self, **how: float) -> float:
        return (await load.closed_loop(self._send, **how)).rate


def overhead(cluster: Cluster) -> Iterator[Row]:
    """The difference is less than the drift, and than that between two copies of one app."""
    cluster.start_serve()
    names = {plugin: [f"{plugin}{copy}" for copy in range(3)] for plugin in BOTH}
    for plugin in BOTH:
        with plugin_active(plugin):
            for name in names[plugin]:
                serve.run(apps.worker(0, 0), name=name, route_prefix=f"/{name}")
    callers = {name: _Caller.remote(name) for name in chain(*names.values())}
    turn, chance = {"clients": 4, "seconds": 0.5, "warm_up_s": 0.1}, random.Random(0)
    ways = {
        "by handle": lambda name: ray.get(callers[name].rate.remote(**turn)),
        "HTTP": lambda name: load.over_http(f"{cluster.url}/{name}", **turn).rate,
    }
    for way, run in ways.items():
        orders = [chance.sample(list(callers), len(callers)) for _ in range(31)]
        _, *rounds = [{name: run(name) for name in order} for order in orders]
        rates = ([each[name] for each in rounds for name in names[plugin]] for plugin in BOTH)
        yield Row(f"no-op deployment, {way}", "req/s", *map(statistics.mean, rates), 0.95)
    for caller in callers.values():
        ray.kill(caller)
    serve.shutdown()
