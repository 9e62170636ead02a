"""The real batch queue behind five permits, on a virtual clock."""

import asyncio
import random

import anyio
import pytest
from ray import serve

import serve_ext
from serve_ext._core.request import Request, current
from serve_ext._ray.this_replica import is_users_work
from serve_ext._replica.permits import Permits, Place
from testkit.simulation import now
from tests.unit.helpers import outcomes, virtual


class Replica:
    """Runs handlers as a replica with a sized limit does, and has a pool of five connections."""

    def __init__(self):
        self.permits = Permits(5, self, is_users_work)
        self.reports, self.sizes, self.used, self.most_used = [], [], 0, 0
        self.rows = [[None] for _ in range(32)]

        @serve.batch(max_batch_size=32)
        async def predict(items):
            self.sizes.append(len(items))
            for row, item in zip(self.rows, items, strict=False):
                row[0] = item
            await asyncio.sleep(1)
            if "bad" in items:
                raise KeyError
            return self.rows[: len(items)]

        @serve.batch(max_batch_size=32)
        async def tokens(items):
            self.sizes.append(len(items))
            for token in range(3):
                await asyncio.sleep(0.01)
                for row, item in zip(self.rows, items, strict=False):
                    row[0] = item, token
                yield self.rows[: len(items)]

        self.predict, self.tokens = predict, tokens

    def held_back(self):
        self.reports.append("held back")

    def deadlocked(self):
        self.reports.append("deadlocked")

    async def query(self, seconds=0.001):
        self.used += 1
        self.most_used = max(self.most_used, self.used)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.used -= 1

    async def request(self, handler, item):
        current.set(request := Request())
        request.place = Place()
        return await self.permits.call(request, lambda: handler(self, item))

    async def serve(self, handler, items=range(64)):
        got = await outcomes(*(self.request(handler, item) for item in items))
        assert (self.permits.held, self.permits.away) == (0, 0)
        return got


async def before(replica, item):
    await replica.query()
    return (await replica.predict(item))[0]


async def after(replica, item):
    (result,) = await replica.predict(item)
    await replica.query(0.3)
    return result


async def beside(replica, item):
    return (await asyncio.gather(replica.predict(item), replica.query()))[0][0]


async def in_the_background(replica, item):
    query = asyncio.ensure_future(replica.query())
    (result,) = await replica.predict(item)
    await query
    return result


async def batch_in_the_background(replica, item):
    task = asyncio.ensure_future(replica.predict(item))
    await replica.query()
    return (await task)[0]


async def with_a_timeout(replica, item):
    return (await asyncio.wait_for(replica.predict(item), 100))[0]


async def under_middleware(replica, item):
    async def endpoint():
        await sender.send((await replica.predict(item))[0])

    sender, receiver = anyio.create_memory_object_stream(1)
    async with anyio.create_task_group() as group:
        group.start_soon(endpoint)
        return await receiver.receive()


async def mapped(replica, item):
    return (await serve_ext.map(replica.predict, [item]))[0][0]


async def streamed(replica, item):
    chunks = []
    async for (chunk,) in replica.tokens(item):
        await replica.query(0.02)
        chunks.append(chunk)
    return item if chunks == [(item, token) for token in range(3)] else chunks


@pytest.mark.parametrize(
    "handler",
    [
        before,
        after,
        beside,
        in_the_background,
        batch_in_the_background,
        with_a_timeout,
        under_middleware,
        mapped,
        streamed,
    ],
)
@virtual
async def test_batches_fill_while_five_are_at_other_work_and_each_reads_its_own_row(handler):
    replica = Replica()
    assert await replica.serve(handler) == [*range(64)]
    assert max(replica.sizes) >= 32 - 5
    assert replica.most_used <= 5
    assert "deadlocked" not in replica.reports


@pytest.mark.parametrize("how", ["fails", "times out"])
@virtual
async def test_callers_who_all_turn_to_a_fallback_take_turns_at_it(how):
    async def handler(replica, item):
        try:
            return await asyncio.wait_for(replica.predict("bad"), 100 if how == "fails" else 0.5)
        except (KeyError, asyncio.TimeoutError):
            await replica.query(0.1)
            return item

    replica = Replica()
    assert (await replica.serve(handler), replica.most_used) == ([*range(64)], 5)


@pytest.mark.parametrize("holders", [1, 5])
@virtual
async def test_an_apps_own_lock_may_be_held_across_the_batch(holders):
    async def handler(replica, item):
        async with lock:
            return (await replica.predict(item))[0]

    replica, lock = Replica(), asyncio.Semaphore(holders)
    assert await replica.serve(handler, range(20)) == [*range(20)]
    assert "deadlocked" not in replica.reports
    assert now() < 1.05 * 20 / holders + 1


@virtual
async def test_holders_who_wait_for_a_caller_that_has_no_permit_are_freed():
    async def handler(replica, item):
        await replica.predict(item)
        if item == 7:
            last_is_back.set()
        await last_is_back.wait()
        return item

    replica, last_is_back = Replica(), asyncio.Event()
    assert await replica.serve(handler, range(8)) == [*range(8)]
    assert replica.reports.count("deadlocked") == 1


@virtual
async def test_it_says_when_other_work_is_what_holds_the_app_back():
    async def reports(handler):
        replica = Replica()
        await replica.serve(handler, range(400))
        return set(replica.reports)

    assert await reports(lambda replica, _: replica.query(0.1)) == {"held back"}
    assert await reports(before) == set()


@pytest.mark.parametrize("seed", range(10))
@virtual
async def test_cancellations_at_any_moment_leak_no_permit(seed):
    replica, chance, loop = Replica(), random.Random(seed), asyncio.get_running_loop()
    kinds = [before, after, beside, with_a_timeout, under_middleware, streamed]
    tasks = [asyncio.ensure_future(replica.request(chance.choice(kinds), n)) for n in range(100)]
    for task in chance.choices(tasks, k=80):
        loop.call_later(chance.choice([0, 0.001, 1.01, chance.uniform(0, 5)]), task.cancel)
    await outcomes(*tasks)
    assert (replica.permits.held, replica.permits.away, replica.permits.waking) == (0, 0, 0)
    assert await replica.serve(before) == [*range(64)]
