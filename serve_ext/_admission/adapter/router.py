"""Gives each call its deployment's terms, and enforces the budgets that this process set."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

from serve_ext._admission import scope
from serve_ext._admission.adapter import metadata
from serve_ext._admission.adapter.config import options_of
from serve_ext._admission.adapter.router_queue import RouterQueue
from serve_ext._admission.adapter.timeout import TimedResult, within
from serve_ext._admission.policy.terms import on_arrival
from serve_ext.extension import contained

# On a router's metrics manager, which both hooks can reach.
_QUEUE = "_serve_ext_router_queue"
_attached: WeakSet[Any] = WeakSet()


def admit(wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    """Wraps Ray's check of `max_queued_requests`."""
    check = wrapped(*args, **kwargs)
    with contained("admitting a request to a router"):
        if options := options_of(manager):
            meta = args[0] if args else kwargs["request_meta"]
            is_from_outside = meta.is_http_request or meta.is_grpc_request
            terms = on_arrival(metadata.read(meta), options, is_from_outside, scope.clock())
            metadata.write(meta, terms)
            most, queue = manager._deployment_config.max_queued_requests, vars(manager).get(_QUEUE)
            is_full = 0 <= most <= manager.num_queued_requests
            if is_full and queue and queue.displace_one_below(terms.priority):
                return _passing(check, manager)
    return check


@contextmanager
def _passing(check: Any, manager: Any) -> Iterator[None]:
    """A displaced request is counted until it wakes, so the check must not see the count."""
    with ExitStack() as stack:
        waiting, manager.num_queued_requests = manager.num_queued_requests, 0
        try:
            stack.enter_context(check)
        finally:
            manager.num_queued_requests = waiting
        yield


def route(wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    with contained("preparing a router's queue"):
        request, manager = args[0], owner._metrics_manager
        if not options_of(manager):
            _detach(manager)
        elif manager not in _attached:
            # First, so that a fault is not met again for each request.
            _attached.add(manager)
            vars(manager)[_QUEUE] = RouterQueue(owner)
        queue = vars(manager).get(_QUEUE)
        if queue or metadata.read(request.metadata).cutoff < math.inf:
            return _routed(partial(wrapped, *args, **kwargs), request, queue)
    return wrapped(*args, **kwargs)


async def _routed(send: Any, request: Any, queue: RouterQueue | None) -> Any:
    result = await _in_time(request.metadata, send)
    with contained("following a request"):
        if queue:
            queue.accepted(request, result)
        return _timed(request.metadata, result)
    return result


async def reserve(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return await _in_time(args[0].metadata, partial(wrapped, *args, **kwargs))


async def dispatch(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    return _timed(args[1], await wrapped(*args, **kwargs))


async def broadcast(wrapped: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    """Ray does not admit these, and sends them as soon as it knows the deployment."""
    meta, called_at = args[0], scope.clock()
    results = await _in_time(meta, partial(wrapped, *args, **kwargs))
    with contained("giving a broadcast its budget"):
        if options := options_of(owner._metrics_manager):
            metadata.write(meta, on_arrival(metadata.read(meta), options, False, called_at))
    return [_timed(meta, result) for result in results]


async def _in_time(meta: Any, work: Any) -> Any:
    cutoff = metadata.read(meta).cutoff
    return await (work() if cutoff == math.inf else within(cutoff, work))


def _timed(meta: Any, result: Any) -> Any:
    cutoff = metadata.read(meta).cutoff
    return result if cutoff == math.inf else TimedResult(result, cutoff, asyncio.get_running_loop())


def _detach(manager: Any) -> None:
    if queue := vars(manager).pop(_QUEUE, None):
        _attached.discard(manager)
        queue.detach()


def detach_all() -> None:
    for manager in list(_attached):
        _detach(manager)
