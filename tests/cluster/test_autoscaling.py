"""Autoscaling on capacity, in a real controller."""

import asyncio
import contextlib
import json
import threading

import pytest
import ray
from ray import serve
from ray.serve._private.common import DeploymentID
from ray.serve.exceptions import BackPressureError

import serve_ext
from testkit import load
from testkit.actors import controller, inside
from testkit.apps import QUICK_EXIT
from testkit.cluster import wait_until
from tests.cluster.helpers import config, deploy, doctor

SCALING = {
    "max_replicas": 50,
    "metrics_interval_s": 0.5,
    "look_back_period_s": 6,
    "upscale_delay_s": 3600,
    "downscale_delay_s": 3600,
}


def model(bundle="auto", scaling=SCALING, **options):
    """It can serve 10 items a second."""

    @serve_ext.options(autoscaling={"target_utilization": 0.7}, transport={"bundle": bundle})
    @serve.deployment(autoscaling_config=scaling, **QUICK_EXIT, **options)
    class Model:
        @serve.batch(max_batch_size=4)
        async def __call__(self, items):
            await asyncio.sleep(0.4)
            return items

        async def many(self, count):
            return len(await serve_ext.map(self.__call__, range(count)))

        def record_autoscaling_stats(self):
            return {"mine": 1}

    return Model


@contextlib.contextmanager
def in_the_background(run):
    """Runs the async function, for two minutes at the most."""
    stop = threading.Event()

    async def repeat():
        task = asyncio.ensure_future(run())
        await asyncio.to_thread(stop.wait, 120)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    thread = threading.Thread(target=asyncio.run, args=(repeat(),))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def at_rate(handle, rate):
    async def send(number):
        with contextlib.suppress(BackPressureError):
            await handle.remote(number)

    return in_the_background(lambda: load.fixed_rate(send, rate, 120))


def needed():
    """What the controller's policy makes of its reports, and the metrics that it has."""

    def look(actor):
        from serve_ext._autoscaling import capacity

        apps = actor.autoscaling_state_manager._app_autoscaling_states
        state = apps["default"]._deployment_autoscaling_states[DeploymentID("Model", "default")]
        seen = state._policy.__wrapped__._load
        return seen and "mine" in state._get_raw_custom_metrics() and capacity.needed(seen, 0.7)

    return ray.get(controller().__ray_call__.remote(look)) or 0


def running():
    (status,) = serve.status().applications["default"].deployments.values()
    return sum(status.replica_states.values())


@pytest.mark.smoke
@pytest.mark.slow
def test_replicas_follow_the_load_through_a_restart_of_the_controller_and_down_to_zero(cluster):
    delays = {"upscale_delay_s": 5, "downscale_delay_s": 2, "look_back_period_s": 4}
    scaling = {**SCALING, **delays, "min_replicas": 0, "initial_replicas": 1, "max_replicas": 4}
    handle = serve.run(model(scaling=scaling).bind())
    with at_rate(handle, 10):
        wait_until(lambda: running() == 2)
        ray.kill(controller(), no_restart=False)
        wait_until(lambda: serve.status().applications and 1 < needed() <= 2 == running())
    wait_until(lambda: running() == 0)
    assert handle.remote(1).result(timeout_s=60) == 1


@pytest.mark.parametrize("bundle", [True, False])
@pytest.mark.slow
def test_requests_that_are_shed_count_and_the_doctor_agrees(cluster, bundle):
    handle = serve.run(model(bundle, max_queued_requests=2, max_ongoing_requests=8).bind())
    with at_rate(handle, 40):
        wait_until(lambda: 4.5 < needed() < 7.5)
        process = doctor("--format=json", RAY_ADDRESS=cluster.address)
    (report,) = json.loads(process.stdout)["deployments"]
    assert report["load"]["replicas_needed"] > 3
    assert report["load"]["autoscaled_on_it"]
    assert "This load needs" in report["advice"]


def test_lists_count_by_their_items_in_the_replica_and_at_a_caller(cluster):
    handle = serve.run(model().bind())
    lists = [handle.many.remote(400) for _ in range(4)]
    wait_until(lambda: needed() > 3)
    for response in lists:
        response.cancel()
    wait_until(lambda: 0 < needed() < 3)
    with in_the_background(lambda: serve_ext.map(handle, range(3000))):
        wait_until(lambda: needed() > 7)


@pytest.mark.slow
def test_what_it_cannot_be_combined_with_fails_the_deploy(cluster, tmp_path):
    with pytest.raises(serve_ext.OptionsError, match=r"Model: .* does not autoscale"):
        serve.run(model(scaling=None).bind())
    with pytest.raises(serve_ext.OptionsError, match="policy of your own"):
        serve.run(model(scaling={"policy": {"policy_function": "colorsys:rgb_to_hls"}}).bind())

    options = {"serve_ext": {"autoscaling": {"target_utilization": 0.7}}}
    settings = {"name": "Model", "request_router_config": {"request_router_kwargs": options}}
    app = {"import_path": "tests.cluster.plugin_app:app", "deployments": [settings]}
    content = config(cluster, {**app, "name": "default"})
    assert (
        "does not autoscale"
        in deploy(cluster, tmp_path, content, "DEPLOY_FAILED")["default"].message
    )
    settings["autoscaling_config"] = SCALING
    deploy(cluster, tmp_path, content)
    assert needed() == 0


def test_where_the_controller_lacks_it_rays_policy_decides(cluster, no_serve_afterwards):
    def switch_off():
        import serve_ext

        serve_ext.deactivate()

    inside(controller(), switch_off)
    scaling = {**SCALING, "upscale_delay_s": 0, "look_back_period_s": 1, "max_replicas": 2}
    handle = serve.run(model(scaling=scaling).bind())
    with at_rate(handle, 5):
        wait_until(lambda: running() == 2)
