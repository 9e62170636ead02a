"""Decides which of a router's requests go in bundles. All others take Ray's own path."""

import asyncio
import pickle
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from contextvars import Context, copy_context
from functools import partial
from typing import Any

import ray
from ray._raylet import async_task_id  # type: ignore[attr-defined]
from ray.serve import context
from ray.util.tracing import tracing_helper

from serve_ext._ray import marker
from serve_ext._ray.stored_options import LastGood
from serve_ext._transport import family, wire
from serve_ext._transport.adapter import body, codec
from serve_ext._transport.adapter.link import ActorLink
from serve_ext._transport.adapter.result import BundledResult
from serve_ext._transport.sender import Outgoing, Sender
from serve_ext.extension import contained, is_marked

# On Ray's router.
_WISH = "_serve_ext_bundle_wish"
# On a pending request: its router's wish, and the way to route it again.
_MAY_BUNDLE, _ROUTE = "_serve_ext_may_bundle", "_serve_ext_route"
# On Ray's request router.
_ATTACHED = "_serve_ext_bundles"
# On Ray's record of a running replica.
_SENDER = "_serve_ext_sender"


class _Wish:
    """What one config of a deployment asks of one router."""

    def __init__(self, name: str, config: Any) -> None:
        self.config = config
        self.wants_bundles = self._is_forced = False
        # By the parent, as only one parent's requests can share a bundle.
        self._unacknowledged: Counter[Hashable] = Counter()
        if is_marked(config, "transport"):
            bundle = LastGood().update(name, config).transport.bundle
            note = marker.read_note(config)
            batches = note.get("batches") or note.get("follows")
            self._is_forced = bundle is True
            self.wants_bundles = bool(batches if bundle == "auto" else bundle)

    async def routing(self, metadata: Any, route: Callable[[], Awaitable[Any]]) -> Any:
        counts, parent = self._unacknowledged, _parent_of(metadata)
        counts[parent] += 1
        try:
            return await route()
        finally:
            counts[parent] -= 1
            if not counts[parent]:
                del counts[parent]

    def pays_for(self, metadata: Any, parent: Hashable) -> bool:
        """A bundle of one costs more than Ray's call, unless it saves the fetching of a body."""
        return bool(self._is_forced or self._unacknowledged[parent] > 1 or metadata.is_http_request)


def _parent_of(metadata: Any) -> Hashable:
    """The Ray task that makes this call, if only Ray can tell when that is cancelled."""
    if metadata.is_http_request or metadata.is_grpc_request or family.current.get():
        return None
    parent: Hashable = async_task_id.get()
    return parent


def route(wrapped: Any, router: Any, args: Any, kwargs: Any) -> Any:
    with contained("choosing a request's transport"):
        config, wish = router._metrics_manager._deployment_config, vars(router).get(_WISH)
        if wish is None or wish.config is not config:
            wish = vars(router)[_WISH] = _Wish(router.deployment_id.name, config)
            if wish.wants_bundles:
                _attach(router.request_router)
        if wish.wants_bundles:
            vars(args[0])[_MAY_BUNDLE] = wish
            vars(args[0])[_ROUTE] = router, args[1:]
            return wish.routing(args[0].metadata, partial(wrapped, *args, **kwargs))
    return wrapped(*args, **kwargs)


def _attach(request_router: Any) -> None:
    """Wraps instances. Ray pickles their classes by value, and loading those undoes any hook."""
    if _ATTACHED in vars(request_router):
        return
    vars(request_router)[_ATTACHED] = True
    create = request_router.create_replica_wrapper

    def adopted(replica: Any) -> Any:
        replica.try_send_request = partial(_send, replica.try_send_request, replica)
        return replica

    request_router.create_replica_wrapper = lambda info: adopted(create(info))
    for replica in request_router.curr_replicas.values():
        adopted(replica)


def _send(rays_way: Any, replica: Any, pr: Any, with_rejection: bool) -> Any:
    if _MAY_BUNDLE in vars(pr) and with_rejection:
        prepared = None
        with contained("bundling a request"):
            prepared = _prepare(replica, pr)
        # Outside the block: once it may have been sent, it must not take Ray's path too.
        if prepared:
            result, send = prepared
            send()
            return result
        vars(pr)[body.MAY_BE_FETCHED] = True
    return rays_way(pr, with_rejection=with_rejection)


def _prepare(replica: Any, request: Any) -> tuple[BundledResult, Callable[[], None]] | None:
    metadata, parent = request.metadata, _parent_of(request.metadata)
    if not _can_carry(metadata) or (metadata.is_http_request and body.is_websocket(request)):
        return None
    if _SENDER not in vars(replica):
        vars(replica)[_SENDER] = Sender(ActorLink(replica._actor_handle))
    sender = vars(replica)[_SENDER]
    if not (sender.is_open() and vars(request)[_MAY_BUNDLE].pays_for(metadata, parent)):
        return None
    if not (arguments := _packed(request)):
        sender.pause()
        return None
    packed, size = arguments
    pickled = pickle.dumps(metadata)

    def build() -> tuple[Any, int]:
        content = None
        if metadata.is_http_request:
            with contained("reading a request's body"):
                content = body.arrived_whole(request)
        return (pickled, *packed, content), len(pickled) + size + len(content or b"")

    catch_up = body.catch_up if metadata.is_http_request and body.is_awaited(request) else None
    reply = sender.new_reply()
    reply.resend = partial(_resend, request, copy_context())
    if not metadata.is_streaming:
        reply.take_over = partial(sender.link.take_over, reply.number, metadata)
    send = partial(sender.send, reply, Outgoing(build, catch_up, parent))
    return BundledResult(sender, reply, metadata), send


async def _resend(request: Any, context: Context) -> Any:
    router, rest = vars(request)[_ROUTE]
    request.reset_future()
    return await context.run(asyncio.ensure_future, router.route_and_send_request(request, *rest))


def _can_carry(metadata: Any) -> bool:
    # Ray's own tracing makes a span of each actor call.
    if not metadata._by_reference or tracing_helper._is_tracing_enabled():
        return False
    if metadata.is_http_request or metadata.is_grpc_request:
        return True
    # A handle's stream can be turned into Ray's own generator, which only an actor call has.
    if metadata.is_streaming:
        return False
    # Ray cancels a call along with the task that made it. In a plain task we cannot know which.
    is_driver = ray._private.worker.global_worker.mode == ray.SCRIPT_MODE
    return is_driver or context._get_internal_replica_context() is not None


def _packed(request: Any) -> tuple[tuple[list[Any], dict[str, Any]], int] | None:
    values, total = [], 0
    for value in (*request.args, *request.kwargs.values()):
        try:
            packed = codec.pack(value)
        except Exception:
            return None  # Ray's path raises the error that the caller expects.
        if packed is None or (total := total + packed[1]) > wire.LARGEST_PAYLOAD:
            return None
        values.append(packed[0])
    count = len(request.args)
    return (values[:count], dict(zip(request.kwargs, values[count:], strict=True))), total
