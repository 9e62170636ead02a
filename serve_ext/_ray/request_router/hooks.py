"""Attaches to one request router, and takes the wrappers off again.

Everything is wrapped on the instance: Ray pickles router classes by value, which sheds any patch
on the class.
"""

import asyncio
import math
from collections.abc import Awaitable, Hashable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from serve_ext import _clock, _log
from serve_ext._core.settings import DEFAULTS
from serve_ext._core.stats import STATS
from serve_ext._hooks import Wrapper, argument, wrap
from serve_ext._ray import features
from serve_ext._ray.bundles.by_grpc import Prepared
from serve_ext._ray.bundles.sending import Again, Bundler
from serve_ext._ray.metadata import has_passed, has_request, routed
from serve_ext._ray.outcomes import kinds, observing
from serve_ext._ray.profile import Profile
from serve_ext._ray.request_router.guard import Guard
from serve_ext._ray.request_router.list_sender import ListSender
from serve_ext._ray.request_router.news import ReplicaNews
from serve_ext._ray.request_router.placement import Placement
from serve_ext._ray.request_router.resting import Rest
from serve_ext._ray.request_router.retries import Retries
from serve_ext._ray.request_router.router_class import RouterClass
from serve_ext._routing.routed import Routed

# Any one of these needs the wrappers.
NEED_HOOKS = frozenset((features.ROUTER_QUEUE, features.BUNDLES, "admission"))
_WITH_OUR_QUEUE = frozenset(
    (features.ROUTER_QUEUE, features.EJECTION, features.REPLAY, features.LISTS)
)
# The wrappers are made anew if one of these goes on or off.
FEATURES = NEED_HOOKS | _WITH_OUR_QUEUE | {features.ASSIGNMENT}


class RequestRouterHooks:
    """The wrappers on one request router, and the parts that serve them."""

    def __init__(self, owner: Any, router: Any, asked: frozenset[str]) -> None:
        """`owner` is Ray's `AsyncioRouter`, and `asked` are the deployment's `FEATURES`."""
        self.features, self.bundler = asked, Bundler()
        self._router, self._manager, self._loop = router, owner._metrics_manager, owner._event_loop
        self._kind, self._guard = RouterClass(router), Guard(self.detach)
        self.has_our_queue = features.ROUTER_QUEUE in asked and self._can_have_our_queue()
        self._on = asked if self.has_our_queue else asked - _WITH_OUR_QUEUE
        self._may_skip_the_queue = False
        callee = router._deployment_id
        tags = {"application": callee.app_name, "deployment": callee.name}
        own_tags = {**tags, "actor_id": owner._self_actor_id or ""}
        self.news = news = ReplicaNews(router, self._loop, self._guard, own_tags)
        self.placement = Placement(router, self._kind, self._manager, news, self._guard, self._on)
        self.queue = self.placement.queue
        self.retries = Retries(news.pool, news.ejector, **own_tags)
        self.why_no_lists = self._why_no_lists()
        self.lists = (
            None if self.why_no_lists else ListSender(owner, news, self.placement, self.retries)
        )
        self._watch = STATS.watch("router", self._describe, **tags) if self.has_our_queue else None
        self.rest = Rest(router, news, self._is_busy)
        self._replicas_changed()
        self._undo = self._attach()

    def configure(self, profile: Profile) -> None:
        router, settings, news = self._router, profile.settings, self.news
        self.bundler.configure(profile)
        if not self.has_our_queue:
            return
        has_cache = "models" in profile.features and settings.models.place
        self.placement.replicas_keep_a_slot = has_cache
        self.placement.places_models = has_cache and self._kind.chooses_as_default
        if self.lists:
            admission = settings.admission
            has_terms = "admission" in self.features and admission.changes_terms
            self.lists.admission = admission if has_terms else None
        news.prober.options = settings.deadline.over(
            router.queue_len_response_deadline_s, router.max_queue_len_response_deadline_s
        )
        has_window = settings.batching.adaptive and not profile.has_users_limit
        news.pool.siblings.first_window = profile.note.get("limit") if has_window else None
        may_eject = features.EJECTION in self._on
        news.ejector.configure(may_eject and settings.routing.eject, self._kind.custom_name)
        self.retries.attempts = settings.retry.attempts if may_eject else 1
        needs_a_task = settings.admission.timeout_s or self.retries.attempts > 1
        is_plain = not (self._kind.custom_name or needs_a_task)
        # A replica with a window tells of it in a form that only we can read.
        is_sized = profile.config and profile.config.max_ongoing_requests > profile.note.get(
            "limit", 0
        )
        has_options = settings.admission != DEFAULTS.admission or self.retries.attempts > 1
        has_options |= settings.autoscaling != DEFAULTS.autoscaling
        self.rest.is_allowed = bool(
            profile.config
            and is_plain
            and not (has_options or (is_sized and not profile.has_users_limit))
            and profile.config.max_queued_requests == -1
        )
        self.rest.crowd = self.bundler.crowd
        has_stand_in = features.ASSIGNMENT in self._on
        self._may_skip_the_queue = has_stand_in and is_plain and self.bundler.is_wanted

    def detach(self) -> None:
        """Take the wrappers off, and leave waiting requests to Ray. Any thread may call this."""

        def hand_back() -> None:
            if self.lists:
                self.lists.close()
            self.queue.close()
            self.placement.dispatcher.watcher.close()
            self.news.drop(list(self.news.pool.replicas))

        if self._guard.is_attached:
            self._guard.is_attached = self._may_skip_the_queue = False
            self._watch = None
            self._undo.close()
            self.rest.detach()
            self.bundler.close(list(self._router.curr_replicas.values()))
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(hand_back)

    def admits(self) -> int | None:
        """How many requests the replicas admit in all, if we know. Any thread may ask."""
        if not (self.has_our_queue and self._guard.is_attached):
            return None
        return sum(replica.admits for replica in list(self.news.pool.replicas.values()))

    # An attempt that Ray makes.

    def _choose_replica(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        pending = argument(args, kwargs, 0, "pending_request")
        if has_passed(pending.metadata) and not kwargs.get("is_retry"):
            return wrapped(*args, **kwargs)
        if self.rest.is_on:
            self._guard.run(self.rest.wake)
        return self._choose(pending, wrapped, args, kwargs)

    async def watch_in_passing(self, pending: Any, until_accepted: Awaitable[Any]) -> Any:
        """For a sample of the requests that take Ray's path: tell ejection how they end."""
        result, meta, ejector = await until_accepted, pending.metadata, self.news.ejector
        with _log.contained("watching a request"):
            # One that was refused and sent again has been counted as any other.
            chosen = None if has_request(meta) else pending.future.result()
            if replica := chosen and self.news.pool.replicas.get(chosen.replica_id):
                request_id, now = meta.internal_request_id, self._loop.time
                kind = self.placement.costs(meta.route, meta.call_method)
                if watched := ejector.watch(replica, request_id, kind, None, now()):
                    result.add_done_callback(lambda _: setattr(watched, "ended_at", now()))
                    routed(meta).watched = watched
                    tell = partial(ejector.hear, watched)
                    observing.observe(result, meta, replica.link.actor_id, tell)
        return result

    async def _choose(self, pending: Any, wrapped: Any, args: Any, kwargs: Any) -> Any:
        request, rays_way = routed(pending.metadata), partial(wrapped, *args, **kwargs)
        if request.replica and not request.is_acknowledged and self.retries.apply_to(request):
            self.retries.was_not_acknowledged(request, request.replica)
        if self.lists and request.item_list:
            self.lists.before_choosing(request)
        # An argument that we do not know may mean something to Ray's own queue.
        is_understood = len(args) + len(kwargs.keys() - {"is_retry"}) == 1
        chosen = await self.placement.choose(request, pending, rays_way, is_understood)
        if self.lists and request.item_list:
            await self.lists.fill(request, pending)
        elif self._guard.is_attached:
            self._guard.run(self.bundler.adopt, chosen)
        return chosen

    def follow(self, meta: Any, result: Any) -> None:
        """Learn from the end of a request that a replica has accepted."""
        request = routed(meta)
        request.runs += 1
        if (watched := request.watched) and request.replica and not request.item_list:
            tell = partial(self.news.ejector.hear, watched)
            observing.observe(result, meta, request.replica.link.actor_id, tell)

        def ended(end: Any) -> None:
            has_given_up = kinds.is_cancellation(end)
            has_completed = not (has_given_up or isinstance(end, BaseException))
            how = request, _clock.now(), has_completed, has_given_up
            learn = partial(self._guard.run, self.queue.ended, *how)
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
        """Whether a request may skip the queue now. Any thread may ask."""
        is_awake = self._may_skip_the_queue and not self.rest.is_on
        return is_awake and not self._manager.num_queued_requests

    def prepare_at_once(
        self, request: Routed, pending: Any, again: Again, company: int
    ) -> tuple[Any, Prepared] | None:
        """Returns Ray's record of a free replica, and the request as it is ready to go there."""
        placement = self.placement
        if pending.metadata.multiplexed_model_id or not (free := placement.free_replica(pending)):
            return None
        chosen = self._router.curr_replicas[free.key]
        if not self.bundler.would_carry(chosen, pending, None, company, free.load):
            return None
        placement.begin_attempt(request, pending)
        if not (prepared := self.bundler.prepare(chosen, pending, None, again)):
            return None
        placement.assign_at_once(request, chosen, pending)
        return chosen, prepared

    def accepted(self, meta: Any, key: Hashable, load: int, result: Any) -> None:
        self.news.hear_of_load(routed(meta), key, load, self.news.counted)
        self.follow(meta, result)

    def not_accepted(self, meta: Any, key: Hashable, answer: tuple[bool, int] | None) -> None:
        if answer:
            self.news.hear_of_load(routed(meta), key, answer[1], self.news.counted)
        self._router.on_request_completed(key, meta.internal_request_id)

    # Attaching.

    def _can_have_our_queue(self) -> bool:
        """Whether our queue can serve this router. If it cannot, the log says why."""
        if method := self._kind.replaced_method():
            why = f"its class replaces Ray's {method}"
        elif not self._router._use_replica_queue_len_cache:
            why = "replicas report no load to it (Ray Client)"
        else:
            return True
        _log.info(f"{self._router._deployment_id} keeps Ray's routing here, because {why}.")
        return False

    def _why_no_lists(self) -> str:
        """The end of a sentence, or nothing if lists can be sent."""
        if features.LISTS not in self._on:
            return "the router's queue or the lists of serve_ext are off for it"
        if self._kind.has_own_queue or not self._kind.ignores_arguments:
            return f"{self._kind.custom_name} may need to see each request"
        return ""

    def _attach(self) -> ExitStack:
        router, replicas_changed = self._router, self._guard.after(self._replicas_changed)
        wrappers: dict[str, Wrapper] = {
            "_choose_replica_for_request": self._choose_replica,
            "update_replicas": replicas_changed,
            **(self.news.wrappers(replicas_changed) if self.has_our_queue else {}),
        }
        with ExitStack() as undo:
            for name, wrapper in wrappers.items():
                undo.callback(wrap(router, name, wrapper))
            if self.has_our_queue:
                self.rest.attach(self.news.request_wrappers())
            if self.has_our_queue and not self._kind.chooses_as_default:
                undo.callback(setattr, router, "__class__", type(router))
                router.__class__ = self._kind.counting(lambda: self.queue.waiting.size)
            return undo.pop_all()

    def _is_busy(self) -> bool:
        return bool(self.queue.waiting.size or (self.lists and self.lists.is_busy()))

    def _replicas_changed(self, *_: Any) -> None:
        if self.has_our_queue:
            self.news.follow_replicas()
            self.placement.dispatcher.watcher.follow_replicas()
        self.queue.replicas_changed()

    def _describe(self) -> dict[str, Any] | None:
        news, placement = self.news, self.placement
        figures = {
            "deadline": news.prober.options.model_dump(),
            "replicas": len(news.pool.replicas),
            "requests": placement.waits.count,
            "wait_s": placement.waits.mean,
            "age_s": _clock.now() - placement.placed_at,
            "queued": self._manager.num_queued_requests,
            "ejects": news.ejector.is_on,
            "ejected": news.ejector.describe(),
        }
        return figures if self._guard.is_attached else None
