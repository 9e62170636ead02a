import asyncio
import itertools
import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serve_ext._core.overload import Outlook
from serve_ext._core.request import HIGH, LOW, NORMAL
from serve_ext._core.wait_queue import WaitQueue
from serve_ext._core.waiter import Waiter
from testkit.queue_simulation import Request, Server, poisson
from testkit.simulation import now, on_virtual_clock

RUN_S, CAPACITY = 0.05, 20
STYLES = {
    "budget": {"budget_s": 1, "patience_s": 1},
    "shed": {"budget_s": 1, "patience_s": 1, "shed": True},
    "hang up": {"patience_s": 1},
    "hang up within a long budget": {"budget_s": 60, "patience_s": 1},
}
styles = pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)


def served(requests, slots=1):
    async def run():
        await Server(slots).run(requests)

    on_virtual_clock(run())
    return requests


def offered(load, seconds=30, seed=0, start=0, slots=1, spread=0.2, **terms):
    chance = random.Random(seed)
    return [
        Request(at, slots * RUN_S * chance.uniform(1 - spread, 1 + spread), **terms)
        for at in poisson(load * CAPACITY, seconds, chance, start)
    ]


def goodput(requests, start=5, end=30):
    answered = [each for each in requests if each.outcome == "answered"]
    return sum(start <= each.ended_at < end for each in answered) / (end - start) / CAPACITY


any_request = st.builds(
    Request,
    at=st.floats(0, 3),
    run_s=st.sampled_from([0.001, 0.05, 0.3, 2.0]),
    budget_s=st.sampled_from([0.0, 0.01, 0.5, 5.0, math.inf]),
    patience_s=st.sampled_from([0.02, 0.5, 5.0, math.inf]),
    priority=st.sampled_from([HIGH, NORMAL, LOW]),
    shed=st.booleans(),
)


@settings(max_examples=60)
@given(st.lists(any_request, max_size=60), st.integers(1, 3))
def test_every_request_ends_and_only_one_that_asked_for_it_is_refused(requests, slots):
    for each in served(requests, slots):
        may_be_refused = each.shed and each.budget_s < math.inf
        assert each.outcome is not None
        assert each.outcome != "refused" or may_be_refused
        assert each.outcome == "answered" or may_be_refused or each.patience_s < math.inf


@settings(max_examples=15)
@given(
    st.integers(0, 1000),
    st.sampled_from(list(STYLES.values())),
    st.sampled_from([HIGH, NORMAL, LOW]),
    st.sampled_from([HIGH, NORMAL, LOW]),
    st.sampled_from([0.0, 0.5, math.inf]),
)
def test_a_patient_request_never_starves_in_a_flood(seed, style, theirs, mine, unenforced_s):
    patient = Request(3, RUN_S, budget_s=unenforced_s, priority=mine)
    served([*offered(3, 12, seed, priority=theirs, **style), patient])
    assert patient.ended_at < 8


@settings(max_examples=25)
@given(st.integers(0, 1000), st.floats(0.5, 3), st.sampled_from([1000.0, math.inf]))
def test_with_nobody_late_the_order_is_that_of_arrival(seed, load, budget_s):
    starts = [each.started_at for each in served(offered(load, 3, seed, budget_s=budget_s))]
    assert starts == sorted(starts)


@styles
@pytest.mark.parametrize(("load", "slots"), [(1.2, 1), (2, 1), (5, 1), (1.2, 5), (2, 5)])
def test_an_overloaded_queue_still_answers_at_its_capacity(style, load, slots):
    assert goodput(served(offered(load, slots=slots, **style), slots)) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_a_queue_that_shedding_keeps_empty_still_knows_that_it_is_overloaded(seed):
    """The work takes most of a budget, so next to no request can afford to wait."""
    requests = offered(2, seed=seed, slots=12, spread=0.6, **STYLES["shed"])
    assert goodput(served(requests, 12)) > 0.9


def test_callers_whose_patience_varies_are_served_too():
    requests, chance = offered(3, slots=4), random.Random(1)
    for each in requests:
        each.patience_s = chance.uniform(0.5, 3)
    assert goodput(served(requests, 4)) > 0.85


@styles
def test_below_capacity_next_to_nothing_is_lost(style):
    outcomes = Counter(each.outcome for each in served(offered(0.7, 200, **style)))
    assert outcomes["answered"] > 0.998 * outcomes.total()


@styles
def test_arrival_order_and_latency_return_when_the_overload_ends(style):
    calm = offered(0.5, 10, start=10, **style)
    served([*offered(5, 10, **style), *calm])
    later = [each for each in calm if each.at > 12]
    assert max(each.ended_at - each.at for each in later) < 0.4
    assert [each.started_at for each in later] == sorted(each.started_at for each in later)


@styles
def test_requests_are_tried_after_a_slow_spell(style):
    slow = [Request(at, 10, budget_s=60) for at in range(0, 50, 10)]
    after = offered(0.5, 10, start=51, **style)
    served(slow + after)
    assert after[0].outcome == "answered"
    assert {each.outcome for each in after if each.at > 56} == {"answered"}


def test_a_request_that_is_shed_hears_so_long_before_its_time_is_up():
    requests = served(offered(5, **STYLES["shed"]))
    waits = sorted(each.ended_at - each.at for each in requests if each.outcome == "refused")
    assert waits[len(waits) * 8 // 10] < 0.05
    assert Counter(each.outcome for each in requests)["cancelled"] < 0.01 * len(requests)


def test_a_late_request_is_passed_over_and_tried_when_nobody_else_waits():
    history = [Request(at, 0.5) for at in range(10)]
    first, late, in_time = Request(20, 0.5), Request(20.1, 0.5, 0.6), Request(20.2, 0.5, 5)
    served([*history, first, late, in_time])
    assert first.started_at < in_time.started_at < late.started_at < 22


def test_one_caller_who_cancels_many_requests_changes_no_order():
    requests = [Request(n / 1000, RUN_S, patience_s=0.5 if n % 2 else 99) for n in range(100)]
    starts = [each.started_at for each in served(requests)[::2]]
    assert starts == sorted(starts)


def test_clients_that_timed_out_in_a_stall_do_not_keep_timing_out():
    """They wait 0.7 s of their 1 s in arrival order. Serving the newest first would lose some."""
    requests = []

    async def run():
        server = Server()

        async def client():
            while now() < 40:
                requests.append(Request(now(), 0.3 if 5 < now() < 10 else RUN_S, patience_s=1))
                await server.call(requests[-1])

        await asyncio.gather(*(client() for _ in range(14)))

    on_virtual_clock(run())
    assert "cancelled" in {each.outcome for each in requests}
    assert {each.outcome for each in requests if each.at > 20} == {"answered"}


@pytest.mark.parametrize("seed", range(5))
def test_a_lower_priority_never_waits_less_than_it_would_have(seed):
    def starts(priority):
        chance, requests = random.Random(seed), offered(2, seconds=10, seed=seed)
        for each in (marked := chance.sample(requests, 8)):
            each.priority = priority
        served(requests)
        return [each.started_at for each in marked]

    # The others among them, which now wait, no longer stand in its way.
    slack_s = 8 * 1.2 * RUN_S
    assert all(
        low > usual - slack_s for low, usual in zip(starts(LOW), starts(NORMAL), strict=True)
    )


def test_priorities_are_strict_but_for_a_small_share():
    requests = [Request(0, 0.01, priority=each) for each in (LOW, NORMAL, HIGH) * 1000]
    first = sorted(served(requests), key=lambda each: each.started_at)[:1000]
    shares = Counter(each.priority for each in first)
    assert 50 <= shares[LOW] <= 70
    assert 50 <= shares[NORMAL] <= 70
    for priority in shares:
        starts = [each.started_at for each in requests if each.priority == priority]
        assert starts == sorted(starts)


@pytest.mark.parametrize("style", [STYLES["shed"], STYLES["hang up"]])
def test_the_work_for_a_request_does_not_grow_with_the_backlog(style, mocker):
    def judgements(waiting):
        spy = mocker.spy(Outlook, "is_late")
        chance, scale = random.Random(0), waiting / CAPACITY
        terms = {key: value if key == "shed" else value * scale for key, value in style.items()}
        moments = poisson(2 * CAPACITY, 2 * scale, chance)
        served([Request(at, RUN_S, priority=chance.randrange(3), **terms) for at in moments])
        mocker.stop(spy)
        return spy.call_count / len(moments)

    assert judgements(300) < 2 * judgements(30) < 20


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_retries_go_back_to_their_places_in_whatever_order_they_are_refused(order):
    queue, requests = WaitQueue(None, lambda: 9.0, None), [Waiter() for _ in range(5)]
    for since, request in enumerate(requests):
        request.since = since
    for index in (3, 4, *order):
        queue.add(requests[index], is_retry=index < 3)
    assert queue.upcoming(5) == requests
