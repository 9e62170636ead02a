"""Bundles, against stock Ray with its limit set by hand."""

import asyncio
from collections.abc import Iterator
from functools import partial

import psutil
from ray import serve

import serve_ext
from benchmarks.report import Row
from testkit import apps, load
from testkit.cluster import Cluster

_PROCESSES = {"proxy": "ray::ProxyActor", "replica": "ray::ServeReplica"}


def _app(bundle: bool):
    @serve.deployment(max_ongoing_requests=128, **apps.QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=64)
        async def predict(self, items):
            await asyncio.sleep(0.002)
            return [len(items)] * len(items)

        async def __call__(self, request):
            return await self.predict(await apps.payload(request))

    return (serve_ext.options(transport={"bundle": True})(Model) if bundle else Model).bind()


def _cpu_s() -> dict[str, float]:
    """The driver is also the load generator."""
    driver = psutil.Process()
    seconds = dict.fromkeys(_PROCESSES, 0.0) | {"driver": sum(driver.cpu_times()[:2])}
    for process in driver.children(recursive=True):
        for name, title in _PROCESSES.items():
            if process.is_running() and "".join(process.cmdline()).startswith(title):
                seconds[name] += sum(process.cpu_times()[:2])
    return seconds


def _measure(cluster: Cluster, bundle: bool) -> dict[str, float]:
    figures = {}
    with cluster.serving(partial(_app, bundle), plugin=bundle) as handle:

        def by_handle(body=int, **how) -> load.Result:
            return asyncio.run(load.closed_loop(load.by_handle(handle, body), **how))

        for way, run in (("handle", by_handle), ("HTTP", partial(load.over_http, cluster.url))):
            figures[f"one client, {way}|median ms"] = run(clients=1, seconds=3).percentile_ms(50)
            before, result = _cpu_s(), run(clients=128, seconds=8, warm_up_s=0)
            figures[f"128 clients, {way}|req/s"] = result.rate
            for name, seconds in _cpu_s().items():
                if (name, way) != ("proxy", "handle"):
                    cpu_ms = (seconds - before[name]) * 1000 / len(result.answers)
                    figures[f"128 clients, {way}, CPU of the {name}|ms a request"] = cpu_ms
        for megabytes in (1, 20):
            payload = b"x" * megabytes * 10**6
            result = by_handle(lambda _, body=payload: body, clients=4, seconds=3, warm_up_s=1)
            figures[f"arguments of {megabytes} MB|req/s"] = result.rate
    return figures


def bundles(cluster: Cluster) -> Iterator[Row]:
    stock, ours = (_measure(cluster, bundle) for bundle in (False, True))
    least = {"128 clients, handle": 4, "128 clients, HTTP": 3}
    for key in stock:
        case, unit = key.split("|")
        target = {"at_least": least.get(case, 0.95)} if unit == "req/s" else {"at_most": 1}
        yield Row(case, unit, stock[key], ours[key], **target)
