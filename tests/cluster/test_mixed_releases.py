"""The first release and the working tree serve one app together, each way round."""

import asyncio
import json
import os
import sys

import pytest
import ray
from ray import serve

import serve_ext
from testkit import load
from testkit.actors import controller, inside, replicas
from testkit.cluster import wait_until
from tests.cluster.helpers import needs_proxy_router, post, proxies, routers_in
from tests.cluster.test_doctor import doctor
from tests.cluster.test_routing import backlog, by_url

APP = """
import asyncio, ray
from ray import serve
import serve_ext

ray.init(ignore_reinit_error=True)
from testkit.apps import QUICK_EXIT, payload

@serve_ext.options(deadline={{"max_s": 5}})
@serve.deployment(
    # So that a router which had to sleep would never end.
    request_router_config={{"initial_backoff_s": 3600, "max_backoff_s": 3600}},
    ray_actor_options={{"runtime_env": {{"env_vars": {environment}}}}},
    **QUICK_EXIT,
)
class Model:
    @serve_ext.batch(max_batch_size=3, length_fn=abs, isolate_errors=True, **{extras})
    async def invert(self, numbers):
        await asyncio.sleep(0.05)
        return [60 // number for number in numbers]

    async def __call__(self, request):
        self.invert.set_max_concurrent_batches(1)
        try:
            return await self.invert(await payload(request) % 4)
        except ZeroDivisionError:
            return -1

serve.run(Model.bind(), name="mixed")
"""
OLD_DOCTOR = "from serve_ext._cli import main; assert not main(['doctor', '--format=json'])"


def release_in(actor):
    return inside(actor, lambda: os.path.dirname(sys.modules["serve_ext"].__path__[0]))


@needs_proxy_router
@pytest.mark.parametrize("older", ["builder, controller and proxy", "replica"])
def test_two_releases_serve_one_app(
    fresh_cluster, first_release, older, monkeypatch, no_serve_afterwards
):
    monkeypatch.setenv("RAY_ADDRESS", fresh_cluster.address)
    old, new = first_release.folder, os.path.dirname(serve_ext.__path__[0])
    if older == "replica":
        source = APP.format(environment=first_release.environment, extras={"overlap": True})
        exec(source, {"__name__": "__main__"})
    else:
        go_first = first_release.go_first
        for actor in (controller(), wait_until(proxies)[0]):
            inside(actor, lambda: exec(go_first, {}))
        first_release.python(APP.format(environment={}, extras={}))

    async def two_routers():
        senders = load.by_handle(serve.get_app_handle("mixed")), by_url(fresh_cluster.url)
        return await asyncio.gather(*(backlog(send, 24) for send in senders))

    assert asyncio.run(two_routers()) == [[-1, 60, 30, 20] * 6] * 2
    actors = controller(), proxies()[0], replicas("Model", "mixed")[0]
    releases = [new, new, old] if older == "replica" else [old, old, new]
    assert list(map(release_in, actors)) == releases
    assert routers_in(proxies()[0], "mixed")[0]["deadline"]["max_s"] == 5

    for output in (doctor("--format=json").stdout, first_release.python(OLD_DOCTOR)):
        (report,) = json.loads(output)["deployments"]
        assert (len(report["plugin"]["active"]), report["plugin"]["inactive"]) == (3, [])
        assert report["max_ongoing_requests"] == {"value": 6, "set_by": "serve_ext"}
        assert min(report["batches"][0]["mean_size"], report["router_wait_ms"]) > 0

    if older != "replica":
        # The upgrade: the next controller is ours, and reads the old one's checkpoint.
        pid = inside(controller(), os.getpid)
        ray.kill(controller(), no_restart=False)
        wait_until(lambda: _pid_of_the_controller() not in (None, pid))
        assert replicas("Model", "mixed")
        assert (release_in(controller()), post(fresh_cluster, 1)) == (new, 60)


def _pid_of_the_controller():
    try:
        return inside(controller(), os.getpid)
    except ray.exceptions.RayError:
        return None
