"""Multiplexed models on a real cluster."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from ray import serve

import serve_ext
from testkit import actors, apps
from testkit.cluster import wait_until
from tests.cluster.helpers import doctor


def model(places=2, options=None, load_s=0.1, **more):
    class Weights:
        def __init__(self, name):
            self.is_loaded = True
            if ":" in name:
                self.nbytes = int(name.partition(":")[2])

        def __del__(self):
            self.is_loaded = False

    @serve.deployment(**apps.QUICK_EXIT, ray_actor_options={"num_cpus": 0}, **more)
    class Model:
        def __init__(self):
            self.loads, self.loading, self.most_loading = [], 0, 0

        @serve.multiplexed(max_num_models_per_replica=places)
        async def load(self, name):
            self.loads.append(name)
            self.loading += 1
            self.most_loading = max(self.most_loading, self.loading)
            await asyncio.sleep(60 if name == "hangs" else load_s)
            self.loading -= 1
            return Weights(name)

        async def __call__(self, *_):
            weights = await self.load(serve.get_multiplexed_model_id())
            await asyncio.sleep(0.15)
            return weights.is_loaded, os.getpid()

        async def stream(self):
            weights = await self.load(serve.get_multiplexed_model_id())
            for _ in range(3):
                yield await asyncio.sleep(0.1, weights.is_loaded), os.getpid()

        @serve.batch(max_batch_size=3)
        async def batched(self, items):
            weights = await self.load(serve.get_multiplexed_model_id())
            await asyncio.sleep(0.15)
            return [(weights.is_loaded, os.getpid())] * len(items)

    return serve_ext.options(models=options or {})(Model).bind()


def of_each_replica(name):
    def read():
        return getattr(serve.get_replica_context().servable_object, name)

    return [actors.inside(replica, read) for replica in actors.replicas("Model")]


def ask(handle, name, *args):
    return handle.options(multiplexed_model_id=name).remote(*args)


def by_http(cluster, name, timeout=60):
    headers = {"serve_multiplexed_model_id": name}
    return requests.get(cluster.url, headers=headers, timeout=timeout).json()


@pytest.mark.smoke
@pytest.mark.parametrize("place", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_no_request_stream_or_batch_meets_an_unloaded_model(cluster, place):
    handle = serve.run(model(1, {"place": place}))
    streams = handle.options(stream=True).stream
    with ThreadPoolExecutor(3) as pool:
        web = pool.map(lambda name: by_http(cluster, name), "abc")
        calls = [ask(each, name, 0) for name in "abc" for each in (handle, handle.batched)]
        chunks = [chunk for each in [ask(streams, name) for name in "abc"] for chunk in each]
        answers = [*web, *(each.result(timeout_s=60) for each in calls), *chunks]
    assert all(is_loaded for is_loaded, _ in answers) == place


@pytest.mark.smoke
@pytest.mark.core
def test_routers_load_each_model_once_and_a_hung_load_leaves_a_slot(cluster):
    serve.run(model(3, load_s=0.5, num_replicas=2))
    handles = apps.separate_handles("Model", 2)
    for handle, names in zip(handles * 2, ["ab", "cd", "cd", "ab"], strict=True):
        for name in names:
            ask(handle, name).result(timeout_s=60)
    assert handles[0]._router is not handles[1]._router
    assert sorted(name for loads in of_each_replica("loads") for name in loads) == list("abcd")

    hung = [ask(handle, "hangs") for handle in handles for _ in range(8)]
    try:
        wait_until(lambda: sum(of_each_replica("loading")))
        for name in "abcd":
            assert ask(handles[0], name).result(timeout_s=20)[0]
    finally:
        for each in hung:
            each.cancel()


@pytest.mark.smoke
def test_waiters_for_a_load_leave_the_last_slot_to_http_too(cluster):
    serve.run(model())
    by_http(cluster, "a")
    with ThreadPoolExecutor(8) as pool:
        hung = [pool.submit(by_http, cluster, "hangs", 4) for _ in range(8)]
        wait_until(lambda: sum(of_each_replica("loading")))
        for _ in range(4):
            assert by_http(cluster, "a")[0]
        assert not any(each.done() for each in hung)


def test_the_options_and_the_doctor(cluster):
    options = {"preload": ["a:40", "b:40"], "concurrent_loads": 2, "max_bytes": 100}
    handle = serve.run(model(-1, options))
    assert (of_each_replica("loads"), of_each_replica("most_loading")) == ([["a:40", "b:40"]], [2])
    for name in "a:40", "a:40", "a:40", "c:40", "a:40", "d:40":
        assert ask(handle, name).result(timeout_s=60)[0]
    (found,) = json.loads(doctor("--format", "json").stdout)["deployments"]
    held = found["models"]
    assert [(each["id"], each["copies"]) for each in held["top"]] == [("a:40", 1), ("d:40", 1)]
    assert (held["waited_share"], held["would_help"]) == (0.333, "places")
    assert found["time_ms"]["load"] > 0 and "max_num_models_per_replica" in found["advice"]
    with pytest.raises(TypeError, match="Give it a number `nbytes`"):
        ask(handle, "sizeless").result(timeout_s=60)
    with pytest.raises(serve_ext.OptionsError, match="Raise max_num_models_per_replica from 1"):
        serve.run(model(1, options))


@pytest.mark.slow
def test_an_ingress_that_only_passes_ids_on_keeps_all_its_replicas_in_use(cluster):
    handle = serve.run(apps.worker(0.05, 0.05, num_replicas=2))
    pids = {ask(handle, "a", 0).result(timeout_s=60)[0] for _ in range(30)}
    assert len(pids) == 2
