"""Blocking handlers, lists, keys and batches in other units, in real replicas."""

import asyncio
import json
import threading
import time
from functools import partial

import openai
import pytest
from ray import serve

import serve_ext
from examples import embeddings
from testkit.actors import replicas, stats
from testkit.apps import QUICK_EXIT
from testkit.cluster import plugin_active, wait_until
from tests.cluster.helpers import doctor
from tests.cluster.test_window import outcomes, window


@serve.deployment(**QUICK_EXIT)
class Model:
    def __init__(self):
        self.sizes, self.threads, self.cancelled = [], set(), 0
        self.gate = asyncio.Event()

    @serve_ext.batch(max_batch_size=16, isolate_errors=True, key_fn=lambda number, by=1: by)
    def __call__(self, numbers, by=(1,)):
        self.sizes.append(len(numbers))
        self.threads.add(threading.current_thread().name)
        time.sleep(0.2)
        return [by[0] * 1000 // number for number in numbers]

    @serve_ext.batch(max_batch_size=2)
    def count(self, limits):
        for number in range(max(limits)):
            yield [number if number < limit else StopIteration for limit in limits]

    async def stream(self, limit):
        async for number in self.count(limit):
            yield number

    async def many(self, numbers, by):
        return await serve_ext.map(partial(self, by=by), numbers)

    async def hold(self, _):
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise

    async def seen(self):
        return self.sizes, self.threads, self.cancelled, serve_ext.time_left()


def deploy(**options):
    return serve.run(Model.options(**options).bind())


@pytest.mark.smoke
@pytest.mark.parametrize("plugin", [True, False], ids=["plugin", "switched off"])
def test_plain_handlers_keys_and_lists_in_a_replica_and_by_handle(cluster, plugin):
    async def use(handle):
        numbers = range(1, 81)
        once, twice = await asyncio.gather(*(handle.many.remote(numbers, by) for by in (1, 2)))
        assert (once, twice) == ([1000 // n for n in numbers], [2000 // n for n in numbers])
        sizes, threads, *_ = await handle.seen.remote()
        assert (max(sizes), threads) == (16, {"serve_ext_batch_0"})
        assert [n async for n in handle.options(stream=True).stream.remote(3)] == [0, 1, 2]
        assert await serve_ext.map(handle, iter(range(1, 21))) == once[:20]
        with pytest.raises(TypeError, match="streams"):
            await serve_ext.map(handle.options(stream=True).stream, [1])

    with plugin_active(plugin):
        asyncio.run(use(deploy()))


def test_lists_by_handle_fill_batches_within_max_queued_requests_and_cancel_their_items(cluster):
    handle = deploy(max_queued_requests=4, max_ongoing_requests=32)

    async def use():
        lists = await asyncio.gather(*(serve_ext.map(handle, range(1, 81)) for _ in range(2)))
        assert lists == [[1000 // n for n in range(1, 81)]] * 2
        assert max((await handle.seen.remote())[0]) == 16
        with pytest.raises(ZeroDivisionError) as caught:
            await serve_ext.map(handle, [1, 2, 0, 3])
        assert "index 2" in caught.value.__notes__[0]
        good, bad = await serve_ext.map(handle, [1, 0], return_exceptions=True)
        assert (good, isinstance(bad, ZeroDivisionError)) == (1000, True)

        holding = asyncio.ensure_future(serve_ext.map(handle.hold, range(3)))
        ongoing = lambda actor: actor.get_num_ongoing_requests()  # noqa: E731
        while await replicas("Model")[0].__ray_call__.remote(ongoing) != 3:
            await asyncio.sleep(0.1)
        holding.cancel()
        while (await handle.seen.remote())[2] < 3:
            await asyncio.sleep(0.1)

    asyncio.run(asyncio.wait_for(use(), 100))


@pytest.mark.slow
def test_the_window_counts_tokens_and_list_items_and_a_blocked_loop_is_named(cluster):
    @serve.deployment(graceful_shutdown_timeout_s=4, **QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=2000, batch_size_fn=sum)
        async def tokens(self, counts):
            time.sleep(0.2)
            return [len(counts)] * len(counts)

        async def __call__(self, _):
            return await self.tokens(100)

        async def many(self, count):
            return await serve_ext.map(self.tokens, [100] * count)

    handle = serve.run(Model.bind())
    wait_until(lambda: max(outcomes(handle, 100)) == 20)
    assert len(cluster.said("tokens blocks its event loop for", "replica")) == 1
    (report,) = json.loads(doctor("--format=json", RAY_ADDRESS=cluster.address).stdout)[
        "deployments"
    ]
    assert report["max_ongoing_requests"] == {"value": 64, "set_by": "serve_ext"}
    assert report["batches"][0]["blocked_ms"] >= 200
    assert "`def tokens`" in report["advice"]
    assert (window()[0] >= 40, window()[1]) == (True, "batch size")
    assert max(handle.many.remote(400).result()) == 20
    # One such request fills a batch by itself.
    assert window()[0] == 5


def test_the_example_serves_openais_client(cluster):
    class Lengths:
        count_tokens = staticmethod(len)

        def __call__(self, texts):
            return [[len(text), 0.5] for text in texts]

    encoder = embeddings.Encoder.options(**QUICK_EXIT).bind(Lengths)
    serve.run(embeddings.Embeddings.options(**QUICK_EXIT).bind(encoder))
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0)
    texts = ["x" * (n % 37) for n in range(200)]
    answer = client.embeddings.create(model="any", input=texts)
    assert [each.embedding for each in answer.data] == [[len(text), 0.5] for text in texts]
    assert answer.usage.total_tokens == sum(map(len, texts))
    answer = client.embeddings.create(model="any", input="abc", encoding_format="float")
    assert [(each.index, each.embedding) for each in answer.data] == [(0, [3, 0.5])]
    with pytest.raises(openai.UnprocessableEntityError):
        client.embeddings.create(model="any", input=[[1, 2]])
    assert stats(replicas("Encoder")[0], "serve_ext_list_size")


def test_a_warmed_replica_has_met_every_size_and_its_window_is_open(cluster):
    @serve.deployment(**QUICK_EXIT)
    class Compiled:
        async def __init__(self, fits):
            self.sizes, self.fits = [], fits
            await serve_ext.warm_up(self.predict, "example")

        @serve_ext.batch(sizes=[1, 8, 32])
        def predict(self, items):
            assert len(items) <= self.fits
            self.sizes.append(len(items))
            time.sleep(0.1)
            return items

        async def seen(self):
            return self.sizes

    handle = serve.run(Compiled.bind(32))
    assert [each["value"] for each in stats(replicas("Compiled")[0], "window")] == [64]
    assert {*handle.seen.remote().result(timeout_s=60)} == {1, 8, 32}
    responses = [handle.predict.remote(number) for number in range(50)]
    assert [each.result(timeout_s=60) for each in responses] == [*range(50)]
    assert {*handle.seen.remote().result(timeout_s=60)} == {1, 8, 32}
    with pytest.raises(RuntimeError, match="Failed to update"):
        serve.run(Compiled.options(max_constructor_retry_count=1).bind(8))
    status = serve.status().applications["default"].deployments["Compiled"]
    assert "failed at batch size 32" in status.message


def test_a_blocking_model_does_not_run_while_reconfigure_does(cluster):
    @serve.deployment(user_config={"version": 0}, **QUICK_EXIT)
    class Swapped:
        def reconfigure(self, config):
            self.weights = config["version"]
            time.sleep(0.3)
            self.vocabulary = config["version"]

        @serve_ext.batch(max_batch_size=4)
        def __call__(self, items):
            seen = set()
            for _ in range(20):
                seen |= {self.weights, self.vocabulary}
                time.sleep(0.01)
            return [seen] * len(items)

    run = partial(serve.api._run, _blocking=False)
    handle, seen = serve.run(Swapped.options(_internal=True, version="1").bind()), []
    run(Swapped.options(_internal=True, version="1", user_config={"version": 1}).bind())

    def has_the_new_version():
        seen.extend(each.result(timeout_s=60) for each in [handle.remote(0) for _ in range(8)])
        return seen[-1] == {1}

    wait_until(has_the_new_version)
    assert {len(each) for each in seen} == {1}
