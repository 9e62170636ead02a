"""What `serve_ext.map` can send a list to: a batched function of this process, or a handle."""

import inspect
import math
from collections.abc import Callable, Coroutine, Hashable
from functools import cache, partial
from typing import Any

from ray.serve.handle import DeploymentHandle

from serve_ext import _log
from serve_ext._batching.lists import Callee
from serve_ext._core.stats import STATS
from serve_ext._deploy.discovery import holder_of, streams
from serve_ext._hooks import Mismatch
from serve_ext._log import contained
from serve_ext._ray import targets
from serve_ext._ray.batching import calls_to_keep_busy
from serve_ext._ray.gathered_call import GatheredCall, on_assignment
from serve_ext._ray.router import Router
from serve_ext._ray.this_replica import here

# Where there is no router to ask, as in local testing mode.
_BLIND_WINDOW = 64
_STREAMS = (
    "serve_ext.map cannot map {}, as it streams. Call it for each item, and read each stream."
)


def callee_of(function: Any, gather: Callable[[Any], Any]) -> Callee:
    """`gather` is `serve_ext.gathered`."""
    if isinstance(function, DeploymentHandle):
        if function.handle_options.stream:
            raise TypeError(_STREAMS.format("a handle with stream=True"))
        function = gather(function)
    inner = function
    while isinstance(inner, partial):
        inner = inner.func
    if isinstance(inner, GatheredCall):
        return HandleCallee(function, inner)
    name = getattr(inner, "__qualname__", f"a {type(inner).__name__}")
    if callable(inner) and not inspect.isroutine(inner):
        inner = inner.__call__
    if not (holder := holder_of(inner)):
        raise TypeError(
            f"serve_ext.map cannot map {name}. Pass a function under @serve_ext.batch or "
            "@serve.batch, or a handle's method such as handle.embed, without .remote."
        )
    if streams(holder):
        raise TypeError(_STREAMS.format(name))
    return BatchedCallee(function, holder)


class BatchedCallee:
    """Lists keep in flight, between them, what the function's queue can use."""

    shares_errors = True

    def __init__(self, function: Callable[[Any], Any], holder: Any) -> None:
        self.identity: Hashable = id(holder)
        self.tally = STATS.tallies[id(holder)]
        self._function = function
        self._holder = holder

    def room(self, in_flight: int, lists: int) -> int:
        return math.ceil(calls_to_keep_busy(self._holder) / lists) - in_flight

    async def call(self, item: Any, on_room: Callable[[], None]) -> Any:
        return await self._function(item)

    def count(self, items: int) -> None:
        if items and (window := here.window):
            with contained("counting a list's items"):
                window.note_list(items)


@cache
def _can_read_routers() -> bool:
    try:
        return all(target.resolve() for target in targets.MAPS)
    except Mismatch as error:
        _log.warn(
            f"serve_ext.map keeps {_BLIND_WINDOW} calls in flight for handles, as it {error}."
        )
        return False


class HandleCallee:
    """Lists keep in flight, between them, what the replicas admit, so they barely queue."""

    shares_errors = True

    def __init__(self, function: Callable[[Any], Any], gathered: GatheredCall) -> None:
        """`function` is `gathered`, or a partial of it."""
        self._function, self._gathered = function, gathered
        # This makes the router, if the handle has none yet.
        handle = gathered.handle = gathered.handle.options()
        outer = handle._router if _can_read_routers() else None
        self._router = getattr(outer, "_asyncio_router", None)
        self.identity: Hashable = id(outer)
        self.tally = STATS.tallies[handle.deployment_id]
        self._unassigned, self._has_asked = 0, False

    def room(self, in_flight: int, lists: int) -> int:
        if self._router is not None:
            with contained("sizing a list's window"):
                return self._room(self._router, in_flight, lists)
        return math.ceil(_BLIND_WINDOW / lists) - in_flight

    def _room(self, outer: Any, in_flight: int, lists: int) -> int:
        config, router = outer._metrics_manager._deployment_config, outer._request_router
        if config is None or router is None or not self._has_asked:
            return 1 - in_flight
        replicas = list(router.curr_replicas.values())
        hooks = Router.of(outer._metrics_manager).hooks
        slots = (hooks and hooks.admits()) or sum(each.max_ongoing_requests for each in replicas)
        if intake := self._gathered.intake():
            # Half of the slots are left to other callers, unless the batches need them.
            fitting = slots * intake.per_slot
            items = min(fitting, max(intake.busy * len(replicas), fitting // 2))
            return max(1, math.ceil(items / lists)) - in_flight
        # One more for each replica is ready when a slot comes free.
        room = max(1, math.ceil((slots + len(replicas)) / lists)) - in_flight
        if config.max_queued_requests == -1:
            return room
        # Half of the queue is left to other callers.
        return min(room, max(1, int(config.max_queued_requests) // 2 // lists) - self._unassigned)

    def call(self, item: Any, on_room: Callable[[], None]) -> Coroutine[Any, Any, Any]:
        if self._has_asked and self._gathered.intake():
            return self._function(item)  # type: ignore[no-any-return]
        self._unassigned += 1
        return self._call_alone(item, on_room)

    def count(self, items: int) -> None:
        pass

    async def _call_alone(self, item: Any, on_room: Callable[[], None]) -> Any:
        """Until the replicas are known to take lists, each call counts until it has a replica."""
        is_counted = True

        def assigned() -> None:
            nonlocal is_counted
            self._unassigned, is_counted = self._unassigned - is_counted, False
            on_room()

        try:
            if not self._has_asked or self._gathered.sender():
                await self._gathered.learn_intake()
                self._has_asked = True
                on_room()
            if self._router is not None:
                on_assignment.set(assigned)
            return await self._function(item)
        finally:
            assigned()
