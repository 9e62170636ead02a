"""One replica at a time tries a size that none has run. Only such a trial counts against it."""

import copy
import random
from types import SimpleNamespace

import pytest

from serve_ext._replica.memory import PeakMemory
from serve_ext._replica.trials import Entry, LedgerDown, Trials

MIB = 2**20


class World:
    """A ledger, a clock and a node's memory, which some replicas share."""

    def __init__(self):
        self.entries = [Entry(replica="", trying=None, worked={}, pauses={})]
        self.alive, self.now, self.is_down = set(), 0.0, False
        self.free, self.takes = 1000 * MIB, 0

    def latest(self):
        if self.is_down:
            raise LedgerDown
        return len(self.entries) - 1, copy.deepcopy(self.entries[-1])

    def append(self, number, entry):
        if self.is_down:
            raise LedgerDown
        self.entries += [entry] * (is_new := number == len(self.entries))
        return is_new

    def is_alive(self, replica):
        return replica in self.alive

    def replica(self, name):
        self.alive.add(name)
        meter = SimpleNamespace(stop=lambda: self.takes)
        trials = Trials(name, self, lambda: meter, lambda: self.free, lambda: self.now)
        self.run(trials, 5)
        return trials

    def begin(self, trials, wanted):
        """As a batch queue does. Gives the size that has started, and what ends it."""
        self.now += 0.2
        size = max(5, trials.clear("embed", wanted)) if wanted > 5 else wanted
        run = trials.start("embed", size)
        return size, lambda has_worked=True: run and trials.end(run, has_worked)

    def run(self, trials, wanted, has_worked=True):
        size, end = self.begin(trials, wanted)
        end(has_worked)
        return size


@pytest.fixture
def world():
    return World()


def test_the_others_keep_to_what_has_worked_and_then_take_the_new_size_over(world):
    first, second = world.replica("a"), world.replica("b")
    assert world.run(first, 8) == 8
    size, end = world.begin(first, 16)
    assert (size, world.run(second, 16)) == (16, 8)
    end()
    written = len(world.entries)
    assert (world.run(second, 16), world.run(world.replica("c"), 16)) == (16, 16)
    assert len(world.entries) == written


def test_a_fatal_trial_stops_all_others_for_longer_each_time(world, said):
    def minutes_until_the_next_trial(name):
        trials, start = world.replica(name), world.now
        while world.begin(trials, 16)[0] < 16:
            world.now += 20
        world.alive.remove(name)
        return round((world.now - start) / 60)

    world.run(world.replica("a"), 8)
    assert list(map(minutes_until_the_next_trial, "bcde")) == pytest.approx([0, 10, 40, 160], abs=1)
    assert "died while embed tried a larger batch" in said[0]


@pytest.mark.parametrize("end", ["at a size that had worked", "by a shutdown during a trial"])
def test_any_other_end_counts_against_nothing(world, end):
    world.run(first := world.replica("a"), 16)
    world.begin(first, 16 if end.startswith("at") else 32)
    if end.startswith("by"):
        first.end_all()
    world.alive.remove("a")
    assert world.run(world.replica("b"), 32) == 32


def test_a_trial_that_raised_is_left_to_its_replica_for_a_minute(world):
    first, second = world.replica("a"), world.replica("b")
    world.run(first, 8, has_worked=False)
    assert (world.run(second, 8), second.largest("embed")) == (5, 5)
    world.now += 60
    assert world.run(second, 8) == 8


def test_no_step_is_taken_whose_memory_might_not_be_free(world, said):
    world.run(world.replica("a"), 32)
    trials, world.takes = world.replica("b"), 600 * MIB
    assert (world.run(trials, 8), world.run(trials, 16), trials.largest("embed")) == (8, 8, 8)
    assert "one of 8 took 600 MiB" in said[0]
    world.free, world.now = 1300 * MIB, world.now + 10
    assert world.run(trials, 16) == 16


def test_a_model_that_is_loaded_by_the_first_batch_is_not_taken_for_that_batchs_memory(world):
    world.takes = 900 * MIB
    trials, world.takes = world.replica("a"), MIB
    assert [world.run(trials, 8) for _ in range(2)] == [5, 8]


def test_nothing_new_is_tried_while_the_ledger_is_down_and_an_outcome_is_written_later(world):
    first, second = world.replica("a"), world.replica("b")
    _, end = world.begin(first, 8)
    world.is_down = True
    end()
    assert (world.run(first, 16), world.run(second, 8)) == (8, 5)
    world.is_down, world.now = False, world.now + 10
    first.catch_up()
    assert world.run(second, 16) == 16


@pytest.mark.parametrize("seed", range(30))
def test_whatever_the_order_a_fatal_size_kills_one_replica(world, seed):
    chance, fatal, names = (
        random.Random(seed),
        random.Random(seed).randint(6, 32),
        map(str, range(99)),
    )
    replicas, running, deaths = (
        {n: world.replica(n) for n in (next(names) for _ in range(5))},
        {},
        0,
    )
    for _ in range(400):
        name = chance.choice(list(replicas))
        if name not in running:
            running[name] = world.begin(replicas[name], chance.randint(1, 32))
            worked = max(5, world.entries[-1]["worked"].get("embed", 0))
            assert sum(size > worked for size, _ in running.values()) <= 1
        elif (batch := running.pop(name))[0] < fatal:
            batch[1]()
        else:
            deaths += 1
            del replicas[name]
            world.alive.remove(name)
            replicas[successor] = world.replica(successor := next(names))
    assert deaths == 1


def test_memory_that_was_freed_again_counts_towards_the_peak():
    meter = PeakMemory()
    block = b"x" * (300 * MIB)
    while meter._peak - meter._before < 250 * MIB:
        meter._is_over.wait(0.001)
    del block
    assert meter.stop() >= 250 * MIB
