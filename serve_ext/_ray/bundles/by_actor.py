"""Bundles in actor calls, which is Ray's transport in its default mode. Both ends are here."""

import pickle
import uuid
from collections.abc import AsyncIterator, Hashable
from contextlib import aclosing
from typing import Any

from ray.exceptions import RayError, RayTaskError, TaskCancelledError

from serve_ext._core import protocol
from serve_ext._ray.bundles import codec
from serve_ext._ray.metadata import served
from serve_ext._ray.names import (
    ActorReplicaResult,
    AsyncioActorExit,
    RequestMetadata,
    StreamingHTTPRequest,
    async_task_id,
)
from serve_ext._transport.receiver import Bundled, Receiver
from serve_ext._transport.sender import Bundle, NotUnderstood


class ActorLink:
    """Sends one router's bundles and messages to one replica's actor.

    A channel is a call of `handle_request_streaming`, with the token for a method's name.
    """

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self.name = uuid.uuid4().hex
        self._method = actor.handle_request_streaming.options(num_returns="streaming")
        self._metadata = pickle.dumps(RequestMetadata("", "", protocol.TOKEN, is_streaming=True))

    async def greet(self) -> bool | None:
        try:
            return await self.say(protocol.GREET) is True
        except NotUnderstood:
            return False
        except RayError:
            return None

    async def open(self, channel: int, bundle: Bundle, parent: Hashable) -> AsyncIterator[Any]:
        async_task_id.set(parent)
        objects = self.stream(protocol.ADD, pickle.dumps((channel, bundle, parent is None)))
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

    async def read(self, group: Any) -> bytes:
        content: bytes = await group
        return content

    async def say(self, verb: str, *details: Any) -> Any:
        try:
            return await self._message(verb, *details)
        except RayTaskError as error:
            raise NotUnderstood from error

    def stream(self, verb: str, detail: Any) -> Any:
        return self._method.remote(self._metadata, verb, self.name, detail)

    async def take_over(self, number: int, metadata: Any) -> Any:
        """Ray's own result for the request, or None if that is on its way in a group."""
        method = self._actor.handle_request_with_rejection.options(num_returns="streaming")
        objects = method.remote(self._metadata, self.name, number)
        result = ActorReplicaResult(objects, metadata, with_rejection=True)
        return result if (await result.get_rejection_response()).accepted else None

    def fetch(self, key: int) -> Any:
        return self._message(protocol.FETCH, key)

    error_of = staticmethod(codec.unpack_error)

    def cancellation(self) -> BaseException:
        error: BaseException = TaskCancelledError()
        return error

    def _message(self, verb: str, *details: Any) -> Any:
        return self._actor.reserve_slot.remote((verb, self.name, *details), protocol.TOKEN)


class ActorHost:
    """Does for each request of a bundle what Ray's actor does for one that comes alone."""

    # Ray runs a generator to its end whether or not it is read, and apps may depend on that.
    has_flow_control = False
    pack = staticmethod(codec.pack)
    pack_error = staticmethod(codec.pack_error)

    def __init__(self, replica: Any, receiver: Receiver) -> None:
        self._replica, self._receiver = replica, receiver

    async def handle(self, request: Any, bundled: Bundled) -> None:
        pickled_metadata, packed_args, packed_kwargs, content = request
        metadata, receiver = pickle.loads(pickled_metadata), self._receiver
        served(metadata).bundle, bundled.body = bundled, content
        args = [codec.unpack(each) for each in packed_args]
        kwargs = {name: codec.unpack(each) for name, each in packed_kwargs.items()}
        if metadata.is_http_request or metadata.is_grpc_request:
            args = [pickle.loads(args[0])]
        if content is not None:
            args = [_asking_late(args[0])]
        is_grpc = metadata.is_grpc_request
        outputs = self._replica.handle_request_with_rejection(metadata, *args, **kwargs)
        async with aclosing(outputs):
            load = await anext(outputs)
            await receiver.acknowledge(bundled, load.accepted, load.num_ongoing_requests)
            async for value in outputs:
                if is_grpc:
                    value = metadata.grpc_context, value.SerializeToString()
                if metadata.is_streaming:
                    await receiver.send_chunk(bundled, codec.seal(value))
                else:
                    receiver.answer(bundled, codec.seal(value))

    def ends_the_actor(self, error: BaseException) -> bool:
        return isinstance(error, AsyncioActorExit)


def _asking_late(request: Any) -> Any:
    """Ray looks the proxy's actor up for each request, and most of ours never need it."""
    return StreamingHTTPRequest(
        request.asgi_scope, receive_asgi_messages=lambda each: request.receive_asgi_messages(each)
    )
