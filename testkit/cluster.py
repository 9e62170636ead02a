"""A local Ray cluster with Serve on it."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import ray
import requests
from ray import serve
from ray._private.node import Node
from ray._private.parameter import RayParams

import serve_ext
from serve_ext._hooks import wrap
from serve_ext._terminal import free_port

OBJECT_STORE_BYTES = 200_000_000
THROUGHPUT_MODE = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"}


def program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def metrics_address() -> str:
    head = ray.get_runtime_context().get_node_id()
    port = next(node["MetricsExportPort"] for node in ray.nodes() if node["NodeID"] == head)
    return f"127.0.0.1:{port}"


def metrics() -> str:
    token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    response = requests.get(f"http://{metrics_address()}/metrics", headers=token, timeout=30)
    response.raise_for_status()
    return response.text


def wait_until(condition: Callable[[], Any], timeout_s: float = 60) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not so after {timeout_s} s")
        time.sleep(0.1)
    return result


class Cluster:
    def __init__(self, context: Any) -> None:
        self.address = context.address_info["gcs_address"]
        self.dashboard = f"http://{context.dashboard_url}"
        self.logs = Path(context.address_info["session_dir"], "logs")
        self.port, self.grpc_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start_serve(self, **options: Any) -> None:
        serve.start(http_options={"host": "127.0.0.1", "port": self.port}, **options)

    def start_serve_with_grpc(self) -> None:
        functions = ["ray.serve.generated.serve_pb2_grpc.add_UserDefinedServiceServicer_to_server"]
        self.start_serve(
            grpc_options={"port": self.grpc_port, "grpc_servicer_functions": functions}
        )

    @contextmanager
    def serving(self, app: Callable[[], Any], plugin: bool) -> Iterator[Any]:
        """One app on a Serve of its own, so that a stock run has no plugin in any process."""
        with plugin_active(plugin):
            self.start_serve()
            try:
                yield serve.run(app())
            finally:
                serve.shutdown()

    @contextmanager
    def second_node(self) -> Iterator[str]:
        """Adds a node with the resource "second". Yields the URL of the proxy that it may get."""
        port = free_port()
        # As ray.cluster_utils does it. `ray start` makes no second node on a loopback cluster.
        parameters = RayParams(
            gcs_address=self.address,
            node_ip_address="127.0.0.1",
            num_cpus=4,
            object_store_memory=OBJECT_STORE_BYTES,
            resources={"second": 100},
            dashboard_agent_listen_port=0,
            min_worker_port=0,
            max_worker_port=0,
            env_vars={
                "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(port),
                "RAY_SERVE_WORKER_PROXY_GRPC_PORT": str(free_port()),
                **_haproxy_ports(),
            },
        )
        node = Node(parameters, head=False, shutdown_at_exit=False)
        try:
            wait_until(lambda: "second" in ray.cluster_resources())
            yield f"http://127.0.0.1:{port}"
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True)
            wait_until(lambda: "second" not in ray.cluster_resources())


def _haproxy_ports() -> dict[str, str]:
    """Each node's HAProxy needs ports of its own when they share a machine."""
    return {f"RAY_SERVE_HAPROXY_{use}_PORT": str(free_port()) for use in ("STATS", "METRICS")}


def _on_the_router_thread(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return wrapped(*args, **{"_run_router_in_separate_loop": True, **kwargs})


@contextmanager
def local_cluster(dashboard: bool = False, **options: Any) -> Iterator[Cluster]:
    # Under HAProxy, Ray would otherwise drain each replica for 30 s.
    os.environ.setdefault("RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S", "0.1")
    # Some releases ask for more open files for HAProxy than a machine may allow.
    os.environ.setdefault("RAY_SERVE_HAPROXY_MAXCONN", "4000")
    # On a busy machine a proxy starts slowly. By default Ray kills it, and `serve.start` fails.
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    # Shutting Serve down makes the raylet print notices of retries.
    ray._private.worker._worker_logs_enabled = False
    context = ray.init(
        address="local",
        num_cpus=8,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=dashboard,
        dashboard_port=free_port(),
        log_to_driver=False,
        logging_level=logging.ERROR,
        **options,
    )
    # In throughput mode a handle binds to its first caller's loop, and the driver has many.
    undo = wrap(serve.handle.DeploymentHandle, "_init", _on_the_router_thread)
    try:
        yield Cluster(context)
    finally:
        undo()
        serve.shutdown()
        ray.shutdown()


def observed_cluster() -> AbstractContextManager[Cluster]:
    """A cluster whose logs and metrics can be read at once."""
    # Replicas under HAProxy would otherwise hold their log lines back.
    os.environ["RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE"] = "1"
    return local_cluster(dashboard=True, _system_config={"metrics_report_interval_ms": 1000})


@contextmanager
def plugin_active(active: bool) -> Iterator[None]:
    """Apps deployed while this is False are as if they had never imported the plugin."""
    if not active:
        serve_ext.deactivate()
    try:
        yield
    finally:
        serve_ext.activate()
