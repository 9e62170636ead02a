"""What the plugin costs where bundles cannot help, against stock with its limit set by hand."""

import asyncio
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from ray import serve
from ray.serve._private.constants import RAY_SERVE_USE_GRPC_BY_DEFAULT
from starlette.responses import StreamingResponse

from benchmarks.report import Row
from testkit import apps, load
from testkit.actors import inside, replicas
from testkit.cluster import Cluster, plugin_active

_BRIEFLY = {"seconds": 0.7, "warm_up_s": 0.2}
_COPIES = 3
Figures = dict[tuple[str, str], float]


class _App(NamedTuple):
    name: str
    handle: Any
    url: str


def _app():
    @serve.deployment(max_ongoing_requests=128, **apps.QUICK_EXIT)
    class Model:
        # With no wait to save, nothing that the plugin does to batches hides its own cost.
        @serve.batch(max_batch_size=64, batch_wait_timeout_s=0)
        async def predict(self, items):
            await asyncio.sleep(0.002)
            return [len(items)] * len(items)

        async def digits(self, _item=None):
            for _ in range(20):
                yield "1"
                await asyncio.sleep(0.001)

        async def __call__(self, request):
            item = await apps.payload(request)
            return (
                StreamingResponse(self.digits()) if item == "stream" else await self.predict(item)
            )

        def length(self, item):
            return len(item)

        def make(self, size):
            return b"x" * size

    return Model.bind()


def _by_handle(handle, body=int, **how) -> load.Result:
    return asyncio.run(load.closed_loop(load.by_handle(handle, body), **how))


def _ways(app: _App) -> dict[str, Callable[..., load.Result]]:
    return {"handle": partial(_by_handle, app.handle), "HTTP": partial(load.over_http, app.url)}


def _with_few(app: _App) -> Figures:
    """Too few clients to fill a bundle."""
    return {
        (f"4 clients, {way}", "req/s"): run(clients=4, **_BRIEFLY).rate
        for way, run in _ways(app).items()
    }


def _alone(app: _App) -> Figures:
    return {
        (f"one client, {way}", "req/s"): run(clients=1, **_BRIEFLY).rate
        for way, run in _ways(app).items()
    }


def _streams_and_large_results(app: _App) -> Figures:
    async def stream(_: int) -> None:
        async for _ in app.handle.options(stream=True).digits.remote():
            pass

    async def large_result(_: int) -> None:
        await app.handle.make.remote(10**6)

    results = {
        "one stream, HTTP": load.over_http(app.url, lambda _: "stream", clients=1, **_BRIEFLY),
        "one stream, handle": asyncio.run(load.closed_loop(stream, 1, **_BRIEFLY)),
        "results of 1 MB": asyncio.run(load.closed_loop(large_result, 4, **_BRIEFLY)),
    }
    return {(case, "req/s"): result.rate for case, result in results.items()}


def _large_arguments(megabytes: int, app: _App) -> Figures:
    def peak_mb() -> float:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    body, case = b"x" * megabytes * 10**6, f"arguments of {megabytes} MB"
    return {
        (case, "req/s"): _by_handle(app.handle.length, lambda _: body, clients=4, **_BRIEFLY).rate,
        (f"{case}, replica", "peak MB"): inside(replicas("Model", app.name)[0], peak_mb),
    }


def _rows(
    cluster: Cluster, build: Callable[[], Any], *measures: Callable[[_App], Figures]
) -> Iterator[Row]:
    """In short alternating turns, as the machine's speed drifts.

    Each side has several copies of the app. With large payloads, two copies of one app can differ
    by a third, as their memory happens to be laid out.
    """
    cluster.start_serve()
    served = []
    for number in range(2 * _COPIES):
        with plugin_active(plugin := bool(number % 2)):
            handle = serve.run(build(), name=(name := f"app{number}"), route_prefix=f"/{name}")
        served.append((plugin, _App(name, handle, f"{cluster.url}/{name}")))

    def turn(measure: Callable[[_App], Figures], plugin: bool, app: _App) -> tuple[bool, Figures]:
        # Stock runs with our hooks taken out of this process.
        with plugin_active(plugin):
            return plugin, measure(app)

    for measure in measures:
        _, *rounds = [[turn(measure, *each) for each in served[::way]] for way in (1, -1, 1)]
        for key in rounds[0][0][1]:
            pair = (
                statistics.mean(got[key] for side, got in chain(*rounds) if side == plugin)
                for plugin in (False, True)
            )
            is_rate = key[1] == "req/s"
            bound = {"at_least": 0.97} if is_rate else {"at_most": 1.05}
            yield Row(*key, *pair, **bound)
    serve.shutdown()


def lone_costs(cluster: Cluster) -> Iterator[Row]:
    """An app that gets bundles by default, and traffic that they cannot help."""
    # Ray's gRPC transport carries 4 MB at most.
    sizes = (1,) if RAY_SERVE_USE_GRPC_BY_DEFAULT else (1, 20)
    arguments = (partial(_large_arguments, megabytes) for megabytes in sizes)
    return _rows(cluster, _app, _alone, _with_few, _streams_and_large_results, *arguments)
