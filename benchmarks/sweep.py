"""A seeded sweep of apps written for stock Ray, each with and without the import."""

import asyncio
import math
import os
import random
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import NamedTuple

from ray import serve
from ray.exceptions import RayTaskError

from benchmarks.report import Row
from testkit import apps, load
from testkit.cluster import Cluster, plugin_active

# Seconds for a batch, given its items' lengths.
CURVES = {
    "flat": lambda lengths: 0.15 + 0.001 * len(lengths),
    "mixed": lambda lengths: 0.05 + 0.015 * len(lengths),
    "linear": lambda lengths: 0.002 + 0.03 * len(lengths),
    "stepped": lambda lengths: 0.1 * math.ceil(len(lengths) / 8) ** 1.5,
    "padded": lambda lengths: 0.008 + 0.001 * len(lengths) * max(lengths),
    "heavy tail": lambda lengths: 0.004 * max(lengths),
    # It pads to a power of two, and the first batch of each shape takes 2 s more.
    "compiled": lambda lengths: 0.1 + 0.001 * 2 ** (len(lengths) - 1).bit_length(),
}
# What else a request does or meets.
TRAITS = ("", "pool before", "pool after", "bad inputs", "out of memory", "lock", "long wait")
_LENGTHS = [12] * 16 + [48] * 3 + [120]
_TURNS, _SECONDS, _WARM_UP_S, _FIRST_WARM_UP_S = 2, 5, 1, 6


class App(NamedTuple):
    curve: str
    replicas: int
    has_ingress: bool
    models: int
    # For each replica. With none, the load comes in bursts.
    clients: int
    trait: str

    @classmethod
    def from_seed(cls, seed: int) -> "App":
        chance = random.Random(seed)
        return cls(
            list(CURVES)[seed % len(CURVES)],
            chance.randint(1, 4),
            chance.random() < 0.5,
            chance.choice([0, 0, 1, 6]),
            chance.choice([0, 0, 2, 8, 24]),
            TRAITS[(seed + seed // len(CURVES) * 3) % len(TRAITS)],
        )

    def __str__(self) -> str:
        parts = (
            self.curve,
            self.trait,
            f"replicas {self.replicas}",
            self.has_ingress and "ingress",
            self.models and f"model ids {self.models}",
            f"clients {self.clients * self.replicas}" if self.clients else "bursts",
        )
        return ", ".join(filter(None, parts))

    def bind(self):
        cost, curve, trait = CURVES[self.curve], self.curve, self.trait

        # Two copies of the largest app must fit on the cluster.
        options = {**apps.QUICK_EXIT, "ray_actor_options": {"num_cpus": 0.5}}

        @serve.deployment(num_replicas=self.replicas, **options)
        class Model:
            def __init__(self):
                # All of a replica's models share one device.
                self.device, self.lock = asyncio.Lock(), asyncio.Semaphore(3)
                self.shapes, self.connections = set(), 0

            @serve.batch(
                max_batch_size=32, batch_wait_timeout_s=0.2 if trait == "long wait" else 0.01
            )
            async def predict(self, lengths):
                shape = (len(lengths) - 1).bit_length()
                compiles = curve == "compiled" and shape not in self.shapes
                self.shapes.add(shape)
                async with self.device:
                    await asyncio.sleep(cost(lengths) + 2 * compiles)
                if trait == "out of memory" and len(lengths) > 12:
                    raise RuntimeError("CUDA out of memory.")
                return [120 // length for length in lengths]

            async def query(self):
                if self.connections >= 5:
                    raise ConnectionError
                self.connections += 1
                await asyncio.sleep(0.02)
                self.connections -= 1

            async def __call__(self, length):
                if trait == "pool before":
                    await self.query()
                async with self.lock if trait == "lock" else nullcontext():
                    result = await self.predict(length)
                if trait == "pool after":
                    await self.query()
                return result

        @serve.deployment(name="Model", num_replicas=self.replicas, **options)
        class Multiplexed(Model.func_or_class):
            @serve.multiplexed(max_num_models_per_replica=8)
            async def load(self, name):
                return name

            async def __call__(self, length):
                await self.load(serve.get_multiplexed_model_id())
                return await super().__call__(length)

        @serve.deployment(**apps.QUICK_EXIT)
        class Ingress:
            def __init__(self, model):
                self.model = model

            async def __call__(self, length):
                name = serve.get_multiplexed_model_id()
                return await self.model.options(multiplexed_model_id=name).remote(length)

        model = (Multiplexed if self.models else Model).bind()
        return Ingress.bind(model) if self.has_ingress else model

    def turn(self, handle, number: int) -> load.Result:
        """A request that fails counts towards the p99, but not towards the rate."""
        chance = random.Random(number)
        lengths = [each for _ in range(1000) for each in chance.sample(_LENGTHS, len(_LENGTHS))]
        handles = [handle.options(multiplexed_model_id=f"m{n}") for n in range(self.models)]

        async def send(number: int) -> bool:
            is_bad = self.trait == "bad inputs" and number % 50 == 49
            with suppress(RayTaskError):
                await chance.choice(handles or [handle]).remote(0 if is_bad else lengths[number])
                return True
            return False

        warm_up_s = _WARM_UP_S if number else _FIRST_WARM_UP_S
        if self.clients:
            run = load.closed_loop(send, self.clients * self.replicas, _SECONDS, warm_up_s)
        else:
            # Half of what one replica serves in small batches, which stock Ray keeps up with.
            rate = 0.5 * 3 / CURVES[self.curve]([48, 12, 12])
            run = load.fixed_rate(send, rate, _SECONDS, warm_up_s, grace_s=10, burst=16)
        return asyncio.run(run)

    def measure(self, cluster: Cluster) -> list[load.Result]:
        """Stock's and ours. They take turns, as the machine's speed drifts."""
        handles, totals = [], [load.Result(0), load.Result(0)]
        cluster.start_serve()
        try:
            for name in ("stock", "ours"):
                with plugin_active(name == "ours"):
                    handles.append(serve.run(self.bind(), name=name, route_prefix=None))
            for number in range(_TURNS):
                for handle, total in zip(handles, totals, strict=True):
                    result = self.turn(handle, number)
                    total.seconds += result.seconds
                    total.latencies += result.latencies
                    total.answers += filter(None, result.answers)
        finally:
            for name in ("stock", "ours"):
                serve.delete(name)
        return totals


def sweep(cluster: Cluster) -> Iterator[Row]:
    """SEEDS, such as "3 7", runs only those apps."""
    for seed in map(int, os.environ.get("SEEDS", "").split() or range(14)):
        app = App.from_seed(seed)
        stock, ours = app.measure(cluster)
        yield Row(f"{seed}: {app}", "req/s", stock.rate, ours.rate, 0.95)
        p99s = (each.percentile_ms(99) for each in (stock, ours))
        yield Row(f"{seed}: {app}", "p99 ms", *p99s, at_most=1.2)
    serve.shutdown()
