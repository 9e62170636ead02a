"""A replica's cache of models, on a virtual clock."""

import asyncio
import random

import pytest

from serve_ext._core.settings import ModelSettings
from serve_ext._models.cache import LONGEST_WAIT_S, ModelCache
from serve_ext._models.demand import MOST_REMEMBERED
from serve_ext._models.loads import Holder
from testkit.model_simulation import Store
from testkit.simulation import now
from tests.unit.helpers import outcomes, virtual


def cache_of(places, load_s=lambda model: 1, has_del=True, **settings):
    return ModelCache(Store(places, load_s, has_del), ModelSettings(**settings))


async def request(cache, *models, seconds=0.1, copies=None):
    """Returns whether its models were still loaded at its end."""
    holder = Holder()
    try:
        given = [await cache.get(model, holder, copies or {}) for model in models]
        await asyncio.sleep(seconds)
        return all(each.is_loaded for each in given)
    finally:
        holder.end()


def loads(cache):
    return [model for _, model in cache.store.loads]


@virtual
async def test_a_load_waits_for_the_users_of_a_model_and_a_busy_one_cannot_starve_it():
    cache = cache_of(1)

    async def client():
        return all([await request(cache, "busy", seconds=0.7) for _ in range(20)])

    clients = [asyncio.ensure_future(client()) for _ in range(5)]
    await asyncio.sleep(3)
    assert await request(cache, "other")
    assert now() < 3 + 0.7 + 1 + 0.11
    assert all(await asyncio.gather(*clients))
    assert (loads(cache), cache.store.most_held) == (["busy", "other", "busy"], 1)


@virtual
async def test_a_load_passes_over_a_model_that_a_long_stream_holds():
    cache = cache_of(2)
    stream = asyncio.ensure_future(request(cache, "rare", seconds=1000))
    for _ in range(50):
        await request(cache, "popular")
    began = now()
    assert await request(cache, "new") and now() - began < 1.2
    assert await stream


@pytest.mark.parametrize("has_del", [True, False])
@virtual
async def test_the_wait_for_a_place_is_bounded_and_harms_no_holder(has_del):
    cache = cache_of(1, has_del=has_del)
    stream = asyncio.ensure_future(request(cache, "a", seconds=1000))
    await asyncio.sleep(2)
    (outcome,) = await outcomes(request(cache, "b"))
    assert "max_num_models_per_replica" in str(outcome) if has_del else outcome is True
    assert now() < LONGEST_WAIT_S + 5 and await stream


@virtual
async def test_requests_that_need_more_models_than_fit_do_not_deadlock(said):
    cache = cache_of(2)
    await asyncio.gather(request(cache, "a", "b", "c"), request(cache, "d", "c", "a"))
    assert now() < 10 and cache.store.most_held == 2
    assert len(said) == 1 and "max_num_models_per_replica" in said[0]


@virtual
async def test_a_request_that_waits_for_its_batch_counts_as_waiting_for_that_load(said):
    cache, caller = cache_of(1), Holder()
    await cache.get("a", caller, {})
    await cache.get("b", Holder(on_behalf_of=[caller]), {})
    assert now() < 3


@virtual
async def test_a_scan_leaves_the_popular_models_and_a_change_is_followed_in_seconds():
    cache = cache_of(4, lambda model: 0.05)
    for number in range(300):
        await request(cache, "abc"[number % 3], seconds=0.02)
        await request(cache, f"rare{number}", seconds=0.02)
    # Only its second request tells a popular model from a rare one.
    assert [loads(cache).count(each) for each in "abc"] == [2, 2, 2]
    began = now()
    while now() < began + 3:
        for model in "wxyz":
            await request(cache, model, seconds=0.02)
    assert set(cache.store.models) == set("wxyz")


@virtual
async def test_a_second_copy_goes_first_and_a_costly_model_last():
    cache = cache_of(3, lambda model: 5 if model == "costly" else 0.1)
    for model in ["costly", "cheap", *["copied"] * 3] * 5:
        await request(cache, model, seconds=0.01)
    await request(cache, "new", seconds=0, copies={"copied": 0})
    assert set(cache.store.models) == {"costly", "cheap", "new"}
    cache = cache_of(2, lambda model: 5 if model == "costly" else 0.1)
    for model in [*["costly", "cheap", "cheap"] * 5, "new"]:
        await request(cache, model, seconds=0.01)
    assert set(cache.store.models) == {"costly", "new"}


@pytest.mark.parametrize("failures", [1, 100])
@virtual
async def test_a_load_that_fails_is_tried_once_more_for_all_its_other_waiters(failures):
    cache = cache_of(2, lambda model: 1 / (len(cache.store.loads) > failures))
    ends = await outcomes(*(request(cache, "a") for _ in range(10)))
    assert (len(loads(cache)), ends.count(True)) == (2, 9 if failures == 1 else 0)


@virtual
async def test_a_hung_load_ends_with_its_last_waiter():
    cache = cache_of(2, lambda model: 1e6 if model == "hangs" else 1)
    await request(cache, "a")
    waiters = [asyncio.ensure_future(request(cache, "hangs")) for _ in range(2)]
    await asyncio.sleep(1)
    waiters[0].cancel()
    assert await request(cache, "a") and cache.store.loading == 1
    waiters[1].cancel()
    assert await request(cache, "b") and now() < 5


@virtual
async def test_a_flood_of_ids_takes_bounded_memory_and_unloads_one_model():
    cache = cache_of(3, lambda model: 0.001 / (model[0] != "?"))
    for model in "aaabbbc":
        await request(cache, model, seconds=0)
    await outcomes(*(request(cache, f"?{number}") for number in range(500)))
    assert list(cache.store.models) == list(cache.demands.by_model)[:2] == ["a", "b"]
    for number in range(MOST_REMEMBERED + 100):
        cache.demands.asked(str(number), cache.store.models, now())
    assert len(cache.demands.by_model) == MOST_REMEMBERED and "a" in cache.demands.by_model


@virtual
async def test_models_stay_within_their_bytes_and_one_too_large_is_refused():
    cache = cache_of(100, max_bytes=100)
    for model in "a:40", "b:40", "c:20", "d:90", "e:10":
        await request(cache, model)
        assert sum(int(each[2:]) for each in cache.store.models) <= 100
    (error,) = await outcomes(request(cache, "f:101"))
    assert "models.max_bytes" in str(error) and "f:101" not in cache.store.models


@pytest.mark.parametrize("seed", range(40))
@virtual
async def test_no_model_is_unloaded_in_use_and_no_more_are_held_than_fit(seed):
    chance = random.Random(seed)
    places, loaders = chance.randint(1, 4), chance.randint(1, 3)

    def load_s(model):
        assert cache.store.loading <= loaders
        return chance.choice([0, 0.01, 1]) / (chance.random() > 0.1)

    cache, tasks = cache_of(places, load_s, concurrent_loads=loaders), []
    for _ in range(150):
        model, seconds = str(int(chance.paretovariate(0.7))), chance.choice([0, 0.1, 3])
        tasks.append(asyncio.ensure_future(request(cache, model, seconds=seconds)))
        await asyncio.sleep(chance.choice([0, 0.01, 0.5]))
        if chance.random() < 0.2:
            chance.choice(tasks[-8:]).cancel()
    for end in await outcomes(*tasks):
        assert end is True or isinstance(end, ZeroDivisionError | asyncio.CancelledError)
    await asyncio.sleep(1)
    assert cache.store.most_held <= places and not (cache.loads or cache._holders or cache._closed)
