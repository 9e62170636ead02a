"""The gatherer, on a virtual clock, with a router and replicas that are only counts."""

import asyncio
import math
import random
from contextvars import Context

import pytest

from serve_ext._core.cost import CostModel
from serve_ext._core.protocol import Intake
from serve_ext._core.request import HIGH, LOW, NORMAL, Flow, Terms
from serve_ext._routing.gatherer import GAP_S, MOST_BYTES, Gatherer
from serve_ext._routing.items import Destination, Item
from tests.unit.helpers import virtual

DESTINATIONS = [Destination("embed", "", "", (), at) for at in (HIGH, NORMAL, LOW)]


class Fleet:
    """A list takes `run_s`, and `refuses` of the time a replica turns it down."""

    def __init__(self, replicas=1, limit=1000, run_s=0.1, most_queued=math.inf, refuses=0.0):
        self.loop, self.chance = asyncio.get_running_loop(), random.Random(0)
        self.gatherer = Gatherer(self.loop, self, lambda outcome, priority: None)
        self.held, self.limit, self.run_s = [0] * replicas, limit, run_s
        self.most_queued, self.refuses, self.queued = most_queued, refuses, 0
        self.intake, self.freed = Intake(32, 1, 64, 1), asyncio.Condition()
        self.lists, self.tasks, self.dropped = [], {}, []

    def ask(self, *values, priority=NORMAL, flow=None):
        items = [Item(self.loop.create_future(), None, (each,), {}, Context()) for each in values]
        for item in items:
            item.group, item.flow, item.cost = DESTINATIONS[priority], flow, CostModel()
            item.terms = Terms(priority=priority) if priority != NORMAL else item.terms
        self.gatherer.add(items)
        return items

    async def answers(self, items):
        return await asyncio.gather(*(item.future for item in items), return_exceptions=True)

    def replicas(self):
        return len(self.held)

    def room_to_wait(self):
        queued = self.queued + self.gatherer._empty_lists
        return self.most_queued + sum(self.limit - each for each in self.held) - queued

    def send(self, sent):
        self.tasks[sent] = task = self.loop.create_task(self._travel(sent))
        task.add_done_callback(lambda _: self.gatherer.ended(self.tasks.pop(sent) and sent, None))

    def cancel(self, sent):
        self.tasks[sent].cancel()

    def drop(self, sent, index):
        self.dropped.append(sent.items[index].args[0])

    def fail(self, item, error):
        item.future.done() or item.future.set_exception(error)

    def refuse(self, item, why):
        self.fail(item, OverflowError(why))

    def waiting_changed(self, items, queued):
        self.queued = queued

    async def _travel(self, sent):
        gatherer = self.gatherer
        while True:
            async with self.freed:
                await self.freed.wait_for(lambda: min(self.held) < self.limit)
            at = self.held.index(min(self.held))
            gatherer.fill(sent, self.limit - self.held[at], self.intake, _pack)
            if not sent.items or self.chance.random() >= self.refuses:
                break
            gatherer.unfill(sent, gatherer.settle(sent, list(sent.items)))
            await asyncio.sleep(0.001)
        self.lists.append((self.loop.time(), at, [item.args[0] for item in sent.items.values()]))
        self.held[at] += (slots := sent.slots)
        assert self.held[at] <= self.limit
        try:
            await asyncio.sleep(self.run_s)
        finally:
            self.held[at] -= slots
            for item in gatherer.settle(sent, list(sent.items)):
                item.future.done() or item.future.set_result(item.args[0])
            async with self.freed:
                self.freed.notify_all()

    def sizes(self):
        return [len(values) for *_, values in self.lists]


def _pack(item):
    (value,) = item.args
    if value == "unpicklable":
        raise TypeError(value)
    return value, len(value) if isinstance(value, bytes) else 8


@virtual
async def test_a_lone_item_leaves_at_once_and_lists_grow_only_while_the_replica_is_busy():
    fleet = Fleet()
    for number in range(3):
        await fleet.answers(fleet.ask(number))
    assert [at for at, *_ in fleet.lists] == pytest.approx([0, 0.1, 0.2])
    began, items = fleet.loop.time(), []
    for number in range(100):
        items += fleet.ask(number)
        await asyncio.sleep(GAP_S / 10)
    assert await fleet.answers(items) == list(range(100))
    assert fleet.sizes()[3] == 1 and len(fleet.lists) - 3 <= 11
    assert fleet.loop.time() - began <= 100 * GAP_S / 10 + GAP_S + 0.1001


@virtual
async def test_idle_replicas_share_a_burst_evenly():
    fleet = Fleet(replicas=4)
    await fleet.answers(fleet.ask(*range(100)))
    assert [(at, len(values)) for _, at, values in fleet.lists] == [(at, 25) for at in range(4)]


@virtual
async def test_a_list_is_bounded_by_free_slots_and_by_bytes():
    fleet = Fleet(limit=10)
    await fleet.answers(fleet.ask(*range(25)))
    assert fleet.sizes() == [10, 10, 5]
    fleet = Fleet()
    await fleet.answers(fleet.ask(*[b"x" * (MOST_BYTES // 3)] * 7, b"x" * 2 * MOST_BYTES))
    assert fleet.sizes() == [3, 3, 1, 1]


@virtual
async def test_an_item_that_cannot_be_packed_fails_alone():
    fleet = Fleet()
    first, bad, last = await fleet.answers(fleet.ask(1, "unpicklable", 2))
    assert (first, type(bad), last, fleet.sizes()) == (1, TypeError, 2, [2])


@virtual
async def test_a_full_queue_refuses_the_newest_of_the_lowest_priority():
    fleet = Fleet(limit=2, most_queued=3)
    low = fleet.ask(*range(6), priority=LOW)
    high = fleet.ask("urgent", priority=HIGH)
    assert list(map(str, await fleet.answers(low + high))) == [
        *"0123",
        *("displaced", "full", "urgent"),
    ]
    assert all(values == ["urgent"] for *_, values in fleet.lists if "urgent" in values)


@virtual
async def test_maps_take_turns_share_slots_and_let_a_single_item_go_first():
    fleet = Fleet(limit=4)
    fleet.intake = fleet.intake._replace(per_slot=2)
    items = fleet.ask(*"aaaaaa", flow=Flow()) + fleet.ask(*"bbbbbb", flow=Flow()) + fleet.ask("s")
    await fleet.answers(items)
    assert "".join(fleet.lists[0][2]) == "sababab"


@pytest.mark.parametrize("seed", range(30))
@virtual
async def test_each_item_is_served_once_or_has_left_and_nothing_remains(seed):
    chance = random.Random(seed)
    fleet = Fleet(
        chance.randint(1, 4),
        chance.choice([1, 5, 64]),
        chance.choice([0.001, 0.05]),
        chance.choice([math.inf, 10]),
        chance.choice([0, 0.3]),
    )
    items, flows = [], [None, None, Flow()]
    for _ in range(60):
        values = range(len(items), len(items) + chance.choice([1, 1, 3, 40]))
        items += fleet.ask(*values, priority=chance.randrange(3), flow=chance.choice(flows))
        await asyncio.sleep(chance.choice([0, 0.001, 0.02]))
        for item in chance.sample(items, min(3, len(items))):
            if item.future.cancel():
                fleet.gatherer.withdraw(item)
    answers = await fleet.answers(items)
    await asyncio.sleep(1)
    sent = [value for *_, values in fleet.lists for value in values]
    assert len(sent) == len(set(sent))
    for number, answer in enumerate(answers):
        assert answer == number or isinstance(answer, asyncio.CancelledError | OverflowError)
    for *_, values in fleet.lists:
        assert len({items[value].terms.priority for value in values}) <= 1
    assert not (fleet.tasks or fleet.queued or any(fleet.held) or fleet.gatherer._lanes)
