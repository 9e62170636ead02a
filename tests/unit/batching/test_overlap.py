"""When the next batch starts ahead of the last one's answers, and when it must not."""

import asyncio
import contextvars
import functools

import pytest
from ray import serve

import serve_ext
from testkit.simulation import now
from tests.unit.helpers import outcomes, virtual

RUN_S = 0.1
overlapping = functools.partial(serve_ext.batch, overlap=True)


def block(seconds):
    asyncio.get_running_loop()._selector.clock.advance(seconds)


async def off_the_loop(items):
    await asyncio.sleep(RUN_S)
    return items


async def two_batches(model, second=(2, 3), batch=overlapping):
    """What happens in which order, when more calls arrive while a full batch runs."""
    events = []

    @batch(max_batch_size=2)
    async def function(items):
        events.append("run")
        return await model(items)

    async def call(item, after_s):
        await asyncio.sleep(after_s)
        assert await function(item) == item
        events.append("answer")

    await asyncio.gather(call(0, 0), call(1, 0), *(call(item, RUN_S / 2) for item in second))
    return events


@virtual
async def test_a_full_batch_starts_before_the_answers_go():
    assert (await two_batches(off_the_loop))[:4] == ["run", "run", "answer", "answer"]


@pytest.mark.parametrize("why", ["not full", "blocking", "serve.batch", "not asked for"])
@virtual
async def test_otherwise_the_answers_go_first(why):
    async def model(items):
        if why == "blocking":
            block(RUN_S)
            return items
        return await off_the_loop(items)

    batch = {"serve.batch": serve.batch, "not asked for": serve_ext.batch}.get(why, overlapping)
    events = await two_batches(model, [2] if why == "not full" else [2, 3], batch)
    assert events[:4] == ["run", "answer", "answer", "run"]


@virtual
async def test_a_handler_may_refill_its_list_and_sees_nothing_of_the_last_batch():
    results, left_behind = [], contextvars.ContextVar("left_behind", default=None)

    async def model(items):
        assert left_behind.get() is None
        left_behind.set(items)
        results[:] = items
        return await off_the_loop(results)

    assert (await two_batches(model))[:2] == ["run", "run"]


@virtual
async def test_a_caller_may_leave_while_its_answer_is_held():
    @overlapping(max_batch_size=2)
    async def function(items):
        if 2 in items:
            first[0].cancel()
        return await off_the_loop(items)

    first = [asyncio.ensure_future(function(item)) for item in (0, 1)]
    await asyncio.sleep(RUN_S / 2)
    gone, *rest = await outcomes(*first, function(2), function(3))
    assert (type(gone), rest) == (asyncio.CancelledError, [1, 2, 3])


@pytest.mark.parametrize("awaits_s", [0.001, 0.004])
@virtual
async def test_it_backs_off_from_a_handler_that_awaits_and_then_blocks(awaits_s):
    @overlapping(max_batch_size=1)
    async def function(items):
        if len(calls) < 200:
            calls.append(contextvars.Context().run(asyncio.ensure_future, call()))
        await asyncio.sleep(awaits_s)
        block(RUN_S)
        return [now()]

    async def call():
        await asyncio.sleep(0.0002)
        ended_at = await function(0)
        await asyncio.sleep(0.0005 if awaits_s < 0.003 else 0.002)  # Sending the answer.
        return now() - ended_at

    calls = []
    await call()
    await asyncio.sleep(100)
    late = [task for task in calls if task.result() > RUN_S / 2]
    assert 1 <= len(late) <= 5
