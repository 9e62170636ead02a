"""Keeps `max_queued_requests` true when requests come back from a replica that refused them.

Ray checks the bound on arrival only, and does not count a request that is on its way to a replica.
Others take its place meanwhile, so its retry finds the queue full and joins it all the same.
"""

from typing import Any

from ray.serve.exceptions import BackPressureError

from serve_ext._admission.adapter import metadata
from serve_ext._ray import refusal


def make_room(metrics_manager: Any, router: Any, retried: Any) -> None:
    """Displace the newest request, which Ray would have refused had the retried one never left."""
    most = getattr(metrics_manager._deployment_config, "max_queued_requests", -1)
    if most == -1:
        return
    queued = {id(each): each for each in router._pending_requests_to_fulfill}
    waiting = [each for each in queued.values() if not each.future.done()]
    if len(waiting) >= most:
        newest = max(retried, *waiting, key=_dispensability)
        try:
            # Ray's own check, for its error, status and log line.
            with metrics_manager.wrap_request_assignment(newest.metadata):
                pass
        except BackPressureError as error:
            refusal.refuse(newest, error)


def _dispensability(request: Any) -> tuple[int, float]:
    return metadata.read(request.metadata).priority, request.created_at
