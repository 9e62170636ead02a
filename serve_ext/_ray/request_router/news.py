"""Keeps our view of a router's replicas in step with what Ray tells that router."""

import asyncio
import uuid
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any

from ray.exceptions import ActorDiedError

from serve_ext._core.protocol import WindowReport
from serve_ext._core.stats import STATS
from serve_ext._hooks import Wrapper, argument, with_argument
from serve_ext._ray.request_router.guard import Guard
from serve_ext._ray.request_router.link import ReplicaLink
from serve_ext._ray.this_replica import here
from serve_ext._routing.ejection import Ejector
from serve_ext._routing.pool import Replica, ReplicaPool
from serve_ext._routing.prober import Prober, RoutingReport
from serve_ext._routing.routed import Routed

# The request that this task has been given a replica for, and whether Ray will report its end.
sending: ContextVar[tuple[Routed, bool] | None] = ContextVar("sending", default=None)


class ReplicaNews:
    """Owns a router's pool of replicas, and counts each send, answer and end in it.

    The pool stays empty in a router that does not have our queue.
    """

    def __init__(
        self, router: Any, loop: asyncio.AbstractEventLoop, guard: Guard, tags: dict[str, str]
    ) -> None:
        self._router, self._loop, self._guard = router, loop, guard
        # Replicas know this router by this name.
        self.router_name = uuid.uuid4().hex[:12]
        self.pool = ReplicaPool(loop)
        callee, tally = str(router._deployment_id), STATS.tallies[router._deployment_id]
        self.ejector = Ejector(self.pool, callee, tally, **tags)
        self.prober = Prober(self.pool, self, RoutingReport(callee, loop.time, tally, **tags))
        # It is bound now, before we wrap it, so that our own news does not come back to us.
        self.counted = router.on_new_queue_len_info

    def wrappers(self, replicas_changed: Wrapper) -> dict[str, Wrapper]:
        """The wrappers for the router's methods that tell of replicas, by the methods' names."""
        return {
            "_probe_queue_lens": self._probe,
            "on_replica_actor_died": replicas_changed,
            "on_replica_actor_unavailable": self._guard.after(self._unavailable),
        }

    def request_wrappers(self) -> dict[str, Wrapper]:
        """Those for the methods that tell of each request."""
        after = self._guard.after
        return {
            "decrement_queue_len_cache": after(lambda *_: self.pool.announce()),
            "on_new_queue_len_info": self._acknowledged,
            "on_request_completed": after(self._completed),
            "on_send_request": after(self._sent),
        }

    # The set of replicas.

    def follow_replicas(self) -> None:
        """Make the pool hold the replicas that Ray's router has now."""
        pool, current = self.pool, self._router.curr_replicas
        self.drop(pool.replicas.keys() - current.keys())
        for key, running in current.items():
            if replica := pool.replicas.get(key):
                if replica.limit != running.max_ongoing_requests:
                    replica.limit, replica.window = running.max_ongoing_requests, None
                pool.reindex(replica)
            else:
                link = ReplicaLink(running, self.router_name)
                pool.add(Replica(key, running.max_ongoing_requests, link, pool.siblings))
        self.ejector.resize()
        # What a router offers can change too, as when a replica has loaded a model.
        pool.announce()
        self._tell_our_window()

    def drop(self, keys: Iterable[Hashable]) -> None:
        for replica in self.pool.look_up(keys):
            self.pool.drop(replica.key)
            self.ejector.forget(replica)

    def lost(self, key: Hashable, error: BaseException) -> bool:
        """Tell Ray that a probe could not reach a replica. Returns whether the replica has died."""
        router, has_died = self._router, isinstance(error, ActorDiedError)
        (router.on_replica_actor_died if has_died else router.on_replica_actor_unavailable)(key)
        return has_died

    def fail(self, error: Exception) -> None:
        self._guard.fail(error)

    def _unavailable(self, args: Any, kwargs: Any) -> None:
        if replica := self.pool.replicas.get(argument(args, kwargs, 0, "replica_id")):
            replica.unreachable(self._loop.time())
            self.pool.reindex(replica)

    async def _probe(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Ray probes each new replica, and a user's class may probe too."""
        try:
            given = argument(args, kwargs, 0, "replicas")
            pairs = [(running, self.pool.replicas.get(running.replica_id)) for running in given]
            for _, replica in pairs:
                if replica:
                    self.prober.probe(replica)
            if due := [replica.due for _, replica in pairs if replica and replica.due]:
                await asyncio.wait(due)
            now = self._loop.time()
            return [(one, each.load if each and each.known(now) else None) for one, each in pairs]
        except Exception as error:
            self.fail(error)
        return await wrapped(*args, **kwargs)

    # One request at its replica.

    def count_in(self, request: Routed, key: Hashable, meta: Any) -> None:
        """Count a request as that replica's. Ray announces only some sends, but all pass here."""
        if replica := self.pool.replicas.get(key):
            request_id, now = meta.internal_request_id, self._loop.time()
            request.stamp, request.runs = replica.assigned(request_id, now), request.runs + 1
            tie = meta.multiplexed_model_id or meta.session_id
            request.watched = self.ejector.watch(replica, request_id, request.cost, tie, now)
            self.pool.reindex(replica)
        request.replica, request.is_acknowledged = replica, False

    def _sent(self, args: Any, kwargs: Any) -> None:
        request, reports_its_end = sending.get() or (None, False)
        replica = self.pool.replicas.get(argument(args, kwargs, 0, "replica_id"))
        if request and request.stamp and replica and request.replica is replica and reports_its_end:
            replica.own.lease(request.stamp.order, self._loop.time())
            self.pool.reindex(replica)

    def _acknowledged(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        def tell_ray(_: Hashable, count: int) -> None:
            nonlocal args, kwargs
            args, kwargs = with_argument(args, kwargs, 1, "num_ongoing_requests", count)
            wrapped(*args, **kwargs)

        request, _ = sending.get() or (None, False)
        sending.set(None)
        key = argument(args, kwargs, 0, "replica_id")
        self.hear_of_load(request, key, argument(args, kwargs, 1, "num_ongoing_requests"), tell_ray)

    def hear_of_load(
        self, request: Routed | None, key: Hashable, count: int, tell_ray: Callable[..., None]
    ) -> None:
        """A replica has accepted or refused the request, and has said how many it holds."""
        replica = self.pool.replicas.get(key)
        if request:
            # If it was accepted, `RequestRouterHooks.follow` counts it as a run again.
            request.is_acknowledged, request.runs = True, request.runs - 1
        if report := WindowReport.unpack(count):
            # Users' routers compare Ray's cache with the limit in the config.
            count = report.ongoing + (replica.limit - report.window if replica else 0)
        tell_ray(key, count)
        if replica:
            self._guard.run(self._take_reply, request, replica, report, count)

    def _take_reply(
        self, request: Routed | None, replica: Replica, report: WindowReport | None, count: int
    ) -> None:
        now, before = self._loop.time(), (replica.admits, replica.is_growing)
        if request and request.stamp and request.replica is replica:
            ongoing, window, is_growing = report or (count, None, False)
            replica.acknowledged(request.stamp, ongoing, window, is_growing, now)
        else:
            replica.reported(replica.stamp(), count, now)
        self.pool.reindex(replica)
        if (replica.admits, replica.is_growing) != before:
            self._tell_our_window()

    def _completed(self, args: Any, kwargs: Any) -> None:
        if replica := self.pool.replicas.get(argument(args, kwargs, 0, "replica_id")):
            request_id, now = argument(args, kwargs, 1, "internal_request_id"), self._loop.time()
            replica.completed(request_id, now)
            self.ejector.detector.ended(replica.health, request_id, now)
            self.pool.reindex(replica)

    def _tell_our_window(self) -> None:
        """If this process is a replica that was sized for the callee, its window follows."""
        if window := here.window_for(callee := self._router._deployment_id):
            replicas = self.pool.replicas.values()
            admits = sum(replica.admits for replica in replicas)
            window.callee_changed(callee.name, admits, any(each.is_growing for each in replicas))
