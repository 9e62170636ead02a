"""Where routers put models, with Ray's real router class and our caches, on a virtual clock."""

import asyncio
from dataclasses import replace

import pytest

from testkit import model_simulation as models
from testkit.model_simulation import CASES, Case, fewest_loads, run, zipf
from testkit.simulation import Router
from tests.unit.helpers import first_quick, virtual


def fleet_of(count, places=4):
    return [models.Replica(5, models.Store(places, lambda _: 0.4), True) for _ in range(count)]


def copies(fleet, model):
    return sum(model in each.store.models for each in fleet)


def test_the_offline_optimum():
    assert fewest_loads([1, 2, 3, 4, 1, 2, 5, 1, 2, 3, 4, 5], 3, 0) == 7


@pytest.mark.parametrize("routers", first_quick([3, 1]))
def test_models_that_fit_stop_loading(routers):
    result = run(replace(CASES["12 models that fit"], routers=routers, seconds=10), True)
    assert result.loads_pct <= 1 and result.p99_s <= 0.6
    assert (result.stale_uses, result.most_held) == (0, 4)


@pytest.mark.parametrize("routers", first_quick([3, 1]))
def test_the_popular_models_stay(routers):
    assert run(replace(CASES["60 models"], routers=routers), True).loads_pct <= 17


def test_a_load_that_hangs_delays_no_other_model_much():
    case = Case(zipf(6, 0), 20, 0.05, routers=3, warm_up_s=5, seconds=5, hanging=frozenset([0]))
    assert run(case, True).p99_s < 0.3


@virtual
async def test_routers_agree_and_a_new_replica_moves_nothing():
    fleet = fleet_of(5)
    routers = [Router(fleet[:4]) for _ in range(3)]

    async def ask_for_all():
        for model in "abcdefgh":
            await asyncio.gather(*(each.request(0.01, model=model) for each in routers))

    await ask_for_all()
    for each in routers:
        each.update(fleet)
    await ask_for_all()
    assert sorted(model for each in fleet for _, model in each.store.loads) == list("abcdefgh")


@pytest.mark.parametrize("prefix", range(16))
@virtual
async def test_no_model_is_displaced_while_an_idle_replica_has_a_free_place(prefix):
    fleet = [models.Replica(5, models.Store(3, lambda _: 0.1), True) for _ in range(2)]
    router, names = Router(fleet), [f"{prefix}{name}" for name in "abcdef"]
    for name in names * 2:
        await router.request(0.15, model=name)
    assert sorted(model for each in fleet for _, model in each.store.loads) == names


@pytest.mark.parametrize(("load_s", "expected"), [(0.001, 3), (0.4, 1)])
@virtual
async def test_a_model_that_loads_quickly_spreads_to_idle_replicas(load_s, expected):
    fleet = [models.Replica(5, models.Store(4, lambda _: load_s), True) for _ in range(4)]
    router = Router(fleet)
    for callers in [1] * 3 + [3] * 10:
        await asyncio.gather(*(router.request(0.3, model="a") for _ in range(callers)))
    assert copies(fleet, "a") == expected


@virtual
async def test_a_model_with_one_caller_gets_no_copy_though_its_replica_serves_others():
    fleet = [models.Replica(5, models.Store(4, lambda _: 0.001), True) for _ in range(2)]
    router = Router(fleet[:1])

    async def client(model, count):
        for _ in range(count):
            await router.request(0.3, model=model)

    await asyncio.gather(client("a", 3), client("b", 3))
    router.update(fleet)
    await asyncio.gather(client("a", 20), client("b", 20))
    assert [copies(fleet, model) for model in "ab"] == [1, 1]


@virtual
async def test_a_model_gains_copies_under_load_and_loses_them_first():
    router = Router(fleet := fleet_of(3, places=2))

    async def client(model, count):
        for _ in range(count):
            await router.request(0.2, model=model)

    await asyncio.gather(*(client("hot", 30) for _ in range(14)))
    assert copies(fleet, "hot") == 3
    for _ in range(5):
        for model in "hot", *"abcde":
            await client(model, 1)
    assert [copies(fleet, model) for model in ("hot", *"abcde")] == [1] * 6
