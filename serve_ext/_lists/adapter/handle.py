"""A deployment's handle, as a list's callee."""

import asyncio
import math
from collections.abc import Callable, Coroutine, Hashable
from functools import cache
from typing import Any

from serve_ext import _log
from serve_ext._hooks import Mismatch
from serve_ext._ray import load
from serve_ext._ray.router import ADMITS
from serve_ext._ray.targets import having
from serve_ext._sizing.adapter.handlers import parked_for
from serve_ext.extension import contained

# Where there is no router to ask, as in local testing mode.
_BLIND_WINDOW = 64
_ROUTER = "ray.serve._private.router"
HANDLE_INTERNALS = (
    having("ray.serve.handle", "DeploymentHandle", "_router"),
    having("ray.serve.handle", "DeploymentResponse", "_fetch_future_result_async"),
    having(_ROUTER, "SingletonThreadRouter", "_asyncio_router"),
    having(_ROUTER, "AsyncioRouter", "_metrics_manager _request_router"),
    having(_ROUTER, "RouterMetricsManager", "_deployment_config"),
)


@cache
def _can_read_routers() -> bool:
    try:
        return all(target.resolve() for target in HANDLE_INTERNALS)
    except Mismatch as error:
        _log.warn(
            f"serve_ext.map keeps {_BLIND_WINDOW} calls in flight for handles, as it {error}."
        )
        return False


class HandleCallee:
    """Lists keep in flight, between them, what the replicas admit, so they barely queue."""

    shares_errors = False

    def __init__(self, handle: Any) -> None:
        # This makes the router, if the handle has none yet.
        self._handle = handle.options()
        outer = self._handle._router if _can_read_routers() else None
        self._router = getattr(outer, "_asyncio_router", None)
        self.identity: Hashable = id(outer)
        self.add_unsent: Callable[[int], None] = load.tallies[handle.deployment_id].add_unsent
        self._unassigned = 0

    def room(self, in_flight: int, lists: int) -> int:
        if self._router is not None:
            with contained("sizing a list's window"):
                return self._room(self._router, in_flight, lists)
        return math.ceil(_BLIND_WINDOW / lists) - in_flight

    def _room(self, outer: Any, in_flight: int, lists: int) -> int:
        config, router = outer._metrics_manager._deployment_config, outer._request_router
        if config is None or router is None:
            return 1 - in_flight
        replicas = list(router.curr_replicas.values())
        admits = vars(router).get(ADMITS)
        slots = admits() if admits else sum(each.max_ongoing_requests for each in replicas)
        # One more for each replica is ready when a slot comes free.
        room = max(1, math.ceil((slots + len(replicas)) / lists)) - in_flight
        if config.max_queued_requests == -1:
            return room
        # Half of the queue is left to other callers.
        return min(room, max(1, int(config.max_queued_requests) // 2 // lists) - self._unassigned)

    def call(self, item: Any, on_room: Callable[[], None]) -> Coroutine[Any, Any, Any]:
        self._unassigned += 1
        return self._call(item, on_room)

    def count(self, items: int) -> None:
        pass

    async def _call(self, item: Any, on_room: Callable[[], None]) -> Any:
        response = None
        try:
            try:
                response = self._handle.remote(item)
                if self._router is not None:
                    with parked_for(response):
                        await response._fetch_future_result_async()
            finally:
                self._unassigned -= 1
                on_room()
            return await response
        except asyncio.CancelledError:
            if response is not None:
                response.cancel()
            raise
