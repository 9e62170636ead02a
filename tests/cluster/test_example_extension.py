"""The example extension is installed, and then acts in the replicas of marked apps only."""

import os
import shutil
import subprocess
import sys

import pytest

from testkit.loopback import ROOT

DRIVER = """
import os, ray
from ray import serve
import request_counter, serve_ext

ray.init()

@serve.deployment(
    ray_actor_options={"runtime_env": {"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}}},
    graceful_shutdown_wait_loop_s=0.05,
)
class Model:
    async def predict(self): ...

    async def seen(self):
        import request_counter, serve_ext

        return serve_ext.status()["request_counter"].state, request_counter.counts["predict"]

for name in ("marked", "stock"):
    handle = serve.run(Model.bind(), name=name, route_prefix=None)
    for _ in range(3):
        handle.seen.remote().result(timeout_s=60), handle.predict.remote().result(timeout_s=60)
    print(name, *handle.seen.remote().result(timeout_s=60))
    serve_ext.deactivate()
"""


@pytest.mark.slow
@pytest.mark.release
def test_the_example_extension(cluster, tmp_path):
    source = shutil.copytree(ROOT / "examples" / "request_counter", tmp_path / "source")
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"]
    install += ["--no-build-isolation", "--target", tmp_path / "site", source]
    subprocess.run(install, check=True, capture_output=True, timeout=120)

    path = os.pathsep.join((str(tmp_path / "site"), os.environ["PYTHONPATH"]))
    environment = {**os.environ, "PYTHONPATH": path, "RAY_ADDRESS": cluster.address}
    process = subprocess.run(
        [sys.executable, "-c", DRIVER], env=environment, capture_output=True, text=True, timeout=180
    )
    assert process.returncode == 0, process.stderr
    assert {"marked active 3", "stock active 0"} <= set(process.stdout.splitlines())
