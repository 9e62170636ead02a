"""Multiplexed models on a virtual clock: our routers and caches, or Ray's router and its LRU."""

import asyncio
import heapq
import math
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from ray.serve._private.request_router import request_router

from serve_ext._core import protocol
from serve_ext._core.settings import ModelSettings
from serve_ext._models.cache import ModelCache
from serve_ext._models.host import ModelHost
from serve_ext._ray.metadata import routed
from serve_ext._replica.served import Served
from testkit import simulation
from testkit.simulation import now, on_virtual_clock

# How often a router hears of replicas' models through Ray's controller.
_CONTROLLER_S = 0.15
# Given a source of chance and the time, it names the model of a request.
Popularity = Callable[[random.Random, float], int]


class Weights:
    is_loaded = True


class Store:
    """Models that take `load_s` to load. It notes each load, and the most that it has held."""

    def __init__(self, places: float, load_s: Callable[[str], float], has_del: bool = True) -> None:
        self.models: OrderedDict[str, Weights] = OrderedDict()
        self.most_models, self.load_s, self.has_del = places, load_s, has_del
        self.loads: list[tuple[float, str]] = []
        self.loading = self.most_held = 0
        self.changed: Callable[[], None] = lambda: None
        self.error, self.used = RuntimeError, self.models.move_to_end

    async def load(self, model: str) -> Weights:
        self.loads.append((now(), model))
        self.loading += 1
        self.most_held = max(self.most_held, len(self.models) + self.loading)
        try:
            return await asyncio.sleep(self.load_s(model), Weights())
        finally:
            self.loading -= 1

    def keep(self, model: str, loaded: Weights) -> None:
        self.models[model] = loaded

    async def unload(self, model: str) -> None:
        self.models.pop(model).is_loaded = not self.has_del

    def has_unloader(self, model: str) -> bool:
        return self.has_del

    def bytes_of(self, model: str, loaded: Weights) -> float:
        return int(model.partition(":")[2])


class Replica(simulation.Replica):
    """Its device works on 5 requests at once, whatever its limit is."""

    def __init__(self, limit: int, store: Store, plugin: bool) -> None:
        super().__init__(limit, plugin=plugin)
        self.store, self.stale_uses, self._device = store, 0, asyncio.Semaphore(5)
        self._lock, self._coming = asyncio.Lock(), set()
        self._admitted: list[tuple[Served, str]] = []
        self.host = ModelHost(store.most_models, asyncio.get_running_loop()) if plugin else None
        if self.host:
            store.changed = self.host.changed
            self.host.caches.append(ModelCache(store, ModelSettings()))

    def answer(self, verb: str, router: str, *details: Any) -> Any:
        if verb == protocol.MODELS:
            return self.host.answer(*details)
        return super().answer(verb, router, *details)

    def admit(self, metadata: Any) -> bool:
        model, request = metadata.multiplexed_model_id, Served()
        if (self.host and not self.host.has_room_for(model, self.limit)) or not super().admit(
            metadata
        ):
            return False
        request.copies = routed(metadata).copies
        self._admitted.append((request, model))
        if self.host:
            self.host.enter(request, model)
            self.host.admitted(request)
        return True

    async def work(self, seconds: float) -> None:
        request, model = self._admitted.pop(0)
        if self.host:
            use = self.host.use_of(request)
            use.has_asked = True
            weights = await self.host.caches[0].get(model, use, request.copies or {})
        else:
            weights = await self._by_recency(model)
        async with self._device:
            await asyncio.sleep(seconds)
        self.stale_uses += not weights.is_loaded
        if self.host:
            self.host.leave(request)
        await super().work(0)

    async def _by_recency(self, model: str) -> Weights:
        store = self.store
        if model not in store.models:
            self._coming.add(model)
            async with self._lock:
                if model not in store.models:
                    if len(store.models) >= store.most_models:
                        await store.unload(next(iter(store.models)))
                    store.keep(model, await store.load(model))
                self._coming.discard(model)
        store.used(model)
        return store.models[model]

    def tell_the_controller(self) -> bool:
        before = set(self.models)
        self.models.clear()
        self.models.update(self.store.models, self._coming)
        return self.models != before


def zipf(count: int, exponent: float) -> Popularity:
    return weighted([rank**-exponent for rank in range(1, count + 1)])


def weighted(weights: list[float]) -> Popularity:
    sums = list(accumulate(weights))
    return lambda chance, _: chance.choices(range(len(sums)), cum_weights=sums)[0]


def shifting(base: Popularity, every_s: float) -> Popularity:
    """All the models are others after each span."""
    return lambda chance, at: base(chance, at) + 100_000 * int(at / every_s)


def with_a_scan(base: Popularity, share: float) -> Popularity:
    """That share of the requests is for a model that is never asked for again."""
    return lambda chance, at: -int(at * 1e6) if chance.random() < share else base(chance, at)


@dataclass(frozen=True)
class Case:
    popularity: Popularity
    rate: float
    work_s: float
    load_s: float = 0.4
    replicas: int = 4
    places: int = 4
    limit: int = 5
    routers: int = 1
    warm_up_s: float = 15
    seconds: float = 20
    hanging: frozenset[int] = field(default_factory=frozenset)


class Result(NamedTuple):
    # Loads for each hundred requests, and the fewest that knowing the future would allow.
    loads_pct: float
    least_pct: float
    p50_s: float
    p99_s: float
    stale_uses: int
    most_held: int


def fewest_loads(models: list[int], places: int, first: int) -> int:
    """Belady's rule, with all the places in one cache. Loads count from request `first` on."""
    next_use, following, loads = [math.inf] * len(models), {}, 0
    for index in reversed(range(len(models))):
        next_use[index], following[models[index]] = following.get(models[index], math.inf), index
    held: dict[int, float] = {}
    furthest: list[tuple[float, int]] = []
    for index, model in enumerate(models):
        loads += model not in held and index >= first
        while model not in held and len(held) >= places:
            use, other = heapq.heappop(furthest)
            if held.get(other) == -use:
                del held[other]
        held[model] = next_use[index]
        heapq.heappush(furthest, (-next_use[index], model))
    return loads


def run(case: Case, plugin: bool, seed: int = 0) -> Result:
    random.seed(seed)
    with mock.patch.object(request_router, "time", SimpleNamespace(time=now, monotonic=now)):
        return on_virtual_clock(_run(case, plugin, random.Random(seed)))


async def _run(case: Case, plugin: bool, chance: random.Random) -> Result:
    def load_s(model: str) -> float:
        return 1e6 if int(model) in case.hanging else case.load_s

    fleet = [Replica(case.limit, Store(case.places, load_s), plugin) for _ in range(case.replicas)]
    routers = [simulation.Router(fleet, plugin) for _ in range(case.routers)]
    asked, waits, tasks, first = [], [], [], 0

    async def controller() -> None:
        while not plugin:
            await asyncio.sleep(_CONTROLLER_S)
            if [each for each in fleet if each.tell_the_controller()]:
                for router in routers:
                    router.update(fleet)

    async def request(model: int, is_counted: bool) -> None:
        began = now()
        try:
            await chance.choice(routers).request(case.work_s, model=str(model))
        finally:
            if is_counted and model not in case.hanging:
                waits.append(now() - began)

    tasks.append(asyncio.ensure_future(controller()))
    while now() < case.warm_up_s + case.seconds:
        await asyncio.sleep(chance.expovariate(case.rate))
        asked.append(model := case.popularity(chance, now()))
        first += now() < case.warm_up_s
        tasks.append(asyncio.ensure_future(request(model, now() >= case.warm_up_s)))
    # One that is still unanswered after as long again counts with the time that it has waited.
    await asyncio.wait(tasks[1:], timeout=case.seconds)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    loads = sum(at >= case.warm_up_s for each in fleet for at, _ in each.store.loads)
    waits.sort()
    return Result(
        100 * loads / len(waits),
        100 * fewest_loads(asked, case.replicas * case.places, first) / len(waits),
        waits[len(waits) // 2],
        waits[len(waits) * 99 // 100],
        sum(each.stale_uses for each in fleet),
        max(each.store.most_held for each in fleet),
    )


_HOT_AND_A_TAIL = weighted([0.44, 0.44, *[0.12 / 200] * 200])
_SLOW = {"load_s": 10, "warm_up_s": 300, "seconds": 400}
CASES = {
    "12 models that fit": Case(zipf(12, 1), 60, 0.2),
    "60 models": Case(zipf(60, 1.4), 30, 0.05),
    "two that need two replicas each, and a tail": Case(_HOT_AND_A_TAIL, 30, 0.3, 0.2),
    "uniform": Case(zipf(30, 0), 10, 0.05),
    "a scan": Case(with_a_scan(zipf(12, 1), 0.15), 30, 0.05),
    "shifting": Case(shifting(zipf(12, 1), 10), 30, 0.05),
    "uniform, loads of 10 ms": Case(zipf(30, 0), 60, 0.05, 0.01),
    "60 models, loads of 10 ms": Case(zipf(60, 1.4), 60, 0.2, 0.01),
    "shifting, loads of 10 ms": Case(shifting(zipf(12, 1), 5), 60, 0.05, 0.01),
    "models that fit, loads of 10 s": Case(zipf(12, 1), 2, 5, **_SLOW),
    "60 models, loads of 10 s": Case(zipf(60, 1.4), 1.2, 0.5, **_SLOW),
    "shifting, loads of 10 s": Case(shifting(zipf(12, 1), 200), 3, 0.5, **_SLOW),
    "one model on all replicas": Case(zipf(1, 1), 80, 0.2, warm_up_s=0),
}
LARGE = Case(zipf(10_000, 1.2), 400, 0.2, replicas=100, places=8, warm_up_s=30, seconds=10)
