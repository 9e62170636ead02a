"""A replica admits only the work that it can use. The models here sleep."""

import asyncio
import os
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from ray import serve
from ray.serve.exceptions import BackPressureError

import serve_ext
from testkit import apps, load
from testkit.actors import inside, replicas
from testkit.apps import QUICK_EXIT
from testkit.cluster import metrics, wait_until
from tests.cluster.helpers import post


def window(deployment="Model", replica=0):
    def look():
        from serve_ext._ray import windows

        return windows.snapshot()

    found = inside(replicas(deployment)[replica], look)
    return found and (found["value"], found["bounded_by"])


def outcomes(handle, count):
    async def run():
        calls = (handle.remote(n) for n in range(count))
        return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 100)

    return asyncio.run(run())


@serve.deployment(**QUICK_EXIT)
class Model:
    """Answers with its process id, its batch's size and the requests that the replica held."""

    def __init__(self, item_s, batch_s=0, most_items=32):
        self.item_s, self.batch_s, self.most_items, self.held = item_s, batch_s, most_items, 0

    @serve.batch(max_batch_size=32)
    async def predict(self, items):
        await asyncio.sleep(self.batch_s + self.item_s * len(items))
        if len(items) > self.most_items:
            raise MemoryError
        return [(os.getpid(), len(items), self.held)] * len(items)

    async def __call__(self, request):
        self.held += 1
        try:
            return await self.predict(None)
        finally:
            self.held -= 1


def warm(handle):
    """Light traffic, from which the replica learns the cost of a few sizes."""
    for count in (1, 1, 2, 4, 2, 1, 4):
        outcomes(handle, count)


@pytest.mark.smoke
def test_the_window_follows_the_batch_in_use_and_so_does_the_ingress(cluster):
    handle = serve.run(apps.behind_ingress(Model.bind(0.04)))
    assert window() == (32, "cold")

    def narrow():
        with ThreadPoolExecutor(40) as threads:
            answers = list(threads.map(lambda n: post(cluster, n), range(40)))
        return max(held for *_, held in answers) <= 16

    warm(handle)
    wait_until(narrow, 100)
    size, reason = window("Ingress")
    assert (size <= 16, reason) == (True, "downstream")
    tags = ("serve_ext_window{", 'bound="batch size"', 'deployment="Model"')
    wait_until(lambda: any(all(tag in line for tag in tags) for line in metrics().splitlines()))


@pytest.mark.parametrize("by_the_user", [True, False])
@pytest.mark.slow
def test_a_fixed_limit_is_used_whole(cluster, by_the_user):
    if by_the_user:
        deployment = Model.options(max_ongoing_requests=64)
    else:
        deployment = serve_ext.options(batching={"adaptive": False})(Model.options())
    handle = serve.run(deployment.bind(0.02))
    warm(handle)
    assert max(held for *_, held in outcomes(handle, 100)) == 64
    assert window() is None


@pytest.mark.slow
def test_a_redeploy_under_load_loses_nothing(cluster):
    def app(item_s):
        return Model.options(graceful_shutdown_timeout_s=4).bind(item_s)

    async def run():
        pids, errors, done = set(), [], False

        async def client():
            while not done:
                try:
                    pids.add((await handle.remote(0))[0])
                except Exception as error:
                    errors.append(error)

        clients = [asyncio.create_task(client()) for _ in range(64)]
        await asyncio.sleep(2)
        await asyncio.to_thread(serve.run, app(0.001))
        done = True
        await asyncio.wait_for(asyncio.gather(*clients), 100)
        return len(pids), errors

    handle = serve.run(app(0.2))
    warm(handle)
    assert asyncio.run(run()) == (2, [])


@pytest.mark.slow
def test_replicas_that_autoscaling_adds_share_a_burst(cluster):
    scaling = {"max_replicas": 4, "upscale_delay_s": 0, "look_back_period_s": 1}
    model = Model.options(autoscaling_config={**scaling, "metrics_interval_s": 0.5})
    handle = serve.run(model.bind(0.5))
    warm(handle)
    shares = Counter(pid for pid, *_ in outcomes(handle, 60))
    assert len(shares) > 1
    assert max(shares.values()) < 50


@pytest.mark.slow
def test_a_hot_model_spills_to_other_replicas(cluster):
    @serve.deployment(num_replicas=3, **QUICK_EXIT)
    class Hot(Model.func_or_class):
        @serve.multiplexed(max_num_models_per_replica=2)
        async def model(self, name):
            return name

        async def __call__(self, request):
            await self.model(serve.get_multiplexed_model_id())
            return await super().__call__(request)

    handle = serve.run(Hot.bind(0.05)).options(multiplexed_model_id="hot")
    outcomes(handle, 1)
    result = asyncio.run(load.closed_loop(load.by_handle(handle), 40, seconds=5, warm_up_s=4))
    shares = Counter(pid for pid, *_ in result.answers)
    assert len(shares) == 3
    assert max(shares.values()) < 0.6 * len(result.answers)


@pytest.mark.slow
def test_after_running_out_of_memory_batches_stay_small(cluster):
    handle = serve.run(Model.bind(0, batch_s=0.1, most_items=12))
    assert any(isinstance(each, MemoryError) for each in outcomes(handle, 128))
    assert max(size for _, size, _ in outcomes(handle, 128)) <= 12
    assert cluster.said("MemoryError", "replica")


def test_max_queued_requests_still_bounds_the_wait(cluster):
    handle = serve.run(Model.options(max_queued_requests=5).bind(0.1))
    warm(handle)
    answers = outcomes(handle, 80)
    served = [each for each in answers if not isinstance(each, BackPressureError)]
    # Stock Ray holds 5 and queues 5.
    assert max(held for *_, held in served) <= 10
    assert len(served) < 20


@pytest.mark.slow
def test_no_more_models_are_in_use_than_fit(cluster):
    @serve.deployment(**QUICK_EXIT)
    class Many:
        def __init__(self):
            self.in_use, self.most = Counter(), 0

        @serve.multiplexed(max_num_models_per_replica=8)
        async def model(self, name):
            return name

        @serve.batch(max_batch_size=32)
        async def predict(self, models):
            await asyncio.sleep(0.05)
            return models

        async def __call__(self):
            name = serve.get_multiplexed_model_id()
            self.in_use[name] += 1
            self.most = max(self.most, len(+self.in_use))
            await self.predict(await self.model(name))
            self.in_use[name] -= 1
            return self.most

    async def send(_):
        return await handle.options(multiplexed_model_id=f"m{chance.randrange(300)}").remote()

    handle, chance = serve.run(Many.bind()), random.Random(0)
    result = asyncio.run(load.closed_loop(send, 64, seconds=5, warm_up_s=0))
    assert 5 <= max(result.answers) <= 8


@pytest.mark.slow
def test_large_bodies_wait_outside(cluster):
    @serve.deployment(**QUICK_EXIT)
    class Uploads(Model.func_or_class):
        async def __call__(self, request):
            self.held += 1
            try:
                return await self.predict(await request.body())
            finally:
                self.held -= 1

    def upload(_):
        return requests.post(cluster.url, data=body, timeout=120).json()

    serve.run(Uploads.bind(0.2))
    body = b"x" * 20_000_000
    with ThreadPoolExecutor(20) as threads:
        assert max(held for *_, held in threads.map(upload, range(20))) <= 10


def test_a_false_content_length_leaves_the_window_alone(cluster):
    handle = serve.run(Model.bind(0, 0.01))
    outcomes(handle, 200)
    for _ in range(10):
        with socket.create_connection(("127.0.0.1", cluster.port), timeout=60) as client:
            client.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 999999999999\r\n\r\nx")
            assert b" 200 " in client.recv(100)
    assert window()[1] != "payload bytes"
