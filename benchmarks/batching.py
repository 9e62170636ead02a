"""Batches that fill, and batching that tunes itself."""

import asyncio
import math
import os
import random
import statistics
import time
from collections.abc import Iterator
from functools import partial

from ray import serve

import serve_ext
from benchmarks.report import Row
from examples import minilm
from testkit import apps, faults, load
from testkit.batch_simulation import COSTS, Arrivals, simulate
from testkit.cluster import Cluster


def _measure(
    cluster: Cluster, app, plugin: bool, body=int, http=False, competitors=0, **how
) -> load.Result:
    with cluster.serving(app, plugin) as handle, faults.competing_processes(competitors):
        if http:
            return load.over_http(cluster.url, body, **how)
        return asyncio.run(load.closed_loop(load.by_handle(handle, body), **how))


def fill(cluster: Cluster) -> Iterator[Row]:
    # HAProxy carries HTTP only, so that is what to measure in its mode.
    haproxy = os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"
    run = partial(_measure, cluster, clients=96, seconds=6, warm_up_s=2, http=haproxy)
    model = partial(apps.batched, lambda items: 0.1 + 0.0005 * len(items))
    ours = run(model, True).rate
    yield Row(
        "batch of 32, against defaults", "req/s", run(model, False).rate, ours, 4 if haproxy else 8
    )
    tuned = run(partial(model, max_ongoing_requests=64), False).rate
    yield Row("batch of 32, against a limit of 64", "req/s", tuned, ours, 0.95)

    def composed(**limit):
        return apps.behind_ingress(apps.batched(lambda items: 0.4, **limit), **limit)

    stock, ours = (run(composed, plugin, http=True).rate for plugin in (False, True))
    yield Row("behind an ingress, HTTP", "req/s", stock, ours, 6)
    tuned = run(partial(composed, max_ongoing_requests=64), False, http=True).rate
    yield Row("behind an ingress, against limits of 64", "req/s", tuned, ours, 0.95)


def _with_a_pool(**options):
    @serve_ext.options(batching={"auto_limit": True})
    @serve.deployment(**apps.QUICK_EXIT, **options)
    class Model:
        def __init__(self):
            self.pool = asyncio.Semaphore(64)

        @serve.batch(max_batch_size=32)
        async def predict(self, items):
            return await asyncio.sleep(0.1 + 0.0005 * len(items), items)

        async def __call__(self, request):
            async with self.pool:
                await asyncio.sleep(0.005)
                return await self.predict(await apps.payload(request))

    return Model.bind()


def consent(cluster: Cluster) -> Iterator[Row]:
    """A handler that holds a connection across its batch, and whose author has said that it may."""
    run = partial(_measure, cluster, clients=96, seconds=6, warm_up_s=2, http=True)
    ours = run(_with_a_pool, True).rate
    yield Row("with consent, against defaults", "req/s", run(_with_a_pool, False).rate, ours, 4)
    tuned = run(partial(_with_a_pool, max_ongoing_requests=64), False).rate
    yield Row("with consent, against a limit of 64", "req/s", tuned, ours, 0.95)


def three_replicas(cluster: Cluster) -> Iterator[Row]:
    """They take turns at trying each size."""

    @serve.deployment(num_replicas=3, **apps.QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=32)
        async def __call__(self, items):
            await asyncio.sleep(0.2)
            return [(os.getpid(), len(items), time.monotonic())] * len(items)

    with cluster.serving(Model.bind, True) as handle:
        start = time.monotonic()
        answers = asyncio.run(load.closed_loop(load.by_handle(handle), 256, 8, warm_up_s=0)).answers
    full_at = {pid: at - start for pid, size, at in reversed(answers) if size == 32}
    last_s = max(full_at.values()) if len(full_at) == 3 else math.inf
    yield Row("three replicas", "s until each has run 32", 0, last_s, at_most=5, absolute=True)


def waiting(cluster: Cluster) -> Iterator[Row]:
    run = partial(_measure, cluster, seconds=6, warm_up_s=4)
    limited = partial(apps.batched, lambda items: 0.02, wait_s=0.2, max_ongoing_requests=4)
    stock, ours = (run(limited, plugin, clients=16).rate for plugin in (False, True))
    yield Row("limit 4, wait 0.2 s", "req/s", stock, ours, 5)
    lonely = partial(apps.batched, lambda items: 0.01, wait_s=0.1)
    stock = run(lonely, False, clients=1).percentile_ms(50)
    ours = run(partial(lonely, adaptive=True), True, clients=1).percentile_ms(50)
    yield Row("one client, wait 0.1 s, adaptive", "median ms", stock, ours, at_most=0.25)


def _token_loop(**options):
    @serve.deployment(**apps.QUICK_EXIT, **options)
    class Model:
        @serve.batch(max_batch_size=32)
        async def step(self, sequences):
            return await asyncio.sleep(0.03 + 0.0005 * len(sequences), sequences)

        async def __call__(self, tokens):
            """Answers with the moment of its first token."""
            await self.step(0)
            first_at = time.monotonic()
            for _ in range(tokens - 1):
                await self.step(0)
            return first_at

    # A loop is not plain. Where the limit is set by hand, or on stock, this line does nothing.
    return serve_ext.options(batching={"auto_limit": True})(Model).bind()


def token_loop(cluster: Cluster) -> Iterator[Row]:
    def first_token_ms(plugin: bool, **options) -> float:
        async def send(number: int) -> float:
            start = time.monotonic()
            return await handle.remote(80 if number % 5 == 0 else 8) - start

        with cluster.serving(partial(_token_loop, **options), plugin) as handle:
            result = asyncio.run(load.fixed_rate(send, 15, seconds=12, warm_up_s=3, grace_s=0))
        return 1000 * statistics.median(result.answers)

    ours = first_token_ms(True)
    yield Row("token loop, against defaults", "ms", first_token_ms(False), ours, at_most=0.1)
    tuned = first_token_ms(False, max_ongoing_requests=64)
    yield Row("token loop, against a limit of 64", "ms", tuned, ours, at_most=1.2)


def padding(cluster: Cluster) -> Iterator[Row]:
    lengths = [12] * 16 + [48] * 3 + [120]
    chance = random.Random(0)
    # Shuffled in blocks, so that every run sees the same mix however few requests it serves.
    texts = ["x" * length for _ in range(500) for length in chance.sample(lengths, len(lengths))]
    model = partial(apps.batched, lambda items: 0.008 + 0.001 * len(items) * max(map(len, items)))
    run = partial(_measure, cluster, body=texts.__getitem__, clients=64, seconds=15, warm_up_s=10)
    fixed = {
        size: run(partial(model, size=size, max_ongoing_requests=64), False, warm_up_s=3).rate
        for size in (1, 2, 4, 32)
    }
    best = max(fixed, key=fixed.__getitem__)
    against = f"against the best fixed size ({best})"
    yield Row(f"padded text, {against}", "req/s", fixed[best], run(model, True).rate, 0.85)
    grouped = run(partial(model, length_fn=len), True).rate
    yield Row(f"padded text with length_fn, {against}", "req/s", fixed[best], grouped, 1.1)
    busy = partial(run, competitors=6)
    best_rate = busy(partial(model, size=best, max_ongoing_requests=64), False).rate
    ours = busy(model, True).rate
    yield Row(f"padded text on a busy machine, {against}", "req/s", best_rate, ours, 0.85)


def padding_seeds(_: Cluster) -> Iterator[Row]:
    run = partial(simulate, COSTS["padded"], Arrivals(clients=64))
    pairs = ((run(seed, adaptive=False, ceiling=1).rate, run(seed).rate) for seed in range(100))
    worst = min(pairs, key=lambda pair: pair[1] / pair[0])
    yield Row("padded text on a virtual clock, the worst of 100 seeds", "req/s", *worst, 0.85)


def real_model(cluster: Cluster) -> Iterator[Row]:
    files = minilm.download()
    run = partial(
        _measure, cluster, body=minilm.mixed_text, http=True, clients=64, seconds=15, warm_up_s=10
    )
    stock = run(partial(minilm.app, files), False).rate
    yield Row("MiniLM, mixed text", "req/s", stock, run(partial(minilm.app, files), True).rate, 2)
    grouped = run(partial(minilm.app, files, length_fn=len), True).rate
    yield Row("MiniLM, mixed text with length_fn", "req/s", stock, grouped, 3)
