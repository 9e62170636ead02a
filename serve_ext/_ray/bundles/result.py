"""Ray's `ReplicaResult` for a request that went in a bundle."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, TaskCancelledError
from ray.serve import context
from ray.serve.exceptions import RequestCancelledError

from serve_ext._ray.bundles import codec, relay
from serve_ext._ray.bundles.by_actor import ActorLink
from serve_ext._ray.names import ActorReplicaResult, ReplicaQueueLengthInfo, ReplicaResult
from serve_ext._replica.served import being_served
from serve_ext._transport.reply import Reply
from serve_ext._transport.sender import Sender


class BundledResult(ReplicaResult):  # type: ignore[misc]
    """The result of a bundled request. It gives what Ray's result of an actor call would."""

    def __init__(self, sender: Sender, link: ActorLink, reply: Reply, metadata: Any) -> None:
        self._sender, self._link, self.reply, self._metadata = sender, link, reply, metadata
        self._request_id = metadata.request_id
        self._reference: Any = None
        # Ray's result for a stream, once that has been turned into references.
        self._relayed: Any = None
        self.relay_start: Future[None] | None = None
        self._has_raised = False
        if parent := (served := being_served()) and served.bundle:
            parent.adopt(cancel := partial(_cancel, sender, reply))
            reply.when_ended(lambda _: parent.release(cancel))
        if (request := context._get_serve_request_context()).cancel_on_parent_request_cancel:
            ids = request._internal_request_id, f"serve_ext:{id(self)}"
            context._add_in_flight_request(*ids, self)
            reply.when_ended(lambda _: context._remove_in_flight_request(*ids))

    async def get_rejection_response(self) -> Any:
        reply = self.reply
        await reply.until(reply.is_acknowledged)
        if reply.acknowledgement is None:
            self._raise(asyncio.CancelledError())
        return ReplicaQueueLengthInfo(*reply.acknowledgement or ())

    def get(self, timeout_s: float | None) -> Any:
        if not self.reply.block_until(self.reply.is_readable, timeout_s):
            raise GetTimeoutError("Get timed out: some object(s) not ready.")
        if successor := self.reply.successor:
            return successor.get(timeout_s)
        if not self.reply.values:
            self._raise(RequestCancelledError(self._request_id))
        return self._get(self.reply.values[0], timeout_s)

    def _get(self, value: Any, timeout_s: float | None) -> Any:
        try:
            is_apart = isinstance(value, ray.ObjectRef)
            return ray.get(value, timeout=timeout_s) if is_apart else _opened(value)
        except TaskCancelledError:
            raise RequestCancelledError(self._request_id) from None

    async def get_async(self) -> Any:
        await self.reply.until(self.reply.is_readable)
        if successor := self.reply.successor:
            return await successor.get_async()
        if not self.reply.values:
            self._raise(asyncio.CancelledError())
        return await value_of(self.reply.values[0])

    def is_at_hand(self) -> bool:
        """Whether `__anext__` would return without waiting."""
        values = self.reply.values
        is_apart = self.reply.successor or (values and isinstance(values[0], ray.ObjectRef))
        return self.reply.is_readable() and not is_apart

    async def __anext__(self) -> Any:
        if not self._relayed:
            await self.reply.until_the_next_chunk()
        if successor := self._relayed or self.reply.successor:
            return await successor.__anext__()
        if self.reply.values:
            return await value_of(self.reply.values.popleft())
        self._raise_once(asyncio.CancelledError())
        raise StopAsyncIteration

    def __next__(self) -> Any:
        if not self._relayed:
            self.reply.block_until(self.reply.is_readable, None)
        if successor := self._relayed or self.reply.successor:
            return next(successor)
        if self.reply.values:
            return self._get(self.reply.values.popleft(), None)
        self._raise_once(RequestCancelledError(self._request_id))
        raise StopIteration

    def to_object_ref_gen(self) -> Any:
        if not (self._relayed or self.reply.successor):
            objects, self.relay_start = relay.as_references(self._sender, self._link, self.reply)
            self._relayed = ActorReplicaResult(objects, self._metadata)
            if not asyncio._get_running_loop():
                self.relay_start.result()
        return (self._relayed or self.reply.successor).to_object_ref_gen()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self.reply.when_ended(callback)

    def cancel(self) -> None:
        _cancel(self._sender, self.reply)

    def __del__(self) -> None:
        # As on Ray's path, a stream that was dropped runs on, and its chunks are not kept.
        if not (self.reply.has_ended or self._relayed):
            self.reply.discard_values()

    def to_object_ref(self, *, timeout_s: float | None = None) -> Any:
        """Older releases of Ray pass the timeout."""
        self._ask_for_a_reference()
        if not self.reply.block_until(self.reply.is_readable, timeout_s):
            raise TimeoutError("Timed out resolving to ObjectRef.")
        successor, how = self.reply.successor, {} if timeout_s is None else {"timeout_s": timeout_s}
        return successor.to_object_ref(**how) if successor else self._as_reference()

    async def to_object_ref_async(self) -> Any:
        self._ask_for_a_reference()
        await self.reply.until(self.reply.is_readable)
        successor = self.reply.successor
        return await successor.to_object_ref_async() if successor else self._as_reference()

    def _ask_for_a_reference(self) -> None:
        """The replica answers at once: it agrees, or the result is already on its way."""
        if not self.reply.has_ended:
            self._sender.loop.call_soon_threadsafe(
                self._sender.hand_over, self.reply, context=Context()
            )
        self._sender.pause()

    def _as_reference(self) -> Any:
        if self._reference is None:
            known = self.reply.values[0] if self.reply.values else self.reply.failed_object
            is_reference = isinstance(known, ray.ObjectRef)
            self._reference = known if is_reference else ray.put(self._storable())
        return self._reference

    def _storable(self) -> Any:
        """The result or the error, unopened: this process may be unable to import its class."""
        reply = self.reply
        if reply.values:
            return codec.unopened(reply.values[0])
        is_packed = reply.packed_error and not codec.is_cancellation(reply.error)
        return codec.UnopenedError(reply.packed_error or b"") if is_packed else reply.error

    def _raise_once(self, if_cancelled: BaseException) -> None:
        if self.reply.error and not self._has_raised:
            self._has_raised = True
            self._raise(if_cancelled)

    def _raise(self, if_cancelled: BaseException) -> None:
        error = self.reply.error or RuntimeError("A bundle ended without this request's answer.")
        raise if_cancelled if codec.is_cancellation(error) else codec.raisable(error)


async def await_references(wrapped: Any, response: Any, args: Any, kwargs: Any) -> Any:
    """Wraps `_to_object_ref_gen`, whose caller can wait where `to_object_ref_gen` cannot."""
    objects = await wrapped(*args, **kwargs)
    if start := getattr(response._replica_result, "relay_start", None):
        await asyncio.wrap_future(start)
    return objects


def _cancel(sender: Sender, reply: Reply) -> None:
    if successor := reply.successor:
        successor.cancel()
    elif reply.moves or not reply.has_ended:
        with suppress(RuntimeError):  # The router's loop has closed.
            sender.loop.call_soon_threadsafe(sender.cancel, reply)


def _opened(packed: Any) -> Any:
    # Ray raises its own errors even if they were returned.
    if isinstance(value := codec.unpack(packed), RayError):
        raise codec.raisable(value)
    return value


async def value_of(value: Any) -> Any:
    try:
        return await value if isinstance(value, ray.ObjectRef) else _opened(value)
    except TaskCancelledError:
        raise asyncio.CancelledError from None
