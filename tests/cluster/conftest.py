import pytest
from ray import serve

from serve_ext._log import FAULT
from testkit.cluster import observed_cluster, wait_until
from tests.cluster.helpers import Logs


@pytest.fixture(scope="package")
def ray_cluster():
    with observed_cluster() as shared:
        yield shared


@pytest.fixture
def cluster(ray_cluster):
    """The shared cluster with Serve running, and no apps once the test is over."""
    ray_cluster.start_serve_with_grpc()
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
