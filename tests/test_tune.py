"""`serve-ext tune` from end to end. It starts its own cluster, so it is not with the others."""

import json
import os
import subprocess

import pytest
import yaml

from serve_ext._cli import main
from testkit.cluster import free_port, program

CONFIG = """\
applications:
  - name: search
    route_prefix: /search
    import_path: testkit.tune_apps:two_stages
    deployments:
      - {name: Model, autoscaling_config: {max_replicas: 9, target_ongoing_requests: 3}}
"""


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.timeout(600)
def test_two_stages_get_their_replicas_a_config_and_a_chart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serve.yaml").write_text(CONFIG)
    (tmp_path / "bodies.jsonl").write_text("1\n2\n")
    command = [program("serve-ext"), "tune", "serve.yaml", "--requests=bodies.jsonl"]
    command += ["--rate=55", "--p99-ms=1000", "--format=json", "--plot=chart.svg"]
    # It must not look for the cluster that this names.
    environment = {**os.environ, "RAY_ADDRESS": f"127.0.0.1:{free_port()}"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=540)
    assert process.returncode == 0, process.stderr + process.stdout
    answer = json.loads(process.stdout)
    found = {each["name"]: each for each in answer["deployments"]}
    # One replica can do 50 a second at the very most.
    assert found["Model"]["per_replica_rps"] < 50 < found["Ingress"]["per_replica_rps"]
    assert found["Model"]["replicas"] > found["Ingress"]["replicas"] == 1
    assert 0 < found["Model"]["p99_ms"] < found["Ingress"]["p99_ms"] <= 1000

    (app,) = yaml.safe_load(answer["yaml"])["applications"]
    model = next(each for each in app["deployments"] if each["name"] == "Model")
    scaling = {"max_replicas": 9, "target_ongoing_requests": 3}
    assert model["autoscaling_config"] == {**scaling, "min_replicas": found["Model"]["replicas"]}
    (tmp_path / "tuned.yaml").write_text(answer["yaml"])
    assert (app["route_prefix"], main(["check", "--strict", "tuned.yaml"])) == ("/search", 0)
    assert "target for p99" in (tmp_path / "chart.svg").read_text()
