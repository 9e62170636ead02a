"""Fair shares in the one queue. A server that takes no real time works through it."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from serve_ext._core import accounts, tenants
from serve_ext._core.cost import CostModel
from serve_ext._core.request import HIGH, LOW, NO_TERMS, NORMAL, Flow, Terms
from serve_ext._core.tenants import Usage, name_of
from serve_ext._core.wait_queue import WaitQueue
from serve_ext._core.waiter import Waiter


class Server:
    def __init__(self, costs=None):
        self.now, self.costs, self.timers, self.shed = 0.0, costs or {}, [], []
        timer = SimpleNamespace(call_later=self._call_later)
        self.queue = WaitQueue(timer, lambda: self.now, lambda *_: None, self.shed.append)
        self.queue.price = lambda tenant: self.costs.get(tenant, 1)

    def _call_later(self, delay, callback, *args, context=None):
        self.timers.append(timer := [callback, args])
        return SimpleNamespace(cancel=timer.clear)

    def add(self, tenant, count=1, group=None, flow=None, **terms):
        for _ in range(count):
            request = Waiter()
            request.terms = Terms(tenant=tenant, **terms) if tenant or terms else NO_TERMS
            request.since, request.group, request.flow = self.now, group, flow
            request.cost = CostModel()
            self.queue.add(request)
        return request

    def serve(self, count, batch=1):
        served = []
        while len(served) < count and self.queue.size:
            taken = self.queue.upcoming(batch, self.queue.leaders()[0].group)
            self.now += sum(self.queue.price(each.terms.tenant) for each in taken)
            self.queue.serve(taken, self.now)
            served += [each.terms.tenant for each in taken]
        return served


@pytest.mark.parametrize("seed", range(40))
def test_backlogged_tenants_have_the_models_time_by_their_weights(seed):
    chance = random.Random(seed)
    names = ["", *"abcd"][chance.randrange(2) : chance.randint(3, 5)]
    costs = {name: chance.choice([1, 1, 10]) for name in names}
    weights = {name: chance.choice([0, 1, 3]) if name else 0 for name in names}
    server, batch, groups = Server(costs), chance.choice([1, 8]), chance.choice([1, 3])
    flows = {name: chance.choice([None, Flow()]) for name in names}
    for name in names:
        for _ in range(700):
            server.add(name, 1, chance.randrange(groups), flows[name], weight=weights[name])
    served = Counter(server.serve(600, batch))
    had = [served[name] * costs[name] / (weights[name] or 1) for name in names]
    # The bound of the Virtual Token Counter: twice the most that one step can take.
    assert max(had) - min(had) <= 2 * max(costs.values())
    assert server.serve(10_000, batch) and not server.queue.size


@pytest.mark.parametrize("seed", range(40))
def test_what_is_upcoming_is_what_would_be_served_and_nothing_is_left(seed):
    chance, server = random.Random(seed), Server({"0": 0.37, "1": 2.9})
    waiting, queue, flow = [], server.queue, Flow()
    for step in range(300):
        name = chance.choice(["", "0", "1", "2", f"new {step}"]) if step > 10 else ""
        priority = chance.choice([NORMAL, NORMAL, HIGH, LOW])
        waiting.append(server.add(name, 1, None, chance.choice([None, flow]), priority=priority))
        if chance.random() < 0.2:
            queue.leave(chance.choice(waiting), has_given_up=False)
        if chance.random() < 0.2 and (last := queue.least_urgent()):
            queue.leave(last, has_given_up=False)
            queue.add(last, is_retry=True)
        assert sorted(map(id, queue.upcoming(1000))) == sorted(map(id, queue))
        server.serve(chance.choice([0, 0, 1]), chance.choice([1, 3]))
    server.serve(1000)
    assert not (queue.size or queue.groups)
    for each in queue.accounts:
        assert not each._waiting and each.waiting_weight == pytest.approx(0)


@pytest.mark.parametrize("group", [None, "another key"])
def test_a_small_tenant_goes_next_and_idle_time_earns_no_credit(group):
    server = Server()
    server.add("flood", 1000)
    server.add("third", 1, group="a third key")
    server.serve(100)
    for _ in range(5):
        server.add("small", group=group)
        assert server.serve(3) == ["small", "flood", "flood"]
    server.serve(100)
    server.add("small", 100, group=group)
    assert Counter(server.serve(40)) == {"small": 20, "flood": 20}


def test_a_price_that_was_far_too_high_leaves_no_debt():
    server = Server({"a": 1000, "b": 1000})
    server.add("a", 100, weight=3)
    server.add("b", 100)
    server.serve(2)
    server.costs.clear()
    assert Counter(server.serve(40))["b"] in (9, 10, 11)


def test_priority_comes_before_fairness():
    server = Server()
    server.add("small", 3)
    server.add("flood", 5, priority=HIGH)
    assert server.serve(8) == ["flood"] * 5 + ["small"] * 3


def test_invented_names_starve_nobody_and_take_bounded_memory():
    server, served = Server(), Counter()
    for _ in range(2):
        server.queue.skip(Terms(tenant="regular"))
    for number in range(3 * accounts.MOST_REMEMBERED):
        server.add(f"invented {number}")
        if number % 2:
            served.update(name.split()[0] for name in server.serve(1))
        if server.queue.size > 3000:
            server.queue.leave(server.queue.least_urgent(), has_given_up=False)
        if number == 2 * accounts.MOST_REMEMBERED:
            server.add("regular", 200)
            server.add("paying", 200, weight=1)
            assert Counter(n.split()[0] for n in server.serve(60))["invented"] in (39, 40, 41)
    assert (served["regular"], served["paying"]) == (190, 190)
    kept = server.queue.accounts[NORMAL]
    assert len(kept._once) + len(kept._again) <= accounts.MOST_REMEMBERED + 2
    assert len(kept._heap) <= 3


def test_choosing_the_next_request_looks_at_few_tenants():
    server, asked = Server(), Counter()
    server.queue.price = lambda tenant: asked.update([tenant]) or 1
    for number in range(5000):
        server.add(str(number), 2, weight=1)
    asked.clear()
    server.serve(100)
    assert asked.total() <= 4 * 100


def test_a_full_queue_refuses_the_tenant_that_is_furthest_over_its_share():
    server = Server({"costly": 10})
    newest = {name: server.add(name, n, weight=1) for name, n in (("many", 20), ("costly", 3))}
    displaced = server.queue.to_displace
    assert displaced(Terms(tenant="small")) is displaced(NO_TERMS) is newest["costly"]
    assert displaced(Terms(tenant="many", weight=1)) is newest["costly"]
    assert displaced(Terms(tenant="costly", weight=1)) is None
    assert displaced(Terms(tenant="small", priority=LOW)) is None
    server.add("paying", 60, weight=3)
    assert displaced(Terms(tenant="small")) is newest["costly"]


def test_shedding_judges_each_request_by_its_own_tenants_wait():
    server = Server()
    server.add("flood", 200)
    server.serve(20)
    for name in "flood", "small":
        server.add(name, deadline=server.now + 10, shed=True)
    for callback, args in list(server.timers):
        callback(*args)
    assert [each.terms.tenant for each in server.shed] == ["flood"]


def test_a_queue_without_tenants_keeps_no_accounts():
    server = Server()
    server.add("", 5, priority=HIGH)
    server.queue.skip(NO_TERMS)
    server.queue.to_displace(NO_TERMS)
    assert server.serve(5) and server.queue.accounts is None


def test_any_id_gives_a_short_text_of_its_own():
    ids = [b"\xff\x00", "\ud800", "x" * 10**6, "x" * 10**6 + "y", b"\xfe" * 200]
    names = list(map(name_of, ids))
    assert len(set(names)) == len(ids) and all(len(each.encode()) <= 512 for each in names)
    assert name_of(" é ".encode()) == name_of("é") == "é"


def test_usage_keeps_the_heaviest_and_fades():
    usage = Usage()
    for number in range(10_000):
        usage.served(str(number), 0.01, 0, number / 100)
        usage.served("heavy", 0.03, 0.5, number / 100)
    seen = usage.describe(100)
    assert seen["tenants"]["heavy"]["work_s"] / seen["work_s"] == pytest.approx(0.75)
    assert len(usage.prices.by_tenant) <= 2 * tenants.MOST_REMEMBERED
    assert usage.prices("heavy") == pytest.approx(0.03)
    usage.served("later", 1, 0, 10_000)
    assert math.isclose(usage.describe(10_000)["work_s"], 1)


def test_requests_that_were_not_worked_on_leave_the_price_as_it_is():
    usage = Usage()
    for work_s in 0.03, 0, 0:
        usage.served("a", work_s, 1, 0)
    assert usage.prices("a") == usage.prices("another") == pytest.approx(0.03)
