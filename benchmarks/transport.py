"""Bundles, against stock Ray with its limit set by hand."""

import asyncio
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import psutil
from ray import serve
from starlette.responses import StreamingResponse

import serve_ext
from benchmarks.report import Row
from testkit import apps, load
from testkit.actors import inside, replicas
from testkit.cluster import Cluster

_PROCESSES = {"proxy": "ray::ProxyActor", "replica": "ray::ServeReplica"}
_TARGETS = {"128 clients, handle": 4, "128 clients, HTTP": 3}
Figures = dict[tuple[str, str], float]


def _batched(wait_s: float = 0.01):
    @serve.deployment(max_ongoing_requests=128, **apps.QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=64, batch_wait_timeout_s=wait_s)
        async def predict(self, items):
            await asyncio.sleep(0.002)
            return [len(items)] * len(items)

        async def __call__(self, request):
            return await self.predict(await apps.payload(request))

    return Model.bind()


def _echo(bundle: bool):
    """It does not batch, so nothing that the plugin does to batches hides a bundle's cost."""

    @serve.deployment(max_ongoing_requests=128, **apps.QUICK_EXIT)
    class Echo:
        async def __call__(self, request):
            async def digits():
                for _ in range(20):
                    yield "1"
                    await asyncio.sleep(0.001)

            item = await apps.payload(request)
            return StreamingResponse(digits()) if item == "stream" else item

        def length(self, item):
            return len(item)

        def make(self, size):
            return b"x" * size

    return (serve_ext.options(transport={"bundle": True})(Echo) if bundle else Echo).bind()


def _processes(name: str) -> list[psutil.Process]:
    return [
        process
        for process in psutil.Process().children(recursive=True)
        if process.status() != psutil.STATUS_ZOMBIE
        and "".join(process.cmdline()).startswith(_PROCESSES[name])
    ]


def _cpu_s() -> dict[str, float]:
    """The driver is also the load generator."""
    groups = {name: _processes(name) for name in _PROCESSES} | {"driver": [psutil.Process()]}
    return {name: sum(sum(each.cpu_times()[:2]) for each in groups[name]) for name in groups}


def _by_handle(handle, body=int, **how) -> load.Result:
    return asyncio.run(load.closed_loop(load.by_handle(handle, body), **how))


def _ways(cluster: Cluster, handle) -> dict[str, Callable[..., load.Result]]:
    return {"handle": partial(_by_handle, handle), "HTTP": partial(load.over_http, cluster.url)}


def _at_full_load(cluster: Cluster, plugin: bool) -> Figures:
    figures = {}
    with cluster.serving(_batched, plugin) as handle:
        for way, run in _ways(cluster, handle).items():
            run(clients=128, seconds=2, warm_up_s=0)
            before, result = _cpu_s(), run(clients=128, seconds=6, warm_up_s=0)
            figures[f"128 clients, {way}", "req/s"] = result.rate
            for name, seconds in _cpu_s().items():
                if (name, way) != ("proxy", "handle"):
                    cpu_ms = (seconds - before[name]) * 1000 / len(result.answers)
                    figures[f"128 clients, {way}, CPU of the {name}", "ms a request"] = cpu_ms
    return figures


def _where_nothing_gathers(cluster: Cluster, plugin: bool) -> Figures:
    def peak_mb() -> float:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    figures, briefly = {}, {"seconds": 2, "warm_up_s": 0.5}
    with cluster.serving(partial(_batched, wait_s=0), plugin) as handle:
        for way, run in _ways(cluster, handle).items():
            median_ms = run(clients=1, **briefly).percentile_ms(50)
            figures[f"one client, {way}, default options", "median ms"] = median_ms
    with cluster.serving(partial(_echo, plugin), plugin) as handle:
        for way, run in {
            **_ways(cluster, handle),
            "HTTP stream of 20 chunks": partial(load.over_http, cluster.url, lambda _: "stream"),
        }.items():
            figures[f"one client, {way}", "median ms"] = run(clients=1, **briefly).percentile_ms(50)

        async def large_result(_: int) -> None:
            await handle.make.remote(10**6)

        result = asyncio.run(load.closed_loop(large_result, 4, **briefly))
        figures["results of 1 MB", "req/s"] = result.rate
        before = inside(replicas("Echo")[0], peak_mb)
        figures["before large arguments, replica", "peak MB"] = before
        for megabytes in (1, 20):
            body = b"x" * megabytes * 10**6
            result = _by_handle(handle.length, lambda _, body=body: body, clients=4, **briefly)
            figures[f"arguments of {megabytes} MB", "req/s"] = result.rate
            peak = inside(replicas("Echo")[0], peak_mb)
            figures[f"arguments of {megabytes} MB, replica", "peak MB"] = peak
    return figures


def _rows(cluster: Cluster, measure: Callable[[Cluster, bool], Figures]) -> Iterator[Row]:
    """The medians of three alternating rounds, as the machine's speed drifts."""
    rounds = [[measure(cluster, plugin) for plugin in (False, True)] for _ in range(3)]
    for key in rounds[0][0]:
        stock, ours = (statistics.median(each[side][key] for each in rounds) for side in (0, 1))
        bound = {"at_least": _TARGETS.get(key[0], 0.95)} if key[1] == "req/s" else {"at_most": 1.05}
        yield Row(*key, stock, ours, **bound)


def bundles(cluster: Cluster) -> Iterator[Row]:
    return _rows(cluster, _at_full_load)


def bundles_worst(cluster: Cluster) -> Iterator[Row]:
    return _rows(cluster, _where_nothing_gathers)
