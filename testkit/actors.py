"""Finds Serve's actors on the local cluster, and runs functions inside them."""

import sys
from collections.abc import Callable
from typing import Any

import ray
from ray import serve
from ray.serve._private.common import DeploymentID

from testkit.cluster import wait_until


def controller() -> Any:
    return serve.context._get_global_client()._controller


def proxies() -> dict[str, Any]:
    """By node id. Leaves out the fallback proxy that the head has beside HAProxy."""
    by_node = ray.get(controller().get_proxies.remote())
    return {node: proxy for node, proxy in by_node.items() if not node.startswith("fallback")}


def replicas(deployment: str, app: str = "default") -> list[Any]:
    """Waits for the first, as a controller that has just restarted lists none."""
    key = DeploymentID(deployment, app)
    running = wait_until(lambda: ray.get(controller()._all_running_replicas.remote()).get(key))
    return [info.get_actor_handle() for info in running]


def inside(actor: Any, function: Callable[[], Any], timeout_s: float = 60) -> Any:
    return ray.get(actor.__ray_call__.remote(lambda _: function()), timeout=timeout_s)


def stats(actor: Any, name: str) -> list[dict[str, Any]]:
    """The rows of that name in the process's `Stats`. Looking does not import the plugin."""

    def look() -> list[dict[str, Any]]:
        module = sys.modules.get("serve_ext._core.stats")
        return [row for row in (module.STATS.snapshot() if module else ()) if row["name"] == name]

    return inside(actor, look)
