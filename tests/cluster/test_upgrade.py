"""A process of another release is treated as one without the plugin, and requests are served."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import wrapt
from ray import serve

import serve_ext
from serve_ext._core import protocol
from testkit.actors import inside, replicas
from testkit.apps import QUICK_EXIT


@serve.deployment(num_replicas=2, **QUICK_EXIT)
class Model:
    @serve.batch(max_batch_size=16)
    async def double(self, numbers):
        await asyncio.sleep(0.01)
        return [2 * each for each in numbers]


@serve.deployment(**QUICK_EXIT)
class Ingress:
    def __init__(self, model):
        self.model = model

    async def __call__(self, request):
        return await self.model.double.remote(await request.json())


def become_another_release():
    protocol.TOKEN = "serve_ext:99"


def instance_wrappers():
    """The names that we have wrapped on this process's request routers and replica records."""
    gc.unfreeze()
    kinds = ("PowerOfTwoChoicesRequestRouter", "RunningReplica", "Semaphore")
    found = (each for each in gc.get_objects() if type(each).__name__ in kinds)
    members = (member for each in found for member in getattr(each, "__dict__", {}).items())
    return {name for name, value in members if isinstance(value, wrapt.FunctionWrapper)}


def all_are_answered(cluster, meanwhile=lambda: None):
    def post(number):
        headers = {"x-request-timeout-seconds": "50"}
        return requests.post(cluster.url, json=number, headers=headers, timeout=60).json()

    with ThreadPoolExecutor(16) as threads:
        answers = threads.map(post, range(160))
        meanwhile()
        return list(answers) == list(range(0, 320, 2))


@pytest.mark.slow
def test_requests_are_served_while_one_process_after_another_changes_release(cluster):
    serve.run(Ingress.bind(Model.bind()))
    assert all_are_answered(cluster)
    for actor in (replicas("Model")[0], *replicas("Ingress"), replicas("Model")[1]):
        assert all_are_answered(cluster, lambda actor=actor: inside(actor, become_another_release))
    assert all_are_answered(cluster)


@pytest.mark.slow
def test_deactivating_takes_the_wrappers_off_live_objects(cluster):
    serve.run(Ingress.bind(Model.bind()))
    assert all_are_answered(cluster)
    (ingress,) = replicas("Ingress")
    assert {"_choose_replica_for_request", "_wake_up_next"} <= inside(ingress, instance_wrappers)
    assert all_are_answered(cluster, lambda: inside(ingress, serve_ext.deactivate))
    assert not inside(ingress, instance_wrappers)
