"""Ejection behind a simulated HAProxy, which prefers the replica with the fewest open requests."""

import asyncio
import random

import pytest

from serve_ext._routing.ejection import EXCUSED, SERVED, EjectionLog, Outcome
from serve_ext._routing.self_ejection import BoardDown, SelfEjector
from testkit.simulation import now
from tests.unit.helpers import first_quick, virtual

FAILED, WORK_S, LIMIT = Outcome("failed", "CUDA error"), 0.05, 5


class Board:
    def __init__(self, fleet, name):
        self.fleet, self.name = fleet, name

    async def post(self, post):
        self.fleet.posts[self.name] = post

    async def others(self):
        if self.fleet.is_board_down:
            raise BoardDown
        return {name: post for name, post in self.fleet.posts.items() if name != self.name}

    async def remove(self, replica):
        self.fleet.posts.pop(replica, None)


class Replica:
    def __init__(self, fleet, name, eject):
        (log := EjectionLog("Model")).configure(eject, None)
        self.ejector = SelfEjector(name, Board(fleet, name), lambda: (self.busy, LIMIT), now, log)
        self.open = self.busy = self.fails = 0
        self.is_up, self.fails_slowly, self.slots = True, False, asyncio.Semaphore(LIMIT)
        self.checking = asyncio.ensure_future(self._be_checked(fleet.chance.uniform(0, 5)))

    async def _be_checked(self, first_s):
        await asyncio.sleep(first_s)
        in_a_row = 0
        while True:
            in_a_row = in_a_row + 1 if self.ejector.fails_a_check() == self.is_up else 0
            if in_a_row == 2:
                self.is_up, in_a_row = not self.is_up, 0
            await asyncio.sleep(5 if self.is_up and not in_a_row else 0.25)

    async def serve(self, outcome, chance):
        self.open, began = self.open + 1, now()
        watched = await self.ejector.admit() if self.ejector.health.state != "in" else None
        outcome = FAILED if chance.random() < self.fails else outcome
        self.busy += 1
        async with self.slots:
            await asyncio.sleep(WORK_S if outcome is SERVED or self.fails_slowly else 0.001)
        self.open, self.busy = self.open - 1, self.busy - 1
        self.ejector.ended(outcome, now() - began, "", watched)
        return outcome, now() - began


class Fleet:
    def __init__(self, count=4, seed=0, eject="auto"):
        self.posts, self.chance, self.is_board_down = {}, random.Random(seed), False
        self.replicas = [Replica(self, f"r{number}", eject) for number in range(count)]

    def down(self):
        return sum(not each.is_up for each in self.replicas)

    async def offer(self, seconds, rate=60, outcome=lambda chance: SERVED):
        """Returns the share of the requests that failed or took over 2 s."""
        tasks, end = [], now() + seconds
        while now() < end:
            await asyncio.sleep(self.chance.expovariate(rate))
            up = [each for each in self.replicas if each.is_up]
            emptiest = min(up, key=lambda each: (each.open, self.chance.random()))
            tasks.append(asyncio.ensure_future(emptiest.serve(outcome(self.chance), self.chance)))
            await asyncio.sleep(0)
        ends = [each.result() if each.done() else (SERVED, 0) for each in tasks]
        return sum(end is FAILED or seconds > 2 for end, seconds in ends) / len(tasks)


@pytest.mark.parametrize("seed", first_quick(range(10), 3))
@virtual
async def test_a_broken_replica_is_out_in_seven_seconds_and_comes_back_when_mended(seed, said):
    fleet = Fleet(seed=seed)
    await fleet.offer(1 + seed)
    fleet.replicas[0].fails = 1
    await fleet.offer(7)
    assert not fleet.replicas[0].is_up
    assert await fleet.offer(60) < 0.01
    fleet.replicas[0].fails = 0
    await fleet.offer(30)
    assert (fleet.down(), fleet.replicas[0].ejector.health.state) == (0, "in")
    assert ["ejected" in said[0], "CUDA error" in said[0], "back in use" in said[1]] == [True] * 3


@pytest.mark.parametrize("bad", [0.05, 0.5, 1])
@virtual
async def test_errors_that_all_share_and_bad_requests_eject_nobody(bad, said):
    fleet = Fleet()
    await fleet.offer(5)
    await fleet.offer(30, outcome=lambda chance: FAILED if chance.random() < bad else SERVED)
    await fleet.offer(5, outcome=lambda chance: EXCUSED)
    assert not said


@virtual
async def test_at_most_half_are_out_also_when_a_peer_drains(said):
    fleet = Fleet(4)
    await fleet.offer(5)
    for each in fleet.replicas[:3]:
        each.fails = 1
        for _ in range(16):
            await fleet.offer(0.5)
            assert fleet.down() <= 2
    assert sum(each.ejector.health.state != "in" for each in fleet.replicas) == 2
    await fleet.replicas.pop().ejector.close()
    await fleet.offer(2)
    assert fleet.down() <= 1


@pytest.mark.parametrize("how", ["the board is down", "it is switched off"])
@virtual
async def test_no_replica_stays_out_if_our_code_stops(how, said):
    fleet = Fleet()
    fleet.replicas[0].fails = 1
    await fleet.offer(7)
    assert fleet.down()
    if how == "the board is down":
        fleet.is_board_down = True
    else:
        fleet.replicas[0].ejector.stop()
    for _ in range(20):
        await asyncio.sleep(7)
        assert not fleet.down()


@pytest.mark.parametrize("rate", first_quick([170, 20, 90, 120], 2))
@virtual
async def test_ejection_loses_no_more_than_it_saves(rate, said):
    """Two replicas can serve 200 requests a second, and one of them fails three in ten."""
    lost = {}
    for eject in False, "auto":
        fleet = Fleet(2, eject=eject)
        fleet.replicas[0].fails, fleet.replicas[0].fails_slowly = 0.3, True
        lost[eject] = await fleet.offer(40, rate)
    assert lost["auto"] <= lost[False] + 0.01
    assert rate > 20 or lost["auto"] < lost[False] * 0.8


@virtual
async def test_a_replica_that_may_hold_sessions_only_says_that_it_is_broken(said):
    fleet = Fleet()
    fleet.replicas[0].fails = 1
    fleet.replicas[0].ejector.log.meet_a_session()
    await fleet.offer(10)
    assert not fleet.down() and "session ids" in said[0]
