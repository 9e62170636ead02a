"""Decides which of a router's requests go in bundles. All others take Ray's own path."""

import asyncio
import math
import pickle
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextvars import Context, copy_context
from functools import cached_property, partial
from typing import Any

import ray
from ray.serve import context

from serve_ext import _clock
from serve_ext._hooks import argument, wrap
from serve_ext._log import contained
from serve_ext._ray import features
from serve_ext._ray.bundles import body, codec
from serve_ext._ray.bundles.by_actor import ActorLink
from serve_ext._ray.bundles.by_grpc import BundlingStub, Prepared
from serve_ext._ray.bundles.result import BundledResult
from serve_ext._ray.metadata import has_passed, routed
from serve_ext._ray.names import async_task_id, is_core_tracing_enabled
from serve_ext._ray.profile import Profile
from serve_ext._replica.served import being_served
from serve_ext._routing.routed import Routed
from serve_ext._transport import wire
from serve_ext._transport.sender import Outgoing, Sender

# On Ray's record of a running replica.
_WAYS = "_serve_ext_ways"
# Requests that follow each other this closely are likely to share a bundle, if so many others are
# under way. One or two may be a lone caller's, as a router hears of an end after the caller does.
_CLOSE_S, _CROWD = 0.002, 3
# A call by gRPC costs so little that a bundle of a few costs more than their own calls would.
_GRPC_CROWD = 7
# After so many requests in a row have travelled alone, the next is expected to.
_LONE_STREAK = 16
Again = Callable[[], Awaitable[Any]]


class Bundler:
    """Puts one router's requests in bundles, where that pays."""

    def __init__(self) -> None:
        self.is_wanted = self._is_forced = False
        self._asked_at, self._went_alone = -math.inf, 0
        # The requests that no replica has accepted yet: the Ray task that made each, and the way
        # to route it again. Only one task's requests can share a bundle.
        self._expected: dict[Routed, tuple[Hashable, Again]] = {}
        self._by_parent: Counter[Hashable] = Counter()

    def configure(self, profile: Profile) -> None:
        bundle, note = profile.settings.transport.bundle, profile.note
        batches = note.get("batches") or note.get("follows")
        self._is_forced = bundle is True
        self.is_wanted = features.BUNDLES in profile.features and bool(
            batches if bundle == "auto" else bundle
        )

    def close(self, replicas: Iterable[Any]) -> None:
        self.is_wanted = False
        for replica in replicas:
            if ways := vars(replica).pop(_WAYS, None):
                ways.unwrap()

    def crowd(self, metadata: Any) -> float:
        """From how many requests under way such a one may gain by a bundle."""
        if not self.is_wanted:
            return math.inf
        return 0 if self._is_forced else _CROWD if metadata._by_reference else _GRPC_CROWD

    def is_likely_to_carry(self) -> bool:
        return self._went_alone < _LONE_STREAK

    def expect(self, request: Routed, metadata: Any, again: Again) -> None:
        if self.is_wanted and not request.item_list:
            self._expected[request] = (parent := _parent_of(metadata)), again
            self._by_parent[parent] += 1

    def forget(self, request: Routed) -> None:
        if expected := self._expected.pop(request, None):
            self._by_parent[parent := expected[0]] -= 1
            if not self._by_parent[parent]:
                del self._by_parent[parent]

    def adopt(self, replica: Any) -> None:
        """Wrap the sending of Ray's record of one replica.

        The wrapper is on the instance: Ray pickles the class by value, and loading that undoes a
        hook.
        """
        if self.is_wanted and _WAYS not in vars(replica) and not replica.is_cross_language:
            unwrap = wrap(replica, "try_send_request", self._send)
            vars(replica)[_WAYS] = _Ways(replica, unwrap)

    def _send(self, wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
        prepared = None
        if has_passed(argument(args, kwargs, 0, "pr").metadata) and not self._expected:
            return wrapped(*args, **kwargs)
        with contained("bundling a request"):
            request = routed((pending := argument(args, kwargs, 0, "pr")).metadata)
            # An argument that we do not know may mean something on Ray's path.
            is_usual = len(args) + len(kwargs) == 2 and argument(args, kwargs, 1, "with_rejection")
            if is_usual and request in self._expected:
                parent, again = self._expected[request]
                # Over gRPC, a request is still expected while it runs.
                company = (self._by_parent[parent] - 1) * pending.metadata._by_reference
                others = (
                    request.replica.load - 1 if request.replica else self._by_parent[parent] - 1
                )
                if self.would_carry(replica, pending, parent, company, others):
                    prepared = self.prepare(replica, pending, parent, again)
            request.may_be_fetched |= not prepared
        if not prepared:
            self._went_alone += 1
            return wrapped(*args, **kwargs)
        # Outside the block: once it may have been sent, it must not take Ray's path too.
        result, _, send = prepared
        send()
        return result

    def would_carry(
        self, replica: Any, pending: Any, parent: Hashable, company: int, others: int
    ) -> bool:
        """Whether the request can go in a bundle, and gains by that.

        `company` counts the requests on their way with it, and `others` those that the replica
        holds.
        """
        metadata, ways, now = pending.metadata, vars(replica).get(_WAYS), _clock.now()
        if not (ways and _can_carry(metadata) and _parent_of(metadata) == parent):
            return False
        is_close, self._asked_at = now - self._asked_at < _CLOSE_S, now
        if not (ways.by_actor if metadata._by_reference else ways.by_grpc.sender).is_open():
            return False
        # A bundle of one costs more than Ray's call, unless it saves the fetching of a body, or
        # its chunks can travel with those of other streams.
        if metadata.is_http_request:
            return not body.is_websocket(pending)
        may_share = others >= _CROWD and not parent and (is_close or metadata.is_streaming)
        is_worth_it = metadata._by_reference or company + others >= _GRPC_CROWD
        return self._is_forced or bool(is_worth_it and (company or may_share))

    def prepare(
        self, replica: Any, pending: Any, parent: Hashable, again: Again
    ) -> Prepared | None:
        """Make the request ready for a bundle.

        Returns None if its arguments need their own call.
        """
        metadata, ways, self._went_alone = pending.metadata, vars(replica)[_WAYS], 0
        if not metadata._by_reference:
            return ways.by_grpc.prepare(pending)  # type: ignore[no-any-return]
        sender = ways.by_actor
        if not (arguments := _packed(pending)):
            sender.pause()
            return None
        (packed, size), pickled = arguments, pickle.dumps(metadata)

        def build() -> tuple[Any, int]:
            content = None
            if metadata.is_http_request:
                with contained("reading a request's body"):
                    content = body.arrived_whole(pending)
            return (pickled, *packed, content), len(pickled) + size + len(content or b"")

        catch_up = body.catch_up if metadata.is_http_request and body.is_awaited(pending) else None
        reply = sender.new_reply()
        reply.resend = partial(_resend, pending, again, copy_context())
        if not metadata.is_streaming:
            reply.take_over = partial(ways.actor.take_over, reply.number, metadata)
        result = BundledResult(sender, ways.actor, reply, metadata)
        return result, reply, partial(sender.send, reply, Outgoing(build, catch_up, parent))


class _Ways:
    """The senders of bundles to one replica, one for each of Ray's two transports."""

    def __init__(self, replica: Any, unwrap: Callable[[], object]) -> None:
        self._replica, self.unwrap = replica, unwrap
        self.actor = ActorLink(replica._actor_handle)
        self.by_actor = Sender(self.actor)

    @cached_property
    def by_grpc(self) -> BundlingStub:
        return BundlingStub(self._replica, self.actor)


def _parent_of(metadata: Any) -> Hashable:
    """The Ray task that makes this call, if only Ray can tell when that is cancelled."""
    served = being_served()
    if metadata.is_http_request or metadata.is_grpc_request or (served and served.bundle):
        return None
    if not metadata._by_reference:
        return None
    parent: Hashable = async_task_id.get()
    return parent


async def _resend(pending: Any, again: Again, made_in: Context) -> Any:
    pending.reset_future()
    routed(pending.metadata).runs -= 1
    return await made_in.run(lambda: asyncio.ensure_future(again()))


def _can_carry(metadata: Any) -> bool:
    # Ray's own tracing makes a span of each actor call.
    if is_core_tracing_enabled():
        return False
    if metadata.is_http_request or metadata.is_grpc_request:
        return bool(metadata._by_reference)
    if not metadata._by_reference:
        return True
    # Ray cancels a call along with the task that made it. In a plain task we cannot know which.
    is_driver = ray._private.worker.global_worker.mode == ray.SCRIPT_MODE
    return is_driver or context._get_internal_replica_context() is not None


def _packed(pending: Any) -> tuple[tuple[list[Any], dict[str, Any]], int] | None:
    values, total = [], 0
    for value in (*pending.args, *pending.kwargs.values()):
        try:
            packed = codec.pack(value)
        except Exception:
            return None  # Ray's path raises the error that the caller expects.
        if packed is None or (total := total + packed[1]) > wire.LARGEST_PAYLOAD:
            return None
        values.append(packed[0])
    count = len(pending.args)
    return (values[:count], dict(zip(pending.kwargs, values[count:], strict=True))), total
