"""Gives one live `RequestRouter`, of whatever class, our queue. The class only names candidates.

Everything is wrapped on the instance: Ray pickles router classes by value, which sheds any patch
on the class. If our code fails, the wrappers come off and the router goes on as stock.
"""

import asyncio
import math
import uuid
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

from ray.exceptions import ActorDiedError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import BackPressureError

from serve_ext import _clock, _log
from serve_ext._core import protocol
from serve_ext._core.cost import CostModel
from serve_ext._core.protocol import LoadReport, WindowReport
from serve_ext._core.request import Request
from serve_ext._core.stats import STATS, Recent, admission_report
from serve_ext._hooks import Wrapper, argument, with_argument, wrap
from serve_ext._ray import outcomes
from serve_ext._ray.bundles.by_grpc import Prepared
from serve_ext._ray.bundles.sending import Again, Bundler
from serve_ext._ray.metadata import request_of
from serve_ext._ray.offers import Offers
from serve_ext._ray.profile import Profile
from serve_ext._ray.proxy import mark_session
from serve_ext._ray.retries import Retries
from serve_ext._ray.this_replica import here
from serve_ext._ray.timeouts import DISPLACED, SHED, backpressure
from serve_ext._routing.ejection import Ejector
from serve_ext._routing.pool import NoWaitlist, Replica, ReplicaPool
from serve_ext._routing.prober import Prober, RoutingReport
from serve_ext._routing.queue import ANY_REPLICA, OWN_REPLICA, RouterQueue
from serve_ext._routing.search import Searcher

# The extensions that need these wrappers.
FEATURES = frozenset(("router", "admission", "transport"))
# Our queue stands in for these methods, as Ray's own classes define them.
_REPLACED = {
    "_choose_replicas_with_backoff": ("RequestRouter",),
    "_fulfill_next_pending_request": ("RequestRouter", "FIFOMixin"),
    "_fulfill_pending_requests": ("RequestRouter", "ConsistentHashRouter"),
    "_get_next_pending_request_to_route": ("RequestRouter",),
    "_select_from_candidate_replicas": ("RequestRouter",),
}
_KINDS_OF_REQUEST = 64
_DEFAULT_CLASS = "PowerOfTwoChoicesRequestRouter"

# The request that this task has been given a replica for, and whether it will report its end.
_sending: ContextVar[tuple[Request, bool] | None] = ContextVar("sending", default=None)


class RequestRouterHooks:
    """The wrappers on one request router, and the `Finder` of its queue."""

    def __init__(self, owner: Any, router: Any, features: frozenset[str]) -> None:
        self.features, self.bundler = features, Bundler()
        self._router, self._manager, self._loop = router, owner._metrics_manager, owner._event_loop
        self._name, callee = uuid.uuid4().hex[:12], router._deployment_id
        tags = {"application": callee.app_name, "deployment": callee.name}
        report = admission_report(**tags, queue="router") if "admission" in features else None
        self.queue = RouterQueue(self._loop, self, report)
        # For each request that waits: Ray's record of it, and Ray's way to find its replica.
        self._pending: dict[Request, tuple[Any, Callable[[], Awaitable[Any]]]] = {}
        self._costs = lru_cache(_KINDS_OF_REQUEST)(lambda route, method: CostModel())
        self._waits, self._placed_at = Recent(), _clock.now()

        self._is_default = _defined_by(router, "choose_replicas") == _DEFAULT_CLASS
        # A subclass that chooses as the default class does may still listen to Ray's callbacks.
        is_rays = type(router).__name__ == _DEFAULT_CLASS and type(router).__module__.startswith(
            "ray."
        )
        self._other_class = None if is_rays else type(router).__name__
        self._is_fifo = _defined_by(router, "_fulfill_next_pending_request") == "FIFOMixin"
        self._has_own_queue = _defined_by(router, "_choose_replica_for_request") != "RequestRouter"
        self._is_ours = "router" in features and not self._say_why_not()
        self._may_skip_the_queue = False
        self._pool = ReplicaPool(self._loop)
        # Bound now, before we wrap it, so that our own news does not come back to us.
        self.counted = router.on_new_queue_len_info
        tally, own_tags = STATS.tallies[callee], {**tags, "actor_id": owner._self_actor_id or ""}
        log = RoutingReport(str(callee), self._loop.time, tally, **own_tags)
        self._ejector = Ejector(self._pool, str(callee), tally, **own_tags)
        self._offers = Offers(router, self._pool, self._ejector, self._is_default)
        self.retries = Retries(self._pool, self._ejector, **own_tags)
        self._prober = Prober(self._pool, self, log)
        self._searcher = Searcher(
            self._pool, self._prober, router._compute_backoff_s, lambda: self.queue.waiting.size
        )
        self._watch = STATS.watch("router", self._describe, **tags) if self._is_ours else None
        self._replicas_changed()
        self._undo: ExitStack | None = self._attach()

    def configure(self, profile: Profile) -> None:
        router, settings = self._router, profile.settings
        self._prober.options = settings.deadline.over(
            router.queue_len_response_deadline_s, router.max_queue_len_response_deadline_s
        )
        has_window = settings.batching.adaptive and not profile.has_users_limit
        self._pool.siblings.first_window = profile.note.get("limit") if has_window else None
        self.bundler.configure(profile)
        self._ejector.configure(settings.routing.eject, self._other_class)
        self.retries.attempts = settings.retry.attempts if self._is_ours else 1
        needs_a_task = settings.admission.timeout_s or self.retries.attempts > 1
        is_plain = self._is_ours and not (self._other_class or needs_a_task)
        self._may_skip_the_queue = is_plain and self.bundler.is_wanted

    def detach(self) -> None:
        """Any thread may call this. The requests that wait go on to Ray's own queue."""

        def hand_back() -> None:
            self.queue.close()
            self._drop(list(self._pool.replicas))

        if undo := self._undo:
            self._undo = self._watch = None
            self._may_skip_the_queue = False
            undo.close()
            self.bundler.close(list(self._router.curr_replicas.values()))
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(hand_back)

    def fail(self, error: Exception) -> None:
        _log.fault("routing a request", error)
        self.detach()

    def admits(self) -> int | None:
        """How many requests the replicas admit in all, if we know. Any thread may ask."""
        replicas = list(self._pool.replicas.values())
        return sum(replica.limit for replica in replicas) if self._is_ours and self._undo else None

    # One attempt at a request.

    async def place(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Wraps `_choose_replica_for_request`."""
        pending, start = argument(args, kwargs, 0, "pending_request"), _clock.now()
        request, rays_way = request_of(pending.metadata), partial(wrapped, *args, **kwargs)
        # An argument that we do not know may mean something to Ray's own queue.
        is_understood = len(args) + len(kwargs.keys() - {"is_retry"}) == 1
        chosen, lost = None, None if request.is_acknowledged else request.replica
        if lost and self.retries.apply_to(request):
            self.retries.was_not_acknowledged(request, lost)
        self._safely(self._begin_attempt, request, pending)
        if self._undo:
            if self._has_own_queue or not is_understood:
                chosen = await self._offers.from_its_own_queue(pending, rays_way)
                chosen = await self._wait_for_room(request, pending, chosen)
            elif self._is_ours or "admission" in self.features:
                chosen = await self._wait(request, pending, rays_way)
        if chosen is None:
            pending.reset_future()
            chosen = await rays_way()
        self._safely(self._placed, request, pending.metadata, chosen, start)
        return chosen

    def _begin_attempt(self, request: Request, pending: Any) -> None:
        meta = pending.metadata
        if not request.since:
            request.since, request.cost = _clock.now(), self._costs(meta.route, meta.call_method)
        if meta.session_id:
            self._ejector.meet_a_session()
        is_choosy = meta.multiplexed_model_id or request.avoids
        takes_any = self._is_ours and self._is_fifo and not is_choosy
        request.group = ANY_REPLICA if takes_any else OWN_REPLICA
        self.queue.note(request)
        if self._is_ours:
            request.router, request.attempt = self._name, request.attempt + 1
            mark_session(pending, request.attempt)
            # Ray retries only when the replica refused the request or could not be reached.
            if refuser := request.replica:
                refuser.refused(self._loop.time())
                self._pool.reindex(refuser)

    async def _wait(self, request: Request, pending: Any, rays_way: Any) -> Any:
        is_retry, chosen = request.started_at < math.inf, None
        self._pending[request] = pending, rays_way
        try:
            if is_retry and self._is_ours:
                self._make_room(request)
            elif self._is_ours and self._is_default and not self.queue.waiting.size:
                chosen = self._safely(self._without_waiting, request, pending)
            return chosen or (await self.queue.wait(request, is_retry) if self._undo else None)
        finally:
            del self._pending[request]

    def _without_waiting(self, request: Request, pending: Any) -> Any:
        """The first offer, if it is free. That saves a task."""
        if request.group == ANY_REPLICA and self._pool.free:
            if replica := self._searcher.take_at_once(*self._offers.by_default(pending).ranks):
                self.assign(request, chosen := self._router.curr_replicas[replica.key])
                request.started_at = request.since
                return chosen
            # So that the search begins again with the nearest replicas.
            pending.routing_context = type(pending.routing_context)()
        return None

    def _make_room(self, retried: Request) -> None:
        """Displace the newest request, which Ray would have refused had this one never left.

        Ray checks `max_queued_requests` on arrival only, and does not count a request that is on
        its way to a replica. Others take its place meanwhile.
        """
        most = getattr(self._manager._deployment_config, "max_queued_requests", -1)
        if not 0 <= most <= self.queue.waiting.size:
            return
        last = self.queue.waiting.least_urgent() or retried
        newest = max(retried, last, key=lambda each: (each.terms.priority, each.since))
        try:
            # Ray's own check, for its error, status and log line.
            with self._manager.wrap_request_assignment(self._pending[newest][0].metadata):
                pass
        except BackPressureError as error:
            if newest is retried:
                raise
            self.queue.evict(newest, error)

    async def _wait_for_room(self, request: Request, pending: Any, chosen: Any) -> Any:
        """Such a class goes by the limit in the config. Refused by a window, it would spin."""
        key = chosen.replica_id
        if (replica := self._pool.replicas.get(key)) and replica.limit < replica.ceiling:
            try:
                await self._searcher.wait_for(key)
            except asyncio.CancelledError:
                # The class holds something for this request, and Ray now tells it nothing.
                self._router.on_request_completed(key, pending.metadata.internal_request_id)
                raise
            except Exception as error:
                self.fail(error)
        self._safely(self._count_in, request, key, pending.metadata)
        return chosen

    def _placed(self, request: Request, meta: Any, chosen: Any, start: float) -> None:
        self._placed_at = _clock.now()
        self._waits.add(self._placed_at - start)
        if request.replica and request.stamp:
            # From here on it keeps a lease only if Ray announces that it has been sent.
            request.replica.own.unlease(request.stamp.order)
            self._pool.reindex(request.replica)
        # A gRPC stream that is not read to its end never completes.
        _sending.set((request, meta._by_reference or not meta.is_streaming))
        if self._undo:
            self.bundler.adopt(chosen)

    def follow(self, meta: Any, result: Any) -> None:
        """Learn from the end of a request that a replica has accepted."""
        request = request_of(meta)
        request.runs += 1
        if (watched := request.watched) and request.replica:
            tell = partial(self._ejector.hear, watched)
            outcomes.observe(result, meta, request.replica.link.actor_id, tell)

        def ended(outcome: Any) -> None:
            learn = partial(
                self._safely, self.queue.ended, request, _clock.now(), *how_it_ended(outcome)
            )
            if asyncio._get_running_loop() is self._loop:
                learn()
            else:
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(learn)

        has_waited_here = "admission" in self.features and request.started_at < math.inf
        if has_waited_here and self.queue.starts_timing(request):
            result.add_done_callback(ended)

    # An attempt that Ray does not see, unless it succeeds (`stand_ins/assignment.py`).

    def may_send_at_once(self) -> bool:
        """Any thread may ask."""
        return self._may_skip_the_queue and not self._manager.num_queued_requests

    def place_at_once(
        self, request: Request, pending: Any, again: Again, company: int
    ) -> tuple[Any, Prepared] | None:
        """Ray's record of the replica, and the request as it is ready to go there."""
        meta = pending.metadata
        if meta.multiplexed_model_id or not self._pool.free:
            return None
        if not (replica := self._searcher.take_at_once(*self._offers.by_default(pending).ranks)):
            return None
        chosen = self._router.curr_replicas[replica.key]
        if not self.bundler.would_carry(chosen, pending, None, company, replica.load):
            return None
        self._begin_attempt(request, pending)
        if not (prepared := self.bundler.prepare(chosen, pending, None, again)):
            return None
        self.assign(request, chosen, pending)
        request.started_at = self._placed_at = request.since
        self._waits.add(0.0)
        return chosen, prepared

    def accepted(self, meta: Any, key: Hashable, load: int, result: Any) -> None:
        self._hear_of_load(request_of(meta), key, load, self.counted)
        self.follow(meta, result)

    def not_accepted(self, meta: Any, key: Hashable, answer: tuple[bool, int] | None) -> None:
        if answer:
            self._hear_of_load(request_of(meta), key, answer[1], self.counted)
        self._router.on_request_completed(key, meta.internal_request_id)

    # What the queue and the prober ask for.

    async def find(self, request: Request) -> Any:
        pending, rays_way = self._pending[request]
        if not self._is_ours:
            return await rays_way()
        waited_s, is_retry = _clock.now() - request.since, request.attempt > 1
        ask = partial(self._offers.next, pending)
        replica = await self._searcher.find(ask, self._is_default, waited_s, is_retry)
        return self._router.curr_replicas[replica.key]

    def most_searches(self, group: Hashable) -> int:
        """Offers that cost nothing need no more than one search to share them."""
        is_shared = self._is_default and group == ANY_REPLICA
        return 1 if is_shared else max(1, int(self._router.max_num_routing_tasks))

    def assign(self, request: Request, chosen: Any, pending: Any = None) -> None:
        if self._is_ours:
            pending = pending or self._pending[request][0]
            self._router._record_queue_wait_time(pending)
            self._count_in(request, chosen.replica_id, pending.metadata)

    def unassign(self, request: Request) -> None:
        if request.replica and request.stamp:
            request.replica.unassigned(request.stamp)
            self._pool.reindex(request.replica)

    def keep_headroom(self, is_needed: bool) -> None:
        self._pool.keep_headroom(is_needed)

    def refusal(self, is_displaced: bool) -> Exception:
        config, waiting = self._manager._deployment_config, self._manager.num_queued_requests
        return backpressure(config, waiting, DISPLACED if is_displaced else SHED)

    def searches_changed(self, count: int) -> None:
        if self._is_ours:
            # A search goes on only while it finds no replica, which is what Ray calls backoff.
            self._router.num_routing_tasks_gauge.set(count)
            self._router.num_routing_tasks_in_backoff_gauge.set(count)

    def lost(self, key: Hashable, error: BaseException) -> bool:
        router, has_died = self._router, isinstance(error, ActorDiedError)
        (router.on_replica_actor_died if has_died else router.on_replica_actor_unavailable)(key)
        return has_died

    # Ray's news about replicas.

    def _count_in(self, request: Request, key: Hashable, meta: Any) -> None:
        """Every way of sending passes here. Ray announces only some sends."""
        if replica := self._pool.replicas.get(key):
            request_id, now = meta.internal_request_id, self._loop.time()
            request.stamp, request.runs = replica.assigned(request_id, now), request.runs + 1
            tie = meta.multiplexed_model_id or meta.session_id
            request.watched = self._ejector.watch(replica, request_id, request.cost, tie, now)
            self._pool.reindex(replica)
        request.replica, request.is_acknowledged = replica, False

    def _sent(self, args: Any, kwargs: Any) -> None:
        request, reports_its_end = _sending.get() or (None, False)
        replica = self._pool.replicas.get(argument(args, kwargs, 0, "replica_id"))
        if request and request.stamp and replica and request.replica is replica and reports_its_end:
            replica.own.lease(request.stamp.order, self._loop.time())
            self._pool.reindex(replica)

    def _acknowledged(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        def tell_ray(_: Hashable, count: int) -> None:
            nonlocal args, kwargs
            args, kwargs = with_argument(args, kwargs, 1, "num_ongoing_requests", count)
            wrapped(*args, **kwargs)

        request, _ = _sending.get() or (None, False)
        _sending.set(None)
        key = argument(args, kwargs, 0, "replica_id")
        self._hear_of_load(
            request, key, argument(args, kwargs, 1, "num_ongoing_requests"), tell_ray
        )

    def _hear_of_load(
        self, request: Request | None, key: Hashable, count: int, tell_ray: Callable[..., None]
    ) -> None:
        replica = self._pool.replicas.get(key)
        if request:
            # It counts again in `follow`, if the answer was yes.
            request.is_acknowledged, request.runs = True, request.runs - 1
        if report := WindowReport.unpack(count):
            # Users' routers compare Ray's cache with the limit in the config.
            count = report.ongoing + (replica.ceiling - report.window if replica else 0)
        tell_ray(key, count)
        if replica:
            self._safely(self._take_reply, request, replica, report, count)

    def _take_reply(
        self, request: Request | None, replica: Replica, report: WindowReport | None, count: int
    ) -> None:
        now, before = self._loop.time(), (replica.limit, replica.is_growing)
        if request and request.stamp and request.replica is replica:
            ongoing, window, is_growing = report or (count, None, False)
            replica.acknowledged(request.stamp, ongoing, window, is_growing, now)
        else:
            replica.reported(replica.stamp(), count, now)
        self._pool.reindex(replica)
        if (replica.limit, replica.is_growing) != before:
            self._tell_our_window()

    def _completed(self, args: Any, kwargs: Any) -> None:
        if replica := self._pool.replicas.get(argument(args, kwargs, 0, "replica_id")):
            request_id, now = argument(args, kwargs, 1, "internal_request_id"), self._loop.time()
            replica.completed(request_id, now)
            self._ejector.detector.ended(replica.health, request_id, now)
            self._pool.reindex(replica)

    def _unavailable(self, args: Any, kwargs: Any) -> None:
        if replica := self._pool.replicas.get(argument(args, kwargs, 0, "replica_id")):
            replica.unreachable(self._loop.time())
            self._pool.reindex(replica)

    def _replicas_changed(self, *_: Any) -> None:
        pool, current = self._pool, self._router.curr_replicas if self._is_ours else {}
        self._drop(pool.replicas.keys() - current.keys())
        for key, running in current.items():
            if replica := pool.replicas.get(key):
                if replica.ceiling != running.max_ongoing_requests:
                    replica.ceiling, replica.window = running.max_ongoing_requests, None
                pool.reindex(replica)
            else:
                link = ReplicaLink(running, self._name)
                pool.add(Replica(key, running.max_ongoing_requests, link, pool.siblings))
        self._ejector.resize()
        # What a router offers can change too, as when a replica has loaded a model.
        pool.announce()
        self.queue.replicas_changed()
        self._tell_our_window()

    def _drop(self, keys: Iterable[Hashable]) -> None:
        for replica in self._pool.look_up(keys):
            self._pool.drop(replica.key)
            self._ejector.forget(replica)

    def _tell_our_window(self) -> None:
        """If this process is a replica that was sized for the callee, its window follows."""
        if self._is_ours and (gate := here.gate_for(callee := self._router._deployment_id)):
            replicas = self._pool.replicas.values()
            admits = sum(replica.limit for replica in replicas)
            gate.callee_changed(callee.name, admits, any(each.is_growing for each in replicas))

    async def _probe(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        """Ray probes each new replica, and a user's class may probe too."""
        try:
            given = argument(args, kwargs, 0, "replicas")
            pairs = [(running, self._pool.replicas.get(running.replica_id)) for running in given]
            for _, replica in pairs:
                if replica:
                    self._prober.probe(replica)
            if due := [replica.due for _, replica in pairs if replica and replica.due]:
                await asyncio.wait(due)
            now = self._loop.time()
            return [(one, each.load if each and each.known(now) else None) for one, each in pairs]
        except Exception as error:
            self.fail(error)
        return await wrapped(*args, **kwargs)

    # Attaching.

    def _say_why_not(self) -> bool:
        router, why = self._router, None
        if not router._use_replica_queue_len_cache:
            why = "replicas report no load to it (Ray Client)"
        for method, owners in _REPLACED.items():
            if _defined_by(router, method) not in owners:
                why = f"its class replaces Ray's {method}"
        if why:
            _log.info(f"{router._deployment_id} keeps Ray's routing here, because {why}.")
        return bool(why)

    def _attach(self) -> ExitStack:
        wrappers: dict[str, Wrapper] = {
            "_choose_replica_for_request": self.place,
            "update_replicas": self._after(self._replicas_changed),
        }
        if self._is_ours:
            wrappers |= {
                "_probe_queue_lens": self._probe,
                "decrement_queue_len_cache": self._after(lambda *_: self._pool.announce()),
                "on_new_queue_len_info": self._acknowledged,
                "on_replica_actor_died": self._after(self._replicas_changed),
                "on_replica_actor_unavailable": self._after(self._unavailable),
                "on_request_completed": self._after(self._completed),
                "on_send_request": self._after(self._sent),
            }
        with ExitStack() as undo:
            for name, wrapper in wrappers.items():
                undo.callback(wrap(self._router, name, wrapper))
            if self._is_ours and not self._is_default:
                undo.callback(setattr, self._router, "__class__", kind := type(self._router))
                self._router.__class__ = _counting(kind, lambda: self.queue.waiting.size)
            return undo.pop_all()

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except Exception as error:
            self.fail(error)
            return None

    def _after(self, action: Callable[[Any, Any], None]) -> Wrapper:
        def wrapper(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
            result = wrapped(*args, **kwargs)
            self._safely(action, args, kwargs)
            return result

        return wrapper

    def _describe(self) -> dict[str, Any] | None:
        figures = {
            "deadline": self._prober.options.model_dump(),
            "replicas": len(self._pool.replicas),
            "requests": self._waits.count,
            "wait_s": self._waits.mean,
            "age_s": _clock.now() - self._placed_at,
            "queued": self._manager.num_queued_requests,
            "ejects": self._ejector.is_on,
            "ejected": self._ejector.describe(),
        }
        return figures if self._undo else None


class ReplicaLink:
    """Sends a router's questions to one replica's actor."""

    def __init__(self, running_replica: Any, router: str) -> None:
        self._replica, self._router = running_replica, router
        self.actor_id: object = running_replica.actor_id
        self.has_waitlist: bool = not running_replica.is_cross_language

    async def probe(self, deadline_s: float) -> int:
        return int(await self._replica.get_queue_len(deadline_s=deadline_s))

    async def ask(self, wants: int, unused: int) -> LoadReport:
        question, actor = (protocol.ASK, self._router, wants, unused), self._replica._actor_handle
        try:
            return LoadReport(*await actor.reserve_slot.remote(question, protocol.TOKEN))
        except RayTaskError as error:
            raise NoWaitlist from error


def how_it_ended(outcome: Any) -> tuple[bool, bool]:
    """Whether it completed, and whether it was cancelled. Over gRPC, `outcome` is the call."""
    if hasattr(outcome, "initial_metadata") and not isinstance(outcome, BaseException):
        return not outcome.cancelled(), outcome.cancelled()
    cause = outcome.cause if isinstance(outcome, RayTaskError) else outcome
    return not isinstance(outcome, BaseException), isinstance(cause, TaskCancelledError)


def _defined_by(router: Any, method: str) -> str:
    # By name: a class that was pickled by value fails `isinstance`.
    return next(cls.__name__ for cls in type(router).__mro__ if method in vars(cls))


def _counting(kind: Any, waiting: Callable[[], int]) -> Any:
    """The user's class, whose `num_pending_requests` includes those in our queue."""

    def in_rays_queue(router: Any) -> int:
        return len(router._pending_requests_to_fulfill)

    members = {
        "__module__": kind.__module__,
        "num_pending_requests": property(lambda router: in_rays_queue(router) + waiting()),
        "target_num_routing_tasks": property(
            lambda router: min(in_rays_queue(router), router.max_num_routing_tasks)
        ),
    }
    return type(kind)(kind.__name__, (kind,), members)
