"""Finds the replica for one attempt at a request. The request waits in our queue if it must."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable
from functools import lru_cache, partial
from typing import Any

from ray.serve.exceptions import BackPressureError

from serve_ext import _clock
from serve_ext._core.averages import Recent
from serve_ext._core.cost import CostModel
from serve_ext._core.stats import AdmissionReport
from serve_ext._models import dispatcher
from serve_ext._models.dispatcher import Dispatcher, ModelGroup
from serve_ext._ray import features
from serve_ext._ray.proxy import mark_session
from serve_ext._ray.request_router.guard import Guard
from serve_ext._ray.request_router.news import ReplicaNews, sending
from serve_ext._ray.request_router.offers import Offers
from serve_ext._ray.request_router.router_class import RouterClass
from serve_ext._ray.timeouts import DISPLACED, SHED, backpressure
from serve_ext._replica.served import Served, being_served
from serve_ext._routing.pool import Replica
from serve_ext._routing.prices import RouterPrices
from serve_ext._routing.queue import ANY_REPLICA, OWN_REPLICA, RouterQueue
from serve_ext._routing.routed import Routed
from serve_ext._routing.search import Searcher

# A router keeps a cost model for this many pairs of a route and a method.
_KINDS_OF_REQUEST = 64
# Asks Ray's own queue for a request's replica.
RaysWay = Callable[[], Awaitable[Any]]


class Placement:
    """Chooses replicas in one router, and is the `Finder` of that router's queue.

    Where `features.ROUTER_QUEUE` is not on, requests only wait here in order of priority, and Ray's
    own code finds their replicas.
    """

    def __init__(
        self,
        router: Any,
        kind: RouterClass,
        manager: Any,
        news: ReplicaNews,
        guard: Guard,
        on: frozenset[str],
    ) -> None:
        self._router, self._kind, self._manager = router, kind, manager
        self._news, self._pool, self._guard = news, news.pool, guard
        self._is_ours, self._orders = features.ROUTER_QUEUE in on, "admission" in on
        self._replays = features.REPLAY in on
        callee = router._deployment_id
        self.report = (
            AdmissionReport(callee.app_name, callee.name, "router", _clock.now)
            if self._orders
            else None
        )
        self.queue = RouterQueue(news.pool.loop, self, self.report)
        self.queue.waiting.price = self.prices = RouterPrices(news.pool)
        # The items that wait to be taken along by the lists in that queue.
        self.waiting_items = 0
        # How long requests have waited for a replica, and when the latest one got it.
        self.waits, self.placed_at = Recent(), _clock.now()
        # For each request that waits: Ray's record of it, and Ray's way to find its replica.
        self._pending: dict[Routed, tuple[Any, RaysWay]] = {}
        self.costs = lru_cache(_KINDS_OF_REQUEST)(lambda route, method: CostModel())
        self._offers = Offers(router, news.pool, news.ejector, kind.chooses_as_default)
        self._searcher = Searcher(
            news.pool,
            news.prober,
            router._compute_backoff_s,
            lambda: self.queue.waiting.size + self.waiting_items,
        )
        # Whether model ids decide where requests go, and whether replicas have our cache of models.
        self.places_models = self.replicas_keep_a_slot = False
        self.dispatcher = Dispatcher(
            news.pool,
            dispatcher.Router(
                self.queue.waiting,
                lambda request: self._offers.avoided(self._pending[request][0].metadata),
                lambda request, each: self.queue.give(request, router.curr_replicas[each.key]),
                self._searcher.ask_after,
                guard.run,
            ),
        )
        news.pool.listener = self.dispatcher.changed

    async def choose(
        self, request: Routed, pending: Any, rays_way: "partial[Any]", is_understood: bool
    ) -> Any:
        """Returns Ray's record of the replica. Ray's queue gets a call that is not understood."""
        chosen, start, guard = None, _clock.now(), self._guard
        guard.run(self.begin_attempt, request, pending)
        if (model := pending.metadata.multiplexed_model_id) and self._is_ours:
            await self._group_by_model(request, model)
        if guard.is_attached:
            if self._kind.has_own_queue or not is_understood:
                chosen = await self._offers.from_its_own_queue(pending, rays_way)
                chosen = await self._wait_for_room(request, pending, chosen)
            elif self._is_ours or self._orders:
                chosen = await self._wait(request, pending, rays_way)
        if chosen is None:
            pending.reset_future()
            chosen = await rays_way()
        guard.run(self._placed, request, pending.metadata, start)
        return chosen

    def begin_attempt(self, request: Routed, pending: Any) -> None:
        meta = pending.metadata
        if not request.since:
            request.since, request.cost = _clock.now(), self.costs(meta.route, meta.call_method)
        if meta.session_id:
            self._news.ejector.meet_a_session()
        is_choosy = meta.multiplexed_model_id or request.avoids
        takes_any = self._is_ours and self._kind.is_fifo and not is_choosy
        request.group = ANY_REPLICA if takes_any else OWN_REPLICA
        self.queue.note(request)
        if not (request.attempt or request.item_list):
            self.charge(request.terms.tenant, being_served)
        if self._is_ours:
            request.router, request.attempt = self._news.router_name, request.attempt + 1
            if self._replays:
                mark_session(pending, request.attempt)
            # Ray retries only when the replica refused the request or could not be reached.
            if refuser := request.replica:
                refuser.refused(self._pool.loop.time())
                self._pool.reindex(refuser)

    async def _group_by_model(self, request: Routed, model: str) -> None:
        may_be_cold, request.copies = request.copies is not None, None
        if self.places_models and await self.dispatcher.watcher.is_placing():
            request.group = ModelGroup(model)
        else:
            may_be_cold = self.replicas_keep_a_slot
        if request.attempt > 2 and may_be_cold:
            # A replica refuses a request that would wait for a load in its last slot.
            await asyncio.sleep(self._router._compute_backoff_s(request.attempt - 3))

    def charge(self, tenant: str, caller: Callable[[], Served | None]) -> None:
        """A request that makes a call is charged for it where it is served, as for a batch."""
        if tenant or self.queue.waiting.accounts:
            self.prices.refresh()
            if served := caller():
                served.work_s += self.prices(tenant)

    def free_replica(self, pending: Any) -> Replica | None:
        """One of the first two replicas that the default class would offer, if it has room."""
        if not self._pool.free:
            return None
        return self._searcher.take_at_once(*self._offers.by_default(pending).ranks)

    def assign_at_once(self, request: Routed, chosen: Any, pending: Any) -> None:
        """Give the request a replica that it has not had to wait for."""
        self.assign(request, chosen, pending)
        request.started_at = self.placed_at = request.since
        self.waits.add(0.0)

    async def _wait(self, request: Routed, pending: Any, rays_way: RaysWay) -> Any:
        is_retry, chosen = request.started_at < math.inf, None
        self._pending[request] = pending, rays_way
        try:
            if is_retry and self._is_ours:
                self._make_room(request)
            elif self._is_ours and self._kind.chooses_as_default and not self.queue.waiting.size:
                chosen = self._guard.run(self._without_waiting, request, pending)
            if chosen or not self._guard.is_attached:
                return chosen
            return await self.queue.wait(request, is_retry)
        finally:
            del self._pending[request]

    def _without_waiting(self, request: Routed, pending: Any) -> Any:
        """Take the first offer if it is free, which saves the task of a search."""
        if request.group == ANY_REPLICA and self._pool.free:
            if replica := self.free_replica(pending):
                self.assign(request, chosen := self._router.curr_replicas[replica.key])
                request.started_at = request.since
                return chosen
            # The search must begin again with the nearest replicas.
            pending.routing_context = type(pending.routing_context)()
        return None

    def _make_room(self, retried: Routed) -> None:
        """Displace the newest request, which Ray would have refused had this one never left.

        Ray checks `max_queued_requests` on arrival only, and does not count a request that is on
        its way to a replica. Others fill the queue meanwhile.
        """
        most = getattr(self._manager._deployment_config, "max_queued_requests", -1)
        if not 0 <= most <= self.queue.waiting.size:
            return
        last = self.queue.waiting.least_urgent() or retried
        newest = max(retried, last, key=lambda each: (each.terms.priority, each.since))
        if self.queue.waiting.accounts:
            newest = self.queue.waiting.to_displace(retried.terms) or newest
        try:
            # This is Ray's own check, which has the error, status and log line that users expect.
            with self._manager.wrap_request_assignment(self._pending[newest][0].metadata):
                pass
        except BackPressureError as error:
            if newest is retried:
                raise
            self.queue.evict(newest, error)

    async def _wait_for_room(self, request: Routed, pending: Any, chosen: Any) -> Any:
        """A class with its own queue goes by the limit, and would spin if a window refused it."""
        key = chosen.replica_id
        if (replica := self._pool.replicas.get(key)) and replica.admits < replica.limit:
            try:
                await self._searcher.wait_for(key)
            except asyncio.CancelledError:
                # The class holds something for this request, and Ray now tells it nothing.
                self._router.on_request_completed(key, pending.metadata.internal_request_id)
                raise
            except Exception as error:
                self.fail(error)
        self._guard.run(self._news.count_in, request, key, pending.metadata)
        return chosen

    def _placed(self, request: Routed, meta: Any, start: float) -> None:
        self.placed_at = _clock.now()
        self.waits.add(self.placed_at - start)
        if request.replica and request.stamp:
            # From here on it keeps a lease only if Ray announces that it has been sent.
            request.replica.own.unlease(request.stamp.order)
            self._pool.reindex(request.replica)
        # A gRPC stream that is not read to its end never completes.
        sending.set((request, meta._by_reference or not meta.is_streaming))

    # The `Finder` of the queue.

    async def find(self, request: Routed) -> Any:
        pending, rays_way = self._pending[request]
        if not self._is_ours:
            return await rays_way()
        waited_s, is_retry = _clock.now() - request.since, request.attempt > 1
        ask = partial(self._offers.next, pending)
        replica = await self._searcher.find(ask, self._kind.chooses_as_default, waited_s, is_retry)
        return self._router.curr_replicas[replica.key]

    def most_searches(self, group: Hashable) -> int:
        """Offers that cost nothing need no more than one search to share them."""
        is_shared = self._kind.chooses_as_default and group == ANY_REPLICA
        return 1 if is_shared else max(1, int(self._router.max_num_routing_tasks))

    def assign(self, request: Routed, chosen: Any, pending: Any = None) -> None:
        if request.line is None:
            self.queue.waiting.skip(request.terms)
        if self._is_ours:
            pending = pending or self._pending[request][0]
            self._router._record_queue_wait_time(pending)
            self._news.count_in(request, chosen.replica_id, pending.metadata)

    def unassign(self, request: Routed) -> None:
        if request.replica and request.stamp:
            request.replica.unassigned(request.stamp)
            self._pool.reindex(request.replica)

    def keep_headroom(self, is_needed: bool) -> None:
        self._pool.keep_headroom(is_needed)

    def other_group_changed(self) -> None:
        self.dispatcher.arrived()

    def refusal(self, is_displaced: bool) -> Exception:
        config, waiting = self._manager._deployment_config, self._manager.num_queued_requests
        return backpressure(config, waiting, DISPLACED if is_displaced else SHED)

    def searches_changed(self, count: int) -> None:
        if self._is_ours:
            # A search goes on only while it finds no replica, which is what Ray calls backoff.
            self._router.num_routing_tasks_gauge.set(count)
            self._router.num_routing_tasks_in_backoff_gauge.set(count)

    def fail(self, error: Exception) -> None:
        self._guard.fail(error)
