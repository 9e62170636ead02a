"""Telling a broken replica from bad requests, and keeping requests away from it."""

import asyncio
import random
import statistics
from contextlib import suppress
from itertools import product

import pytest
from ray.exceptions import ActorDiedError, RayTaskError, TaskCancelledError
from ray.serve._private.request_router import PowerOfTwoChoicesRequestRouter
from ray.serve.exceptions import BackPressureError
from ray.serve.request_router import RequestRouter
from starlette.exceptions import HTTPException

from serve_ext._autoscaling import capacity
from serve_ext._core.request import OUT_OF_TIME
from serve_ext._core.stats import Tally
from serve_ext._replica.load import load_of
from serve_ext._replica.meter import Meter
from serve_ext._routing.retry import RetryBudget
from testkit.outlier_simulation import simulate
from testkit.simulation import Replica, Router, now
from tests.unit.helpers import first_quick, virtual
from tests.unit.routing.test_routing import AlwaysFirst, RoundRobinRouter, every_kind

FAULTS = {"fails": 1.0, "fails half": 0.5, "hangs": None}


def broken(share, start=20, end=80, how_many=1):
    return lambda replica, at: share if replica < how_many and start <= at < end else 0.0


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


@pytest.mark.parametrize("replicas", [4, 8])
@pytest.mark.parametrize("share", FAULTS.values(), ids=FAULTS)
def test_a_broken_replica_is_soon_ejected_and_then_spoils_few_requests(replicas, share):
    stories = [simulate(replicas, 80, broken(share), seed=seed) for seed in range(9)]
    assert all({replica for _, replica in each.ejections} == {0} for each in stories)
    assert statistics.median(each.ejections[0][0] for each in stories) < 22
    spoiled = (sum(at > each.ejections[0][0] for at, _ in each.spoiled) for each in stories)
    assert statistics.mean(spoiled) / (60 * 58) < 0.005


@pytest.mark.parametrize("bad", [0, 0.2])
@pytest.mark.parametrize("mended_at", [25, 51, 200])
def test_a_mended_replica_is_back_within_thirty_seconds(mended_at, bad):
    story = simulate(4, 300, broken(1.0, end=mended_at), bad=lambda _: bad)
    ((returned_at, _),) = story.returns
    assert mended_at < returned_at < mended_at + 30


def test_a_replica_that_is_broken_from_the_start_is_ejected():
    assert simulate(4, 2, broken(1.0, start=0)).ejections


@pytest.mark.parametrize(("replicas", "how_many", "out"), [(2, 1, 1), (3, 2, 1), (8, 6, 4)])
def test_half_of_the_replicas_stay(replicas, how_many, out):
    story = simulate(replicas, 80, broken(1.0, how_many=how_many))
    assert story.most_out == out


SHARED = {
    "none": lambda at: 0,
    "few": lambda at: 0.01,
    "half": lambda at: 0.5,
    "sudden": lambda at: 0.5 * (at % 30 > 25),
    "outages": lambda at: at % 30 > 27,
    "bursts": lambda at: at % 10 > 9.8,
}


@pytest.mark.parametrize(("replicas", "routers"), first_quick([(2, 1), (8, 4), (1000, 100)]))
@pytest.mark.parametrize("bad", SHARED.values(), ids=SHARED)
def test_errors_that_all_replicas_share_eject_nobody(replicas, routers, bad):
    assert not simulate(replicas, 600, bad=bad, routers=routers).ejections


@pytest.mark.parametrize(
    "cost",
    [lambda c: 0.02 * c.paretovariate(1.2), lambda c: 30 if c.random() < 0.005 else 0.05],
    ids=["heavy tail", "a few long ones"],
)
def test_slow_requests_eject_nobody(cost):
    assert not simulate(4, 600, cost=cost).ejections


# With Ray's router classes.


def fleet(count=4, error=lambda _: RuntimeError("CUDA"), **how):
    replicas = [Replica(5, **how) for _ in range(count)]
    for each in replicas:
        each.error = lambda _: None
    replicas[0].error = error
    return replicas


async def shares(router, replicas, seconds=10, model=lambda: ""):
    """Of the requests that are sent in that time, at 60 a second."""
    tasks, end = [], now() + seconds
    while now() < end:
        tasks.append(asyncio.ensure_future(router.request(0.05, model=model())))
        await asyncio.sleep(random.expovariate(60))
    went_to = await asyncio.gather(*tasks)
    return [went_to.count(each) / len(went_to) for each in replicas]


class Emptiest(RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [[min(candidate_replicas, key=lambda each: (each.replica.ongoing, random.random()))]]


@every_kind
@virtual
async def test_any_router_class_keeps_away_from_a_broken_replica_until_it_is_mended(kind):
    router = Router(replicas := fleet(), eject=True, **kind)
    await shares(router, replicas, 4)
    assert (await shares(router, replicas, 20))[0] < 0.005
    replicas[0].error = lambda _: None
    await shares(router, replicas, 25)
    assert (await shares(router, replicas))[0] > 0.15


@virtual
async def test_a_class_that_prefers_the_emptiest_replica_is_asked_for_another():
    router = Router(replicas := fleet(), kind=Emptiest, eject=True)
    await shares(router, replicas, 4)
    assert (await shares(router, replicas))[0] < 0.005


@virtual
async def test_a_class_that_insists_on_an_ejected_replica_is_obeyed():
    class ByShard(AlwaysFirst):
        async def choose_replicas(self, candidate_replicas, pending_request=None):
            shard = int(pending_request.metadata.internal_request_id) % 4
            return [[each for each in candidate_replicas if each.replica is replicas[shard]]]

    router = Router(replicas := fleet(), kind=ByShard, eject=True)
    await shares(router, replicas, 4)
    start = now()
    assert (await shares(router, replicas))[0] == pytest.approx(0.25, abs=0.01)
    assert now() < start + 11


class Listening(PowerOfTwoChoicesRequestRouter):
    def on_request_routed(self, *_): ...


@pytest.mark.parametrize("kind", [Emptiest, Listening, RoundRobinRouter, None])
@virtual
async def test_by_default_no_other_class_and_no_session_is_moved_but_the_log_says_how(kind, said):
    router = Router(replicas := fleet(), **{"kind": kind} if kind else {})
    await router.request(0.01, session="" if kind else "a session")
    await shares(router, replicas, 5)
    assert (await shares(router, replicas))[0] > 0.2
    (line,) = said
    assert (kind.__name__ if kind else "session ids") in line
    assert line.endswith('set @serve_ext.options(routing={"eject": True}).')


async def lost_share(eject, share, load, fails_slowly):
    """Two replicas of 25 requests a second each, and callers who wait 3 s."""
    chance, failed = random.Random(0), set()

    def error(meta):
        return (failed.add(meta.request_id) or KeyError()) if chance.random() < share else None

    async def is_served(number):
        with suppress(asyncio.TimeoutError):
            went_to = await asyncio.wait_for(router.request(0.2, number), 3)
            return went_to is replicas[1] or number not in failed

    replicas, calls, arrivals = fleet(2, error), [], random.Random(1)
    router, replicas[0].fails_slowly = Router(replicas, eject=eject), fails_slowly
    for number in range(int(50 * load * 60)):
        calls.append(asyncio.ensure_future(is_served(number)))
        await asyncio.sleep(arrivals.expovariate(50 * load))
    return 1 - (await asyncio.gather(*calls)).count(True) / len(calls)


@pytest.mark.parametrize(
    ("share", "load", "fails_slowly"),
    first_quick(
        [(0.3, 0.8, True), *product((0.3, 0.6, 0.9, 1), (0.2, 0.6, 0.95, 1.5), (True, False))], 4
    ),
)
@virtual
async def test_ejection_never_loses_more_than_it_saves(share, load, fails_slowly):
    without, ours = [
        await lost_share(eject, share, load, fails_slowly) for eject in (False, "auto")
    ]
    assert ours <= without + 0.02
    if load < 0.3 and share > 0.5:
        assert ours < without / 2


@virtual
async def test_a_replica_that_fails_some_is_the_last_choice_and_comes_back_under_any_load():
    replicas = fleet(2, lambda _: KeyError() if random.random() < 0.5 else None)
    await shares(router := Router(replicas), replicas, 10)
    assert router.hooks.news.ejector.last_choices() == {replicas[0].id}
    assert {await router.request(0.01) for _ in range(20)} == {replicas[1]}
    start, went_to = now(), await asyncio.gather(*(router.request(1) for _ in range(10)))
    assert (went_to.count(replicas[0]), now() - start < 1.1) == (5, True)
    replicas[0].error = lambda _: None
    await router.clients(20, lambda: 0.05, 5)
    assert not router.hooks.news.ejector.describe()


@virtual
async def test_a_class_that_reads_the_request_gets_its_second_choice_if_the_first_is_broken():
    class WithFallback(RequestRouter):
        async def choose_replicas(self, candidate_replicas, pending_request=None):
            assert len(candidate_replicas) == 4
            first = pending_request.args[0]
            return [[candidate_replicas[first]], [candidate_replicas[first - 1]]]

    router = Router(replicas := fleet(), kind=WithFallback, eject=True)
    went_to = [await router.request(0.01, args=(number % 4,)) for number in range(600)]
    assert went_to[-400::4].count(replicas[3]) > 95


@virtual
async def test_one_model_that_hangs_ejects_nobody(said):
    replicas = fleet()
    for number, each in enumerate(replicas):
        each.models, each.error = {str(number)}, lambda _: None
    await shares(router := Router(replicas), replicas, 5, lambda: str(random.randrange(4)))
    slow = [asyncio.ensure_future(router.request(20, model="0")) for _ in range(3)]
    await shares(router, replicas, 10, lambda: str(random.randrange(1, 4)))
    await asyncio.gather(*slow)
    assert not said


@virtual
async def test_a_broken_replica_is_found_though_the_router_prefers_it_for_its_node():
    replicas = fleet(node="far")
    replicas[0].node = "here"
    router = Router(replicas)
    await shares(router, replicas, 4)
    assert (await shares(router, replicas))[0] < 0.005


@virtual
async def test_one_broken_model_ejects_nobody_but_a_replica_that_breaks_all_is_ejected():
    replicas = fleet(error=lambda meta: KeyError() if meta.multiplexed_model_id == "0" else None)
    for number, each in enumerate(replicas):
        each.models = {str(2 * number), str(2 * number + 1)}
    router, model = Router(replicas), lambda: str(random.randrange(8))
    await shares(router, replicas, 20, model)
    assert (await shares(router, replicas, 10, model))[0] > 0.2
    replicas[0].error = lambda _: KeyError()
    await shares(router, replicas, 5, model)
    assert (await shares(router, replicas, 10, model))[0] < 0.005


@pytest.mark.parametrize(
    "error",
    [
        BackPressureError(1, 1),
        HTTPException(404),
        TaskCancelledError(),
        TimeoutError(OUT_OF_TIME),
    ],
    ids=lambda error: type(error).__name__,
)
@virtual
async def test_these_errors_eject_nobody(error):
    router = Router(replicas := fleet(error=lambda _: RayTaskError("f", "", error)))
    await shares(router, replicas, 5)
    assert (await shares(router, replicas))[0] > 0.2


@pytest.mark.parametrize("eject", [True, False])
@virtual
async def test_the_option_switches_it_off(eject):
    replicas = fleet(error=lambda _: RayTaskError("f", "", ActorDiedError()))
    await shares(router := Router(replicas, eject=eject), replicas, 5)
    assert ((await shares(router, replicas))[0] < 0.005) == eject


@virtual
async def test_requests_wait_for_the_sound_replica_and_the_log_says_why(mocker):
    warn = mocker.patch("serve_ext._log.warn")
    await shares(router := Router(replicas := fleet(2)), replicas, 3)
    went_to = await asyncio.gather(*(router.request(1) for _ in range(20)))
    assert went_to.count(replicas[0]) <= 1
    ejected, waits = (call.args[0] for call in warn.call_args_list)
    assert f"replica {replicas[0].id.unique_id} " in ejected
    assert "RuntimeError: 'CUDA'" in ejected
    assert "ejection has left too little capacity" in waits


@virtual
async def test_the_last_replica_is_taken_back():
    await shares(router := Router(replicas := fleet(2)), replicas, 3)
    router.update(replicas[:1])
    start = now()
    assert await shares(router, replicas, 1) == [1, 0]
    assert now() < start + 1.2


def test_the_autoscaler_keeps_another_replica_in_the_place_of_an_ejected_one():
    def desired(ejected):
        meter, tally = Meter(1, 0), Tally()
        tally.requests, tally.ejected = 1000, ejected
        meter.offer(*tally.take(0)[:3])
        for number in range(1000):
            meter.begin(number), meter.end(number + 0.6)
        return capacity.desired(load_of(meter.sample([], 1000).times(4), 1000), 0.7, 4)

    assert (desired(0), desired(1)) == (4, 5)


@pytest.mark.parametrize("rate", [0.1, 60, 5000])
def test_retries_stay_under_a_fifth_of_the_requests_when_every_one_fails(rate):
    budget, retries = RetryBudget(), 0
    for number in range(1, 3000):
        budget.deposit(number / rate)
        retries += budget.withdraw()
        assert retries <= number / 5
    assert retries > 3000 / 6


def test_a_quiet_hour_saves_no_more_retries_than_ten_seconds_do():
    budget = RetryBudget()
    for number in range(3600 * 60):
        budget.deposit(number / 60)
    assert 100 < sum(budget.withdraw() for _ in range(1000)) < 140
