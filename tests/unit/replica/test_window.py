"""A replica's window: the pure policy, and the real queue behind it on a virtual clock."""

import asyncio
import random
import statistics
from functools import partial
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_ext._core.protocol import LoadReport, WindowReport
from serve_ext._replica.payloads import bytes_of
from serve_ext._replica.window import ModelsInUse
from serve_ext._replica.window_policy import PAYLOAD_BYTES, Bound, Need, WindowPolicy
from serve_ext._routing.replica_view import ReplicaView, Siblings
from testkit.batch_simulation import DEFAULT_LIMIT, Arrivals, simulate
from tests.unit.helpers import first_quick


def random_model(seed):
    """Seconds for a batch, from nearly all fixed cost to nearly all cost for each item."""
    chance = random.Random(seed)
    fixed_s, item_s = (10 ** chance.uniform(-2.3, -0.5) for _ in range(2))
    item_s *= chance.choice([0.01, 1])
    return (lambda size: fixed_s + item_s * size), chance.choice([4, 16, 32, 50]), chance


@pytest.mark.parametrize("seed", first_quick(range(25), 6))
def test_the_window_keeps_the_model_busy_and_drains_in_time(seed):
    seconds, ceiling, chance = random_model(seed)
    timeout_s = chance.choice([4, 20])
    run = partial(
        simulate,
        lambda items, _: seconds(len(items)),
        Arrivals(clients=150),
        seed,
        ceiling=ceiling,
        warm_up_s=10 + 3 * seconds(ceiling),
        seconds=20,
    )
    outcome = run(timeouts={"graceful_shutdown_timeout_s": timeout_s})
    assert outcome.rate >= 0.94 * run(adaptive=False, limit=DEFAULT_LIMIT).rate
    for _, _, window in outcome.batches:
        assert DEFAULT_LIMIT <= window <= 2 * ceiling
        assert window / outcome.rate <= timeout_s
    if 4 * seconds(ceiling) < timeout_s:
        assert outcome.rate >= 0.9 * ceiling / seconds(ceiling)


def test_where_batching_saves_nothing_the_window_is_rays_default():
    outcome = simulate(lambda items, _: 0.2 * len(items), Arrivals(clients=64), warm_up_s=60)
    # It opens only for a trial of the next size.
    assert (statistics.median(outcome.windows), max(outcome.windows)) == (DEFAULT_LIMIT, 16)


@pytest.mark.parametrize("seed", range(20))
def test_where_a_batch_saves_nothing_a_busy_machine_does_not_widen_the_window(seed):
    def cost(items, chance):
        return 0.04 * len(items) + chance.expovariate(1 / 0.005)

    outcome = simulate(cost, Arrivals(clients=100), seed, warm_up_s=0, seconds=5)
    assert max(outcome.windows) <= 24


def test_max_queued_requests_still_bounds_the_wait():
    timeouts = {"max_queued_requests": 0}
    outcome = simulate(lambda items, _: 0.1 * len(items), Arrivals(clients=80), timeouts=timeouts)
    assert max(outcome.windows) <= 10


def test_a_size_on_trial_has_no_more_than_the_next_batch_behind_it():
    batches = simulate(lambda items, _: 0.1, Arrivals(clients=200), warm_up_s=0, seconds=2).batches
    firsts = {size: window for _, size, window in reversed(batches)}
    assert (firsts[16], batches[-1][1:]) == (32, (32, 64))


def test_with_a_length_function_enough_calls_are_let_in_to_choose_from():
    def padded(items, _):
        return 0.002 * len(items) * max(items)

    outcome = simulate(padded, Arrivals(clients=64), knows_lengths=True)
    assert min(outcome.windows) > DEFAULT_LIMIT


def test_a_cold_replica_admits_what_a_stock_one_would():
    first = simulate(lambda items, _: 0.1, Arrivals(clients=96), warm_up_s=0, seconds=1).batches[0]
    assert first[1:] == (DEFAULT_LIMIT, DEFAULT_LIMIT)


def earned(*needs, ceiling=64):
    window = WindowPolicy(5, ceiling)
    for _ in range(10):
        for function, need in enumerate(needs):
            window.learn(function, need)
    return window


def test_failures_outside_batches_close_it_only_if_they_depend_on_it():
    def settled(fails):
        window, chance, sizes = earned(Need(Bound(64, "batch size"))), random.Random(0), []
        for _ in range(20_000):
            sizes.append(held := window.bound().requests)
            window.note_outcome(held, chance.random() < fails(held))
        return statistics.mean(sizes[1000:])

    assert settled(lambda held: 0.7 * (held > 5)) < 5.5
    assert settled(lambda held: 0.2) > 60


needs = st.builds(lambda requests: Need(Bound(requests, "batch size")), st.integers(1, 600))


@given(
    st.integers(5, 900),
    st.lists(needs, max_size=3),
    st.none() | st.integers(0, 2000),
    st.lists(st.floats(0, 1e10), max_size=5),
)
def test_whatever_it_is_told_it_lies_between_the_default_and_the_sized_limit(
    ceiling, asked, downstream, payloads
):
    window = earned(*asked, ceiling=ceiling)
    window.downstream = downstream
    for size in payloads:
        window.note_payload(size)
    assert 5 <= window.bound().requests <= ceiling


@pytest.mark.parametrize("is_an_argument", [False, True])
def test_large_payloads_wait_outside_whether_they_came_so_or_were_decoded(is_an_argument):
    window = earned(Need(Bound(64, "batch size")))
    window.note_payload(200_000, not is_an_argument)
    window.note_payload(PAYLOAD_BYTES / 6, is_an_argument)
    assert window.bound() == (6, "payload bytes")


def test_time_outside_batches_counts_against_the_timeouts():
    window = earned(Need(Bound(64, "batch size"), item_s=0.003, stock_s=0.2))
    window.timeouts = {"graceful_shutdown_timeout_s": 20}

    def after_requests_of(seconds):
        for _ in range(500):
            window.note_time_outside(seconds)
        return window.bound()

    assert after_requests_of(0.001) == (64, "batch size")
    assert after_requests_of(0.3) == (33, "work outside batches")
    assert after_requests_of(3) == (5, "Ray's default")
    assert after_requests_of(0.001) == (64, "batch size")


@pytest.mark.parametrize(
    "value",
    [
        b"x" * 8000,
        "x" * 8000,
        np.zeros(1000),
        [b"x" * 80] * 100,
        {"image": [np.zeros(500)] * 2},
        PIL.Image.new("RGB", (50, 40)),
        SimpleNamespace(pixels=np.zeros(1000)),
        [0.5] * 1000,
    ],
    ids=["bytes", "text", "array", "list", "nested", "image", "object", "numbers"],
)
def test_payloads_are_weighed(value):
    assert bytes_of(value) == 8000


def test_weighing_runs_no_code_of_the_users_and_ends():
    class Proxy:
        def __getattr__(self, name):
            raise asyncio.CancelledError

    loop = []
    loop.append(loop)
    assert bytes_of(Proxy()) == bytes_of(loop) == 8


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 20)), max_size=100))
def test_no_more_models_are_in_use_than_fit(events):
    models, running = ModelsInUse(8), []
    for ends, number in events:
        if ends and running:
            models.end(running.pop(number % len(running)))
        elif models.fits(f"m{number}", len(running)):
            models.start(f"m{number}")
            running.append(f"m{number}")
        else:
            assert len(set(running)) == 8
        assert len(set(running)) <= 8


@given(st.integers(0, 10**6), st.integers(1, 10**6), st.booleans())
def test_a_reply_carries_the_window_and_a_plain_count_carries_none(ongoing, window, is_growing):
    load = WindowReport(ongoing, window, is_growing)
    assert (WindowReport.unpack(load.pack()), WindowReport.unpack(ongoing)) == (load, None)


def test_a_router_gives_a_new_replica_only_its_first_window_and_asks_while_that_grows():
    siblings = Siblings()
    siblings.first_window = 5
    view = ReplicaView(64, siblings)
    view.probed(view.stamp(), LoadReport(ongoing=59), 0)
    stamps = [view.assigned(str(number), 0) for number in range(5)]
    for stamp in stamps:
        view.own.lease(stamp.order, 0)
    assert (view.has_room(0), view.frees_unseen(0)) == (False, False)
    view.acknowledged(stamps[-1], 5, 5, True, 0)
    assert (view.has_room(0), view.frees_unseen(0)) == (False, True)


def test_lists_narrow_the_window_only_when_their_items_would_take_too_long():
    window = earned(Need(Bound(64, "batch size"), item_s=0.005))
    window.timeouts = {"graceful_shutdown_timeout_s": 20}

    def after_requests_with(items):
        for _ in range(500):
            window.note_request()
            window.note_list(items)
        return window.bound()

    assert after_requests_with(10) == (64, "batch size")
    assert after_requests_with(190) == (10, "list items")
    assert after_requests_with(10_000) == (5, "Ray's default")
    assert after_requests_with(0) == (64, "batch size")
    assert not window.has_lists


@pytest.mark.parametrize("stagger_s", [0, 0.05])
@pytest.mark.parametrize("tokens", [70, 100, 130, 300, 450, 900, None])
def test_batches_in_tokens_fill_and_the_window_counts_their_requests(tokens, stagger_s):
    size_fn = (lambda items: tokens * len(items)) if tokens else sum
    full = 2000 // (tokens or 23)
    outcome = simulate(
        lambda items, chance: 0.2 * chance.lognormvariate(0, 0.05),
        Arrivals(clients=100, stagger_s=stagger_s),
        ceiling=2000,
        size_fn=size_fn,
        seconds=10,
        timeouts={"graceful_shutdown_timeout_s": 4},
    )
    assert outcome.rate > 0.85 * min(full, 32) / 0.2
    assert max(window for *_, window in outcome.batches) <= max(DEFAULT_LIMIT, 3 * full)
