"""The pure batching policy, on a virtual clock."""

import itertools
import math
import random
import statistics
import weakref
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_ext._batching.errors import is_out_of_memory
from serve_ext._batching.padding import similar_to_oldest
from serve_ext._batching.size import SizeLearner
from serve_ext._core.cost import CostModel, Observation
from testkit.batch_simulation import ARRIVALS, COSTS, Arrivals, simulate
from testkit.simulation import now
from tests.unit.helpers import first_quick

BUSY = Arrivals(clients=64)


@pytest.mark.parametrize(("curve", "pattern"), first_quick(itertools.product(COSTS, ARRIVALS), 3))
def test_no_case_serves_less_than_stock(curve, pattern):
    case = COSTS[curve], ARRIVALS[pattern]
    ours, stock = simulate(*case, seconds=30), simulate(*case, adaptive=False, limit=5, seconds=30)
    assert ours.rate >= 0.95 * stock.rate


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
    sizes = simulate(COSTS[curve], BUSY, seed, knows_lengths=lengths).sizes
    assert (statistics.median(sizes), statistics.mean(sizes) > 28) == (32, True)


def test_it_starts_at_stocks_batch_and_doubles_while_each_step_pays():
    assert sorted({*simulate(COSTS["flat"], BUSY, warm_up_s=0, seconds=0.6).sizes} - {7}) == [
        *(5, 8, 16, 32)
    ]
    assert max(simulate(lambda items, _: 0.05 * len(items), BUSY, warm_up_s=0).sizes) == 8
    assert max(simulate(COSTS["flat"], Arrivals(clients=3), warm_up_s=0).windows) == 5


@pytest.mark.parametrize("curve", ["compiled, padded", "compiled, exact"])
def test_a_sizes_first_run_is_not_taken_for_its_cost(curve):
    assert statistics.median(simulate(COSTS[curve], BUSY, warm_up_s=15, seconds=5).sizes) == 32


def test_the_cost_is_a_mean_and_not_a_typical_time():
    cost, chance = CostModel(), random.Random(0)
    estimates = []
    for _ in range(3000):
        cost.observe(Observation(1, 1, 2 if chance.random() < 0.2 else 0.2))
        estimates.append(cost.seconds(1))
    assert statistics.mean(estimates) == pytest.approx(0.56, rel=0.1)


@pytest.mark.parametrize("seed", first_quick(range(5)))
def test_batches_that_last_as_long_as_their_longest_item_are_not_cut(seed):
    def cost(lengths, chance):
        return 0.025 * max(80 if chance.random() < 0.2 else chance.randint(4, 12) for _ in lengths)

    run = partial(simulate, cost, BUSY, seed, ceiling=16, seconds=300)
    assert run().rate > 1.3 * run(adaptive=False, limit=5).rate


def test_with_the_users_limit_batches_are_as_large_as_on_stock_unless_they_say_otherwise():
    def sizes(**how):
        return simulate(COSTS["padded"], BUSY, limit=64, warm_up_s=30, seconds=20, **how).sizes

    assert set(sizes()) == {32}
    assert statistics.median(sizes(adaptive=True)) <= 2


@pytest.mark.parametrize(("how", "is_kept"), [({}, True), ({"adaptive": True}, False)])
def test_a_long_wait_is_kept(how, is_kept):
    outcome = simulate(COSTS["flat"], Arrivals(clients=2), wait_s=0.5, **how)
    assert (outcome.rate < 2 / 0.6) == is_kept


def test_a_size_below_stocks_needs_a_backlog():
    ours, stock = (
        simulate(COSTS["padded"], Arrivals(clients=3), adaptive=on, seconds=20)
        for on in ("auto", False)
    )
    assert statistics.mean(ours.sizes) >= 0.9 * statistics.mean(stock.sizes)


def failing(chance_of_a_failure):
    def cost(lengths, chance):
        if chance.random() < chance_of_a_failure(len(lengths)):
            raise ValueError
        return 0.1

    return cost


@pytest.mark.parametrize("seed", first_quick(range(0, 30, 10)))
@pytest.mark.parametrize("bad_share", [0.02, 0.002])
def test_once_settled_bad_inputs_fail_no_more_than_a_point_beyond_stock(seed, bad_share):
    cost = failing(lambda size: 1 - (1 - bad_share) ** size)
    sizes = simulate(cost, BUSY, seed, warm_up_s=200, seconds=600).sizes
    expected = sum(size * (1 - (1 - bad_share) ** size) for size in sizes) / sum(sizes)
    assert expected <= 1 - (1 - bad_share) ** 4 + 0.01


@pytest.mark.parametrize("seed", first_quick(range(0, 30, 10)))
@pytest.mark.parametrize("share", [0.01, 0.05, 0.3])
def test_errors_that_strike_all_sizes_alike_cost_no_gain(seed, share):
    outcome = simulate(failing(lambda _: share), BUSY, seed, warm_up_s=60)
    assert outcome.rate > 0.85 * (1 - share) * 32 / 0.1


def test_a_size_that_always_fails_is_tried_ever_more_rarely():
    outcome = simulate(failing(lambda size: size > 12), BUSY, warm_up_s=0, seconds=200)
    trials = [at for at, size, _ in outcome.batches if size > 12]
    gaps = [later - at for at, later in itertools.pairwise(trials)]
    assert len(gaps) >= 2
    assert all(later > 1.5 * gap for gap, later in itertools.pairwise(gaps))
    assert (statistics.median(outcome.sizes), outcome.failed_share < 0.01) == (8, True)


def test_the_gain_returns_after_an_outage():
    cost = failing(lambda _: 10 < now() < 11)
    assert statistics.median(simulate(cost, BUSY, warm_up_s=20, seconds=10).sizes) == 32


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
    learner = SizeLearner(cost := CostModel(), 32)
    for size in [1, 3, 2, 7, 5] * 20:
        learner.observe(Observation(size, size, 0.1 + 0.01 * size))
    for size in (1, 2, 4, 6):
        assert cost.seconds(size) == pytest.approx(0.1 + 0.01 * size, rel=0.1)
    assert learner.size() >= 8


def test_light_traffic_can_show_the_doctor_a_quicker_size():
    learner = SizeLearner(CostModel(), 32)
    for size in (1, 4) * 8:
        learner.observe(Observation(size, size, 0.1 * size**1.5), had_backlog=False)
    assert (learner.size(), learner.quicker_size()) == (32, 1)


@pytest.mark.parametrize("seed", first_quick(range(0, 50, 10)))
def test_trials_that_lose_cost_light_traffic_at_most_two_percent(seed):
    ours, stock = (
        simulate(COSTS["flat"], Arrivals(clients=3), seed, adaptive=on) for on in (True, False)
    )
    assert ours.rate >= 0.98 * stock.rate
    assert ours.p99_s <= stock.p99_s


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


def led_to(cause, link):
    setattr(error := ValueError(f"a model failed, with a {link}"), link, cause)
    return error


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        Exception("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer"),
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."),
        type("ResourceExhaustedError", (Exception,), {})("OOM when allocating tensor with shape"),
        ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        led_to(MemoryError(), "__cause__"),
        led_to(led_to(MemoryError(), "__context__"), "__cause__"),
    ],
    ids=lambda error: repr(error)[:40],
)
def test_a_batch_beyond_stocks_that_runs_out_of_memory_is_run_again_in_parts(error):
    def cost(lengths, chance):
        if len(lengths) > 12:
            raise error
        return 0.1

    outcome = simulate(cost, BUSY, warm_up_s=0, seconds=20)
    assert (outcome.failed_share, sum(size > 12 for size in outcome.sizes)) == (0, 1)
    assert outcome.rate > 70


def test_a_batch_that_stock_would_have_formed_is_never_run_again():
    def cost(lengths, chance):
        if len(lengths) > 2 and now() < 1:
            raise MemoryError
        return 0.1

    assert simulate(cost, BUSY, limit=64, warm_up_s=0, seconds=5).failed_share > 0


def test_torchs_own_error_is_known():
    torch = pytest.importorskip("torch")
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(caught.value)


def test_an_error_that_only_quotes_its_input_does_not_count():
    for text in "out of memory", "RESOURCE_EXHAUSTED: again":
        assert not is_out_of_memory(ValueError(f"cannot parse {text!r}"))
        assert not is_out_of_memory(led_to(RuntimeError(text), "__cause__"), ["a", text])
    assert is_out_of_memory(RuntimeError("CUDA out of memory"), ["a", "memory"])


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_tensors_of_a_failed_run_are_freed_before_its_parts_run(is_wrapped):
    class Tensor:
        def __init__(self):
            self.itself = self

    def forward(size):
        assert not live
        live.add(tensor := Tensor())
        if size > 12:
            raise MemoryError
        del tensor.itself

    def cost(lengths, chance):
        try:
            return forward(len(lengths)) or 0.1
        except MemoryError as error:
            if is_wrapped:
                raise ValueError("the model failed") from error
            raise

    live = weakref.WeakSet()
    assert simulate(cost, BUSY, warm_up_s=0, seconds=3).failed_share == 0


@given(st.lists(st.integers(0, 500), min_size=1, max_size=60), st.integers(1, 40))
def test_a_group_holds_the_oldest_item_and_is_full_when_padding_is_free(lengths, most):
    for overhead in (0, 30, math.inf):
        group = similar_to_oldest(lengths, most, overhead)
        assert group[0] == 0
        assert len(set(group)) == len(group) <= most
    assert len(group) == min(most, len(lengths))
