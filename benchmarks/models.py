"""Multiplexed models on a real cluster: four replicas with four places each, and loads of 0.4 s.

A replica's device works on 5 requests at once. Each case is measured for 20 s, after 15 s of the
same load. `model_grid.py` has more cases, on a virtual clock.
"""

import asyncio
import random
from collections.abc import Iterator
from functools import partial

from ray import serve

from benchmarks.report import Row
from testkit import apps, load
from testkit.cluster import Cluster
from testkit.model_simulation import CASES, Case

# For each case: the best limit that was found by hand, and the most loads in a hundred requests.
TARGETS = {
    "12 models that fit": (10, 1),
    "60 models": (32, 17),
    # The 188 models of the tail that do not fit get 11.3% of the requests.
    "two that need two replicas each, and a tail": (10, 14.3),
}


class Weights:
    is_loaded, is_new = True, True

    def __del__(self):
        self.is_loaded = False


def _app(case: Case, limit: int | None):
    limits = {"max_ongoing_requests": limit} if limit else {}

    @serve.deployment(num_replicas=case.replicas, **limits, **apps.QUICK_EXIT)
    class Model:
        def __init__(self):
            self._device = asyncio.Semaphore(5)

        @serve.multiplexed(max_num_models_per_replica=case.places)
        async def load(self, name):
            return await asyncio.sleep(case.load_s, Weights())

        async def __call__(self):
            weights = await self.load(serve.get_multiplexed_model_id())
            was_new, weights.is_new = weights.is_new, False
            async with self._device:
                await asyncio.sleep(case.work_s)
            return was_new, weights.is_loaded

    return Model.bind()


def _measure(cluster: Cluster, case: Case, plugin: bool, routers: int, limit: int | None = None):
    with cluster.serving(partial(_app, case, limit), plugin):
        handles = apps.separate_handles("Model", routers)
        chance = random.Random(0)

        async def send(_):
            model = f"model{case.popularity(chance, 0)}"
            return await chance.choice(handles).options(multiplexed_model_id=model).remote()

        result = asyncio.run(load.fixed_rate(send, case.rate, case.seconds, case.warm_up_s, 10))
    loads, sound = (sum(each) for each in zip(*result.answers or [(0, 0)], strict=True))
    share = 100 * loads / max(1, len(result.answers))
    return share, result.percentile_ms(99), len(result.answers) - sound


def models(cluster: Cluster) -> Iterator[Row]:
    for name, (limit, most_pct) in TARGETS.items():
        for routers in 1, 3:
            case, title = CASES[name], f"{name}, {routers} router(s)"
            ours = _measure(cluster, case, True, routers)
            for baseline, its_limit in ("stock", None), (f"a limit of {limit}", limit):
                theirs, label = (
                    _measure(cluster, case, False, routers, its_limit),
                    f"{title}, {baseline}",
                )
                most_ms = 600 if most_pct == 1 else None
                yield Row(label, "% that load", theirs[0], ours[0], at_most=most_pct, absolute=True)
                yield Row(label, "p99 ms", theirs[1], ours[1], at_most=most_ms, absolute=True)
                yield Row(label, "uses of an unloaded model", theirs[2], ours[2], None, 0, True)
