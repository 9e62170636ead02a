"""The pure batching policy, on a virtual clock."""

import itertools
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_ext._batching.policy.padding import similar_to_oldest
from serve_ext._batching.policy.size import Observation, SizeLearner
from testkit.batch_simulation import ARRIVALS, COSTS, Arrivals, simulate
from testkit.simulation import now
from tests.unit.helpers import first_quick

BUSY = Arrivals(clients=64)


@pytest.mark.parametrize(
    ("curve", "pattern"), first_quick(list(itertools.product(COSTS, ARRIVALS))[::5], 3)
)
def test_no_case_loses_a_tenth_of_stocks_throughput(curve, pattern):
    case = COSTS[curve], ARRIVALS[pattern]
    ours, stock = simulate(*case, seconds=30), simulate(*case, adaptive=False, limit=5, seconds=30)
    assert ours.rate > 0.9 * stock.rate


@pytest.mark.parametrize("seed", first_quick(range(0, 100, 20)))
def test_padded_text_nears_the_best_fixed_size_and_lengths_beat_it(seed):
    def rate(**how):
        return simulate(COSTS["padded"], BUSY, seed, **how).rate

    best = rate(adaptive=False, ceiling=1)
    assert rate() > 0.85 * best
    assert rate(knows_lengths=True) > 1.1 * best


@pytest.mark.parametrize("curve", ["flat", "noisy"])
@pytest.mark.parametrize("lengths", first_quick([False, True]))
@pytest.mark.parametrize("seed", first_quick(range(0, 50, 10)))
def test_where_bigger_is_better_it_stays_at_the_ceiling(curve, lengths, seed):
    assert statistics.median(simulate(COSTS[curve], BUSY, seed, knows_lengths=lengths).sizes) == 32


def test_a_costly_trial_of_a_larger_size_does_not_stop_trials_of_smaller_ones():
    sizes = SizeLearner(32)
    for _ in range(3):
        sizes.observe(Observation(4, 4, 0.2))
    assert (sizes.size(), sizes.trials()) == (8, [1, 2, 4, 16])
    sizes.observe(Observation(16, 16, 3, instead_of=8))
    assert sizes.trials()
    assert max(sizes.trials()) < sizes.size()


def test_a_small_batch_that_is_slower_than_expected_does_not_lower_the_size():
    sizes = SizeLearner(8)
    sizes.observe(Observation(8, 8, 0.1))
    sizes.observe(Observation(1, 1, 0.1, instead_of=8))
    assert sizes.size() == 8


def test_a_first_guess_that_proves_far_too_large_is_not_run_again():
    count = itertools.count()

    def cost(lengths, chance):
        # The first texts happen to be short, so 32 of them seem sure to be quick.
        return COSTS["padded"]([12 if next(count) < 16 else each for each in lengths], chance)

    for seed in range(6):
        count = itertools.count()
        outcome = simulate(
            cost, Arrivals(clients=64, stagger_s=0.005), seed, warm_up_s=0, seconds=15
        )
        assert sum(size > 16 for size in outcome.sizes) <= 1


@pytest.mark.parametrize("slow_calls", first_quick([2, 1]))
def test_slow_first_calls_do_not_mislead(slow_calls):
    calls = itertools.count()

    def cost(lengths, chance):
        return COSTS["flat"](lengths, chance) + (4 if next(calls) < slow_calls else 0)

    assert statistics.mean(simulate(cost, BUSY, warm_up_s=15).sizes) > 30


@pytest.mark.slow
def test_it_follows_a_changing_workload():
    phases = (("flat", 32), ("padded", 1), ("flat", 32), ("stepped", 8))

    def cost(lengths, chance):
        return COSTS[phases[min(3, int(now() // 90))][0]](lengths, chance)

    batches = simulate(cost, BUSY, warm_up_s=0, seconds=360).batches
    for number, (_, size) in enumerate(phases):
        sizes = [each for at, each, _ in batches if 60 <= at - 90 * number < 90]
        assert statistics.median(sizes) in (size, size + 1)


def test_light_traffic_teaches_the_cost_of_a_size_with_no_trial():
    learner = SizeLearner(32)
    for size in [1, 3, 2, 7, 5] * 20:
        learner.observe(Observation(size, size, 0.1 + 0.01 * size))
    for size in (1, 2, 4, 6):
        assert learner.cost(size) == pytest.approx(0.1 + 0.01 * size, rel=0.1)
    assert learner.size() >= 8


def test_light_traffic_can_show_that_batching_saves_nothing():
    learner = SizeLearner(32)
    for size in (1, 2, 1, 2, 1):
        learner.observe(Observation(size, size, 0.5 * size))
    assert learner.size() == 1


def test_a_trial_that_loses_is_not_repeated_on_light_traffic():
    ours, stock = (
        simulate(COSTS["flat"], Arrivals(clients=3), adaptive=on, seconds=20)
        for on in (True, False)
    )
    assert ours.p99_s < 1.2 * stock.p99_s


@pytest.mark.parametrize("clients", [2, 4])
def test_clients_that_take_turns_at_the_model_are_brought_together(clients):
    apart = Arrivals(clients=clients, stagger_s=0.02)
    ours, stock = (simulate(COSTS["flat"], apart, adaptive=on, seconds=10) for on in (True, False))
    assert max(stock.sizes) < clients
    assert statistics.median(ours.sizes) == clients


def test_unrelated_arrivals_are_seldom_held_back():
    ours, stock = (
        simulate(COSTS["flat"], Arrivals(load=0.05), adaptive=on) for on in (True, False)
    )
    assert ours.p99_s < 1.05 * stock.p99_s


def test_after_running_out_of_memory_batches_stay_well_below_that_size():
    def cost(lengths, chance):
        if len(lengths) > 12:
            raise MemoryError
        return 0.1

    outcome = simulate(cost, BUSY, warm_up_s=1)
    assert set(outcome.sizes) <= set(range(1, 9))
    assert outcome.rate > 70


def test_until_there_is_evidence_it_does_as_stock():
    assert simulate(COSTS["flat"], BUSY, warm_up_s=0, seconds=1).sizes[:2] == [32, 32]


@given(st.lists(st.integers(0, 500), min_size=1, max_size=60), st.integers(1, 40))
def test_a_group_holds_the_oldest_item_and_is_full_when_padding_is_free(lengths, most):
    for overhead in (0, 30, math.inf):
        group = similar_to_oldest(lengths, most, overhead)
        assert group[0] == 0
        assert len(set(group)) == len(group) <= most
    assert len(group) == min(most, len(lengths))
