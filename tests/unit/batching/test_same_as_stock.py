"""Handlers that are right under Ray's queue are right under ours, and no slower."""

import asyncio
import contextvars
import copy
import itertools
import math
import random
from collections import defaultdict

import pytest
from ray import serve

import serve_ext
from testkit.simulation import now
from tests.unit.batching.stock_queue import on_both_queues
from tests.unit.helpers import first_quick, in_request, logged, outcomes, virtual

pytestmark = pytest.mark.filterwarnings("ignore::async_solipsism.ResolutionWarning")
CHUNKS = 3
# Where a handler puts an item's value, what it returns for it, and how the caller reads that.
STORES = {
    "fresh": (lambda state, row, value: [value], lambda state, result: result[0]),
    "buffer": (
        lambda state, row, value: (
            state["buffers"][row].__setitem__(0, value) or state["buffers"][row]
        ),
        lambda state, result: result[0],
    ),
    "self": (
        lambda state, row, value: state["rows"].__setitem__(row, value) or row,
        lambda state, row: state["rows"][row],
    ),
}
NESTINGS = {
    "bare": (lambda result: result, lambda nested: nested),
    "between numbers": (lambda result: [1, result, 0.5], lambda nested: nested[1]),
    "deep": (lambda result: {"a": ("x", [result])}, lambda nested: nested["a"][1][0]),
}


async def _gathered(call):
    return (await asyncio.gather(call))[0]


WAYS = [
    lambda call: call,
    asyncio.ensure_future,
    asyncio.shield,
    _gathered,
    lambda call: asyncio.wait_for(call, 1000),
    lambda call: asyncio.wait_for(_gathered(call), 1000),
]


async def generated(seed, **fixed):
    """Runs one generated app. Returns the items whose callers got a wrong outcome."""
    chance = random.Random(seed)
    choices = {
        "store": list(STORES),
        "nesting": list(NESTINGS),
        "streams": [False, False, True],
        "cost_s": [None, 0, 0.003, 0.08],
        "writes_first": [True, False],
        "size": [1, 2, 4, 7],
        "wait_s": [0, 0.01],
        "concurrency": [1, 1, 2],
        "size_fn": [None, len],
        "models": [[""], [""], ["a", "b", "c"]],
        "way": WAYS,
        "dawdles": [0, 0, 1, 3],
        "bad_share": [0, 0.05],
        "cancelled_share": [0, 0.1],
    }
    app = {name: chance.choice(values) for name, values in choices.items()} | fixed
    (put, get), (nest, unnest) = STORES[app["store"]], NESTINGS[app["nesting"]]
    states = defaultdict(lambda: {"buffers": defaultdict(lambda: [None]), "rows": {}})
    bad = {item for item in range(96) if chance.random() < app["bad_share"]}
    cancelled = {item for item in range(96) if chance.random() < app["cancelled_share"]}
    spoiled, seen = set(), {}

    async def step(items, chunk=0):
        def write():
            state = states[serve.get_multiplexed_model_id()]
            return [nest(put(state, row, (item, chunk))) for row, item in enumerate(items)]

        results = write() if app["writes_first"] else None
        if app["cost_s"] is not None:
            await asyncio.sleep(app["cost_s"])
        if bad.intersection(items):
            spoiled.update(items)
            raise ValueError
        return results or write()

    async def stream(items):
        for chunk in range(CHUNKS):
            yield await step(items, chunk)

    async def unary(items):
        return await step(items)

    function = serve.batch(
        max_batch_size=app["size"],
        batch_wait_timeout_s=app["wait_s"],
        max_concurrent_batches=app["concurrency"],
        batch_size_fn=app["size_fn"],
    )(stream if app["streams"] else unary)

    async def read(awaitable, model):
        result = await app["way"](awaitable)
        for _ in range(app["dawdles"]):
            await asyncio.sleep(0)
        return copy.copy(get(states[model], unnest(result)))

    async def call(item, model):
        if not app["streams"]:
            return [await read(function(item), model)] == [(item, 0)]
        chunks = function(item)
        got = [await read(anext(chunks), model) for _ in range(CHUNKS)]
        return got == [(item, chunk) for chunk in range(CHUNKS)]

    async def client(first):
        for item in range(first, 96, 24):
            model = app["models"][item % len(app["models"])]
            task = asyncio.ensure_future(in_request(call, item, model, model=model))
            if item in cancelled:
                asyncio.get_running_loop().call_later(item % 5 / 50, task.cancel)
            (seen[item],) = await outcomes(task)

    await asyncio.wait_for(asyncio.gather(*map(client, range(24))), 10_000)

    def is_right(item, outcome):
        if isinstance(outcome, asyncio.CancelledError):
            return item in cancelled
        return type(outcome) is ValueError if item in spoiled else outcome is True

    return {item for item, outcome in seen.items() if not is_right(item, outcome)}


@pytest.mark.parametrize("start", first_quick(range(0, 250, 50)))
def test_generated_apps(start):
    right_on_stock = 0
    for seed in range(start, start + 50):
        wrong_on_stock, wrong_with_us = on_both_queues(generated, seed)
        assert wrong_on_stock or not wrong_with_us, f"seed {seed}"
        right_on_stock += not wrong_on_stock
    assert 15 < right_on_stock < 50


@pytest.mark.parametrize("store", ["buffer", "self"])
def test_a_reused_buffer_and_rows_on_self_are_read_in_time(store):
    plain = {"streams": False, "concurrency": 1, "models": [""], "bad_share": 0, "dawdles": 0}
    app = {"store": store, "nesting": "between numbers", "size": 4, "cost_s": 0.08, **plain}
    for way in WAYS:
        scenario = lambda way=way: generated(0, writes_first=True, way=way, **app)  # noqa: E731
        assert on_both_queues(scenario) == (set(), set())


@pytest.mark.parametrize(("wait_s", "fails"), list(itertools.product([0, 1], [False, True])))
def test_a_caller_has_as_many_turns_of_the_loop_as_on_stock(wait_s, fails):
    async def turns_until_the_next_batch():
        runs = []

        @serve.batch(max_batch_size=1, batch_wait_timeout_s=wait_s)
        async def function(items):
            runs.append(items)
            await asyncio.sleep(0.1)
            return [1 / (not fails)]

        async def first():
            await outcomes(function(0))
            turns = 0
            while len(runs) < 2:
                turns += 1
                await asyncio.sleep(0)
            return turns

        return (await outcomes(first(), asyncio.wait_for(_gathered(later(function)), 9)))[0]

    async def later(function):
        await asyncio.sleep(0.05)
        return await function(1)

    stock, ours = on_both_queues(turns_until_the_next_batch)
    assert ours >= stock > 0


@virtual
async def test_a_retry_leaves_callers_time_to_read_too():
    buffers = [[None] for _ in range(4)]

    @serve_ext.batch(isolate_errors=True)
    async def function(items):
        for buffer, item in zip(buffers, items, strict=False):
            buffer[0] = 12 // item
        return buffers[: len(items)]

    async def call(item):
        return (await _gathered(function(item)))[0]

    assert (await outcomes(*map(call, [1, 2, 3, 0])))[:3] == [12, 6, 4]


class Rows(list):
    columns = ("a",)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "results",
    [
        "ab",
        b"ab",
        {0: "a", 1: "b"},
        {"a": 1, "b": 2},
        {"a": 1, "b": 2}.keys(),
        {1, 2},
        Rows("ab"),
        None,
        iter("ab"),
        "abc",
        range(2),
    ],
    ids=lambda results: type(results).__name__,
)
def test_results_are_read_as_ray_reads_them(results, streams):
    async def scenario():
        @serve.batch
        async def unary(items):
            return results

        @serve.batch()
        async def stream(items):
            yield results

        got = await outcomes(*(anext(stream(n)) if streams else unary(n) for n in range(2)))
        return [type(each) if isinstance(each, Exception) else each for each in got]

    stock, ours = on_both_queues(scenario)
    assert ours == stock


@pytest.mark.parametrize(
    ("setting", "value"),
    [("max_batch_size", odd) for odd in (-1, 0.5, 2.5, 4.0, True, math.inf)]
    + [("batch_wait_timeout_s", -1)],
)
def test_odd_values_for_a_setter_that_work_on_stock(setting, value):
    async def scenario():
        @serve.batch(max_batch_size=2)
        async def function(items):
            return [len(items)] * len(items)

        getattr(function, f"set_{setting}")(value)
        return (await outcomes(*map(function, range(12))))[0]

    stock, ours = on_both_queues(scenario)
    assert ours == stock


def test_a_first_parameter_is_an_instance_only_if_the_handler_expects_one():
    async def scenario():
        @serve.batch
        async def tag(cls, texts):
            return [f"{label}:{texts[row]}" for row, label in enumerate(list(cls))]

        class Model:
            factor = 3

            @logged
            @serve.batch
            async def first(self, numbers):
                factor = self[0].factor
                return [factor * number for number in numbers]

            @logged
            @serve.batch
            async def each(self, numbers):
                return [own.factor * number for own, number in zip(self, numbers, strict=True)]

        return await outcomes(tag("spam", "hello"), Model().first(1), Model().each(2))

    assert on_both_queues(scenario) == (["spam:hello", 3, 6],) * 2


def test_the_handler_and_its_size_function_see_their_callers_variables():
    scale = contextvars.ContextVar("scale")

    async def scenario():
        @serve.batch(batch_size_fn=lambda items: scale.get() * len(items))
        async def function(items):
            return [scale.get() * item for item in items]

        scale.set(3)
        return await outcomes(function(1), function(2))

    assert on_both_queues(scenario) == ([3, 6], [3, 6])


@pytest.mark.parametrize("chunks_read", [0, 1])
def test_a_stream_runs_to_its_end_in_its_slot_when_nobody_reads_it(chunks_read):
    async def scenario():
        events = []

        @serve.batch(max_batch_size=1)
        async def function(items):
            yield items
            events.append(("sent", *items))
            await asyncio.sleep(1)
            events.append(("billed", *items))

        for item in range(3):
            stream = function(item)
            for _ in range(chunks_read):
                events.append(("read", await anext(stream)))
        del stream
        await asyncio.sleep(10)
        return events

    stock, ours = on_both_queues(scenario)
    assert ours == stock
    assert ("billed", 2) in ours


@pytest.mark.parametrize(("size", "wait_s"), [(2, 1), (8, 1), (4, 0.2), (4, 5)])
def test_a_setter_leaves_the_batch_that_is_filling_alone(size, wait_s):
    async def scenario():
        batches = []

        @serve.batch(max_batch_size=4, batch_wait_timeout_s=1)
        async def function(items):
            batches.append((len(items), round(now(), 1)))
            return items

        calls = [asyncio.ensure_future(function(item)) for item in range(3)]
        await asyncio.sleep(0.5)
        function.set_max_batch_size(size)
        function.set_batch_wait_timeout_s(wait_s)
        await asyncio.sleep(0.2)
        await outcomes(*calls, *map(function, range(6)))
        return batches

    stock, ours = on_both_queues(scenario)
    assert ours == stock
    assert ours[0] == (4, 0.7)


async def many_models(models, clients, cost, wait_s=0.01, size=16, seed=0, seconds=20, **settings):
    """Returns the calls served a second, the mean batch size, and the most batches run at once."""
    chance, sizes, running, most = random.Random(seed), [], [], 0

    @serve.batch(max_batch_size=size, batch_wait_timeout_s=wait_s, **settings)
    async def function(items):
        nonlocal most
        running.append(len(items))
        most = max(most, len(running))
        assert sum(running) <= size * settings.get("max_concurrent_batches", 1)
        await cost(len(items))
        running.remove(len(items))
        sizes.append(len(items))
        return items

    async def client():
        while now() < seconds:
            await asyncio.sleep(chance.uniform(0, 0.005))
            await in_request(function, 0, model=f"m{chance.randrange(models)}")

    await asyncio.gather(*(client() for _ in range(clients)))
    return sum(sizes) / now(), sum(sizes) / len(sizes), most


@pytest.mark.parametrize("seed", [1, 2, 5])
def test_callers_of_batches_that_end_together_are_seen_to_come_back(seed):
    def scenario():
        return many_models(2, 32, lambda _: asyncio.sleep(0.2), seed=seed, max_concurrent_batches=2)

    (stock_rate, *_), (rate, *_) = on_both_queues(scenario)
    assert rate >= 0.95 * stock_rate


@pytest.mark.parametrize("models", first_quick([2, 8, 200]))
@pytest.mark.parametrize("per_item_s", [0, 0.05])
@pytest.mark.parametrize(
    "settings",
    [{}, {"wait_s": 1}, {"max_concurrent_batches": 2}, {"batch_size_fn": len}],
    ids=["plain", "long wait", "concurrent", "size_fn"],
)
def test_many_model_ids_run_no_slower_than_on_stock(models, per_item_s, settings):
    def scenario():
        # The first trials of other sizes cost about two batches, so slow ones need a longer run.
        how = {"seconds": 60 if per_item_s else 20, **settings}
        return many_models(models, 32, lambda n: asyncio.sleep(0.2 + per_item_s * n), **how)

    (stock_rate, _, stock_most), (rate, _, most) = on_both_queues(scenario)
    assert rate >= 0.95 * stock_rate
    assert min(stock_most, models) <= most <= 16 * settings.get("max_concurrent_batches", 1)


def test_model_ids_that_share_a_device_get_fuller_batches_than_on_stock():
    async def scenario():
        device = asyncio.Lock()

        async def cost(_):
            async with device:
                await asyncio.sleep(0.05)

        return await many_models(8, 64, cost, size=8)

    (stock_rate, stock_size, _), (rate, size, _) = on_both_queues(scenario)
    assert min(rate / stock_rate, size / stock_size) > 3


@virtual
async def test_with_a_batch_of_one_model_ids_take_turns_as_on_stock():
    assert (await many_models(8, 8, lambda n: asyncio.sleep(0.2), size=1))[2] == 1
