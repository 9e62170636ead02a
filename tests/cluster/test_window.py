"""A replica admits only the work that it can use. The models here sleep."""

import asyncio
import os
import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
import requests
from ray import serve
from ray.exceptions import ActorDiedError
from ray.experimental import internal_kv

import serve_ext
from serve_ext._ray import ledger, marker
from testkit import apps, load
from testkit.actors import inside, replicas, stats
from testkit.apps import QUICK_EXIT
from testkit.cluster import metrics, wait_until
from tests.cluster.helpers import HAPROXY, doctor, post, with_a_capacity_queue


def window(deployment="Model", replica=0):
    rows = stats(replicas(deployment)[replica], "window")
    return next(((row["value"], row["bounded_by"]) for row in rows), None)


def outcomes(handle, count):
    async def run():
        calls = (handle.remote(n) for n in range(count))
        return await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 100)

    return asyncio.run(run())


consenting = serve_ext.options(batching={"auto_limit": True})


@consenting
@serve.deployment(**QUICK_EXIT)
class Model:
    """Answers with its process id, its batch's size and the requests that the replica held."""

    def __init__(self, item_s, batch_s=0, most_items=32):
        self.item_s, self.batch_s, self.most_items, self.held = item_s, batch_s, most_items, 0

    async def first_size(self):
        return self.first

    @serve.batch(max_batch_size=32)
    async def predict(self, items):
        vars(self).setdefault("first", len(items))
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
def test_the_window_opens_at_rays_default_and_grows_and_so_does_the_ingress(cluster):
    handle = serve.run(apps.behind_ingress(Model.bind(0, batch_s=0.1)))
    assert window() == window("Ingress") == (5, "Ray's default")
    wait_until(lambda: max(size for _, size, _ in outcomes(handle, 400)) == 32)
    wait_until(lambda: outcomes(handle, 64) and window("Ingress") == (64, "downstream"))
    # Not the first caller's batch, as that request may have been overtaken.
    model = serve.get_deployment_handle("Model", "default")
    assert model.first_size.remote().result(timeout_s=60) <= 5
    tags = ("serve_ext_window{", 'bound="batch size"', 'deployment="Model"')
    wait_until(lambda: any(all(tag in line for tag in tags) for line in metrics().splitlines()))


class Pooled:
    """It has five connections, and fails if it needs a sixth."""

    used = 0

    def __init__(self, model=None):
        self.model = model

    async def query(self):
        assert self.used < 5
        self.used += 1
        await asyncio.sleep(0.01)
        self.used -= 1

    @serve.batch(max_batch_size=32)
    async def predict(self, items):
        return await asyncio.sleep(0.2, [len(items)] * len(items))

    async def __call__(self, request):
        await self.query()
        size = await (self.model.remote(0) if self.model else self.predict(0))
        await self.query()
        return size

    async def stream(self, _):
        yield await self(0)

    async def never_batches(self, _):
        await self.query()


@pytest.mark.smoke
@pytest.mark.core
def test_an_app_that_is_not_plain_keeps_rays_limit_and_is_told_why_once(cluster, said):
    handle = serve.run(serve.deployment(**QUICK_EXIT)(Pooled).bind())
    with ThreadPoolExecutor(32) as threads:
        assert max(threads.map(lambda n: post(cluster, n), range(40))) <= 5
    assert (outcomes(handle.never_batches, 100), window("Pooled")) == ([None] * 100, None)
    # On a slow machine, the router also says that its requests wait.
    (line,) = (each for each in said if not each.startswith("serve_ext: routing to"))
    assert "Pooled: query waits for `asyncio.sleep(0.01)` (test_window.py:" in line
    assert not cluster.said("max_ongoing_requests", "replica")
    report = " ".join(doctor(RAY_ADDRESS=cluster.address).stdout.split())
    assert line.partition("Pooled: ")[2] in report


def test_def_methods_get_no_more_threads_than_on_stock(cluster):
    @serve.deployment(
        ray_actor_options={"runtime_env": {"env_vars": {"RAY_SERVE_RUN_SYNC_IN_THREADPOOL": "1"}}},
        **QUICK_EXIT,
    )
    class Threaded:
        running = most = 0

        @serve.batch(max_batch_size=32)
        async def __call__(self, items):
            return await asyncio.sleep(0.1, [len(items)] * len(items))

        def work(self, _):
            with (lock := vars(self).setdefault("lock", threading.Lock())):
                self.running += 1
                self.most = max(self.most, self.running)
            time.sleep(0.02)
            with lock:
                self.running -= 1
            return self.most

    handle = serve.run(Threaded.bind())
    wait_until(lambda: max(outcomes(handle, 200)) == 32)
    assert max(outcomes(handle.work, 64)) <= 5


def test_a_batchs_decoded_arguments_count_against_the_window(cluster):
    @serve.deployment(**QUICK_EXIT)
    class Decoding:
        @serve.batch(max_batch_size=32)
        async def predict(self, images):
            return await asyncio.sleep(0.1, [len(images)] * len(images))

        async def __call__(self, _):
            # Memory that is never written is never taken.
            image = np.empty(2**24, np.uint8)
            return await self.predict(image)

    handle = serve.run(Decoding.bind())
    wait_until(lambda: max(outcomes(handle, 64)) == 8)
    assert window("Decoding") == (8, "payload bytes")


@pytest.mark.skipif(HAPROXY, reason="Only a bundled request can go back to its router")
def test_requests_that_have_not_started_when_a_replica_shuts_down_go_to_another(cluster, tmp_path):
    @serve.deployment(graceful_shutdown_timeout_s=60, **QUICK_EXIT)
    class Blocking:
        def __init__(self, is_old):
            self.is_old = is_old

        def prepare(self, number):
            if number is not None:
                with open(tmp_path / "runs", "a") as file:
                    file.write(f"{number}\n")
                # The old replica's first request holds its loop until the replica is shutting down.
                rays = serve_ext._ray.this_replica.here.ray_replica
                wait_until(lambda: not self.is_old or rays._shutting_down)
                time.sleep(0.3 * self.is_old)
            return number

        @serve.batch(max_batch_size=32)
        async def predict(self, items):
            return await asyncio.sleep(0.05, [os.getpid()] * len(items))

        async def __call__(self, number):
            return await self.predict(self.prepare(number))

    async def call(numbers):
        return await asyncio.gather(*map(handle.remote, numbers))

    handle = serve.run(Blocking.bind(True))
    wait_until(lambda: asyncio.run(call([None] * 200)) and window("Blocking")[0] == 64)
    with ThreadPoolExecutor(1) as thread:
        burst = thread.submit(asyncio.run, call(range(64)))
        serve.run(Blocking.bind(False))
        assert len(set(burst.result(120))) == 2
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(64))


def ledger_keys(deployment):
    return internal_kv._internal_kv_list(f'[1, "default", "{deployment}"]', namespace=b"serve_ext")


@pytest.mark.smoke
def test_a_fatal_size_kills_one_replica_once_and_its_record_goes_with_the_app(cluster, tmp_path):
    @serve.deployment(num_replicas=2, health_check_period_s=0.5, **QUICK_EXIT)
    class Fragile:
        @serve.batch(max_batch_size=32)
        async def __call__(self, items):
            if len(items) > 12:
                (tmp_path / str(os.getpid())).touch()
                os._exit(137)
            return await asyncio.sleep(0.05, [(os.getpid(), len(items))] * len(items))

    def largest_by_replica():
        return dict(sorted(each for each in outcomes(handle, 400) if type(each) is tuple))

    handle = serve.run(Fragile.bind())
    wait_until(lambda: any(isinstance(each, ActorDiedError) for each in outcomes(handle, 400)))
    # Its successor has come, and has taken over a size that worked.
    wait_until(lambda: [size > 5 for size in largest_by_replica().values()] == [True, True])
    assert (len(list(tmp_path.iterdir())), len(ledger_keys("Fragile"))) == (1, 1)
    serve.delete("default")
    wait_until(lambda: not ledger_keys("Fragile"))


def test_the_ledger_takes_each_number_once_and_reads_an_earlier_releases_record(cluster):
    deployment = serve._private.common.DeploymentID("Old", "default")
    record = '{"version": "v", "sizes": {"embed": 16}, "worked": false, "noticed_at": 100}'
    key = '[1, "default", "Old"]SERVE_REPLICA::default#Old#gone'
    internal_kv._internal_kv_put(key, record, namespace=b"serve_ext")
    stored = ledger.StoredLedger(deployment, "v", None)
    number, entry = stored.latest()
    assert (number, entry["worked"], entry["pauses"]["embed"]["until"]) == (0, {"embed": 8}, 700)
    assert [stored.append(n, entry) for n in (1, 1, 2, 3, 2)] == [True, False, True, True, False]
    assert (stored.latest(), len(ledger_keys("Old"))) == ((3, entry), 1)
    assert ledger.StoredLedger(deployment, "v", {"model": "another"}).latest()[0] == 0
    assert ledger.free_bytes() > 0


def test_a_limit_that_an_earlier_release_raised_stays_unused(cluster, mocker):
    def without_a_verdict(config, note, kind="note", write=marker.write_note):
        write(
            config, {k: v for k, v in note.items() if k != "verdict" or "follows" not in note}, kind
        )

    mocker.patch.object(marker, "write_note", without_a_verdict)
    handle = serve.run(apps.batched(lambda items: 0.05))
    assert (max(outcomes(handle, 100)), window()[0]) == (5, 5)


@pytest.mark.skipif(HAPROXY or ray.__version__ < "2.61", reason="Needs Ray's capacity queue")
def test_a_router_that_hands_out_tokens_does_not_spin_against_the_window(cluster):
    model = Model.options(**with_a_capacity_queue())
    answers = outcomes(serve.run(model.bind(0.02)), 150)
    assert {type(each) for each in answers} == {tuple}
    (name,) = (each for each in ray.util.list_named_actors(True) if each["name"].endswith("tokens"))
    stats = ray.get(ray.get_actor(**name).get_stats.remote())
    assert stats.total_acquires - stats.total_timeouts <= 1.1 * len(answers)


@pytest.mark.parametrize("by_the_user", [True, False])
@pytest.mark.slow
@pytest.mark.release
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
@pytest.mark.release
def test_replicas_that_autoscaling_adds_share_a_burst(cluster):
    scaling = {"max_replicas": 4, "upscale_delay_s": 0, "look_back_period_s": 1}
    model = Model.options(autoscaling_config={**scaling, "metrics_interval_s": 0.5})
    handle = serve.run(model.bind(0.5))
    warm(handle)
    shares = Counter(pid for pid, *_ in outcomes(handle, 60))
    assert len(shares) > 1
    assert max(shares.values()) < 50


@pytest.mark.slow
@pytest.mark.release
def test_a_hot_model_spills_to_other_replicas(cluster):
    @consenting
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


def test_a_batch_that_runs_out_of_memory_is_run_again_and_later_ones_stay_small(cluster):
    handle = serve.run(Model.bind(0, batch_s=0.1, most_items=12))
    sizes = set()
    wait_until(
        lambda: (
            sizes.update(size for _, size, _ in outcomes(handle, 128))
            or cluster.said("MemoryError", "replica")
        )
    )
    assert 5 < max(sizes) <= 12


def test_the_window_is_told_of_serves_settings(cluster):
    serve.run(Model.options(max_queued_requests=5, graceful_shutdown_timeout_s=7).bind(0.1))
    timeouts = inside(
        replicas("Model")[0], lambda: dict(serve_ext._ray.this_replica.here.window.policy.timeouts)
    )
    assert (timeouts["max_queued_requests"], timeouts["graceful_shutdown_timeout_s"]) == (0, 7)


@pytest.mark.slow
def test_under_rays_cache_no_more_models_are_in_use_than_fit(cluster):
    @serve_ext.options(models={"place": False})
    @consenting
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
@pytest.mark.release
def test_large_bodies_wait_outside(cluster):
    @consenting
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
