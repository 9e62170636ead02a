"""Routing stays as good as stock's, whichever of Ray's events a request fails to give."""

import asyncio
import random
from collections import Counter

import pytest
from ray.serve.request_router import FIFOMixin, RequestRouter

from testkit.simulation import (
    GRPC_CALL,
    GRPC_STREAM_LEFT_EARLY,
    RESERVATION,
    WAYS,
    Replica,
    Router,
    now,
    on_virtual_clock,
)
from tests.unit.helpers import first_quick, virtual
from tests.unit.routing.test_routing import AtRandom, between

every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def stock_and_ours(scenario):
    return [on_virtual_clock(scenario(plugin)) for plugin in (False, True)]


@every_way
@pytest.mark.parametrize("replica_has_plugin", [True, False])
@virtual
async def test_the_count_recovers_under_steady_load(way, replica_has_plugin):
    replica = Replica(5, plugin=replica_has_plugin)
    router = Router([replica])
    await asyncio.gather(*(router.request(0.1, way=way) for _ in range(4)))
    await router.clients(8, lambda: 0.1, 3, GRPC_CALL)
    assert await router.clients(8, lambda: 0.1, 10, GRPC_CALL) > 0.95 * 500


@pytest.mark.parametrize("name", list(WAYS)[:-1])
@pytest.mark.parametrize(
    ("limit", "replicas", "clients"), first_quick([(2, 3, 5), (1, 1, 1), (5, 1, 12)])
)
def test_each_of_rays_ways_is_served_as_fast_as_on_stock(name, limit, replicas, clients):
    async def scenario(plugin):
        router = Router([Replica(limit, plugin=plugin) for _ in range(replicas)], plugin)
        return await router.clients(clients, between(0.05, 0.15), 20, WAYS[name])

    stock, ours = stock_and_ours(scenario)
    assert ours >= 0.95 * stock


@every_way
@virtual
async def test_after_a_burst_calls_are_split_evenly(way):
    replicas = [Replica(40), Replica(40)]
    router = Router(replicas)
    await asyncio.gather(*(router.request(0.1, way=way) for _ in range(40)))
    await asyncio.sleep(3)
    split = Counter([await router.request(0.05, way=way) for _ in range(160)])
    assert min(split[replica] for replica in replicas) > 55


@pytest.mark.parametrize("way", [RESERVATION, GRPC_STREAM_LEFT_EARLY, GRPC_CALL])
@virtual
async def test_requests_still_follow_their_model_after_a_burst(way):
    loaded, other = Replica(5, models=["m"]), Replica(5)
    router = Router([loaded, other])
    await asyncio.gather(*(router.request(0.1, way=way) for _ in range(40)))
    await asyncio.sleep(0.2)
    assert {await router.request(0.05, model="m", way=way) for _ in range(40)} == {loaded}


@virtual
async def test_a_long_grpc_call_does_not_make_its_replica_look_silent():
    replicas = [Replica(5), Replica(5)]
    router = Router(replicas)
    long_call = asyncio.ensure_future(router.request(9, way=GRPC_CALL))
    await asyncio.sleep(0.5)
    await router.clients(6, between(0.01, 0.03), 8, GRPC_CALL)
    assert min(len(each.started) for each in replicas) > 0.35 * router.counts["accepted"]
    await long_call


@virtual
async def test_long_requests_beside_short_ones_are_not_written_off():
    replica = Replica(5)
    router = Router([replica])
    await router.clients(12, lambda: random.choice([0.05] * 30 + [10]), 120)
    assert router.counts["rejected"] <= 0.01 * router.counts["accepted"]
    assert replica.busy_s / 5 / 120 > 0.9


@pytest.mark.parametrize("seed", range(20))
@virtual
async def test_whatever_was_missed_an_idle_replica_ends_up_counted_as_idle(seed):
    random.seed(seed)
    replicas = [Replica(random.choice([1, 3, 8]), between(0.0005, 0.02)) for _ in range(2)]
    router = Router(replicas)
    ways = [random.choice(list(WAYS.values())) for _ in range(60)]
    await asyncio.gather(*(router.request(random.expovariate(3), way=way) for way in ways))
    await asyncio.sleep(3)
    await router.request(0)
    await asyncio.sleep(1)
    assert [each.load for each in router.hooks.news.pool.replicas.values()] == [0, 0]


@pytest.mark.parametrize("backs_off", [False, True])
@pytest.mark.parametrize("cost_s", first_quick([0.1, 0.005]))
@pytest.mark.parametrize("offers", ["the first", "one of the first two", "any one", "all"])
def test_a_users_router_is_called_no_more_often_than_on_stock(backs_off, cost_s, offers):
    async def scenario(plugin):
        calls = 0

        class Counting(FIFOMixin, RequestRouter):
            async def choose_replicas(self, candidate_replicas, pending_request=None):
                nonlocal calls
                calls += 1
                if pending_request:
                    pending_request.routing_context.should_backoff = backs_off
                count = {"the first": 1, "one of the first two": 2}.get(offers)
                allowed = candidate_replicas[:count]
                return [allowed if offers == "all" else [random.choice(allowed)]]

        router = Router([Replica(1, plugin=plugin) for _ in range(4)], plugin, Counting)
        served = await router.clients(8, between(cost_s / 2, cost_s * 1.5), 40 * cost_s + 1)
        return calls / served, served

    (stock_calls, stock_served), (calls, served) = stock_and_ours(scenario)
    assert calls <= stock_calls
    assert served >= 0.95 * stock_served


@pytest.mark.parametrize("how", ["fewer", "the same", "in a task"])
@virtual
async def test_a_router_may_call_its_own_choose_replicas(how):
    class Halving(AtRandom):
        is_inside = False

        async def choose_replicas(self, candidate_replicas, pending_request=None):
            if len(candidate_replicas) == 1:
                return [candidate_replicas]
            if how == "the same" and not self.is_inside:
                self.is_inside = True
            else:
                self.is_inside, candidate_replicas = False, candidate_replicas[1:]
            call = self.choose_replicas(
                candidate_replicas=candidate_replicas, pending_request=pending_request
            )
            return await (asyncio.ensure_future(call) if how == "in a task" else call)

    replicas = [Replica(1) for _ in range(3)]
    router = Router(replicas, kind=Halving)
    assert set(await asyncio.gather(*(router.request(0.1) for _ in range(4)))) == {replicas[-1]}
    assert now() < 0.5
