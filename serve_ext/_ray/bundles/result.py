"""Ray's `ReplicaResult` for a request that went in a bundle."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, TaskCancelledError
from ray.serve import context
from ray.serve._private.common import ReplicaQueueLengthInfo
from ray.serve._private.replica_result import ReplicaResult
from ray.serve.exceptions import RequestCancelledError

from serve_ext._core.request import current
from serve_ext._ray.bundles import codec
from serve_ext._transport.reply import Reply
from serve_ext._transport.sender import Sender


class BundledResult(ReplicaResult):  # type: ignore[misc]
    """Streams are bundled only for proxies, which read them asynchronously and by value."""

    def __init__(self, sender: Sender, reply: Reply, metadata: Any) -> None:
        self._sender, self._reply = sender, reply
        self._request_id = metadata.request_id
        self._reference: Any = None
        self._has_raised = False
        if parent := (served := current.get()) and served.bundle:
            parent.adopt(self.cancel)
            reply.when_ended(lambda _: parent.release(self.cancel))
        if (request := context._get_serve_request_context()).cancel_on_parent_request_cancel:
            ids = request._internal_request_id, f"serve_ext:{id(self)}"
            context._add_in_flight_request(*ids, self)
            reply.when_ended(lambda _: context._remove_in_flight_request(*ids))

    async def get_rejection_response(self) -> Any:
        reply = self._reply
        await reply.until(reply.is_acknowledged)
        if reply.acknowledgement is None:
            self._raise(asyncio.CancelledError())
        return ReplicaQueueLengthInfo(*reply.acknowledgement or ())

    def get(self, timeout_s: float | None) -> Any:
        if not self._reply.block_until(self._reply.is_readable, timeout_s):
            raise GetTimeoutError("Get timed out: some object(s) not ready.")
        if successor := self._reply.successor:
            return successor.get(timeout_s)
        if not self._reply.values:
            self._raise(RequestCancelledError(self._request_id))
        value = self._reply.values[0]
        try:
            is_apart = isinstance(value, ray.ObjectRef)
            return ray.get(value, timeout=timeout_s) if is_apart else _opened(value)
        except TaskCancelledError:
            raise RequestCancelledError(self._request_id) from None

    async def get_async(self) -> Any:
        await self._reply.until(self._reply.is_readable)
        if successor := self._reply.successor:
            return await successor.get_async()
        if not self._reply.values:
            self._raise(asyncio.CancelledError())
        return await _value_of(self._reply.values[0])

    async def __anext__(self) -> Any:
        await self._reply.until(self._reply.is_readable)
        if successor := self._reply.successor:
            return await successor.__anext__()
        if self._reply.values:
            return await _value_of(self._reply.values.popleft())
        if self._reply.error and not self._has_raised:
            self._has_raised = True
            self._raise(asyncio.CancelledError())
        raise StopAsyncIteration

    def __next__(self) -> Any:
        raise TypeError("A proxy's stream can be read only asynchronously.")

    def to_object_ref_gen(self) -> Any:
        raise TypeError("A proxy's stream has no object references.")

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._reply.when_ended(callback)

    def cancel(self) -> None:
        if successor := self._reply.successor:
            successor.cancel()
        elif self._reply.moves or not self._reply.has_ended:
            with suppress(RuntimeError):  # The router's loop has closed.
                self._sender.loop.call_soon_threadsafe(self._sender.cancel, self._reply)

    def to_object_ref(self) -> Any:
        self._ask_for_a_reference()
        self._reply.block_until(self._reply.is_readable, None)
        successor = self._reply.successor
        return successor.to_object_ref() if successor else self._as_reference()

    async def to_object_ref_async(self) -> Any:
        self._ask_for_a_reference()
        await self._reply.until(self._reply.is_readable)
        successor = self._reply.successor
        return await successor.to_object_ref_async() if successor else self._as_reference()

    def _ask_for_a_reference(self) -> None:
        """The replica answers at once: it agrees, or the result is already on its way."""
        if not self._reply.has_ended:
            self._sender.loop.call_soon_threadsafe(
                self._sender.hand_over, self._reply, context=Context()
            )
        self._sender.pause()

    def _as_reference(self) -> Any:
        if self._reference is None:
            known = self._reply.values[0] if self._reply.values else self._reply.failed_object
            is_reference = isinstance(known, ray.ObjectRef)
            self._reference = known if is_reference else ray.put(self._storable())
        return self._reference

    def _storable(self) -> Any:
        """The result or the error, unopened: this process may be unable to import its class."""
        reply = self._reply
        if reply.values:
            return codec.unopened(reply.values[0])
        is_packed = reply.packed_error and not codec.is_cancellation(reply.error)
        return codec.UnopenedError(reply.packed_error or b"") if is_packed else reply.error

    def _raise(self, if_cancelled: BaseException) -> None:
        error = self._reply.error or RuntimeError("A bundle ended without this request's answer.")
        raise if_cancelled if codec.is_cancellation(error) else codec.raisable(error)


def _opened(packed: Any) -> Any:
    # Ray raises its own errors even if they were returned.
    if isinstance(value := codec.unpack(packed), RayError):
        raise codec.raisable(value)
    return value


async def _value_of(value: Any) -> Any:
    try:
        return await value if isinstance(value, ray.ObjectRef) else _opened(value)
    except TaskCancelledError:
        raise asyncio.CancelledError from None
