"""Decides which of a router's requests go in bundles. All others take Ray's own path."""

import asyncio
import pickle
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from contextvars import Context, copy_context
from functools import partial
from typing import Any

import ray
from ray._raylet import async_task_id  # type: ignore[attr-defined]
from ray.exceptions import RayError, RayTaskError, TaskCancelledError
from ray.serve import context
from ray.serve._private.common import RequestMetadata
from ray.serve._private.replica_result import ActorReplicaResult
from ray.util.tracing import tracing_helper

from serve_ext._core import protocol
from serve_ext._core.request import Request, current
from serve_ext._hooks import argument, wrap
from serve_ext._log import contained
from serve_ext._ray.bundles import body, codec
from serve_ext._ray.bundles.result import BundledResult
from serve_ext._ray.metadata import request_of
from serve_ext._ray.profile import Profile
from serve_ext._transport import wire
from serve_ext._transport.sender import NotUnderstood, Outgoing, Sender

# On Ray's record of a running replica: what takes our wrapper off it.
_UNWRAP = "_serve_ext_unwrap"
Again = Callable[[], Awaitable[Any]]


class Bundler:
    """One router's bundles."""

    def __init__(self) -> None:
        self._is_wanted = self._is_forced = False
        # The requests that no replica has accepted yet: the Ray task that made each, and the way
        # to route it again. Only one task's requests can share a bundle.
        self._expected: dict[Request, tuple[Hashable, Again]] = {}
        self._by_parent: Counter[Hashable] = Counter()

    def configure(self, profile: Profile) -> None:
        bundle, note = profile.settings.transport.bundle, profile.note
        batches = note.get("batches") or note.get("follows")
        self._is_forced = bundle is True
        self._is_wanted = "transport" in profile.features and bool(
            batches if bundle == "auto" else bundle
        )

    def close(self, replicas: Iterable[Any]) -> None:
        self._is_wanted = False
        for replica in replicas:
            if unwrap := vars(replica).pop(_UNWRAP, None):
                unwrap()

    def expect(self, request: Request, metadata: Any, again: Again) -> None:
        if self._is_wanted:
            self._expected[request] = (parent := _parent_of(metadata)), again
            self._by_parent[parent] += 1

    def forget(self, request: Request) -> None:
        if expected := self._expected.pop(request, None):
            self._by_parent[parent := expected[0]] -= 1
            if not self._by_parent[parent]:
                del self._by_parent[parent]

    def adopt(self, replica: Any) -> None:
        """On the instance. Ray pickles its class by value, and loading that undoes any hook."""
        if self._is_wanted and _UNWRAP not in vars(replica) and not replica.is_cross_language:
            send = partial(self.send, Sender(ActorLink(replica._actor_handle)))
            vars(replica)[_UNWRAP] = wrap(replica, "try_send_request", send)

    def send(self, sender: Sender, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        prepared = None
        with contained("bundling a request"):
            request = request_of((pending := argument(args, kwargs, 0, "pr")).metadata)
            # An argument that we do not know may mean something on Ray's path.
            is_usual = len(args) + len(kwargs) == 2 and argument(args, kwargs, 1, "with_rejection")
            if is_usual and request in self._expected:
                prepared = self._prepare(sender, pending, *self._expected[request])
            request.may_be_fetched |= not prepared
        if not prepared:
            return wrapped(*args, **kwargs)
        # Outside the block: once it may have been sent, it must not take Ray's path too.
        result, send = prepared
        send()
        return result

    def _prepare(
        self, sender: Sender, pending: Any, parent: Hashable, again: Again
    ) -> tuple[BundledResult, Callable[[], None]] | None:
        metadata = pending.metadata
        if not _can_carry(metadata) or (metadata.is_http_request and body.is_websocket(pending)):
            return None
        # A bundle of one costs more than Ray's call, unless it saves the fetching of a body.
        pays = self._is_forced or self._by_parent[parent] > 1 or metadata.is_http_request
        if not (sender.is_open() and pays):
            return None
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
            reply.take_over = partial(sender.link.take_over, reply.number, metadata)
        send = partial(sender.send, reply, Outgoing(build, catch_up, parent))
        return BundledResult(sender, reply, metadata), send


class ActorLink:
    """Sends one router's bundles and messages to one replica's actor.

    A bundle is a call of `handle_request_streaming`, with the token for a method's name.
    """

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._name = uuid.uuid4().hex
        self._method = actor.handle_request_streaming.options(num_returns="streaming")
        self._metadata = pickle.dumps(RequestMetadata("", "", protocol.TOKEN, is_streaming=True))

    async def greet(self) -> bool | None:
        try:
            return await self._say(protocol.GREET) is True
        except RayTaskError:
            return False
        except RayError:
            return None

    async def send(self, bundle: list[tuple[int, Any]], parent: Hashable) -> AsyncIterator[Any]:
        async_task_id.set(parent)
        objects = self._method.remote(self._metadata, pickle.dumps((self._name, bundle)))
        async_task_id.set(None)
        bundle.clear()
        first = await anext(objects)
        try:
            await first
        except RayTaskError as error:
            if not codec.is_cancellation(error):
                raise NotUnderstood from error
        yield first
        async for each in objects:
            yield each

    def cancel(self, numbers: list[int]) -> None:
        # Its outcome is read, or Ray would print it as unhandled if the replica has died.
        self._say(protocol.CANCEL, numbers).future()

    async def take_over(self, number: int, metadata: Any) -> Any:
        """Ray's own result for the request, or None if that is on its way in a group."""
        method = self._actor.handle_request_with_rejection.options(num_returns="streaming")
        objects = method.remote(self._metadata, self._name, number)
        result = ActorReplicaResult(objects, metadata, with_rejection=True)
        return result if (await result.get_rejection_response()).accepted else None

    def fetch(self, key: int) -> Any:
        return self._say(protocol.FETCH, key)

    error_of = staticmethod(codec.unpack_error)

    def cancellation(self) -> BaseException:
        error: BaseException = TaskCancelledError()
        return error

    def _say(self, verb: str, *details: Any) -> Any:
        return self._actor.reserve_slot.remote((verb, self._name, *details), protocol.TOKEN)


def _parent_of(metadata: Any) -> Hashable:
    """The Ray task that makes this call, if only Ray can tell when that is cancelled."""
    served = current.get()
    if metadata.is_http_request or metadata.is_grpc_request or (served and served.bundle):
        return None
    parent: Hashable = async_task_id.get()
    return parent


async def _resend(pending: Any, again: Again, made_in: Context) -> Any:
    pending.reset_future()
    return await made_in.run(lambda: asyncio.ensure_future(again()))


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
