"""all-MiniLM-L6-v2 under `torch.compile(dynamic=False)`, on one thread, by HTTP.

Every server shares one cache of compiled code on disk, which favours those that run later.
"""

import asyncio
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ray import serve
from starlette.responses import JSONResponse

import serve_ext
from benchmarks.report import Row
from examples.minilm import short_text
from testkit import load
from testkit.actors import inside, replicas
from testkit.apps import QUICK_EXIT
from testkit.cluster import Cluster

_RATE, _MINUTES = 30, 10


def _encoder():
    import torch

    from examples.compiled import Encoder

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(os.environ["HOME"], "inductor")
    torch.set_num_threads(1)
    return Encoder()


def _compilations() -> int:
    def count() -> int:
        from torch._dynamo.utils import counters

        return counters["stats"]["unique_graphs"]

    return inside(replicas("Queries")[0], count)


def _on_stock(size: int | None):
    """With a size, it is tuned by hand: padded to that size, warmed up, and given a limit."""

    @serve.deployment(**QUICK_EXIT, **({"max_ongoing_requests": 64} if size else {}))
    class Queries:
        def __init__(self):
            self.encode, self.thread = _encoder(), ThreadPoolExecutor(1)
            self.thread.submit(self.encode, ["an example"] * (size or 1)).result()

        @serve.batch(max_batch_size=size or 32)
        async def embed(self, texts):
            padded = texts + [""] * ((size or 0) - len(texts))
            vectors = await asyncio.wrap_future(self.thread.submit(self.encode, padded))
            return vectors[: len(texts)]

        async def __call__(self, request):
            return JSONResponse(await self.embed(await request.json()))

    return Queries.bind()


def _ours(size: int | None = None):
    from examples.compiled import Queries

    class OneSize(Queries.func_or_class):
        @serve_ext.batch(sizes=[size or 1])
        def embed(self, texts):
            return self.encode(texts)

    deployment = serve.deployment(OneSize, name="Queries") if size else Queries
    return deployment.options(**QUICK_EXIT).bind(_encoder)


def _p99s_ms(url: str, minutes: int) -> list[float]:
    """For each minute, from the replica's first request on. The load is the same in each."""
    how = {"load": load.fixed_rate, "rate": _RATE, "seconds": 60, "grace_s": 5}
    return [load.over_http(url, short_text, **how).percentile_ms(99) for _ in range(minutes)]


def _rate(url: str) -> float:
    return load.over_http(url, short_text, clients=64, warm_up_s=3, seconds=10).rate


def compiled(cluster: Cluster) -> Iterator[Row]:
    with cluster.serving(_ours, plugin=True):
        ready, p99s = _compilations(), _p99s_ms(cluster.url, _MINUTES)
        rate, later = _rate(cluster.url), _compilations() - ready
    yield Row("p99 of the first minute, against the tenth", "ms", p99s[-1], p99s[0], at_most=1.5)
    with cluster.serving(partial(_on_stock, None), plugin=False):
        ready, (stock_ms,) = _compilations(), _p99s_ms(cluster.url, 1)
        stock_later = _compilations() - ready
    yield Row("compilations once ready", "count", stock_later, later, at_most=0, absolute=True)
    yield Row("p99 of the first minute, against stock", "ms", stock_ms, p99s[0], at_most=1)
    for name, app, plugin in ("hand-tuned Ray", _on_stock, False), ("serve_ext", _ours, True):
        for size in 8, 32:
            with cluster.serving(partial(app, size), plugin):
                fixed = _rate(cluster.url)
            yield Row(f"against {name} at size {size}", "req/s", fixed, rate, at_least=1)
