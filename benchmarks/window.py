"""Apps where a batch saves nothing, so that a replica which held more would only do harm."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import requests
from ray import serve

import serve_ext
from benchmarks.report import Row
from testkit import apps, load
from testkit.actors import inside, replicas
from testkit.cluster import Cluster


async def _last_answer_s(handle, count: int, over_s: float = 0) -> float:
    """Refused requests count as answered."""

    async def request(number: int) -> None:
        await asyncio.sleep(over_s * number / count)
        await handle.remote(number)

    start = time.monotonic()
    await asyncio.gather(*map(request, range(count)), return_exceptions=True)
    return time.monotonic() - start


def _burst(cluster: Cluster, app, count: int, over_s: float, plugin: bool) -> float:
    with cluster.serving(app, plugin) as handle:
        for light in (1, 1, 2, 1, 2, 1):
            asyncio.run(_last_answer_s(handle, light))
        return asyncio.run(_last_answer_s(handle, count, over_s))


def _hot_model():
    @serve_ext.options(batching={"auto_limit": True})
    @serve.deployment(num_replicas=3, **apps.QUICK_EXIT)
    class Model:
        @serve.multiplexed(max_num_models_per_replica=2)
        async def load(self, name):
            return name

        @serve.batch(max_batch_size=32)
        async def predict(self, items):
            await asyncio.sleep(0.05 * len(items))
            return items

        async def __call__(self, item):
            await self.load(serve.get_multiplexed_model_id())
            return await self.predict(item)

    return Model.bind()


def _done_by_a_hot_model(cluster: Cluster, plugin: bool) -> int:
    with cluster.serving(_hot_model, plugin) as handle:
        handle = handle.options(multiplexed_model_id="hot")
        handle.remote(0).result()
        time.sleep(1)
        return len(asyncio.run(load.closed_loop(load.by_handle(handle), 40, 10, 0)).answers)


def _uploads():
    @serve.deployment(**apps.QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=32)
        async def predict(self, bodies):
            await asyncio.sleep(0.2 * len(bodies))
            return list(map(len, bodies))

        async def __call__(self, request):
            return await self.predict(await request.body())

    return Model.bind()


def _peak_mb(cluster: Cluster, plugin: bool) -> float:
    def peak() -> float:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000

    body = b"x" * 20_000_000
    with cluster.serving(_uploads, plugin), ThreadPoolExecutor(40) as threads:
        for answer in threads.map(
            partial(requests.post, data=body, timeout=120), [cluster.url] * 40
        ):
            answer.raise_for_status()
        return inside(replicas("Model")[0], peak)


def window(cluster: Cluster) -> Iterator[Row]:
    def both(measure, *args):
        return (measure(cluster, *args, plugin) for plugin in (False, True))

    scaling = {"max_replicas": 4, "upscale_delay_s": 0, "look_back_period_s": 2}
    scaling["metrics_interval_s"] = 0.5
    scaled = partial(apps.batched, lambda items: 0.5 * len(items), autoscaling_config=scaling)
    yield Row("a burst while autoscaling", "s", *both(_burst, scaled, 60, 0), at_most=1.05)
    yield Row("one hot model id", "answers", *both(_done_by_a_hot_model), 0.95)
    bounded = partial(apps.batched, lambda items: 0.1 * len(items), max_queued_requests=5)
    yield Row("max_queued_requests=5", "s", *both(_burst, bounded, 80, 1), at_most=2)
    yield Row("40 bodies of 20 MB", "peak MB", *both(_peak_mb), at_most=1.5)
