import os
import subprocess
from contextlib import contextmanager

import pytest
import requests
import yaml
from ray import serve

from testkit import actors
from testkit.cluster import program, wait_until

HAPROXY = os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"
# For a variant of a test that CI has no time for, where it runs another.
BEFORE_A_RELEASE = [pytest.mark.slow, pytest.mark.release]
needs_proxy_router = pytest.mark.skipif(HAPROXY, reason="HAProxy's traffic passes no Serve router")


class Logs:
    """Finds the plugin's lines in what Serve's processes have logged since this was made."""

    def __init__(self, folder):
        self._folder = folder
        self._starts = {path: path.stat().st_size for path in folder.glob("*.log")}

    def __call__(self, text, component=""):
        return [
            line
            for path in self._folder.glob(f"{component}*.log")
            for line in path.read_bytes()[self._starts.get(path, 0) :].decode().splitlines()
            if "serve_ext:" in line and text in line
        ]


def proxies():
    return list(actors.proxies().values())


def routers_in(actor, app="default"):
    """The routers to that app which the plugin has attached to in that process."""
    return [each for each in actors.stats(actor, "router") if each["application"] == app]


def post(cluster, body=None, path="/", timeout=60):
    response = requests.post(cluster.url + path, json=body, timeout=timeout)
    response.raise_for_status()
    return response.json()


def config(cluster, *applications):
    return {
        "http_options": {"host": "127.0.0.1", "port": cluster.port},
        "grpc_options": serve.context._get_global_client().get_serve_details()["grpc_options"],
        "applications": list(applications),
    }


def deploy(cluster, folder, content, state="RUNNING"):
    """Runs `serve deploy`, and waits for every app to reach the state."""
    path = folder / "serve.yaml"
    path.write_text(yaml.safe_dump(content))
    command = [program("serve"), "deploy", str(path), "--address", cluster.dashboard]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    return wait_for_apps([app["name"] for app in content["applications"]], state)


def wait_for_apps(names, state="RUNNING"):
    def reached():
        apps = serve.status().applications
        return all(name in apps and apps[name].status == state for name in names) and apps

    return wait_until(reached, 120)


def doctor(*flags, **variables):
    command, environment = [program("serve-ext"), "doctor", *flags], {**os.environ, **variables}
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)


def with_a_capacity_queue():
    """A deployment's options for Ray's router that hands out tokens."""
    from ray.serve.config import DeploymentActorConfig, RequestRouterConfig
    from ray.serve.experimental.capacity_queue import CapacityQueue

    queue = DeploymentActorConfig(
        name="tokens",
        actor_class=CapacityQueue,
        init_kwargs={"acquire_timeout_s": 0.5, "token_ttl_s": 30},
        actor_options={"num_cpus": 0},
    )
    router = RequestRouterConfig(
        request_router_class="ray.serve.experimental.capacity_queue_router:CapacityQueueRouter",
        request_router_kwargs={"capacity_queue_actor_name": "tokens"},
    )
    return {"deployment_actors": [queue], "request_router_config": router}


def bundle_sizes(deployment, app="default"):
    """Each replica's series of the bundles that it has received."""
    return (
        row
        for replica in actors.replicas(deployment, app)
        for row in actors.stats(replica, "serve_ext_bundle_size")
    )


def bundled_requests(deployment, app="default"):
    return int(sum(row["total"] for row in bundle_sizes(deployment, app)))


@contextmanager
def in_bundles(count, deployment):
    """At least so many of the block's requests must reach the deployment in a bundle.

    A router's first request never does, and nor does any for a while after a large value.
    """
    before = bundled_requests(deployment)
    yield
    wait_until(lambda: bundled_requests(deployment) - before >= count)
