"""`serve_ext.map` over a batched function, on a virtual clock."""

import asyncio
import contextlib
import functools
import random
import statistics

import pytest
from ray import serve

import serve_ext
from testkit.simulation import now
from tests.unit.helpers import allow, in_request, outcomes, virtual

RUN_S = 0.1


def model(size=8, cost=lambda items: RUN_S, **settings):
    batches = []

    @serve_ext.batch(max_batch_size=size, **settings)
    async def predict(items):
        batches.append(items)
        await asyncio.sleep(cost(items))
        if "bad" in items:
            raise ValueError("bad item")
        return items

    return predict, batches


@virtual
async def test_results_keep_their_order_and_only_a_window_is_read_ahead(either_queue):
    predict, batches = model()

    def numbers():
        for number in range(400):
            assert number < 8 * (len(batches) + 2)
            yield number

    assert await serve_ext.map(predict, numbers()) == [*range(400)]
    assert statistics.mean(map(len, batches)) > 7
    assert await serve_ext.map(predict, []) == []


@virtual
async def test_it_maps_methods_and_partials():
    class Model:
        @serve.batch
        async def scale(self, numbers, by=(1,) * 10):
            return [number * factor for number, factor in zip(numbers, by, strict=False)]

    assert await serve_ext.map(Model().scale, (1, 2)) == [1, 2]
    assert await serve_ext.map(functools.partial(Model().scale, by=3), {1: "", 2: ""}) == [3, 6]


@pytest.mark.parametrize("budget_s", [None, 10_000], ids=["no budget", "budget"])
@pytest.mark.parametrize("lists", [1, 3, 20])
@pytest.mark.parametrize(
    "grouping", [{}, {"length_fn": len}, {"key_fn": lambda text: len(text) > 40}]
)
@virtual
async def test_a_single_call_waits_only_for_the_running_batch_and_its_own(
    grouping, lists, budget_s
):
    predict, _ = model(**grouping)
    chance, waits, ends = random.Random(lists), [], []

    async def send_list():
        await serve_ext.map(predict, ["x" * chance.randint(20, 24) for _ in range(2400 // lists)])
        ends.append(now())

    with serve_ext.request(timeout_s=budget_s):
        sending = asyncio.gather(*(send_list() for _ in range(lists)))
        for _ in range(20):
            await asyncio.sleep(chance.uniform(0.2, 0.4))
            start = now()
            await predict("x" * chance.choice([1, 22, 100]))
            waits.append(now() - start)
        await sending
    assert max(waits) < 2.05 * RUN_S
    assert min(ends) > 0.8 * max(ends)


@virtual
async def test_a_list_that_comes_later_gets_half_and_single_calls_do_not_starve_it():
    predict, _ = model(length_fn=len)
    first = asyncio.ensure_future(serve_ext.map(predict, ["a"] * 4000))
    await asyncio.sleep(5)
    start = now()
    await serve_ext.map(predict, ["b" * 100] * 80)
    assert now() - start < 22 * RUN_S
    first.cancel()

    async def client():
        while True:
            await predict("c")

    clients = [asyncio.ensure_future(client()) for _ in range(15)]
    start = now()
    await serve_ext.map(predict, ["c"] * 20)
    assert now() - start < 20 * 3 * RUN_S
    for task in clients:
        task.cancel()


@virtual
async def test_it_nearly_matches_the_sorted_list():
    def cost(texts):
        return 0.02 + 0.0001 * len(texts) * max(map(len, texts))

    chance = random.Random(0)
    texts = ["x" * min(400, int(chance.lognormvariate(3.5, 0.8)) + 1) for _ in range(10_000)]
    predict, _ = model(32, cost, length_fn=len)
    assert await serve_ext.map(predict, texts) == texts
    texts.sort(key=len)
    assert 0.8 * now() < sum(cost(texts[at : at + 32]) for at in range(0, len(texts), 32))


@virtual
async def test_the_limit_rule_does_not_cut_the_batches_of_a_list(mocker):
    allow(mocker, limit=1)
    predict, batches = model()

    @functools.wraps(predict)
    async def after_some_work(item):
        await asyncio.sleep(0.001 * (item % 8))
        return await predict(item)

    await asyncio.ensure_future(
        in_request(serve_ext.map, after_some_work, range(32), request_id="a")
    )
    assert len(batches[0]) == 8


@virtual
async def test_the_first_error_names_its_item_and_cancels_the_rest():
    predict, batches = model()
    items = [*range(7), "bad", *range(100)]
    (ours,) = await outcomes(serve_ext.map(predict, items))
    assert (type(ours), ours.args) == (ValueError, ("bad item",))
    await asyncio.sleep(1)
    assert sum(map(len, batches)) <= 17

    ours, theirs = await outcomes(serve_ext.map(predict, ["bad"]), predict("bystander"))
    assert ours.__notes__ == ["serve_ext.map: raised for the item at index 0."]
    assert (str(theirs), hasattr(theirs, "__notes__")) == ("bad item", False)

    predict, _ = model(isolate_errors=True)
    with pytest.raises(ValueError, match="bad item") as caught:
        await serve_ext.map(predict, items)
    assert "index 7" in caught.value.__notes__[0]
    results = await serve_ext.map(predict, items, return_exceptions=True)
    assert (type(results.pop(7)), results) == (ValueError, [*range(7), *range(100)])


@pytest.mark.parametrize("cause", ["cancelled", "budget", "iterable"])
@virtual
async def test_however_it_ends_its_items_end_too(cause):
    predict, batches = model()

    def numbers():
        yield from range(32 if cause == "iterable" else 1000)
        raise LookupError

    with serve_ext.request(timeout_s=0.25) if cause == "budget" else contextlib.nullcontext():
        mapping = asyncio.ensure_future(serve_ext.map(predict, numbers()))
    if cause == "cancelled":
        asyncio.get_running_loop().call_later(0.25, mapping.cancel)
    (error,) = await outcomes(mapping)
    kinds = {"cancelled": asyncio.CancelledError, "budget": TimeoutError, "iterable": LookupError}
    assert type(error) is kinds[cause]
    count = len(batches)
    await asyncio.sleep(1)
    assert len(batches) == count <= 4


@virtual
async def test_its_items_have_its_priority():
    predict, _ = model()
    with serve_ext.request(priority="low"):
        bulk = asyncio.ensure_future(serve_ext.map(predict, range(1000)))
    await serve_ext.map(predict, range(160))
    assert now() < 24 * RUN_S
    bulk.cancel()


async def unbatched(item):
    return item


@serve.batch()
async def stream(items):
    yield items


@pytest.mark.parametrize(
    ("function", "items", "says"),
    [
        (None, "text", "Put it in a list"),
        (None, b"text", "Put it in a list"),
        (None, 5, "not of type int"),
        (unbatched, [1], "cannot map unbatched. Pass a function under"),
        (len, [], "cannot map len"),
        ("embed", [1], "cannot map a str"),
        (stream, [1], "as it streams"),
    ],
)
def test_what_cannot_be_mapped(function, items, says):
    with pytest.raises(TypeError, match=says):
        asyncio.run(serve_ext.map(function or model()[0], items))


@virtual
async def test_long_items_that_gain_nothing_from_a_batch_do_not_make_a_long_one():
    def cost(texts):
        return 0.002 + 0.0004 * len(texts) * max(map(len, texts))

    chance = random.Random(0)
    texts = ["x" * length for length in chance.choices([12, 48, 256], [80, 15, 5], k=4000)]
    predict, batches = model(32, cost, length_fn=len)
    await serve_ext.map(predict, texts)
    assert max(map(cost, batches[50:])) < 2.1 * cost(["x" * 256])
    assert now() < 1.1 * sum(0.0004 * len(text) for text in texts)
