"""Stands in for `AsyncioRouter.assign_request`, while a replica is free and nobody waits.

Such a request needs no task. It is put in a bundle, and is counted once the replica has accepted
it. In every other case, a refusal included, Ray assigns it from the start.
"""

import asyncio
import concurrent.futures
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import ray
from ray.serve.handle import DeploymentResponse, DeploymentResponseGenerator

from serve_ext._log import contained
from serve_ext._ray import features
from serve_ext._ray.bundles import codec
from serve_ext._ray.metadata import routed
from serve_ext._ray.names import COUNTS_ON_HANDLES, PendingRequest, is_tracing_enabled
from serve_ext._ray.request_router.hooks import RequestRouterHooks
from serve_ext._ray.router import Router
from serve_ext._transport.reply import Reply

TO_RESOLVE = (DeploymentResponse, DeploymentResponseGenerator, ray.ObjectRef)
# In a proxy, whether this request is for an app that has the plugin.
is_ours: ContextVar[bool] = ContextVar("serve_ext_is_ours", default=False)
_inboxes: "WeakKeyDictionary[Router, Inbox]" = WeakKeyDictionary()


def assign(wrapped: Any, outer: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `assign_request`, and so runs in the caller's thread."""
    owner, meta = outer._asyncio_router, args[0]
    router = Router.of(owner._metrics_manager)
    # Not the router's profile, which only its own thread may bring up to date.
    hooks = router.hooks
    if meta.is_http_request:
        is_ours.set(bool(hooks and features.ASSIGNMENT in hooks.features))
    if not (hooks and hooks.may_send_at_once() and router.is_settled()) or is_tracing_enabled():
        return wrapped(*args, **kwargs)
    # A request that turned out to travel alone would only have made a detour.
    if not hooks.bundler.is_likely_to_carry():
        return wrapped(*args, **kwargs)
    loop = owner._event_loop
    future = concurrent.futures.Future() if meta._on_separate_loop else loop.create_future()
    inbox = _inboxes.get(router) or _inboxes.setdefault(router, Inbox(loop))
    inbox.add(Assignment(owner, router, hooks, future, args, kwargs), meta.is_http_request)
    return future


class Inbox:
    """Takes all the requests that are waiting to the router's loop in one crossing."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_due = loop, False
        self._waiting: deque[Assignment] = deque()

    def add(self, assignment: "Assignment", is_in_a_proxy: bool) -> None:
        self._waiting.append(assignment)
        if not self._is_due:
            self._is_due = True
            if is_in_a_proxy:
                # By then it has read the bodies, and the two threads do not fight for the GIL.
                (here := asyncio.get_running_loop()).call_soon(here.call_soon, self._cross)
            else:
                self._cross()

    def _cross(self) -> None:
        try:
            self._loop.call_soon_threadsafe(self._start_all, context=Context())
        except RuntimeError:  # The loop has closed, and each caller must hear of that.
            self._is_due = False
            raise

    def _start_all(self) -> None:
        self._is_due, count = False, len(self._waiting)
        for _ in range(count):
            (assignment := self._waiting.popleft()).context.run(assignment.start, count - 1)


class Assignment:
    """One request, until its caller has the replica's result. It runs on the router's loop."""

    def __init__(
        self,
        owner: Any,
        router: Router,
        hooks: RequestRouterHooks,
        future: Any,
        args: Any,
        kwargs: Any,
    ) -> None:
        self.context = copy_context()
        self._owner, self._router, self._hooks, self._future = owner, router, hooks, future
        self._meta, self._args, self._kwargs = args[0], args[1:], kwargs
        self._cancel: Callable[[], object] | None = None
        self._is_accepted = False

    def start(self, company: int) -> None:
        if self._future.cancelled():
            return
        send = None
        with contained("bundling a request"):
            send = self._prepare(company)
        # Outside the block: once it may have been sent, it must not take Ray's path too.
        (send or self._leave_to_ray)()
        self._future.add_done_callback(self._follow_cancellation)

    def _prepare(self, company: int) -> Callable[[], None] | None:
        owner, hooks, request = self._owner, self._hooks, routed(self._meta)
        if (
            not (owner._deployment_available and hooks.may_send_at_once())
            or request.terms.cutoff < math.inf
            or any(isinstance(each, TO_RESOLVE) for each in (*self._args, *self._kwargs.values()))
        ):
            return None
        pending = PendingRequest(list(self._args), self._kwargs, self._meta, resolved=True)
        self._router.count_in(request, self._meta)
        again = partial(owner.route_and_send_request, pending, "")
        if not (placed := hooks.prepare_at_once(request, pending, again, company)):
            return None
        self._replica, (self._result, reply, send) = placed
        if COUNTS_ON_HANDLES:
            # Not only once it is accepted, or a replica that is slow to answer would seem idle.
            owner._metrics_manager.inc_num_running_requests_for_replica(self._replica.replica_id)
        self._cancel, reply.watcher = self._result.cancel, self._hear
        return send

    def _hear(self, reply: Reply) -> None:
        meta = self._meta
        if not self._is_accepted:
            if not reply.is_acknowledged():
                return
            if not (reply.acknowledgement and reply.acknowledgement[0]):
                reply.watcher = None
                self._was_not_accepted(reply)
                return
            self._is_accepted = True
            with contained("counting a request that was sent at once"):
                self._count(reply.acknowledgement[1])
        # Ray's gRPC transport assigns a unary call only with its answer, and a proxy has no use
        # for it any sooner.
        may_wait = meta.is_http_request or not (meta._by_reference or meta.is_streaming)
        if reply.values or reply.has_ended or not may_wait:
            reply.watcher = None
            self._resolve(self._result)

    def _count(self, load: int) -> None:
        owner, replica, meta = self._owner, self._replica, self._meta
        owner._metrics_manager.inc_num_total_requests(meta.route)
        owner._objref_resolution_latency_ms.observe(0)
        self._hooks.accepted(meta, replica.replica_id, load, self._result)
        self._result.add_done_callback(partial(_ended, owner, replica, meta.internal_request_id))

    def _was_not_accepted(self, reply: Reply) -> None:
        with contained("taking a refused request back"):
            key = self._replica.replica_id
            if COUNTS_ON_HANDLES:
                self._owner._metrics_manager.dec_num_running_requests_for_replica(key)
            self._hooks.not_accepted(self._meta, key, reply.acknowledgement)
        if reply.is_cancelled or codec.is_cancellation(reply.error):
            self._future.cancel()
        elif not self._future.cancelled():
            self.context.run(self._leave_to_ray)

    def _leave_to_ray(self) -> None:
        def ended(task: asyncio.Task[Any]) -> None:
            if task.cancelled():
                self._future.cancel()
            elif error := task.exception():
                with suppress(asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
                    self._future.set_exception(error)
            else:
                self._resolve(task.result())

        work = self._owner.assign_request(self._meta, *self._args, **self._kwargs)
        (task := self._owner._event_loop.create_task(work)).add_done_callback(ended)
        self._cancel = task.cancel

    def _resolve(self, result: Any) -> None:
        try:
            self._future.set_result(result)
        except (asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            result.cancel()

    def _follow_cancellation(self, future: Any) -> None:
        """Called in any thread, once the caller's future is done."""
        if future.cancelled():
            with suppress(RuntimeError):  # The loop has closed.
                self._owner._event_loop.call_soon_threadsafe(
                    lambda: self._cancel and self._cancel()
                )
        else:
            # The future keeps its callbacks, and must not keep the request's arguments with them.
            vars(self).clear()


def _ended(owner: Any, replica: Any, request_id: str, outcome: Any) -> None:
    owner._process_finished_request(replica.replica_id, request_id, replica.actor_id, outcome)
    owner._request_router.decrement_queue_len_cache(replica.replica_id)
