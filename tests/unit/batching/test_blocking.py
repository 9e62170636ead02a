"""Plain functions and generators as batch handlers, and async ones that block their loop."""

import asyncio
import contextlib
import gc
import itertools
import random
import threading
import weakref
from types import SimpleNamespace

import pytest
from ray import cloudpickle, serve

import serve_ext
from serve_ext._batching.exclusion import EXCLUSION
from serve_ext._core.stats import STATS
from serve_ext._deploy.discovery import holder_of
from tests.unit.helpers import allow, in_request, on_a_real_loop, outcomes

PATIENCE_S = 30


@pytest.fixture
def fixed_size(mocker):
    """On a real clock, the learner would try other sizes at moments of its own."""
    allow(mocker, adaptive=False)


def gated(size=2, **settings):
    """A model whose batches each wait for a permit."""
    model = SimpleNamespace(
        batches=[], permits=threading.Semaphore(0), began=threading.Semaphore(0)
    )

    @serve_ext.batch(max_batch_size=size, batch_wait_timeout_s=0, **settings)
    def predict(items):
        model.batches.append([getattr(item, "name", item) for item in items])
        model.began.release()
        assert model.permits.acquire(timeout=PATIENCE_S)
        if "bad" in items:
            raise ValueError("bad item")
        return items

    model.predict = predict
    return model


async def queue_up(model, *items):
    tasks = [asyncio.ensure_future(model.predict(item)) for item in items]
    for _ in range(10):
        await asyncio.sleep(0)
    return tasks


def next_batch_begins(model):
    """Blocks the event loop until then."""
    assert model.began.acquire(timeout=PATIENCE_S)


@on_a_real_loop
async def test_it_runs_on_one_thread_of_its_own_and_sees_its_requests(either_queue, fixed_size):
    class Model:
        @serve_ext.batch(max_batch_size=4, batch_wait_timeout_s=PATIENCE_S)
        def predict(self, items, scale):
            ids = [
                each._internal_request_id
                for each in serve.context._get_serve_batch_request_context()
            ]
            seen = threading.current_thread(), serve.get_multiplexed_model_id()
            return [(*each, *seen) for each in zip(items, scale, ids, strict=True)]

    model = Model()
    calls = [in_request(model.predict, n, -n, model="m", request_id=f"r{n}") for n in range(12)]
    answers = await asyncio.gather(*calls)
    thread = answers[0][3]
    assert thread is not threading.current_thread()
    assert answers == [(n, -n, f"r{n}", thread, "m") for n in range(12)]


@on_a_real_loop
async def test_each_concurrent_batch_has_a_thread_and_keeps_it():
    threads, together = set(), None

    @serve_ext.batch(max_batch_size=1, max_concurrent_batches=2)
    def predict(items):
        threads.add(threading.current_thread())
        together.wait(PATIENCE_S)
        return items

    for count in (2, 3, 1):
        predict.set_max_concurrent_batches(count)
        together = threading.Barrier(count)
        for _ in range(4):
            assert await asyncio.gather(*map(predict, range(count))) == [*range(count)]
        assert len(threads) == (2 if count == 2 else 3)


@on_a_real_loop
async def test_the_next_batch_starts_while_the_loop_is_blocked_and_is_chosen_last_thing(fixed_size):
    class Payload:
        name = "cancelled"

    model, payload = gated(overlap=True), Payload()
    tasks = await queue_up(model, "a", "b", payload, "c", "d", "e")
    next_batch_begins(model)
    payload = weakref.ref(payload)
    tasks.pop(2).cancel()
    with serve_ext.request(priority="high"):
        tasks += await queue_up(model, "urgent")
    gc.collect()
    assert payload() is None
    model.permits.release()
    next_batch_begins(model)
    assert model.batches == [["a", "b"], ["c", "urgent"]]
    model.permits.release(2)
    assert await asyncio.gather(*tasks) == [*"abcde", "urgent"]


@on_a_real_loop
async def test_a_call_that_was_cancelled_a_moment_ago_does_not_run(fixed_size):
    model = gated(overlap=True)
    tasks = await queue_up(model, *"abcde")
    next_batch_begins(model)
    tasks.pop(2).cancel()
    model.permits.release(2)
    assert await asyncio.gather(*tasks) == [*"abde"]
    assert model.batches == [["a", "b"], ["d", "e"]]


@on_a_real_loop
async def test_a_failed_batch_is_split_before_the_next_starts(fixed_size):
    model = gated(isolate_errors=True, overlap=True)
    tasks = await queue_up(model, "a", "bad", "c", "d")
    model.permits.release(4)
    a, bad, *rest = await outcomes(*tasks)
    assert (a, str(bad), rest) == ("a", "bad item", ["c", "d"])
    assert model.batches == [["a", "bad"], ["a"], ["bad"], ["c", "d"]]


@pytest.mark.parametrize("error", [StopIteration, SystemExit, asyncio.CancelledError, KeyError])
@on_a_real_loop
async def test_whatever_it_raises_ends_its_calls_and_no_others(error):
    @serve_ext.batch(max_batch_size=1)
    def predict(items):
        if items == ["bad"]:
            raise error
        return items

    bad, good = await outcomes(predict("bad"), predict("good"))
    assert (type(bad), good) == (KeyError if error is KeyError else RuntimeError, "good")


@pytest.mark.parametrize("seed", range(10))
@on_a_real_loop
async def test_each_call_runs_at_most_once_and_gets_its_own_result(seed):
    chance, ran, running, most = random.Random(seed), [], [], []
    concurrency, reused = chance.randint(1, 3), threading.local()

    @serve_ext.batch(
        max_batch_size=chance.choice([1, 3, 8]),
        max_concurrent_batches=concurrency,
        batch_wait_timeout_s=0.001,
        overlap=seed % 3 > 0,
        key_fn=chance.choice([None, lambda n: n % 2]),
        length_fn=chance.choice([None, lambda n: n % 7]),
    )
    def predict(items):
        running.append(None)
        most.append(len(running))
        ran.extend(items)
        threading.Event().wait(0.0005)
        running.pop()
        results = vars(reused).setdefault("results", [])
        results[:] = [-item for item in items]
        return results

    tasks = []
    for number in range(300):
        with serve_ext.request(priority=chance.choice(["normal"] * (seed % 2 * 300) + ["low"])):
            tasks.append(asyncio.ensure_future(predict(number)))
        if chance.random() < 0.1:
            chance.choice(tasks[-20:]).cancel()
        if chance.random() < 0.2:
            await asyncio.sleep(0.0005)
    for number, result in enumerate(await outcomes(*tasks)):
        assert result == -number or tasks[number].cancelled()
    assert len(ran) == len(set(ran)) > 250
    assert max(most) <= concurrency


@pytest.mark.parametrize("streams", [False, True])
@on_a_real_loop
async def test_without_overlap_it_may_reuse_its_rows(streams, fixed_size):
    rows = [[None] for _ in range(4)]

    def fill(items):
        for row, item in zip(rows, items, strict=False):
            row[0] = item
        return rows[: len(items)]

    def twice(items):
        yield fill(items)
        yield fill([-item for item in items])

    function = serve_ext.batch(max_batch_size=4)(twice if streams else fill)

    def read(row):
        # A thread that had been let go would write meanwhile.
        threading.Event().wait(0.002)
        return row[0]

    async def call(item):
        return (
            [read(row) async for row in function(item)] if streams else read(await function(item))
        )

    due = [[item, -item] if streams else item for item in range(1, 25)]
    assert await asyncio.gather(*map(call, range(1, 25))) == due


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "device", "autocast"])
@on_a_real_loop
async def test_it_has_the_torch_modes_of_its_loops_thread(either_queue, mode):
    torch = pytest.importorskip("torch")

    def modes():
        made = torch.ones(1, 1) @ torch.ones(1, 1)
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), made.device, made.dtype

    @serve_ext.batch
    def unary(items):
        return [modes()]

    @serve_ext.batch()
    def stream(items):
        yield [modes()]
        yield [modes()]

    usual = modes()
    with getattr(torch, mode)(*{"device": ["meta"], "autocast": ["cpu"]}.get(mode, [])):
        assert [await unary(0), *[chunk async for chunk in stream(0)]] == [modes()] * 3
        assert modes() != usual
    assert await unary(0) == usual


@on_a_real_loop
async def test_it_has_the_gpu_and_the_stream_of_its_loops_thread(mocker):
    torch, chosen = pytest.importorskip("torch"), threading.local()

    def setter(name):
        return lambda value: contextlib.nullcontext(setattr(chosen, name, value))

    chosen.number, chosen.stream = 3, "a side stream"
    gpu = SimpleNamespace(
        is_initialized=lambda: True,
        current_device=lambda: chosen.number,
        current_stream=lambda: chosen.stream,
        device=setter("number"),
        stream=setter("stream"),
    )
    mocker.patch.object(torch, "cuda", gpu)
    assert await serve_ext.batch(lambda items: [vars(chosen).copy()])(0) == vars(chosen)


@on_a_real_loop
async def test_it_never_runs_during_a_step_of_reconfigure_which_may_wait_for_it(fixed_size):
    model, steps = gated(), []

    async def reconfigure():
        steps.append([*model.batches])
        model.permits.release(2)
        assert not model.began.acquire(timeout=0.05)
        steps.append(await model.predict("warm"))

    tasks = await queue_up(model, *"abcd")
    next_batch_begins(model)
    reconfiguring = asyncio.ensure_future(EXCLUSION.alone(reconfigure()))
    await asyncio.sleep(0.02)
    assert steps == []
    model.permits.release()
    await asyncio.gather(reconfiguring, *tasks)
    assert steps == [[["a", "b"]], "warm"]


@on_a_real_loop
async def test_a_plain_reconfigure_may_call_the_model_from_its_thread():
    predict = serve_ext.batch(lambda items: items)

    def reconfigure():
        return asyncio.run(asyncio.wait_for(predict("warm"), PATIENCE_S))

    assert await EXCLUSION.alone_throughout(asyncio.to_thread(reconfigure)) == "warm"
    assert await predict("next") == "next"


@on_a_real_loop
async def test_a_generator_streams_from_its_thread(either_queue):
    threads = set()

    @serve_ext.batch(max_batch_size=2, batch_wait_timeout_s=PATIENCE_S)
    def count(limits):
        chunk = []
        for number in range(max(limits)):
            threads.add(threading.current_thread())
            chunk[:] = [number if number < limit else StopIteration for limit in limits]
            yield chunk

    async def read(limit):
        return [number async for number in count(limit)]

    assert await asyncio.gather(read(2), read(5)) == [[0, 1], [0, 1, 2, 3, 4]]
    assert len(threads - {threading.current_thread()}) == len(threads) == 1


@on_a_real_loop
async def test_an_endless_generator_is_closed_on_its_thread_when_its_consumer_leaves():
    threads = []

    @serve_ext.batch(max_batch_size=1)
    def count(items):
        threads.append(threading.current_thread())
        try:
            for number in itertools.count():
                yield [number]
        finally:
            threads.append(threading.current_thread())

    for _ in range(2):
        chunks = count(None)
        assert [await anext(chunks), await anext(chunks)] == [0, 1]
        await chunks.aclose()
    assert threads[:3] == [threads[0]] * 3


def test_its_thread_ends_with_it_and_a_used_class_can_be_pickled():
    class Model:
        @serve_ext.batch
        def __call__(self, items):
            return [threading.current_thread()] * len(items)

        @serve_ext.batch
        def stream(self, items):
            yield items

    async def use(model):
        return await model(1)

    thread = asyncio.run(use(Model()))
    assert asyncio.run(use(cloudpickle.loads(cloudpickle.dumps(Model))())).is_alive()
    del Model
    gc.collect()
    gc.collect()
    thread.join(PATIENCE_S)
    assert not thread.is_alive()


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("blocked_s", "awaited_s", "is_told"),
    [
        ([0.3] * 4, 0, True),
        ([5, 0, 0.3, 0], 0, False),
        ([0.03] * 4, 1, False),
        ([0.001] * 4, 0, False),
    ],
    ids=["blocks", "now and then", "mostly awaits", "quick"],
)
def test_an_async_handler_that_blocks_is_named_once_and_stays_on_its_loop(
    streams, blocked_s, awaited_s, is_told, said, mocker
):
    passed_s = [0.0]
    mocker.patch("serve_ext._clock.now", lambda: passed_s[0])

    def wait():
        passed_s[0] += awaited_s

    async def work(items):
        asyncio.get_running_loop().call_soon(wait)
        await asyncio.sleep(0)
        passed_s[0] += items[0]
        return [threading.current_thread()]

    async def slowly(items):
        yield await work(items)

    predict = serve.batch(max_batch_size=1)(slowly if streams else work)

    async def run():
        for seconds in blocked_s:
            threads = (
                [each async for each in predict(seconds)] if streams else [await predict(seconds)]
            )
            assert threads == [threading.current_thread()]

    asyncio.run(run())
    name = holder_of(predict).handle_batch_func.__name__
    assert [f"{name} blocks its event loop for 300 ms" in line for line in said] == [True] * is_told
    if is_told:
        (row,) = (row for row in STATS.snapshot() if row["name"] == "batches")
        seen = (each.get("measured", {}).get("blocked_s") for each in row["functions"])
        assert pytest.approx(0.3) in list(seen)
