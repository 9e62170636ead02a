"""No command touches a cluster that it did not start and was not given.

Each test runs a command beside the shared cluster, which serves an app before and after.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress

import psutil
import pytest
from ray import serve

from testkit import apps
from testkit.cluster import program, wait_until
from tests.cluster.helpers import post

pytestmark = pytest.mark.slow

# Every Python process of the command loads this. It notes and stops any metadata lookup.
NO_WAY_OUT = """
import os, sys

def watch(event, details):
    host = {"socket.getaddrinfo": lambda: details[0], "socket.connect": lambda: details[1][0]}
    if event in host and any(part in str(host[event]()) for part in ("169.254.", "metadata")):
        with open(os.environ["WAYS_OUT"], "a") as file:
            print(host[event](), file=file)
        raise ConnectionError("this test allows no such connection")

sys.addaudithook(watch)
"""


@pytest.fixture
def bystander(cluster):
    serve.run(apps.batched(lambda items: 0))
    yield cluster
    assert (list(serve.status().applications), post(cluster, 0)) == (["default"], 1)


def tune(folder):
    (sample := folder / "bodies.jsonl").write_text("1\n")
    return ["tune", "testkit.tune_apps:slow", f"--requests={sample}", "--rate=10", "--p99-ms=500"]


@pytest.mark.parametrize(("error", "code"), [("OSError('no room')", 2), ("KeyboardInterrupt", 130)])
def test_a_start_that_fails_or_is_interrupted_ends_nothing_else(bystander, tmp_path, error, code):
    script = f"""
        import sys, wrapt
        from _serve_ext_command import main

        @wrapt.when_imported("ray._private.node")
        def spoil(module):
            def fail(*_, **__):
                raise {error}

            module.Node.start_head_processes = fail

        sys.exit(main())
    """
    command = [sys.executable, "-c", textwrap.dedent(script), *tune(tmp_path)]
    environment = {**os.environ, "RAY_ADDRESS": bystander.address}
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert process.returncode == code, process.stderr
    assert ("Could not start a cluster on this machine: no room" in process.stderr) == (code == 2)


@contextmanager
def running(command, environment):
    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": hear_ctrl_c}
    with subprocess.Popen(command, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=120)


def listening_beyond_loopback(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            addresses = [each.laddr.ip for each in process.net_connections() if not each.raddr]
            if any(not address.endswith("127.0.0.1") for address in addresses):
                yield process.cmdline()[0]


def test_its_own_cluster_starts_under_a_long_tmpdir_and_keeps_to_itself(bystander, tmp_path):
    (long := tmp_path / ("a long folder " * 6).strip()).mkdir()
    (tmp_path / "sitecustomize.py").write_text(NO_WAY_OUT)
    with socket.create_server(("127.0.0.1", 0)) as redis:
        environment = {
            **os.environ,
            "TMPDIR": str(long),
            # This home has no file that would keep Ray from asking metadata services.
            "HOME": str(tmp_path),
            "PYTHONPATH": os.pathsep.join((str(tmp_path), os.environ["PYTHONPATH"])),
            "WAYS_OUT": str(tmp_path / "ways out"),
            "RAY_ADDRESS": bystander.address,
            "RAY_REDIS_ADDRESS": "{}:{}".format(*redis.getsockname()),
            "RAY_GCS_SERVER_PORT": bystander.address.rpartition(":")[2],
            "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"working_dir": "gcs://a"}}),
        }
        with running([program("serve-ext"), *tune(tmp_path)], environment) as process:
            assert any("One request at a time" in line for line in process.stderr)
            started = psutil.Process(process.pid).children(recursive=True)
            assert list(serve.status().applications) == ["default"]
            exposed = list(listening_beyond_loopback(started))
        redis.setblocking(False)
        with pytest.raises(BlockingIOError):
            redis.accept()
    assert process.returncode == 130
    assert [name for name in exposed if "ServeReplica" not in name and "haproxy" not in name] == []
    assert not (tmp_path / "ways out").exists()
    wait_until(lambda: not any(map(is_running, started)))


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_checking_an_app_that_deploys_as_it_is_imported_deploys_nothing(bystander, tmp_path):
    source = """
        import ray
        from ray import serve

        ray.init(address="auto")
        app = serve.deployment(name="Other")(lambda: "other").bind()
    """
    (tmp_path / "connects.py").write_text(textwrap.dedent(source))
    (tmp_path / "deploys.py").write_text(textwrap.dedent(source) + "serve.run(app)\n")

    def check(app):
        command = [program("serve-ext"), "check", app, f"--app-dir={tmp_path}"]
        environment = {**os.environ, "RAY_ADDRESS": bystander.address}
        return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)

    assert check("connects:app").returncode == 0
    refused = check("deploys:app")
    assert (refused.returncode, "a check uses none" in refused.stdout) == (2, True)
