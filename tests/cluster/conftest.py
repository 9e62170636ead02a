import os

import pytest
from ray import serve

from serve_ext._log import FAULT
from testkit.cluster import free_port, local_cluster, wait_until
from tests.cluster.helpers import Logs


@pytest.fixture(scope="package")
def ray_cluster():
    # Replicas under HAProxy would otherwise hold their log lines back.
    os.environ["RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE"] = "1"
    with local_cluster(
        dashboard=True, _system_config={"metrics_report_interval_ms": 1000}
    ) as shared:
        shared.grpc_port = free_port()
        yield shared


@pytest.fixture
def cluster(ray_cluster):
    """The shared cluster with Serve running, and no apps once the test is over."""
    functions = ["ray.serve.generated.serve_pb2_grpc.add_UserDefinedServiceServicer_to_server"]
    grpc_options = {"port": ray_cluster.grpc_port, "grpc_servicer_functions": functions}
    ray_cluster.start_serve(grpc_options=grpc_options)
    logs = ray_cluster.said = Logs(ray_cluster.logs / "serve")
    yield ray_cluster
    for name in serve.status().applications:
        serve.delete(name, _blocking=False)
    wait_until(lambda: not serve.status().applications)
    assert not logs(FAULT)


@pytest.fixture
def fresh_cluster(ray_cluster, request):
    """As `cluster`, with a controller and a proxy that have never met the plugin."""
    serve.shutdown()
    return request.getfixturevalue("cluster")


@pytest.fixture
def no_serve_afterwards(cluster):
    """For a test that leaves the controller or the proxy unfit for the next."""
    yield
    serve.shutdown()
