import json
import os
import subprocess
import sys
from unittest.mock import ANY

import pytest
import requests
from ray import serve

from serve_ext._doctor.diagnosis import diagnose
from serve_ext._ray.commands import gather
from testkit import apps, faults
from testkit.actors import inside, replicas
from testkit.cluster import metrics, plugin_active, wait_until
from tests.cluster.helpers import config, deploy, doctor, post
from tests.cluster.stock_app import build


@pytest.mark.smoke
@pytest.mark.slow
def test_the_doctor_on_our_app_a_stock_app_and_a_frozen_replica(cluster):
    serve.run(apps.behind_ingress(apps.batched(lambda items: 0.05)))
    with plugin_active(False):
        serve.run(build({}), name="stock", route_prefix="/stock")
    assert post(cluster, 0) == 1

    process = doctor("--format=json", RAY_ADDRESS=cluster.address)
    assert process.returncode == 0, process.stdout + process.stderr
    _, ours, stock = json.loads(process.stdout)["deployments"]
    assert ours["max_ongoing_requests"] == {"value": 64, "set_by": "serve_ext"}
    assert (len(ours["plugin"]["active"]), ours["plugin"]["inactive"]) == (3, [])
    (batch,) = ours["batches"]
    assert (batch["max_batch_size"], batch["mean_size"], batch["reasons"]) == (
        32,
        1,
        {"timeout": 1},
    )
    assert min(batch["model_ms"], batch["queue_ms"]) > 0 <= ours["router_wait_ms"]
    assert (stock["plugin"]["active"], stock["max_ongoing_requests"]["set_by"]) == ([], "default")
    assert "Set max_ongoing_requests=16" in stock["advice"]
    assert not inside(replicas("Model", "stock")[0], lambda: "serve_ext._activation" in sys.modules)

    with faults.frozen(inside(replicas("Model")[0], os.getpid)):
        process = doctor()
    assert process.returncode == 1, process.stdout + process.stderr
    assert "gave no answer within 5 s" in process.stdout
    assert "predict: 8 configured" in process.stdout


@pytest.mark.release
@pytest.mark.slow
def test_what_the_operator_is_told(cluster, tmp_path):
    def redeploy(state="RUNNING", **settings):
        app = {"name": "default", "import_path": "tests.cluster.composed_app:app"}
        app["deployments"] = [{"name": "Model", **settings}]
        deploy(cluster, tmp_path, config(cluster, app), state)

    def reports():
        return json.loads(doctor("--format=json").stdout)["deployments"]

    redeploy()
    # Before any size is learned, the first batch is cut for its lengths, and the second one fails.
    assert post(cluster, ["x" * 100, "", *["xxxx"] * 299]) == 301
    wanted = ("serve_ext_isolated_errors", "serve_ext_extra_runs", 'reason="length"')
    wait_until(lambda: all(map(metrics().__contains__, wanted)))

    ingress, model = wait_until(lambda: (seen := reports())[1]["load"]["idle_s"] > 12 and seen)
    assert ingress["batches"] == []
    kinds = [name.split()[0] for name in model["plugin"]["active"]]
    assert kinds == ["controller", "caller", "replica"]
    assert model["advice"].startswith("None: it has been idle")
    assert (model["load"]["items_per_s"], model["load"]["replicas_needed"]) == (0, 0)
    assert model["load"]["capacity_items_per_s"] > 0
    (batch,) = model["batches"]
    assert min(batch["age_s"], model["router_wait_age_s"]) > 12
    assert (batch["isolated_errors"], batch["extra_runs"] > 1) == (1, True)

    redeploy(user_config={"size": 100})
    wait_until(lambda: cluster.said("max_ongoing_requests=32 is below the 100", "replica"))

    redeploy("DEPLOY_FAILED", max_ongoing_requests=8)
    process = doctor()
    text = " ".join(process.stdout.split())
    assert process.returncode == 0
    assert text.startswith("default is DEPLOY_FAILED.")
    assert "max_ongoing_requests=8 is below the 16" in text.partition("default / ")[0]
    assert "set in the Serve config" not in text


def test_the_doctor_through_the_dashboard(cluster):
    serve.run(apps.batched(lambda items: 0, max_ongoing_requests=4))
    process = doctor("--address", cluster.dashboard, RAY_ADDRESS="local")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "4, set in the code" in process.stdout

    serve.shutdown()
    process = doctor(RAY_ADDRESS=cluster.dashboard)
    assert (process.returncode, process.stdout) == (
        2,
        "Ray is up, but Serve is not. Deploy an app first.\n",
    )


@pytest.mark.parametrize("way", ["address", "dashboard"])
@pytest.mark.slow
@pytest.mark.release
def test_the_doctor_with_the_wrong_token(ray_cluster, way):
    process = doctor("--address", getattr(ray_cluster, way), RAY_AUTH_TOKEN="wrong")
    assert process.returncode == 2
    assert "RAY_AUTH_TOKEN" in process.stdout


# Only a job with a search path may start Java actors, and the controller is of its starter's job.
JOIN = """
import dataclasses, ray, serve_ext
from ray import serve

job = ray.job_config.JobConfig(code_search_path=["."])
ray.init(job_config=job, namespace="serve")
from testkit import actors
from testkit import apps
"""
# A real one would need a Java build, so the controller is made to list a Java replica.
START = """
serve.start(proxy_location="Disabled")
serve.run(apps.worker(0, 0), route_prefix=None)

def list_it(controller):
    manager = controller.deployment_state_manager
    ((key, (real,)),) = manager.get_running_replica_infos().items()
    name = dataclasses.replace(real.replica_id, unique_id="java")
    listed = dataclasses.replace(real, replica_id=name, actor_name="java", is_cross_language=True)
    manager.get_running_replica_infos = lambda: {key: [real, listed]}

ray.get(actors.controller().__ray_call__.remote(list_it))
"""


@pytest.mark.slow
@pytest.mark.release
def test_the_doctor_beside_a_java_replica(ray_cluster, monkeypatch):
    def run(script):
        subprocess.run([sys.executable, "-c", JOIN + script], check=True, timeout=180)

    monkeypatch.setenv("RAY_ADDRESS", ray_cluster.address)
    serve.shutdown()
    try:
        run(START)
        process = doctor("--format=json")
    finally:
        run("serve.shutdown()")
    assert process.returncode == 0, process.stdout + process.stderr
    (report,) = json.loads(process.stdout)["deployments"]
    assert (report["replicas"], len(report["plugin"]["active"])) == (2, 2)


@pytest.mark.slow
def test_replicas_that_are_not_ready_are_the_cause_and_their_callers_are_counted(cluster, tmp_path):
    @serve.deployment(graceful_shutdown_timeout_s=1, **apps.QUICK_EXIT)
    class Model:
        def __init__(self):
            wait_until((tmp_path / "go").exists, 120)

        def reconfigure(self, config):
            wait_until((tmp_path / config).exists, 120)

        def __call__(self, _):
            return 1

    def run(**options):
        model = Model.options(user_config="go", version="1", _internal=True).options(**options)
        serve.run_many(
            [serve.RunTarget(apps.behind_ingress(model.bind()))],
            wait_for_applications_running=False,
        )

    def verdict(cause):
        def look():
            report = diagnose(gather.look(5), p99_ms=500)
            (app,) = report["applications"]
            return (app["bottleneck"] or {}).get("cause") == cause and (app, report["deployments"])

        return wait_until(look)

    run()
    wait_until(
        lambda: (
            "Ingress" in (its := serve.status().applications["default"].deployments)
            and its["Ingress"].status == "HEALTHY"
        )
    )
    ingress = serve.get_app_handle("default")
    for _ in range(3):
        with pytest.raises(requests.Timeout):
            post(cluster, 0, timeout=1)
    waiting = ingress.remote(0)
    wait_until(
        lambda: (
            verdict("starting")[1][1]["waiting"] == {"requests": 1, "longest_ms": ANY, "failed": 3}
        )
    )
    app, (front, _) = verdict("starting")
    assert (app["bottleneck"]["deployment"], app["target"]["met"]) == ("Model", False)
    assert (front["requests"]["error_rate"], "another app" in front["advice"]) == (1, False)
    assert doctor("--p99-ms=500").returncode == 1

    (tmp_path / "go").touch()
    assert waiting.result() == 1
    run(user_config="go on")
    verdict("updating")
    (tmp_path / "go on").touch()
    run(ray_actor_options={"resources": {"TPU-v9": 1}})
    assert "a node with 1 TPU-v9 free" in verdict("unschedulable")[0]["bottleneck"]["advice"]
