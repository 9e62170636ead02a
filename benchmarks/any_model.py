"""MiniLM as a blocking handler, and long lists through it."""

import asyncio
import random
import statistics
import time
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ray import serve

import serve_ext
from benchmarks.report import Row
from examples import minilm
from testkit import apps, load
from testkit.cluster import Cluster

_LIST = 10_000


def _app(files: tuple[str, str], style: str):
    """`style`: "def", "executor" (with `overlap`), or "stock" (an executor, tuned by hand)."""
    size, is_stock = minilm.BATCH_SIZE, style == "stock"
    if is_stock:
        # Two batches on one thread, so that the next is always waiting for it.
        batch = serve.batch(max_batch_size=size, max_concurrent_batches=2)
    else:
        batch = serve_ext.batch(max_batch_size=size, length_fn=len, overlap=True)

    @serve.deployment(**apps.QUICK_EXIT, **({"max_ongoing_requests": 3 * size} if is_stock else {}))
    class Model:
        def __init__(self):
            encoder = minilm.Encoder(files)
            self._encode = encoder.in_sorted_groups if is_stock else encoder
            self._thread = ThreadPoolExecutor(1)
            self._runs = []

        def _run(self, texts):
            start = time.monotonic()
            vectors = self._encode(texts)
            self._runs.append((start, time.monotonic()))
            return vectors

        if style == "def":

            @batch
            def embed(self, texts):
                return self._run(texts)

        else:

            @batch
            async def embed(self, texts):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._thread, self._run, texts)

        async def __call__(self, request):
            return (await self.embed(await apps.payload(request)))[:1]

        async def runs(self, since):
            return [run for run in self._runs if run[0] >= since]

        async def many(self, texts):
            start = time.monotonic()
            await serve_ext.map(self.embed, texts)
            return len(texts) / (time.monotonic() - start)

        async def bare(self, texts, size):
            texts, start = sorted(texts, key=len), time.monotonic()
            for at in range(0, len(texts), size):
                await asyncio.to_thread(self._encode, texts[at : at + size])
            return len(texts) / (time.monotonic() - start)

    return Model.bind()


def _saturated(cluster: Cluster, files, style: str) -> dict[str, tuple[float, float]]:
    """The rate, and the share of the time that the model works, for each kind of text."""
    figures = {}
    with cluster.serving(partial(_app, files, style), style != "stock") as handle:
        for name, text in (("short", minilm.short_text), ("mixed", minilm.mixed_text)):
            since = time.monotonic() + 4
            rate = load.over_http(cluster.url, text, clients=96, seconds=8, warm_up_s=4).rate
            runs = [run for run in handle.runs.remote(since).result() if run[1] < since + 8]
            busy_s = sum(end - start for start, end in runs)
            figures[name] = rate, 100 * busy_s / (runs[-1][1] - runs[0][0])
    return figures


def blocking(cluster: Cluster) -> Iterator[Row]:
    files, styles = minilm.download(), ("stock", "executor", "def")
    rounds = [{style: _saturated(cluster, files, style) for style in styles} for _ in range(3)]
    for text in ("short", "mixed"):
        rates, shares = (
            {style: statistics.median(each[style][text][at] for each in rounds) for style in styles}
            for at in (0, 1)
        )
        for style, label in (("stock", "hand-tuned Ray"), ("executor", "an executor with overlap")):
            yield Row(f"{text} text, against {label}", "req/s", rates[style], rates["def"], 1)
        pair = shares["stock"], shares["def"]
        yield Row(f"{text} text, the model works", "% of the time", *pair, 97, absolute=True)


def _peak_beyond_output_mb(count: int) -> float:
    @serve_ext.batch(max_batch_size=32, length_fn=len)
    def lengths(texts):
        return [len(text) for text in texts]

    async def run() -> float:
        tracemalloc.start()
        results = await serve_ext.map(lengths, (minilm.short_text(n % 50) for n in range(count)))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return (peak - results.__sizeof__()) / 1e6

    return asyncio.run(run())


def lists(cluster: Cluster) -> Iterator[Row]:
    texts = [minilm.mixed_text(number) for number in range(_LIST)]
    sample = random.Random(0).sample

    async def beside_singles(handle) -> load.Result:
        bulk = handle.many.remote(texts)
        async with load.http(cluster.url, minilm.mixed_text) as send:
            singles = await load.fixed_rate(send, 2, 40, warm_up_s=3, grace_s=10)
        bulk.cancel()
        return singles

    with cluster.serving(partial(_app, minilm.download(), "def"), True) as handle:
        bare = lambda texts, size: handle.bare.remote(texts, size).result()  # noqa: E731
        size = max((4, 8, 32), key=partial(bare, sample(texts, 640)))
        # The bare model's halves go before and after, as the machine's speed drifts.
        first = bare(texts[: _LIST // 2], size)
        ours = handle.many.remote(texts).result()
        sorted_rate = statistics.harmonic_mean([first, bare(texts[_LIST // 2 :], size)])
        case = f"{_LIST:,} mixed texts, against the bare model on the sorted list, in {size}s"
        yield Row(case, "items/s", sorted_rate, ours, 0.85)
        since = time.monotonic()
        p95_ms = asyncio.run(beside_singles(handle)).percentile_ms(95)
        runs = [1000 * (end - start) for start, end in handle.runs.remote(since).result()]
    # A request is likelier to arrive during a long batch, in proportion to its length.
    met_ms = sum(run * run for run in runs) / sum(runs)
    for name, batch_ms in (("mean batch", statistics.mean(runs)), ("batch that it meets", met_ms)):
        yield Row(f"a single request's p95, against the {name}", "ms", batch_ms, p95_ms, at_most=3)
    peaks = (statistics.median(map(_peak_beyond_output_mb, [n] * 3)) for n in (_LIST, 10 * _LIST))
    yield Row("100,000 items against 10,000, beyond the output", "peak MB", *peaks, at_most=1.2)
