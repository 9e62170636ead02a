"""Ray's own batch queue, on the virtual clock."""

import itertools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from ray.serve import batching

from testkit.cluster import plugin_active
from testkit.simulation import now, on_virtual_clock


@contextmanager
def rays_queue():
    ticks = itertools.count()

    def clock():
        # It must creep forward, or a wait that rounds to nothing would never end.
        return now() + next(ticks) * 1e-8

    def put(queue, request, put=batching._BatchQueue.put):
        request.enqueue_time = clock()
        put(queue, request)

    replica = SimpleNamespace(_deployment_config=SimpleNamespace(max_ongoing_requests=10**6))
    with (
        plugin_active(False),
        mock.patch.object(batching, "time", SimpleNamespace(time=clock)),
        mock.patch.object(batching._BatchQueue, "put", put),
        mock.patch.object(batching._BatchQueue, "__del__", lambda queue: None),
        mock.patch("ray.serve.get_replica_context", return_value=replica),
    ):
        yield


def on_both_queues(scenario, *args):
    """What the async scenario gives under Ray's queue, and under ours."""
    with rays_queue():
        stock = on_virtual_clock(scenario(*args))
    return stock, on_virtual_clock(scenario(*args))
