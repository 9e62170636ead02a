"""Bundles, against stock Ray with its limit set by hand."""

import asyncio
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, cycle, islice
from typing import Any, NamedTuple

import psutil
from ray import serve
from starlette.responses import StreamingResponse

import serve_ext
from benchmarks.report import Row
from testkit import apps, load
from testkit.actors import inside, replicas
from testkit.cluster import Cluster, plugin_active

_PROCESSES = {"proxy": "ray::ProxyActor", "replica": "ray::ServeReplica"}
_TARGETS = {"128 clients, handle": 4, "128 clients, HTTP": 3}
_BRIEFLY = {"seconds": 1, "warm_up_s": 0.2}
Figures = dict[tuple[str, str], float]


class _App(NamedTuple):
    name: str
    handle: Any
    url: str


def _batched(_plugin: bool, wait_s: float = 0.01):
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


def _ways(app: _App) -> dict[str, Callable[..., load.Result]]:
    return {"handle": partial(_by_handle, app.handle), "HTTP": partial(load.over_http, app.url)}


def _at_full_load(app: _App) -> Figures:
    figures = {}
    for way, run in _ways(app).items():
        # The CPU also serves the requests that end before and after those that are timed.
        before, sent = _cpu_s(), count()
        result = run(lambda _, sent=sent: next(sent), clients=128, seconds=4, warm_up_s=2)
        figures[f"128 clients, {way}", "req/s"], requests = result.rate, next(sent)
        for name, seconds in _cpu_s().items():
            if (name, way) != ("proxy", "handle"):
                cpu_ms = (seconds - before[name]) * 1000 / requests
                figures[f"128 clients, {way}, CPU of the {name}", "ms a request"] = cpu_ms
    return figures


def _alone(label: str, app: _App) -> Figures:
    return {
        (f"one client, {way}, {label}", "median ms"): run(clients=1, **_BRIEFLY).percentile_ms(50)
        for way, run in _ways(app).items()
    }


def _where_nothing_gathers(app: _App) -> Figures:
    async def large_result(_: int) -> None:
        await app.handle.make.remote(10**6)

    stream = load.over_http(app.url, lambda _: "stream", clients=1, **_BRIEFLY)
    results = asyncio.run(load.closed_loop(large_result, 4, **_BRIEFLY))
    return {
        **_alone("bundles forced", app),
        ("one client, HTTP stream of 20 chunks", "median ms"): stream.percentile_ms(50),
        ("results of 1 MB", "req/s"): results.rate,
    }


def _large_arguments(megabytes: int, app: _App) -> Figures:
    def peak_mb() -> float:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    body, case = b"x" * megabytes * 10**6, f"arguments of {megabytes} MB"
    return {
        (case, "req/s"): _by_handle(app.handle.length, lambda _: body, clients=4, **_BRIEFLY).rate,
        (f"{case}, replica", "peak MB"): inside(replicas("Echo", app.name)[0], peak_mb),
    }


def _rows(
    cluster: Cluster, build: Callable[[bool], Any], *measures: Callable[[_App], Figures]
) -> Iterator[Row]:
    """Both apps at once, in short alternating turns, as the machine's speed drifts."""
    cluster.start_serve()
    served = {}
    for plugin, name in (False, "stock"), (True, "ours"):
        with plugin_active(plugin):
            handle = serve.run(build(plugin), name=name, route_prefix=f"/{name}")
        served[plugin] = _App(name, handle, f"{cluster.url}/{name}")

    def turn(measure: Callable[[_App], Figures], plugin: bool) -> Figures:
        # Stock runs with our hooks taken out of this process.
        with plugin_active(plugin):
            return measure(served[plugin])

    for measure in measures:
        orders = islice(cycle([(False, True), (True, False)]), 7)
        _, *rounds = [{plugin: turn(measure, plugin) for plugin in order} for order in orders]
        for key in rounds[0][False]:
            pair = (statistics.median(each[plugin][key] for each in rounds) for plugin in served)
            is_rate = key[1] == "req/s"
            bound = {"at_least": _TARGETS.get(key[0], 0.95)} if is_rate else {"at_most": 1.05}
            yield Row(*key, *pair, **bound)
    serve.shutdown()


def bundles(cluster: Cluster) -> Iterator[Row]:
    return _rows(cluster, _batched, _at_full_load, partial(_alone, "default options"))


def bundles_worst(cluster: Cluster) -> Iterator[Row]:
    yield from _rows(cluster, partial(_batched, wait_s=0), partial(_alone, "no batch wait"))
    arguments = (partial(_large_arguments, megabytes) for megabytes in (0, 1, 20))
    yield from _rows(cluster, _echo, *arguments, _where_nothing_gathers)
