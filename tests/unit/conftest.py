import pytest

from testkit.cluster import plugin_active


@pytest.fixture(params=[True, False], ids=["our queue", "Ray's queue"])
def either_queue(request, mocker):
    # Ray's queue asks for the replica that it runs in.
    replica = mocker.patch("ray.serve.get_replica_context").return_value
    replica._deployment_config.max_ongoing_requests = 1000
    with plugin_active(request.param):
        yield
