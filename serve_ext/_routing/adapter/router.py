"""Connects one live RequestRouter, of whatever class, to our dispatcher.

Everything is wrapped on the instance: Ray pickles router classes by value, which sheds any patch
on the class. If our code fails, the wrappers come off and the router goes on as stock.
"""

import asyncio
import time
import uuid
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from serve_ext import _log
from serve_ext._hooks import Wrapper, wrap
from serve_ext._options import DeadlineOptions
from serve_ext._ray import marker, refusal, windows
from serve_ext._ray.router import ADMITS, KEEP_HEADROOM, defined_by
from serve_ext._ray.stored_options import LastGood
from serve_ext._recent import Recent
from serve_ext._routing.adapter import queue_bound
from serve_ext._routing.adapter.metrics import RouterMetrics
from serve_ext._routing.adapter.replay import count_attempt
from serve_ext._routing.adapter.waitlist import ROUTER_TAG, ReplicaLink
from serve_ext._routing.dispatcher import Dispatcher, Search
from serve_ext._routing.policy.replica_view import Stamp
from serve_ext._routing.pool import Replica, ReplicaPool
from serve_ext._routing.prober import Prober


@dataclass
class _Routing:
    """What one of Ray's routing tasks is doing."""

    task: Any
    request: Any
    search: Search
    # The router whose `choose_replicas` is running.
    asking: Any = None


class _Sending(NamedTuple):
    """A request that has been given a replica, and awaits its acceptance."""

    replica: Replica
    stamp: Stamp
    will_report_its_end: bool


_searching: ContextVar[_Routing | None] = ContextVar("searching", default=None)
_sending: ContextVar[_Sending | None] = ContextVar("sending", default=None)
_LAST_CHOICE = "_serve_ext_last_choice"
_SPARE_TASK_S = 0.005


def obstacle(router: Any) -> str | None:
    if not router._use_replica_queue_len_cache:
        return "replicas report no load to it (Ray Client)"
    if defined_by(router, "_select_from_candidate_replicas") != "RequestRouter":
        return "its class replaces Ray's way of probing replicas"
    return None


def _reply(replica_id: Hashable, num_ongoing_requests: int) -> tuple[Hashable, int]:
    return replica_id, num_ongoing_requests


def _search() -> Search | None:
    current = _searching.get()
    return current.search if current and current.task is asyncio.current_task() else None


class RouterAdapter:
    """Wraps one of Ray's request routers so that our dispatcher does its waiting."""

    def __init__(
        self, router: Any, loop: asyncio.AbstractEventLoop, actor_id: str, metrics_manager: Any
    ) -> None:
        self._metrics_manager = metrics_manager
        self._router = router
        self._loop = loop
        self._name = uuid.uuid4().hex[:12]
        self._waits, self._placed_at = Recent(), self._loop.time()
        self._options = LastGood(
            DeadlineOptions(
                initial_s=router.queue_len_response_deadline_s,
                max_s=router.max_queue_len_response_deadline_s,
            )
        )
        report = RouterMetrics(router, actor_id, loop.time)
        self._pool = ReplicaPool(loop)
        self._prober = Prober(self._pool, report, self._options.value.deadline)
        self._dispatcher = Dispatcher(
            self._pool,
            self._prober,
            report,
            fallback_s=router._compute_backoff_s,
            waiting=lambda: router.num_pending_requests,
        )
        self._replicas_changed()

        wrappers: dict[str, Wrapper] = {
            "_backoff": self._backoff,
            "_choose_replica_for_request": self._place,
            "_probe_queue_lens": self._probe,
            "_select_from_candidate_replicas": self._select,
            "choose_replicas": self._next_round,
            "decrement_queue_len_cache": self._after(lambda _: self._pool.announce()),
            "on_new_queue_len_info": self._acknowledged,
            "on_replica_actor_died": self._after(self._died),
            "on_replica_actor_unavailable": self._after(self._unavailable),
            "on_request_completed": self._after(self._completed),
            "on_send_request": self._after(self._sent),
            "update_replicas": self._after(self._replicas_changed),
        }
        self._is_default = defined_by(router, "choose_replicas") == "PowerOfTwoChoicesRequestRouter"
        self._chooses_for_itself = (
            defined_by(router, "_choose_replica_for_request") != "RequestRouter"
        )
        if self._is_default:
            wrappers["apply_locality_routing"] = self._note_candidates
            wrappers["apply_multiplex_routing"] = self._note_candidates
        with ExitStack() as undo:
            for name, wrapper in wrappers.items():
                undo.callback(wrap(router, name, wrapper))
            for name, offered in (KEEP_HEADROOM, self._pool.keep_headroom), (ADMITS, self._admits):
                vars(router)[name] = offered
                undo.callback(vars(router).pop, name)
            self._undo: ExitStack | None = undo.pop_all()

    def configure(self, config: Any) -> None:
        name = self._router._deployment_id.name
        options = self._options.update(name, config)
        self._prober.options = options.deadline
        has_window = options.batching.adaptive and not marker.has_users_limit(config)
        self._pool.siblings.first_window = (
            marker.read_note(config).get("limit") if has_window else None
        )

    def detach(self) -> None:
        if undo := self._undo:
            self._undo = None
            undo.close()
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._drop_all)

    def snapshot(self) -> dict[str, Any]:
        deployment = self._router._deployment_id
        return {
            "application": deployment.app_name,
            "deployment": deployment.name,
            "attached": self._undo is not None,
            "deadline": vars(self._prober.options),
            "replicas": len(self._pool.replicas),
            "requests": self._waits.count,
            "wait_s": self._waits.mean,
            "age_s": self._loop.time() - self._placed_at,
            "queued": self._metrics_manager.num_queued_requests,
        }

    def _drop_all(self) -> None:
        for key in list(self._pool.replicas):
            self._pool.drop(key)

    def _fail(self, error: Exception) -> None:
        _log.fault("routing a request", error)
        self.detach()

    def _safely(self, action: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            action(*args, **kwargs)
        except Exception as error:
            self._fail(error)

    def _after(self, action: Callable[..., None]) -> Wrapper:
        def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            result = wrapped(*args, **kwargs)
            self._safely(action, *args, **kwargs)
            return result

        return wrapper

    # Placing a request.

    async def _place(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        request = args[0] if args else kwargs["pending_request"]
        start = self._loop.time()
        self._safely(self._prepare, request)
        chosen = await self._without_queueing(request) or await refusal.unless_refused(
            request, lambda: wrapped(*args, **kwargs)
        )
        if self._chooses_for_itself:
            await self._wait_for_room(request, chosen.replica_id)
        self._safely(self._assigned, request, chosen.replica_id)
        self._placed_at = self._loop.time()
        self._waits.add(self._placed_at - start)
        return chosen

    async def _wait_for_room(self, request: Any, key: Hashable) -> None:
        """Such a router goes by the limit in the config. Refused by a window, it would spin."""
        replica = self._pool.replicas.get(key)
        if replica and replica.limit < replica.ceiling:
            try:
                await self._dispatcher.wait_for(key)
            except asyncio.CancelledError:
                # The router holds something for this request, and Ray now tells it nothing.
                self._router.on_request_completed(key, request.metadata.internal_request_id)
                raise
            except Exception as error:
                self._fail(error)

    async def _without_queueing(self, request: Any) -> Any:
        """Ray's first offer, if nobody waits and it is free. That saves a task. Never suspends."""
        router = self._router
        try:
            if (
                not (self._is_default and self._pool.free)
                or router._pending_requests_to_fulfill
                or request.metadata.multiplexed_model_id
                or _LAST_CHOICE in vars(request)
            ):
                return None
            offers = await type(router).choose_replicas(router, router._replicas_list, request)
            key = self._dispatcher.take_at_once(each.replica_id for each in chain(*offers))
            if key is not None:
                router._record_queue_wait_time(request)
                return router.curr_replicas[key]
            # So that the search begins again with the nearest replicas.
            request.routing_context = type(request.routing_context)()
        except Exception as error:
            self._fail(error)
        return None

    def _prepare(self, request: Any) -> None:
        vars(request.metadata)[ROUTER_TAG] = self._name
        vars(request.metadata)[windows.READS_WINDOW] = True
        count_attempt(request)
        # Ray retries only when the replica refused the request or could not be reached.
        if _LAST_CHOICE in vars(request):
            if refuser := self._pool.replicas.get(vars(request)[_LAST_CHOICE]):
                refuser.refused(self._loop.time())
                self._pool.reindex(refuser)
            queue_bound.make_room(self._metrics_manager, self._router, request)

    def _assigned(self, request: Any, replica_id: Hashable) -> None:
        """Every way of sending passes here. Ray announces only some sends."""
        vars(request)[_LAST_CHOICE], metadata = replica_id, request.metadata
        if replica := self._pool.replicas.get(replica_id):
            stamp = replica.assigned(metadata.internal_request_id, self._loop.time())
            self._pool.reindex(replica)
            # A gRPC stream that is not read to its end never completes.
            is_grpc_stream = metadata.is_streaming and not metadata._by_reference
            _sending.set(_Sending(replica, stamp, will_report_its_end=not is_grpc_stream))

    async def _next_round(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        router, current = self._router, _searching.get()
        is_nested = current is not None and current.asking is router
        if is_nested or kwargs.get("candidate_replicas") is not router._replicas_list:
            # Not Ray's call but the user's own, with candidates of their choosing.
            return await wrapped(*args, **kwargs)
        try:
            current = await self._routing_of(kwargs["pending_request"])
            if self._is_default:
                await self._dispatcher.pause(current.search)
            elif still_offered := await self._dispatcher.pace(current.search):
                return [[router.curr_replicas[key]] for key in still_offered]
        except Exception as error:
            self._fail(error)
            return await wrapped(*args, **kwargs)
        if not router.curr_replicas:
            # They went during the pause, and Ray never shows a router an empty list.
            return []
        current.asking = router
        try:
            return await wrapped(*args, **{**kwargs, "candidate_replicas": router._replicas_list})
        finally:
            current.asking = None

    async def _routing_of(self, request: Any) -> _Routing:
        task, current = asyncio.current_task(), _searching.get()
        if current and current.task is task and current.request is request:
            if not current.search.found:
                return current
            if request is None:
                # Ray 2.58 keeps spare tasks finding replicas for no request, without a pause.
                await asyncio.sleep(_SPARE_TASK_S)
        age_s = max(0.0, time.time() - request.created_at) if request else 0.0
        now = self._loop.time()
        # Not by age, as admission may have chosen a newer request. A retry keeps its place.
        is_retry = request is not None and _LAST_CHOICE in vars(request)
        current = _Routing(task, request, Search(now - age_s, now - age_s if is_retry else now))
        _searching.set(current)
        return current

    def _note_candidates(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        candidates = wrapped(*args, **kwargs)
        if search := _search():
            search.candidates = candidates
        return candidates

    async def _select(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        try:
            offer = [replica.replica_id for replica in args[0]]
            search = _search() or Search(self._loop.time(), self._loop.time())
            return self._router.curr_replicas.get(await self._dispatcher.select(search, offer))
        except Exception as error:
            self._fail(error)
        return await wrapped(*args, **kwargs)

    async def _backoff(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        # A search waits in `_next_round`, which also covers routers that never ask to back off.
        if search := _search():
            search.backoff_s = self._router._compute_backoff_s(*args, **kwargs)
        else:
            await wrapped(*args, **kwargs)

    async def _probe(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        try:
            given = args[0] if args else kwargs["replicas"]
            pairs = [(running, self._pool.replicas.get(running.replica_id)) for running in given]
            for _, replica in pairs:
                if replica:
                    self._prober.probe(replica)
            if due := [replica.due for _, replica in pairs if replica and replica.due]:
                await asyncio.wait(due)
            now = self._loop.time()
            return [
                (running, replica.load if replica and replica.known(now) else None)
                for running, replica in pairs
            ]
        except Exception as error:
            self._fail(error)
        return await wrapped(*args, **kwargs)

    # Ray's news about replicas. The parameters bear Ray's names, as it may pass them by keyword.

    def _replicas_changed(self, replicas: Any = None) -> None:
        pool, current = self._pool, self._router.curr_replicas
        for key in pool.replicas.keys() - current.keys():
            pool.drop(key)
        for key, running in current.items():
            if replica := pool.replicas.get(key):
                if replica.ceiling != running.max_ongoing_requests:
                    replica.ceiling, replica.window = running.max_ongoing_requests, None
                pool.reindex(replica)
            else:
                link = ReplicaLink(running, self._name)
                pool.add(Replica(key, running.max_ongoing_requests, link, pool.siblings))
        # What a router offers can change too, as when a replica has loaded a model.
        pool.announce()
        self._tell_followers()

    def _tell_followers(self) -> None:
        deployment = self._router._deployment_id
        for follower in windows.followers[:]:
            is_growing = any(replica.is_growing for replica in self._pool.replicas.values())
            follower(deployment.app_name, deployment.name, self._admits(), is_growing)

    def _admits(self) -> int:
        # A copy, as `serve_ext.map` asks from another thread.
        return sum(replica.limit for replica in list(self._pool.replicas.values()))

    def _sent(self, replica_id: Hashable) -> None:
        sending = _sending.get()
        if sending and sending.replica.key == replica_id and sending.will_report_its_end:
            sending.replica.own.lease(sending.stamp.order, self._loop.time())
            self._pool.reindex(sending.replica)

    def _acknowledged(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        replica_id, count = _reply(*args, **kwargs)
        load, replica = windows.unpack(count), self._pool.replicas.get(replica_id)
        if load and replica:
            # Users' routers compare Ray's cache with the limit in the config.
            count = load.ongoing + replica.ceiling - load.window
        wrapped(replica_id, count)
        if replica:
            self._safely(self._take_reply, replica, load, count)

    def _take_reply(self, replica: Replica, load: windows.Load | None, count: int) -> None:
        sending, now, before = (
            _sending.get(),
            self._loop.time(),
            (replica.limit, replica.is_growing),
        )
        _sending.set(None)
        if sending and sending.replica is replica:
            ongoing, window, is_growing = load or (count, None, False)
            replica.acknowledged(sending.stamp, ongoing, window, is_growing, now)
        else:
            replica.reported(replica.stamp(), count, now)
        self._pool.reindex(replica)
        if (replica.limit, replica.is_growing) != before:
            self._tell_followers()

    def _completed(self, replica_id: Hashable, internal_request_id: str = "") -> None:
        if replica := self._pool.replicas.get(replica_id):
            replica.completed(internal_request_id, self._loop.time())
            self._pool.reindex(replica)

    def _unavailable(self, replica_id: Hashable) -> None:
        if replica := self._pool.replicas.get(replica_id):
            replica.unreachable(self._loop.time())
            self._pool.reindex(replica)

    def _died(self, replica_id: Hashable) -> None:
        self._pool.drop(replica_id)
