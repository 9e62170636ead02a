"""Values reach Ray's metrics a little late, but all of them, and in order."""

import asyncio

from serve_ext._ray.backlog import Backlog, Summed
from tests.unit.helpers import virtual


@virtual
async def test_values_wait_for_one_interval():
    backlog, recorded = Backlog(0.1, asyncio._get_running_loop), []
    for _ in range(2):
        for value in range(3):
            backlog.add(recorded.append, value)
            await asyncio.sleep(0.03)
        assert not recorded
        await asyncio.sleep(0.02)
        assert recorded == [0, 1, 2]
        recorded.clear()


@virtual
async def test_nothing_waits_where_serve_is_told_to_cache_no_metrics():
    Backlog(0, asyncio._get_running_loop).add((recorded := []).append, 1)
    assert recorded == [1]


def test_the_values_of_a_loop_that_has_ended_go_with_the_next():
    async def add():
        backlog.add(recorded.append, 1)

    backlog, recorded = Backlog(3600, asyncio._get_running_loop), []
    asyncio.run(add())
    backlog.add(recorded.append, 2)
    backlog.add(recorded.append, 3)
    assert recorded == [1, 2, 3]


@virtual
async def test_a_blocked_loop_holds_only_so_many():
    backlog, recorded = Backlog(0.1, asyncio._get_running_loop), []
    for value in range(25_000):
        backlog.add(recorded.append, value)
    assert 15_000 <= len(recorded) < 25_000
    await asyncio.sleep(0.2)
    assert recorded == [*range(25_000)]


@virtual
async def test_a_value_that_is_refused_loses_no_other(faults):
    backlog, recorded = Backlog(0.1, asyncio._get_running_loop), []
    backlog.add([].pop, 0)
    backlog.add(recorded.append, 1)
    await asyncio.sleep(0.2)
    assert recorded == [1]
    faults.remove("recording a metric")


@virtual
async def test_a_counters_values_are_recorded_as_one():
    backlog, recorded = Backlog(0.1, asyncio._get_running_loop), []
    counter = Summed(recorded.append)
    for value in 1, 2:
        backlog.add(counter, value)
    await asyncio.sleep(0.2)
    assert recorded == [3]
