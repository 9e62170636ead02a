"""The pure batching policy, on a virtual clock."""

import itertools
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_ext._batching.policy.padding import similar_to_oldest
from serve_ext._batching.policy.tuner import Tuner
from testkit.batch_simulation import ARRIVALS, COSTS, Arrivals, simulate

BUSY = Arrivals(clients=64)


@pytest.mark.parametrize(("curve", "pattern"), list(itertools.product(COSTS, ARRIVALS)))
def test_no_case_loses_a_tenth_of_stocks_throughput(curve, pattern):
    ours, stock = (simulate(COSTS[curve], ARRIVALS[pattern], adaptive=on) for on in (True, False))
    assert ours.rate > 0.9 * stock.rate


@pytest.mark.parametrize("seed", range(0, 100, 10))
def test_padded_text_nears_the_best_fixed_size_and_lengths_beat_it(seed):
    def rate(**how):
        return simulate(COSTS["padded"], BUSY, seed, **how).rate

    best = rate(adaptive=False, ceiling=1)
    assert rate() > 0.8 * best
    assert rate(knows_lengths=True) > 1.1 * best


@pytest.mark.parametrize("curve", ["flat", "noisy"])
@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize("seed", range(0, 50, 10))
def test_where_bigger_is_better_it_stays_at_the_ceiling(curve, lengths, seed):
    assert statistics.mean(simulate(COSTS[curve], BUSY, seed, knows_lengths=lengths).sizes) > 28


@pytest.mark.parametrize("slow_calls", [1, 2])
def test_slow_first_calls_do_not_mislead(slow_calls):
    calls = itertools.count()

    def cost(lengths, chance):
        return COSTS["flat"](lengths, chance) + (4 if next(calls) < slow_calls else 0)

    assert statistics.mean(simulate(cost, BUSY, warm_up_s=15).sizes) > 30


def test_it_follows_a_changing_workload():
    tuner = Tuner()
    phases = (("flat", 32), ("padded", 1), ("flat", 32), ("stepped", 8))
    for number, (curve, size) in enumerate(phases):
        how = {"tuner": tuner, "start_s": 60 * number, "warm_up_s": 30, "seconds": 20}
        sizes = simulate(COSTS[curve], BUSY, **how).sizes
        assert statistics.median(sizes) in (size, size + 1)


def test_until_there_is_evidence_it_does_as_stock():
    ours, stock = (
        simulate(COSTS["flat"], BUSY, adaptive=on, warm_up_s=0, seconds=1) for on in (True, False)
    )
    assert ours == stock


@given(st.lists(st.integers(0, 500), min_size=1, max_size=60), st.integers(1, 40))
def test_a_group_holds_the_oldest_item_and_is_full_when_padding_is_free(lengths, most):
    for overhead in (0, 30, math.inf):
        group = similar_to_oldest(lengths, most, overhead)
        assert group[0] == 0
        assert len(set(group)) == len(group) <= most
    assert len(group) == min(most, len(lengths))
