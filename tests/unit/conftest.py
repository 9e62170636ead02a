import asyncio
import time

import pytest

from serve_ext._admission import scope
from serve_ext._batching.function import BatchedFunction
from testkit.cluster import plugin_active


@pytest.fixture(autouse=True)
def batches_follow_the_loops_clock(mocker):
    def clock():
        try:
            return asyncio.get_running_loop().time()
        except RuntimeError:
            return time.monotonic()

    constructor = BatchedFunction.__init__
    mocker.patch.object(constructor, "__defaults__", (*constructor.__defaults__[:-1], clock))
    mocker.patch.object(scope, "clock", clock)


@pytest.fixture(params=[True, False], ids=["our queue", "Ray's queue"])
def either_queue(request, mocker):
    # Ray's queue asks for the replica that it runs in.
    replica = mocker.patch("ray.serve.get_replica_context").return_value
    replica._deployment_config.max_ongoing_requests = 1000
    with plugin_active(request.param):
        yield
