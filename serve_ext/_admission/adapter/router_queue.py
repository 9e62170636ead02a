"""Decides which of the requests that wait in one of Ray's request routers gets the next replica.

They stay in Ray's own queues. Ray's default router gives any replica that it finds to the first
request there, so we put our choice first at that moment. A request that needs a replica of its own,
for a model id or by a user's router, is chosen when a routing task takes it up.

While no waiting request has terms and none is lost, Ray's order is ours too. Requests are then only
listed, and get their tickets if that changes.
"""

import asyncio
import math
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Any

from ray.exceptions import RayTaskError, TaskCancelledError

from serve_ext._admission import scope
from serve_ext._admission.adapter import metadata
from serve_ext._admission.adapter.config import backpressure
from serve_ext._admission.adapter.metrics import report_for
from serve_ext._admission.policy.headroom import Headroom
from serve_ext._admission.policy.service_time import ServiceTime
from serve_ext._admission.policy.terms import NO_TERMS, NORMAL
from serve_ext._admission.policy.ticket import Ticket
from serve_ext._admission.triage import Triage
from serve_ext._hooks import wrap
from serve_ext._ray import refusal
from serve_ext._ray.router import KEEP_HEADROOM, defined_by
from serve_ext.extension import contained

_DOING = "ordering a router's requests"
_ANY_REPLICA, _OWN_REPLICA = "any", "own"
# On a pending request.
_SINCE, _SENT_AT = "_serve_ext_since", "_serve_ext_sent_at"
_KINDS_OF_REQUEST = 64
_FEW = 64
# A request that waited less than this did not lose its caller by waiting.
_BRIEF_S = 0.02
# Routine requests are timed one at a time, and no more often than this.
_SAMPLED_EVERY_S = 0.1


class RouterQueue:
    """Wraps one request router, on the instance, as Ray pickles its class by value."""

    def __init__(self, owner: Any) -> None:
        self._router = router = owner.request_router
        self._manager = owner._metrics_manager
        self._loop = owner._event_loop
        report = report_for(owner.deployment_id.app_name, owner.deployment_id.name, "router")
        self._triage: Triage[Any] = Triage(self._loop, scope.clock, report, self._refuse)
        # All three by the id of a request's metadata.
        self._listed: dict[int, Any] = {}
        self._tickets: dict[int, Ticket[Any]] = {}
        self._routed_early: dict[int, Any] = {}
        self._service = lru_cache(_KINDS_OF_REQUEST)(lambda route, method: ServiceTime())
        self._headroom = Headroom()
        self._timed = self._out_of_turn = 0
        self._sample_after = -math.inf
        self._is_fifo = defined_by(router, "_fulfill_next_pending_request") == "FIFOMixin"
        self._knows_models = hasattr(router, "_get_pending_request_matching_multiplexed_model_id")
        with ExitStack() as undo:
            undo.callback(wrap(router, "_choose_replica_for_request", self._wait))
            undo.callback(wrap(router, "_fulfill_next_pending_request", self._fulfill))
            undo.callback(wrap(router, "_get_next_pending_request_to_route", self._next_to_route))
            self.detach = undo.pop_all().close

    def displace_one_below(self, priority: int) -> bool:
        if priority < NORMAL:
            self._ticket_the_listed()
        last = self._triage.backlog.least_urgent()
        ticket = max(last, key=lambda each: (each.terms.priority, each.since), default=None)
        if ticket is None or ticket.terms.priority <= priority:
            return False
        self._triage.refuse(ticket)
        return True

    def accepted(self, request: Any, result: Any) -> None:
        """Learn from the request's end. Of those with no terms and no wait, a sample is enough."""
        if (sent_at := vars(request).get(_SENT_AT)) is None:
            return
        terms, since = metadata.read(request.metadata), vars(request)[_SINCE]
        if terms == NO_TERMS and sent_at - since < _BRIEF_S:
            if self._timed or sent_at < self._sample_after:
                return
            self._sample_after = sent_at + _SAMPLED_EVERY_S
        # Without the request itself, whose arguments may be large.
        ticket = Ticket(None, terms, since, self._service_of(request))

        def ended(outcome: Any) -> None:
            args = ticket, sent_at, scope.clock(), *_how_it_ended(outcome)
            if asyncio._get_running_loop() is self._loop:
                self._ended(*args)
            else:
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self._ended, *args)

        self._timed += 1
        result.add_done_callback(ended)

    def _ended(
        self, ticket: Ticket[Any], sent_at: float, now: float, completed: bool, cancelled: bool
    ) -> None:
        self._timed -= 1
        with contained(_DOING):
            ticket.service.observe(now - sent_at, completed)
            if cancelled:
                self._ticket_the_listed()
            self._triage.ended(ticket, sent_at, now, cancelled)

    def _service_of(self, request: Any) -> ServiceTime:
        return self._service(request.metadata.route, request.metadata.call_method)

    def _group_of(self, meta: Any) -> str:
        has_model = meta is not None and meta.multiplexed_model_id and self._knows_models
        return _ANY_REPLICA if self._is_fifo and not has_model else _OWN_REPLICA

    async def _wait(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        request = args[0] if args else kwargs["pending_request"]
        with contained(_DOING):
            self._join(request)
        is_placed = is_cancelled = False
        try:
            replica = await refusal.unless_refused(request, lambda: wrapped(*args, **kwargs))
            vars(request)[_SENT_AT], is_placed = scope.clock(), True
            return replica
        except asyncio.CancelledError:
            is_cancelled = True
            raise
        finally:
            with contained(_DOING):
                if is_cancelled:
                    self._ticket_the_listed()
                if self._listed.pop(id(request.metadata), None) is None:
                    self._routed_early.pop(id(request.metadata), None)
                    self._settle(request, is_placed, is_cancelled)

    def _join(self, request: Any) -> None:
        meta, is_retry = request.metadata, _SINCE in vars(request)
        since = vars(request).setdefault(_SINCE, scope.clock())
        terms, group = metadata.read(meta), self._group_of(meta)
        if group == _ANY_REPLICA:
            self._headroom.arrived(terms.priority, since)
            if terms == NO_TERMS and not (is_retry or self._tickets):
                self._listed[id(meta)] = request
                return
        self._ticket_the_listed()
        self._ticket(request, is_retry)

    def _ticket_the_listed(self) -> None:
        listed, self._listed = self._listed, {}
        for request in listed.values():
            self._ticket(request, is_retry=False)

    def _ticket(self, request: Any, is_retry: bool) -> None:
        meta, since, service = request.metadata, vars(request)[_SINCE], self._service_of(request)
        ticket = Ticket(request, metadata.read(meta), since, service, self._group_of(meta))
        self._tickets[id(meta)] = ticket
        self._triage.join(ticket, is_retry)
        self._set_headroom()

    def _settle(self, request: Any, is_placed: bool, is_cancelled: bool = False) -> None:
        if ticket := self._tickets.pop(id(request.metadata), None):
            if is_placed:
                self._triage.serve([ticket])
            else:
                self._triage.leave(ticket, is_cancelled)
            self._set_headroom()

    def _set_headroom(self) -> None:
        if keep := vars(self._router).get(KEEP_HEADROOM):
            keep(self._headroom.is_needed(self._triage.backlog.waiting, scope.clock()))

    def _take(self, group: str) -> Any:
        """The request that should go next. Some have left Ray's queue without waking yet."""
        while ticket := self._triage.next(group):
            request, future = ticket.item, ticket.item.future
            is_waiting, has_gone = not future.done(), future.cancelled()
            self._settle(request, not has_gone, has_gone and not refusal.is_refused(request))
            if is_waiting:
                return request
        return None

    def _fulfill(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if not (self._tickets or self._routed_early):
            return wrapped(*args, **kwargs)
        with contained(_DOING):
            meta = args[1] if len(args) > 1 else kwargs.get("request_metadata")
            if self._group_of(meta) == _ANY_REPLICA:
                self._put_first(self._router._pending_requests_to_fulfill, self._take(_ANY_REPLICA))
            elif self._is_fifo and (request := self._routed_early.get(id(meta))):
                same_model = self._router._pending_requests_by_model_id[meta.multiplexed_model_id]
                self._put_first(same_model, request)
        return wrapped(*args, **kwargs)

    def _next_to_route(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        while (first := wrapped()) and self._group_of(first.metadata) == _OWN_REPLICA:
            if id(first.metadata) in self._routed_early:
                continue
            with contained(_DOING):
                best = self._take(_OWN_REPLICA) if id(first.metadata) in self._tickets else None
                if best is not None and best is not first:
                    self._routed_early[id(best.metadata)] = best
                    self._router._pending_requests_to_route.appendleft(first)
                    self._went_out_of_turn()
                    return best
            break
        return first

    def _put_first(self, queue: Any, request: Any) -> None:
        while queue and queue[0].future.done():
            queue.popleft()
        if request is not None and not (queue and queue[0] is request):
            self._went_out_of_turn()
            queue.appendleft(request)

    def _went_out_of_turn(self) -> None:
        """Ray clears a finished request away only once it is first, and it holds its arguments."""
        self._out_of_turn += 1
        if self._out_of_turn > max(_FEW, len(self._tickets)):
            self._out_of_turn, router = 0, self._router
            queues = router._pending_requests_to_fulfill, router._pending_requests_to_route
            for queue in (*queues, *router._pending_requests_by_model_id.values()):
                waiting = [request for request in queue if not request.future.done()]
                queue.clear()
                queue.extend(waiting)

    def _refuse(self, request: Any) -> None:
        if not request.future.done():
            waiting = self._manager.num_queued_requests
            refusal.refuse(request, backpressure(self._manager._deployment_config, waiting))


def _how_it_ended(outcome: Any) -> tuple[bool, bool]:
    """Whether it completed, and whether it was cancelled. Over gRPC, `outcome` is the call."""
    if type(outcome).__module__.startswith("grpc."):
        return not outcome.cancelled(), outcome.cancelled()
    cause = outcome.cause if isinstance(outcome, RayTaskError) else outcome
    return not isinstance(outcome, BaseException), isinstance(cause, TaskCancelledError)
