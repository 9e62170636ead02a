"""A seeded sweep of apps written for stock Ray, each with and without the import."""

import asyncio
import math
import os
import random
from collections.abc import Iterator
from typing import NamedTuple

from ray import serve

from benchmarks.report import Row
from testkit import apps, load
from testkit.cluster import Cluster

# Seconds for a batch, given its items' lengths.
CURVES = {
    "flat": lambda lengths: 0.15 + 0.001 * len(lengths),
    "mixed": lambda lengths: 0.05 + 0.015 * len(lengths),
    "linear": lambda lengths: 0.002 + 0.03 * len(lengths),
    "stepped": lambda lengths: 0.1 * math.ceil(len(lengths) / 8) ** 1.5,
    "padded": lambda lengths: 0.008 + 0.001 * len(lengths) * max(lengths),
}
_LENGTHS = [12] * 16 + [48] * 3 + [120]
_SECONDS, _WARM_UP_S = 12, 8


class App(NamedTuple):
    curve: str
    replicas: int
    has_ingress: bool
    models: int
    # For each replica. With none, the load comes in bursts.
    clients: int

    @classmethod
    def from_seed(cls, seed: int) -> "App":
        chance = random.Random(seed)
        return cls(
            list(CURVES)[seed % len(CURVES)],
            chance.randint(1, 4),
            chance.random() < 0.5,
            chance.choice([0, 0, 1, 6]),
            chance.choice([0, 0, 2, 8, 24]),
        )

    def __str__(self) -> str:
        parts = (
            self.curve,
            f"replicas {self.replicas}",
            self.has_ingress and "ingress",
            self.models and f"model ids {self.models}",
            f"clients {self.clients * self.replicas}" if self.clients else "bursts",
        )
        return ", ".join(filter(None, parts))

    def bind(self):
        cost = CURVES[self.curve]

        @serve.deployment(num_replicas=self.replicas, **apps.QUICK_EXIT)
        class Model:
            def __init__(self):
                # All of a replica's models share one device.
                self.device = asyncio.Lock()

            @serve.batch(max_batch_size=32)
            async def predict(self, lengths):
                async with self.device:
                    await asyncio.sleep(cost(lengths))
                return lengths

            async def __call__(self, length):
                return await self.predict(length)

        @serve.deployment(name="Model", num_replicas=self.replicas, **apps.QUICK_EXIT)
        class Multiplexed(Model.func_or_class):
            @serve.multiplexed(max_num_models_per_replica=8)
            async def load(self, name):
                return name

            async def __call__(self, length):
                await self.load(serve.get_multiplexed_model_id())
                return await self.predict(length)

        @serve.deployment(**apps.QUICK_EXIT)
        class Ingress:
            def __init__(self, model):
                self.model = model

            async def __call__(self, length):
                name = serve.get_multiplexed_model_id()
                return await self.model.options(multiplexed_model_id=name).remote(length)

        model = (Multiplexed if self.models else Model).bind()
        return Ingress.bind(model) if self.has_ingress else model

    def measure(self, cluster: Cluster, plugin: bool) -> load.Result:
        chance = random.Random(0)
        lengths = [each for _ in range(1000) for each in chance.sample(_LENGTHS, len(_LENGTHS))]
        with cluster.serving(self.bind, plugin) as handle:
            handles = [handle.options(multiplexed_model_id=f"m{n}") for n in range(self.models)]

            async def send(number: int):
                return await chance.choice(handles or [handle]).remote(lengths[number])

            if self.clients:
                run = load.closed_loop(send, self.clients * self.replicas, _SECONDS, _WARM_UP_S)
            else:
                # Half of what one replica serves in small batches, which stock Ray keeps up with.
                rate = 0.5 * 3 / CURVES[self.curve]([48, 12, 12])
                run = load.fixed_rate(send, rate, _SECONDS, _WARM_UP_S, grace_s=10, burst=16)
            return asyncio.run(run)


def sweep(cluster: Cluster) -> Iterator[Row]:
    """SEEDS, such as "3 7", runs only those apps."""
    for seed in map(int, os.environ.get("SEEDS", "").split() or range(15)):
        app = App.from_seed(seed)
        stock, ours = (app.measure(cluster, plugin) for plugin in (False, True))
        yield Row(f"{seed}: {app}", "req/s", stock.rate, ours.rate, 0.95)
        p99s = (each.percentile_ms(99) for each in (stock, ours))
        yield Row(f"{seed}: {app}", "p99 ms", *p99s, at_most=1.2)
