"""The faults of the stock batch queue, each with its right result, behind plain `@serve.batch`."""

import asyncio
import contextvars
import functools
import gc
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ray import serve
from ray.serve.exceptions import RayServeException

import serve_ext
from testkit.simulation import now
from tests.unit.helpers import in_request, outcomes, virtual


@pytest.fixture(params=[serve.batch, serve_ext.batch], ids=["serve", "serve_ext"])
def batch(request):
    return request.param


def echo(batch, seconds=0.0, **settings):
    @batch(**settings)
    async def function(items):
        function.batches.append(list(items))
        await asyncio.sleep(seconds)
        return items

    function.batches = []
    return function


def total_length(items):
    return sum(map(len, items))


# Hangs.


@virtual
async def test_an_item_that_breaks_the_size_function_fails_alone(batch):
    f = echo(batch, batch_size_fn=total_length)
    first, bad, last = await outcomes(f("a"), f(None), f("b"))
    assert (first, type(bad), last) == ("a", TypeError, "b")
    assert f.batches == [["a", "b"]]


@pytest.mark.parametrize("size", [None, "3", math.nan, -1, StopIteration(), SystemExit()])
@virtual
async def test_whatever_a_size_function_gives_or_raises(batch, size):
    def size_fn(items):
        if "bad" in items and isinstance(size, BaseException):
            raise size
        return size if "bad" in items else len(items)

    f = echo(batch, batch_size_fn=size_fn)
    bad, good = await outcomes(f("bad"), f("good"))
    assert isinstance(bad, TypeError | RuntimeError)
    assert good == "good"


@virtual
async def test_items_that_cannot_be_sized_together_run_apart(batch):
    f = echo(batch, batch_size_fn=lambda items: len(sorted(items)))
    assert await outcomes(f(1), f("a")) == [1, "a"]
    assert f.batches == [[1], ["a"]]


@virtual
async def test_a_cancelled_oversized_item(batch):
    f = echo(batch, max_batch_size=10, batch_size_fn=sum)
    oversized = asyncio.ensure_future(f(11))
    await asyncio.sleep(0)
    oversized.cancel()
    assert await f(2) == 2


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize(
    ("setting", "value"),
    [("max_batch_size", bad) for bad in (0, "16", None)]
    + [("batch_wait_timeout_s", bad) for bad in ("0.1", None, math.nan)],
)
@virtual
async def test_setters_refuse_bad_values(batch, used, setting, value):
    f = echo(batch, max_batch_size=3, batch_wait_timeout_s=0.5)
    if used:
        await f(0)
    with pytest.raises((TypeError, ValueError), match=f"{setting} must be"):
        getattr(f, f"set_{setting}")(value)
    assert (f._get_max_batch_size(), f._get_batch_wait_timeout_s()) == (3, 0.5)
    assert await f(1) == 1


@pytest.mark.parametrize("value", [-1, 2.5, math.nan, math.inf])
def test_our_own_decorator_also_refuses_sizes_that_only_happen_to_work(value):
    with pytest.raises(ValueError, match="a whole number"):
        echo(serve_ext.batch).set_max_batch_size(value)


@pytest.mark.parametrize(
    "error", [asyncio.CancelledError, SystemExit, KeyboardInterrupt, GeneratorExit]
)
@virtual
async def test_a_handler_that_raises_no_ordinary_error(batch, error):
    @batch
    async def f(items):
        if 1 in items:
            raise error
        return items

    assert [type(each) for each in await outcomes(f(1), f(2))] == [RuntimeError] * 2
    assert await f(3) == 3


def test_a_new_event_loop_for_each_call(batch):
    f = echo(batch, batch_wait_timeout_s=0)
    assert [asyncio.run(f(n)) for n in (1, 2, 3)] == [1, 2, 3]
    assert not f.set_max_batch_size.__self__.queue.batcher.queues


def test_loops_on_several_threads_keep_to_one_concurrency(batch):
    in_handler = threading.Lock()

    @batch(batch_wait_timeout_s=0)
    async def f(items):
        assert in_handler.acquire(blocking=False)
        await asyncio.sleep(0.001)
        in_handler.release()
        return items

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: asyncio.run(f(n)), range(40))) == list(range(40))


@pytest.mark.parametrize(
    "through",
    [lambda call: call, asyncio.ensure_future, asyncio.gather],
    ids=["await", "task", "gather"],
)
@virtual
async def test_a_handler_that_awaits_itself(batch, through):
    @batch
    async def f(items):
        return [await through(f(0)) if item else 0 for item in items]

    with pytest.raises(RuntimeError, match="its own handler"):
        await f(1)
    assert await f(0) == 0


@virtual
async def test_a_wait_for_itself_that_may_yet_end_is_only_logged(batch, said):
    @batch
    async def f(items):
        if items == [1]:
            later.append(asyncio.ensure_future(f(2)))
            await asyncio.wait(later, timeout=60)
        return items

    later = []
    assert (await f(1), await later[0]) == (1, 2)
    assert ["its own handler" in line for line in said] == [True]


@virtual
async def test_two_handlers_that_await_each_other(batch):
    @batch
    async def f(items):
        await asyncio.sleep(1)
        return [await g(0) if item else 0 for item in items]

    @batch
    async def g(items):
        await asyncio.sleep(1)
        return [await f(0) if item else 0 for item in items]

    assert {type(each) for each in await outcomes(f(1), g(1))} == {int, RuntimeError}


@virtual
async def test_calls_from_a_handler_that_can_run_are_left_alone(batch):
    later = []

    @batch(max_concurrent_batches=2)
    async def recursive(items):
        return [await recursive(0) + 1 if item else 0 for item in items]

    @batch
    async def spawning(items):
        if items == [1]:
            later.append(asyncio.ensure_future(spawning(2)))
            await asyncio.sleep(20)
        return items

    assert (await recursive(1), await spawning(1), await later[0]) == (1, 1, 2)


@virtual
async def test_the_wall_clock_steps_back(batch, mocker):
    f = echo(batch, batch_wait_timeout_s=1)
    call = asyncio.ensure_future(f(1))
    await asyncio.sleep(0.5)
    mocker.patch("time.time", return_value=0.0)
    assert (await call, now()) == (1, pytest.approx(1, abs=0.002))


@virtual
async def test_a_broken_metric_stops_nothing(batch, mocker, faults):
    mocker.patch("ray.util.metrics.Metric._record", side_effect=OSError)
    assert await echo(batch)(1) == 1
    assert faults.pop() == "recording a metric"


@pytest.mark.parametrize("death", ["cancelled", "crashed"])
@virtual
async def test_a_dead_queue_fails_its_calls_and_is_replaced(batch, death, mocker, faults):
    f = echo(batch, batch_wait_timeout_s=5)
    waiting = asyncio.ensure_future(f(1))
    await asyncio.sleep(1)
    if death == "cancelled":
        f.set_max_batch_size.__self__.queue._handle_batch_task.cancel()
    else:
        crash = mocker.patch(
            "serve_ext._batching.planner.Planner.plan", side_effect=ZeroDivisionError
        )
    with pytest.raises(RuntimeError, match="queue stopped"):
        await waiting
    if death == "crashed":
        mocker.stop(crash)
        assert faults.pop() == "forming a batch"
    assert await f(2) == 2


# Wrong answers.


@virtual
async def test_values_are_bound_by_name(batch):
    @batch
    async def f(src, dst):
        return [(s, d, len(src)) for s, d in zip(src, dst, strict=True)]

    calls = f(src="a", dst="b"), f(dst="d", src="c"), f(dst="f", src="e"), f("g", dst="h")
    assert await outcomes(*calls) == [("a", "b", 4), ("c", "d", 4), ("e", "f", 4), ("g", "h", 4)]


@virtual
async def test_calls_with_different_parameters_run_apart(batch):
    @batch
    async def f(items, scale=1, *rest, **extra):
        return [(scale, rest, extra)] * len(items)

    assert await outcomes(f(0), f(0, 2), f(0, 3, 4), f(0, a=5), f(0, b=6)) == [
        (1, (), {}),
        ([2], (), {}),
        ([3], ([4],), {}),
        (1, (), {"a": [5]}),
        (1, (), {"b": [6]}),
    ]


@virtual
async def test_each_instance_gets_its_own_calls(batch):
    class Model:
        def __eq__(self, other):
            return True

        @batch
        async def f(self, items):
            return [id(self)] * len(items)

    a, b = Model(), Model()
    assert await outcomes(a.f(1), b.f(1), a.f(2)) == [id(a), id(b), id(a)]


@virtual
async def test_a_handler_has_its_oldest_calls_context_and_nothing_leaks(batch):
    user = contextvars.ContextVar("user", default=None)

    @batch
    async def f(items):
        seen = user.get()
        user.set("the handler")
        return [seen] * len(items)

    async def first():
        user.set("the first caller")
        return await f(1)

    assert await outcomes(first(), f(2)) == ["the first caller"] * 2
    assert (await f(3), user.get()) == (None, None)


@virtual
async def test_the_model_id_carries_into_an_inner_batch(batch):
    @batch
    async def inner(items):
        return [(serve.get_multiplexed_model_id(), items)] * len(items)

    @batch(max_concurrent_batches=2)
    async def outer(items):
        return await asyncio.gather(*map(inner, items))

    results = await outcomes(in_request(outer, 1, model="m1"), in_request(outer, 2, model="m2"))
    assert results == [("m1", [1]), ("m2", [2])]


@pytest.mark.parametrize("result", [{"a": 1, "b": 2}, "ab", b"ab", {1, 2}, None, iter([1, 2])])
@virtual
async def test_our_own_decorator_refuses_a_result_that_is_no_list(result):
    @serve_ext.batch
    async def f(items):
        return result

    for error in await outcomes(f(1), f(2)):
        assert isinstance(error, RayServeException)
        assert type(result).__name__ in str(error)


@virtual
async def test_the_instance_arrives_under_a_decorator_and_through_super(batch):
    def logged(function):
        @functools.wraps(function)
        async def wrapper(*args):
            return await function(*args)

        return wrapper

    class Base:
        @batch
        async def f(self, items):
            return [(self, items)] * len(items)

        @logged
        @batch(batch_size_fn=total_length)
        async def g(self, items):
            return [(self, items)] * len(items)

    class Child(Base):
        async def f(self, item):
            return await super().f(item)

    child = Child()
    assert await outcomes(child.f(1), child.f(2)) == [(child, [1, 2])] * 2
    assert await outcomes(child.g("a"), child.g("b")) == [(child, ["a", "b"])] * 2


# Streams.


def ticking(batch, **settings):
    @batch(**settings)
    async def stream(items):
        stream.batches.append(items)
        try:
            for _ in range(100):
                yield items
                await asyncio.sleep(1)
        finally:
            stream.closed_at.append(now())

    stream.batches, stream.closed_at = [], []
    return stream


@virtual
async def test_a_stream_of_arrays(batch):
    @batch()
    async def f(items):
        yield [np.full(3, item) for item in items]

    assert [chunk.tolist() async for chunk in f(7)] == [[7, 7, 7]]


@pytest.mark.parametrize("how", ["cancel", "aclose", "drop"])
@virtual
async def test_our_own_stream_is_closed_once_every_consumer_has_gone(how):
    f = ticking(serve_ext.batch, batch_wait_timeout_s=0)
    streams = [f(1), f(2)]
    assert [await anext(stream) for stream in streams] == [1, 2]
    for leave_at in (2.5, 4.5):
        await asyncio.sleep(leave_at - now())
        assert not f.closed_at
        if how == "cancel":
            with pytest.raises(asyncio.TimeoutError):
                while True:
                    await asyncio.wait_for(anext(streams[-1]), 0.01)
        elif how == "aclose":
            await streams[-1].aclose()
        streams.pop()
    assert await anext(f(3)) == 3
    assert f.closed_at[0] == pytest.approx(4.5, abs=0.02)


@virtual
async def test_our_own_stream_takes_no_place_if_dropped_unread():
    f = ticking(serve_ext.batch, max_batch_size=2)
    f(1)
    assert await outcomes(anext(f(2)), anext(f(3))) == [2, 3]
    assert f.batches == [[2, 3]]


# Order and waste.


@virtual
async def test_arrival_order_with_a_size_function(batch):
    f = echo(batch, max_batch_size=4, batch_size_fn=len)
    await outcomes(*map(f, range(13)))
    assert f.batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12]]


@virtual
async def test_a_big_item_is_not_passed_over(batch):
    f = echo(batch, max_batch_size=10, batch_size_fn=sum)
    await outcomes(*map(f, [1, 10, 1, 1]))
    assert f.batches == [[1], [10], [1, 1]]


@virtual
async def test_cancelled_calls_take_no_place_and_are_freed(batch):
    class Payload:
        pass

    sizes = []

    @batch(max_batch_size=4)
    async def f(items):
        sizes.append(len(items))
        await asyncio.sleep(0.2)
        return [None] * len(items)

    blocker = asyncio.ensure_future(f(None))
    await asyncio.sleep(0.05)
    payloads = [Payload() for _ in range(16)]
    alive = weakref.WeakSet(payloads)
    calls = [asyncio.ensure_future(f(payloads.pop())) for _ in range(16)]
    await asyncio.sleep(0.01)
    calls = [call for n, call in enumerate(calls) if n % 4 == 0 or not call.cancel()]
    await asyncio.sleep(0.01)
    gc.collect()
    assert len(alive) == 4
    await outcomes(blocker, *calls)
    assert (sizes, len(alive)) == ([1, 4], 0)


@virtual
async def test_each_model_gets_full_batches(batch):
    f = echo(batch, max_batch_size=8)
    await outcomes(*(in_request(f, n, model=f"m{n % 8}") for n in range(64)))
    assert f.batches == [list(range(model, 64, 8)) for model in range(8)]


@virtual
async def test_a_rare_model_is_not_starved_by_a_busy_one(batch):
    f = echo(batch, 0.02, max_batch_size=2)
    busy = [asyncio.ensure_future(in_request(f, n, model="busy")) for n in range(2)]
    rare = asyncio.ensure_future(in_request(f, "rare", model="rare"))
    await outcomes(*busy, rare, *(in_request(f, n, model="busy") for n in range(20)))
    assert f.batches[1] == ["rare"]


@pytest.mark.parametrize("trickle", [False, True])
@pytest.mark.parametrize("ceiling", [100, 100_000])
@virtual
async def test_the_size_function_is_not_quadratic(batch, ceiling, trickle):
    visits = 0

    def words(texts):
        nonlocal visits
        visits += len(texts)
        return sum(len(text.split()) for text in texts)

    f = echo(batch, max_batch_size=ceiling, batch_wait_timeout_s=10, batch_size_fn=words)
    calls = []
    for n in range(1024):
        calls.append(asyncio.ensure_future(f("word " * (1 + n % 5))))
        if trickle:
            await asyncio.sleep(0.001)
    await asyncio.gather(*calls)
    assert visits < 2 * 1024 * math.log2(1024)


@virtual
async def test_the_gauge_counts_queued_calls(batch, mocker):
    gauge = mocker.patch("ray.serve.metrics.Gauge.set", autospec=True)

    def reading():
        calls = gauge.call_args_list
        return [c.args[1] for c in calls if c.args[0].info["name"] == "serve_batch_queue_length"][
            -1
        ]

    f = echo(batch, 0.01, max_batch_size=1)
    calls = asyncio.gather(*map(f, range(21)))
    await asyncio.sleep(0.005)
    assert reading() == 20
    await calls
    assert reading() == 0
