"""`sizes` and `warm_up`, for models that compile each shape."""

import asyncio
import threading

import numpy as np
import pytest
from ray import serve
from starlette.requests import Request

import serve_ext
from testkit.simulation import now
from tests.unit.helpers import allow, in_request, on_a_real_loop, outcomes, virtual

SIZES = [1, 8, 32]


def handlers(seen):
    def blocking(rows, scale):
        seen.append(len(rows))
        for row, factor in zip(rows, scale, strict=True):
            row *= factor
        return np.stack(rows)

    async def awaiting(rows, scale):
        return blocking(rows, scale)

    def blocking_stream(rows, scale):
        yield blocking(rows, scale)

    async def stream(rows, scale):
        yield list(blocking(rows, scale))

    return {each.__name__: each for each in (blocking, awaiting, blocking_stream, stream)}


@pytest.mark.parametrize("kind", handlers([]))
@pytest.mark.parametrize(
    "more",
    [{}, {"key_fn": lambda row, scale: scale}, {"length_fn": len}],
    ids=["plain", "keys", "lengths"],
)
@on_a_real_loop
async def test_the_handler_sees_only_its_sizes_and_padding_changes_no_result(
    either_queue, kind, more
):
    seen = []
    scaled = serve_ext.batch(sizes=SIZES, **more)(handlers(seen)[kind])

    async def call(number):
        result = scaled(np.array([number]), scale=2 + number % 2)
        return [*(await (anext(result) if "stream" in kind else result))]

    for count in (1, 3, 9, 40):
        got = await asyncio.gather(*map(call, range(1, count + 1)))
        assert got == [[n * (2 + n % 2)] for n in range(1, count + 1)]
    assert {*seen} == {*SIZES}


@virtual
async def test_an_http_request_can_be_the_padding():
    async def receive():
        return await asyncio.sleep(0.01, {"type": "http.request", "body": b"7"})

    @serve_ext.batch(sizes=[4])
    async def bodies(requests):
        return await asyncio.gather(*(each.json() for each in requests))

    assert await bodies(Request({"type": "http"}, receive)) == 7


@virtual
async def test_a_list_is_padded_too():
    @serve_ext.batch(sizes=[4])
    async def sizes(items):
        return [len(items)] * 4

    assert await serve_ext.map(sizes, range(10)) == [4] * 10


@virtual
async def test_the_parts_of_a_failed_batch_are_padded_and_padding_is_never_blamed():
    seen = []

    @serve_ext.batch(sizes=[2, 8], isolate_errors=True)
    async def invert(numbers):
        seen.append(len(numbers))
        return [1 / each for each in numbers]

    bad, *good = await outcomes(*map(invert, [0, 1, 2, 4, 5]))
    assert (type(bad), good, {*seen}) == (ZeroDivisionError, [1, 0.5, 0.25, 0.2], {2, 8})
    stats = invert.set_max_batch_size.__self__.queue.batcher.function.stats
    assert (stats.isolated_errors.total, stats.size.total) == (1, 5)


@virtual
async def test_a_handler_that_leaves_out_the_paddings_results_is_told():
    @serve_ext.batch(sizes=[4])
    async def distinct(numbers):
        return sorted({*numbers})

    with pytest.raises(ValueError, match="1 results for 4 inputs"):
        await distinct(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sizes": []}, "is empty"),
        ({"sizes": 8}, "Use a list"),
        ({"sizes": "18"}, "Use a list"),
        ({"sizes": [0, 8]}, "has 0"),
        ({"sizes": [1.5]}, "has 1.5"),
        ({"sizes": [True]}, "has True"),
        ({"sizes": [1, 64], "max_batch_size": 32}, "above max_batch_size=32"),
        ({"sizes": [1], "batch_size_fn": len}, "only one of them"),
    ],
)
def test_bad_sizes_are_refused_at_once(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        serve_ext.batch(**settings)


def compiled(cost, seen, decorator=None):
    @decorator or serve_ext.batch(sizes=SIZES)
    async def model(items):
        is_new = len(items) not in seen
        seen.append(len(items))
        await asyncio.sleep(5 * is_new + cost(len(items)))
        return items

    return model


@pytest.mark.parametrize(
    ("cost", "runs"), [(lambda n: 0.01 + 0.01 * n, [8, 1]), (lambda n: 0.1 + 0.001 * n, [32])]
)
@virtual
async def test_nine_calls_run_in_the_way_that_was_measured_to_be_quicker(cost, runs):
    model = compiled(cost, seen := [])
    await serve_ext.warm_up(model, "example")
    seen[:] = SIZES
    assert await asyncio.gather(*map(model, range(9))) == [*range(9)]
    assert seen[3:] == runs


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("decorator", [None, serve.batch(max_batch_size=32)])
@virtual
async def test_a_warmed_function_compiles_nothing_and_needs_no_slow_start(
    mocker, is_warm, decorator
):
    allow(mocker, limit=64, stock_limit=5, has_default_limit=True)
    model = compiled(lambda n: 0.1 + 0.001 * n, seen := [], decorator)
    if is_warm:
        await serve_ext.warm_up(model, "example")
    before, start = len(seen), now()
    await asyncio.gather(*(in_request(model, n, request_id=str(n)) for n in range(63)))
    assert (seen[before] == 32, now() - start < 0.3) == (is_warm, is_warm)


@on_a_real_loop
async def test_warming_up_uses_each_of_the_handlers_own_threads(either_queue):
    both = threading.Barrier(2)

    class Model:
        @serve_ext.batch(sizes=[1, 2], max_concurrent_batches=2)
        def predict(self, items):
            if (threading.get_ident(), len(items)) not in seen:
                both.wait(5)
                seen.add((threading.get_ident(), len(items)))
            return [threading.get_ident()] * len(items)

    model, seen = Model(), set()
    await serve_ext.warm_up(model.predict, 0)
    assert len(seen) == 4
    assert {*await asyncio.gather(*map(model.predict, range(8)))} <= {each for each, _ in seen}


@virtual
async def test_warming_up_shares_no_slot_with_a_batch():
    running = []

    @serve_ext.batch(sizes=[1, 4])
    async def model(items):
        assert not running
        running.append(None)
        await asyncio.sleep(0.1)
        running.pop()
        return items

    calls = asyncio.gather(*map(model, range(20)))
    await asyncio.sleep(0.15)
    await serve_ext.warm_up(model, 0)
    assert await calls == [*range(20)]


@on_a_real_loop
async def test_a_failure_names_the_size(either_queue):
    @serve_ext.batch(sizes=SIZES, key_fn=len)
    def model(items):
        if len(items) > 8:
            raise MemoryError("no room")
        return items

    with pytest.raises(RuntimeError, match="model failed at batch size 32, with MemoryError"):
        await serve_ext.warm_up(model, "example")
    with pytest.raises(TypeError, match="arguments of one call of model"):
        await serve_ext.warm_up(model, "example", "another")
    with pytest.raises(TypeError, match=r"needs a function under @serve_ext\.batch"):
        await serve_ext.warm_up(print, "example")


@virtual
async def test_with_a_size_function_it_goes_up_to_the_last_batch_that_fits():
    decorator = serve_ext.batch(max_batch_size=100, batch_size_fn=lambda t: sum(map(len, t)))
    await serve_ext.warm_up(compiled(lambda n: 0.1, seen := [], decorator), "x" * 30)
    assert {*seen} == {1, 2, 3}
