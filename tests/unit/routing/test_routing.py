"""Ray's real router classes with our routing attached, on a virtual clock."""

import asyncio
import gc
import random
import weakref

import pytest
from ray.serve._private.common import RequestMetadata
from ray.serve.experimental.round_robin_router import RoundRobinRouter
from ray.serve.request_router import FIFOMixin, RequestRouter

from serve_ext._core.protocol import LoadReport
from serve_ext._core.settings import DeadlineSettings
from serve_ext._routing.probe_timeout import ProbeTimeout, backoff
from serve_ext._routing.prober import Prober
from serve_ext._routing.replica_view import ReplicaView
from testkit.simulation import WAYS, Replica, Router, now
from tests.unit.helpers import outcomes, virtual


class AtRandom(RequestRouter):
    """Like most users' routers, it never asks Ray to back off."""

    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [[random.choice(candidate_replicas)]]


class OnlyAvailable(FIFOMixin, RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [self.select_available_replicas(candidate_replicas)]


class AlwaysFirst(FIFOMixin, RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [candidate_replicas[:1]]


KINDS = [{}, {"kind": AtRandom}, {"kind": OnlyAvailable}, {"kind": RoundRobinRouter}]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=["default", "random", "available", "robin"])


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def between(low, high):
    return lambda: random.uniform(low, high)


def test_the_deadline_grows_to_its_ceiling_and_never_overflows():
    options = DeadlineSettings()
    assert [backoff(options, n) for n in (0, 1, 2, 3, 4, 10**9)] == [0.1, 0.2, 0.4, 0.8, 1, 1]


def test_a_learned_deadline_rises_at_once_and_fades():
    options, deadline = DeadlineSettings(max_s=2), ProbeTimeout()
    for second in range(20):
        deadline.answered(options, 0.001, False, second)
    assert deadline.seconds(options, 20) == 0.1
    deadline.answered(options, 0.7, True, 20)
    assert 0.7 < deadline.seconds(options, 20) < 2
    assert deadline.seconds(options, 80) == 0.1
    assert deadline.seconds(DeadlineSettings(adaptive=False), 20) == 0.1


def test_a_stale_answer_does_not_overwrite_a_newer_one():
    view = ReplicaView(limit=2)
    early_probe = view.asked(0)
    view.acknowledged(view.assigned("id", 1), 2, None, False, 1)
    assert not view.probed(early_probe, LoadReport(0), 2)
    assert not view.has_room(2)


@virtual
async def test_probes_carry_the_backoff_sequence():
    replica = Replica(1)
    replica.probe_delay_s = 1.5
    router = Router([replica], adaptive=False)
    for _ in range(6):
        await router.request(0)
        await asyncio.sleep(20)
    assert router.deadlines == [0.1, 0.2, 0.4, 0.8, 1, 1]


@every_kind
@virtual
async def test_a_saturated_replica_is_never_idle(kind):
    replica = Replica(1)
    router = Router([replica], **kind)
    await router.clients(6, between(0.2, 0.6), 60)
    assert replica.busy_s / 60 > 0.97
    assert router.counts["rejected"] == 0
    assert router.counts["probes"] == 1


@pytest.mark.parametrize("limit", [1, 4, 32])
@pytest.mark.parametrize("count", [2, 5])
@virtual
async def test_routers_share_a_replica(limit, count):
    replica = Replica(limit)
    routers = [Router([replica]) for _ in range(count)]

    async def join_late(index, router):
        await asyncio.sleep(index / 4)
        return await router.clients(limit + 5, between(0.2, 0.6), 30)

    served = await asyncio.gather(*map(join_late, range(count), routers))
    assert replica.busy_s / now() / limit > 0.93
    assert min(served) > 0.7 * sum(served) / count
    assert sum(router.counts["rejected"] for router in routers) < 0.2 * sum(served)


@virtual
async def test_a_router_without_the_plugin_is_not_starved():
    replica = Replica(1)
    ours, stock = Router([replica]), Router([replica], plugin=False)
    served = await asyncio.gather(*(r.clients(6, between(0.2, 0.6), 120) for r in (ours, stock)))
    assert min(served) > 0.2 * sum(served)


@virtual
async def test_routers_on_a_slow_network_do_not_lock_each_other_out():
    replica = Replica(1, delay=lambda: 0.4)
    routers = [Router([replica]) for _ in range(2)]
    assert min(await asyncio.gather(*(r.clients(3, lambda: 1, 120) for r in routers))) > 15


@every_kind
@pytest.mark.parametrize("busy_with", ["our requests", "another router's"])
@virtual
async def test_the_one_free_replica_of_ten_is_found_without_sleeping(kind, busy_with):
    replicas = [Replica(1) for _ in range(10)]
    router = Router(replicas, **kind)
    filler = router if busy_with == "our requests" else Router(replicas)
    busy = []
    for _ in range(9):
        busy.append(asyncio.ensure_future(filler.request(1000)))
        await asyncio.sleep(0.1)
    waits = []
    for _ in range(20):
        start = now()
        await router.request(0)
        waits.append(now() - start)
        await asyncio.sleep(1)
    # Ray's first sleep alone is 0.025 s. The first request has nine refusals to collect.
    assert sorted(waits)[-3] < 0.025


@pytest.mark.parametrize("delay_s", [0.8, 1.5, 8])
@virtual
async def test_late_probes_do_not_slow_traffic(delay_s, said):
    replica = Replica(2)
    replica.probe_delay_s = delay_s
    router = Router([replica])
    assert await router.clients(8, between(0.05, 0.15), 60) > 0.9 * 20 * (60 - delay_s)
    assert router.most_in_flight == 1
    assert len(said) == 1
    assert "probes are slow" in said[0]


@virtual
async def test_a_silent_replica_delays_nobody_and_comes_back():
    replicas = [Replica(2) for _ in range(3)]
    router = Router(replicas)
    await asyncio.sleep(20)
    replicas[0].awake.clear()
    for _ in range(50):
        start = now()
        await router.request(0)
        assert now() - start < 0.02
        await asyncio.sleep(0.5)
    assert router.most_in_flight == 1
    replicas[0].awake.set()
    await router.clients(6, lambda: 0.1, 2)
    assert len(replicas[0].started) > 30


@virtual
async def test_a_full_replica_is_not_a_slow_one(said):
    router = Router([Replica(1)])
    await router.clients(3, lambda: 5, 50)
    assert set(router.deadlines) == {0.1}
    assert len(said) == 1
    assert "replicas are full" in said[0]


@virtual
async def test_a_stalled_loop_is_not_a_slow_replica(said):
    router = Router([Replica(1)])
    await asyncio.sleep(0.0005)
    asyncio.get_running_loop()._selector.clock.advance(3)
    await asyncio.sleep(11)
    await router.request(0)
    assert router.deadlines == [0.1, 0.1]
    assert len(said) == 1
    assert "event loop stalled" in said[0]


@virtual
async def test_requests_keep_their_order_and_cancelled_ones_are_skipped():
    replica = Replica(1)
    router = Router([replica])
    requests = [asyncio.ensure_future(router.request(0.1, name)) for name in range(20)]
    await asyncio.sleep(0.05)
    for request in requests[1::2]:
        request.cancel()
    await asyncio.wait(requests)
    assert replica.started == list(range(0, 20, 2))
    assert now() < 1.1


@virtual
async def test_locality_and_models_still_decide():
    local, remote, loaded = (
        Replica(1),
        Replica(1, node="there"),
        Replica(1, node="there", models=["m"]),
    )
    router = Router([local, remote, loaded])
    for _ in range(10):
        assert (await router.request(0), await router.request(0, model="m")) == (local, loaded)
    assert len(set(await asyncio.gather(*(router.request(1) for _ in range(3))))) == 3


@virtual
async def test_a_request_goes_only_where_its_router_allows():
    replicas = [Replica(1), Replica(1)]
    await Router(replicas, kind=AlwaysFirst).clients(4, lambda: 0.1, 10)
    assert (replicas[0].busy_s > 9.5, replicas[1].started) == (True, [])


@virtual
async def test_state_goes_with_its_replica():
    replicas = [Replica(1) for _ in range(5)]
    router = Router(replicas)
    await router.clients(10, lambda: 0.1, 1)
    await asyncio.sleep(1)
    views = weakref.WeakSet(router.hooks.news.pool.replicas.values())
    router.update(replicas[:1])
    await asyncio.sleep(1)
    gc.collect()
    assert len(views) == 1


@virtual
async def test_a_fault_of_ours_leaves_a_working_stock_router(mocker, faults):
    router = Router([Replica(1)])
    mocker.patch("serve_ext._routing.search.Searcher._best", side_effect=ZeroDivisionError)
    assert await router.clients(3, lambda: 0.1, 10) > 30
    assert "_choose_replica_for_request" not in vars(router.inner)
    assert faults.pop() == "routing a request"


@pytest.mark.parametrize("seed", range(60))
@virtual
async def test_random_schedules(seed):
    """No request is lost, sent twice or left waiting, whatever happens to replicas meanwhile."""
    random.seed(seed)

    def new_replica():
        slowest = random.choice([0.001, 0.02, 0.3])
        node, plugin = random.choice(["here", "there"]), random.random() < 0.8
        return Replica(random.choice([1, 2, 5]), between(0.0005, slowest), node, plugin=plugin)

    live = [new_replica() for _ in range(random.randint(1, 4))]
    everyone = list(live)
    routers = [Router(live, **random.choice(KINDS)) for _ in range(random.randint(1, 3))]
    requests, cancelled = [], set()
    for _ in range(150):
        replica, event = random.choice(live), random.random()
        if event < 0.75:
            way = random.choice(list(WAYS.values()))
            request = random.choice(routers).request(random.expovariate(5), len(requests), way=way)
            requests.append(asyncio.ensure_future(request))
        elif event < 0.85 and requests:
            cancelled.add(index := random.randrange(len(requests)))
            requests[index].cancel()
        elif event < 0.9:
            replica.awake.clear()
            asyncio.get_running_loop().call_later(random.uniform(0, 15), replica.awake.set)
        elif event < 0.95:
            replica.probe_delay_s = random.choice([0, 0.5, 3])
        else:
            everyone.append(new_replica())
            live = [*random.sample(live, min(len(live), 3))[1:], everyone[-1]]
            for router in routers:
                router.update(live)
        await asyncio.sleep(random.expovariate(30))
        assert all(each.ongoing <= each.limit for each in everyone)

    await asyncio.wait(requests, timeout=600)
    started = [name for each in everyone for name in each.started]
    assert all(each.done() and (each.cancelled() or each.result()) for each in requests)
    assert len(started) == len(set(started))
    assert set(started) | cancelled == set(range(len(requests)))


@virtual
async def test_a_frozen_replica_is_not_watched_in_a_busy_loop(mocker):
    tick = mocker.spy(Prober, "_tick")
    replica = Replica(1)
    replica.awake.clear()
    Router([replica])
    await asyncio.sleep(10)
    assert 0 < tick.call_count < 25


@pytest.mark.parametrize("is_fifo", [True, False])
@virtual
async def test_a_request_that_a_router_class_raises_for_holds_nobody_up(is_fifo):
    class Choosy(*[FIFOMixin] * is_fifo, RequestRouter):
        async def choose_replicas(self, candidate_replicas, pending_request=None):
            if pending_request.metadata.request_id == "bad":
                raise KeyError
            return [candidate_replicas]

    router = Router([Replica(1)], kind=Choosy)
    got = await outcomes(*(router.request(0.1, name) for name in ["bad"] * 5 + ["good"]))
    # As on stock, a class that serves in order gives them what it finds for the next request.
    assert list(map(type, got)) == [Replica if is_fifo else KeyError] * 5 + [Replica]


@virtual
async def test_a_router_class_still_sees_how_many_requests_wait():
    router = Router([Replica(1)], kind=AtRandom)
    requests = asyncio.gather(*(router.request(1) for _ in range(7)))
    await asyncio.sleep(0.5)
    assert (router.inner.num_pending_requests, isinstance(router.inner, AtRandom)) == (6, True)
    await requests


@pytest.mark.parametrize("kind", [{}, {"kind": RoundRobinRouter}], ids=["default", "robin"])
@virtual
async def test_letting_go_leaves_the_router_as_it_was_and_loses_no_request(kind):
    replica = Replica(1)
    router, stock = Router([replica], **kind), Router([], plugin=False, **kind)
    requests = asyncio.gather(*(router.request(0.1, name) for name in range(9)))
    await asyncio.sleep(0.25)
    router.hooks.detach()
    await requests
    assert sorted(replica.started) == list(range(9))
    assert (vars(router.inner).keys(), type(router.inner)) == (
        vars(stock.inner).keys(),
        type(stock.inner),
    )


@virtual
async def test_a_request_that_another_thread_cancels_while_it_is_assigned_harms_nobody():
    router = Router([Replica(1)])
    first, cancelled, last = (asyncio.ensure_future(router.request(1)) for _ in range(3))
    await asyncio.sleep(0.5)
    # The router calls this between its look at the request's future and its answer.
    router.inner._record_queue_wait_time = lambda _: cancelled.cancel()
    await asyncio.wait([first, cancelled, last], timeout=1.6)
    assert cancelled.cancelled() and last.done() and router.hooks.admits() == 1


@virtual
async def test_a_request_that_is_cancelled_as_it_gets_a_replica_frees_the_slot():
    router = Router([Replica(1)])
    first, second = (asyncio.ensure_future(router.request(1)) for _ in range(2))
    await asyncio.sleep(0.5)
    assign = router.hooks.placement.assign
    router.hooks.placement.assign = lambda *args: (
        assign(*args),
        asyncio.get_running_loop().call_soon(second.cancel),
    )
    assert [type(each) for each in await outcomes(first, second)] == [
        Replica,
        asyncio.CancelledError,
    ]
    assert [each.load for each in router.hooks.news.pool.replicas.values()] == [0]


@virtual
async def test_a_router_that_wakes_from_its_rest_knows_the_load_and_overfills_no_replica():
    replicas = [Replica(5) for _ in range(2)]
    router = Router(replicas)
    rest, lone = router.hooks.rest, RequestMetadata("a", "b")
    rest.is_allowed = True
    for _ in range(70):
        await router.request(0.01) if not rest.lets_pass(lone) else None
    assert rest.is_on and "on_send_request" not in vars(router.inner)
    for each in replicas:
        each.ongoing = 4
        router.inner.on_new_queue_len_info(each.id, 4)
    assert rest.lets_pass(lone)
    assert not rest.lets_pass(RequestMetadata("a", "b", multiplexed_model_id="m"))
    await asyncio.gather(*(router.request(0.1) for _ in range(20)))
    assert not (rest.is_on or router.counts["rejected"])


@pytest.mark.parametrize(("replicas", "rests"), [(1, True), (2, False)])
@virtual
async def test_over_grpc_a_router_rests_only_if_it_has_no_choice_to_make(replicas, rests):
    router = Router([Replica(5) for _ in range(replicas)])
    rest, lone = router.hooks.rest, RequestMetadata("a", "b", _by_reference=False)
    rest.is_allowed = True
    for _ in range(70):
        await router.request(0.01) if not rest.lets_pass(lone) else None
    assert rest.is_on == rests
