"""Load, capacity and the replica count, on a virtual clock."""

import math
import statistics
from types import SimpleNamespace

import pytest
from ray.serve.config import AutoscalingConfig

from serve_ext._autoscaling import capacity
from serve_ext._autoscaling.capacity import CapacityPolicy
from serve_ext._core.stats import Tally
from serve_ext._replica.load import SPAN, load_of, total
from serve_ext._replica.meter import Meter, Work
from testkit.batch_simulation import COSTS, Arrivals, simulate
from testkit.fleet_simulation import Fleet, Model
from tests.unit.helpers import first_quick

QUICK = {"upscale_delay_s": 20, "downscale_delay_s": 40}


def steps(*loads, each_s=300):
    return lambda at: loads[int(at // each_s)]


@pytest.mark.parametrize("seed", first_quick(range(6)))
@pytest.mark.parametrize("curve", ["flat", "linear", "noisy", "stepped", "padded"])
def test_capacity_is_known_under_load_and_from_light_traffic_if_cost_is_a_line(curve, seed):
    """The policy reads the mean of a replica's reports, so that is what must be right."""
    busy = simulate(COSTS[curve], Arrivals(clients=96), seed)
    # Capacity is that of the best size, which on padded text is 1.
    singly = simulate(COSTS[curve], Arrivals(clients=96), seed, adaptive=False, ceiling=1)
    assert 0.75 * busy.rate < busy.mean_capacity < 1.25 * max(busy.rate, singly.rate)
    if curve not in ("stepped", "padded"):
        light = simulate(COSTS[curve], Arrivals(load=0.4), seed)
        assert statistics.mean(light.sizes) < 20
        assert 0.7 < light.mean_capacity / busy.rate < 1.4


def test_capacity_is_that_of_the_present_mix_of_lengths():
    busy = simulate(COSTS["padded"], Arrivals(clients=64), knows_lengths=True, seconds=20)
    assert 0.75 < busy.capacity / busy.rate < 1.25


@pytest.mark.parametrize("seconds", [1.5, 3, 6])
def test_a_new_replica_does_not_underrate_itself(seconds):
    arrivals = Arrivals(load=0.25)
    cold = simulate(lambda *_: 0.5, arrivals, ceiling=16, warm_up_s=0, seconds=seconds)
    assert 0.75 < cold.capacity / 32 < 1.5


@pytest.mark.parametrize("seed", first_quick(range(6), 2))
@pytest.mark.parametrize(("slower", "counts"), [(1, [1, 3, 1]), (3, [2, 5, 2])])
def test_steps_of_load_end_at_the_ideal_count(slower, counts, seed):
    """Each load calls for half a replica less, as a need within noise of a count may get either."""
    model = Model(16, 0.8 * slower, 0.0125 * slower)
    load = steps(*(0.7 * (count - 0.5) for count in counts))
    targets = Fleet(model, load, settings=QUICK, seed=seed).run(900).targets
    assert [targets[at] for at in (290, 590, 890)] == counts


@pytest.mark.parametrize("seed", first_quick(range(6)))
@pytest.mark.parametrize(
    ("load", "counts"), [(0.2, {1}), (1.1, {2}), (1.4, {2, 3}), (2.1, {3, 4}), (6, {9})]
)
def test_a_steady_load_brings_no_changes_even_when_the_controller_restarts(load, counts, seed):
    fleet = Fleet(Model(), lambda _: load, settings=QUICK, restart_controller_at=700, seed=seed)
    outcome = fleet.run(1000)
    assert (outcome.changes(after_s=400), outcome.replicas[-1] in counts) == (0, True)


def test_what_is_shed_is_seen_in_one_step():
    outcome = Fleet(Model(), steps(0.3, 7, each_s=100), settings={}, most_queued=4).run(200)
    assert outcome.shed
    assert 9 <= next(count for count in outcome.targets if count > 1) <= 12


def test_a_bulk_backlog_climbs_to_the_most_and_comes_down_once():
    settings = {**QUICK, "max_replicas": 6}
    targets = Fleet(Model(), lambda _: 0.2, settings=settings, bulk=(400, 30_000)).run(700).targets
    peak = targets.index(6)
    assert (targets[:peak], targets[peak:]) == (
        sorted(targets[:peak]),
        sorted(targets[peak:])[::-1],
    )
    assert targets[-1] == 1


def test_it_scales_to_zero_and_back():
    settings = {**QUICK, "min_replicas": 0, "initial_replicas": 1}
    outcome = Fleet(Model(), steps(1, 0, 0.01, 1), settings=settings).run(1200)
    assert [outcome.replicas[at] for at in (290, 590, 1190)] == [2, 0, 2]


def test_rays_policy_decides_once_the_reports_are_stale():
    targets = Fleet(Model(), lambda _: 1, settings=QUICK, reports_stop_at=200).run(300).targets
    assert (targets[199], targets[-1] > 5) == (2, True)


def test_a_fault_of_ours_leaves_it_to_rays_policy(faults):
    point = SimpleNamespace(timestamp=1, value=1)
    context = SimpleNamespace(
        config=AutoscalingConfig(), current_time=1, raw_metrics={SPAN: {"replica": [point]}}
    )
    assert CapacityPolicy(0.7, lambda _: (4, {}))(context) == (4, {})
    assert faults.pop() == "autoscaling on capacity"


def held(meter, requests, seconds, *functions):
    for _ in range(requests):
        meter.offer(1, 0)
        meter.begin(0)
    return load_of(meter.sample(functions, seconds), seconds)


def test_without_batches_the_load_is_the_share_of_the_slots():
    assert held(Meter(10, 0), 4, 30).offered == pytest.approx(0.4)


def test_the_functions_of_a_replica_add_up():
    first, second = Work("a", 100, 0, 100, 0.03), Work("b", 100, 0, 100, 0.06)
    assert held(Meter(64, 0), 5, 30, first, second).offered == pytest.approx(0.3)


def test_a_function_that_has_never_succeeded_silences_nothing():
    broken, working = Work("a", 100, 0, 0, None), Work("b", 100, 0, 100, 0.06)
    assert held(meter := Meter(64, 0), 5, 30, broken, working).offered == pytest.approx(0.2)
    # Its failed calls are not charged later.
    assert meter.sample([Work("a", 110, 0, 0, 0.01)], 40).batches_s == pytest.approx(0.1)


def test_lists_count_by_their_items_but_one_list_needs_one_replica():
    def need(lists, items):
        load = held(Meter(64, 0), lists, 30, Work("a", lists * items, 0, 30 * lists, 0.1))
        return math.ceil(capacity.needed(load, 0.7))

    assert [need(4, 10), need(4, 200), need(1, 100_000)] == [1, 4, 2]


def test_a_long_list_is_load_for_as_long_as_it_runs():
    meter = Meter(64, 0)
    held(meter, 1, 30, Work("a", 3000, 2700, 30, 0.1))
    later = load_of(meter.sample([Work("a", 3000, 2400, 1000, 0.1)], 60), 30)
    assert (later.offered, later.capacity) == (pytest.approx(1), pytest.approx(10))


def test_a_callers_unsent_items_are_a_backlog():
    meter = Meter(64, 0)
    meter.offer(0, 30 * 3000)
    load = held(meter, 20, 30, Work("a", 20, 0, 600, 0.1))
    assert load.backlog_s == pytest.approx(300)
    assert capacity.desired(load, 0.7, current=1) == 11


def test_a_tally_tells_of_each_request_once():
    tally = Tally()
    tally.requests = 7
    assert [tally.take(0) for _ in range(2)] == [(7, 0, 0, 0), (0, 0, 0, 0)]
    assert load_of(total([]), 1) == (0, 0, 0, 0, 0, None, 0)
