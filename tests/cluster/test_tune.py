"""`serve-ext tune` on a cluster that it is given, and the option that its YAML uses."""

import signal
import subprocess

import pytest
from ray import serve

from testkit import apps
from testkit.actors import replicas, stats
from testkit.cluster import program
from tests.cluster.helpers import config, deploy, post

pytestmark = pytest.mark.slow


@pytest.fixture
def children_hear_ctrl_c():
    """A shell's background job ignores SIGINT, and would pass that on to what it starts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("children_hear_ctrl_c")
def test_ctrl_c_removes_its_app_and_leaves_the_others(cluster, tmp_path):
    serve.run(apps.batched(lambda items: 0))
    (sample := tmp_path / "bodies.jsonl").write_text("1\n")
    command = [program("serve-ext"), "tune", "testkit.tune_apps:slow", f"--requests={sample}"]
    command += ["--rate=10", "--p99-ms=500", f"--address={cluster.address}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("One request at a time" in line for line in process.stderr)
            assert len(serve.status().applications) == 2
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert (list(serve.status().applications), post(cluster, 0)) == (["default"], 1)


def test_yaml_sets_a_functions_size_and_the_limit_follows(cluster, tmp_path):
    def redeploy(function, state):
        ours = {"serve_ext": {"batching": {"functions": {function: {"max_batch_size": 6}}}}}
        entry = {"name": "Model", "request_router_config": {"request_router_kwargs": ours}}
        app = {"name": "default", "import_path": "testkit.tune_apps:slow", "deployments": [entry]}
        return deploy(cluster, tmp_path, config(cluster, app), state)["default"]

    redeploy("predict", "RUNNING")
    (row,) = stats(replicas("Model")[0], "batches")
    assert [each["size"] for each in row["functions"]] == [6]
    details = serve.context._get_global_client().get_serve_details()["applications"]["default"]
    assert details["deployments"]["Model"]["deployment_config"]["max_ongoing_requests"] == 12
    assert "Use one of: predict." in redeploy("embed", "DEPLOY_FAILED").message
