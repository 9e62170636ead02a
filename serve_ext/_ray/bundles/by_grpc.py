"""Bundles over gRPC, which is Ray's transport in throughput mode. Both ends are here.

We stand in for gRPC itself: for the stub and its calls in the router, and for the server in the
replica. Ray's code on either side is unchanged, and a bundle carries only its messages' bytes.
"""

import asyncio
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Hashable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from grpc import StatusCode
from grpc.aio import AioRpcError, Metadata

from serve_ext._core import protocol
from serve_ext._ray.bundles.by_actor import ActorLink
from serve_ext._ray.names import ASGIRequest, ASGIResponse, RequestMetadata, gRPCReplicaWrapper
from serve_ext._transport import wire
from serve_ext._transport.receiver import Bundled, Receiver
from serve_ext._transport.reply import Reply
from serve_ext._transport.sender import Bundle, NotUnderstood, Outgoing, Sender

# Ray's result of a request, the reply behind it, and what sends it.
Prepared = tuple[Any, Reply, Callable[[], None]]


class GrpcLink:
    """Sends one router's bundles and messages to one replica's gRPC server."""

    def __init__(self, stub: Any, actor: ActorLink) -> None:
        # By actor, as a replica without the plugin would log a call by gRPC as a failed request.
        self.greet = actor.greet
        self._stub, self._name = stub, f"{actor.name}:grpc"
        metadata = RequestMetadata("", "", protocol.TOKEN, _by_reference=False)
        metadata.request_serialization = metadata.response_serialization = "pickle"
        self._metadata = pickle.dumps(metadata)

    def open(self, channel: int, bundle: Bundle, parent: Hashable) -> AsyncIterator[Any]:
        message = self._message(protocol.ADD, pickle.dumps((channel, bundle, True)))
        bundle.clear()
        groups: AsyncIterator[Any] = aiter(self._stub.HandleRequestStreaming(message))
        return groups

    async def read(self, group: Any) -> Any:
        if group.is_error:
            raise NotUnderstood
        return pickle.loads(group.serialized_message)

    async def say(self, verb: str, *details: Any) -> Any:
        return await self.read(await self._stub.HandleRequest(self._message(verb, *details)))

    def fetch(self, key: int) -> Any:
        return self._stub.HandleRequest(self._message(protocol.FETCH, key))

    def error_of(self, packed: bytes) -> BaseException:
        error: BaseException = AioRpcError(
            StatusCode.UNKNOWN, Metadata(), Metadata(), packed.decode()
        )
        return error

    def cancellation(self) -> BaseException:
        return asyncio.CancelledError()

    def _message(self, verb: str, *details: Any) -> Any:
        return ASGIRequest(
            pickled_request_metadata=self._metadata,
            request_args=pickle.dumps((verb, self._name, *details)),
            request_kwargs=pickle.dumps({}),
        )


class BundlingStub:
    """What Ray's wrapper of a replica takes for a gRPC stub."""

    def __init__(self, replica: Any, actor: ActorLink) -> None:
        self.sender = Sender(GrpcLink(replica.stub, actor))
        self._wrapper = gRPCReplicaWrapper(self, replica.actor_id)
        self.made: tuple[Reply, Outgoing]

    def prepare(self, pending: Any) -> Prepared | None:
        try:
            result = self._wrapper.send_request_python(pending, with_rejection=True)
        except Exception:
            # It is too large, or Ray's path raises the error that the caller expects.
            self.sender.pause()
            return None
        made = vars(self).pop("made")
        return result, made[0], partial(self.sender.send, *made)

    def HandleRequestWithRejection(self, message: Any) -> Any:
        return UnaryCall(self.sender, self._take(message, is_stream=False))

    def HandleRequestWithRejectionStreaming(self, message: Any) -> Any:
        return StreamCall(self.sender, self._take(message, is_stream=True))

    def _take(self, message: Any, is_stream: bool) -> Reply:
        if len(content := message.SerializeToString()) > wire.LARGEST_PAYLOAD:
            raise OverflowError
        self.made = self.sender.new_reply(), Outgoing.of((content, is_stream), len(content))
        return self.made[0]


class BundledCall:
    """Stands in for the `grpc.aio.Call` of a bundled request, as far as Ray uses one."""

    def __init__(self, sender: Sender, reply: Reply) -> None:
        self._sender, self._reply = sender, reply
        self._is_cancelled = False

    async def initial_metadata(self) -> Any:
        if not self._reply.acknowledgement:
            return {}
        accepted, load = self._reply.acknowledgement
        return {"accepted": str(int(accepted)), "num_ongoing_requests": str(load)}

    async def code(self) -> Any:
        return StatusCode.OK

    async def details(self) -> str:
        return ""

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._reply.when_ended(lambda _: callback(self))

    def cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        if not (self._is_cancelled or self._is_over()):
            self._is_cancelled = True
            with suppress(RuntimeError):  # The router's loop has closed.
                self._sender.loop.call_soon_threadsafe(self._sender.abandon, self._reply)

    def _is_over(self) -> bool:
        return self._reply.has_ended

    async def _until(self, ready: Callable[[], bool]) -> None:
        await self._unless_cancelled(partial(self._reply.until, ready))

    async def _unless_cancelled(self, wait: Callable[[], Awaitable[None]]) -> None:
        try:
            if not self._is_cancelled:
                await wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._is_cancelled:
            raise asyncio.CancelledError

    async def _fetched(self, call: Any) -> bytes:
        try:
            return await self._sender.link.read(await call)
        except BaseException:
            self.cancel()
            raise

    async def _raise_if_failed(self) -> None:
        error, acknowledgement = self._reply.error, self._reply.acknowledgement
        if error is None or (acknowledgement and not acknowledgement[0]):
            return
        if isinstance(error, AioRpcError):
            # Ray reads from it whether this request was accepted.
            heard = Metadata(*(await self.initial_metadata()).items())
            raise AioRpcError(error.code(), heard, Metadata(), error.details())
        raise error


class UnaryCall(BundledCall):
    """Like gRPC's, it is connected only once it has its answer. Cancellation depends on that."""

    async def wait_for_connection(self) -> None:
        await self._until(self._is_over)
        await self._raise_if_failed()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._response().__await__()

    async def _response(self) -> Any:
        await self.wait_for_connection()
        value = self._reply.values[0]
        return ASGIResponse.FromString(
            value if type(value) is bytes else await self._fetched(value)
        )


class StreamCall(BundledCall):
    """It tells the replica how much has been read, as HTTP/2's flow control would."""

    _read = 0

    async def wait_for_connection(self) -> None:
        await self._until(self._reply.is_acknowledged)
        if not self._reply.acknowledgement:
            await self._raise_if_failed()

    def __aiter__(self) -> "StreamCall":
        return self

    async def __anext__(self) -> Any:
        reply = self._reply
        await self._unless_cancelled(reply.until_the_next_chunk)
        if not reply.values:
            await self._raise_if_failed()
            raise StopAsyncIteration
        if type(content := reply.values.popleft()) is not bytes:
            content = await self._fetched(content)
        self._read += len(content) + wire.EVENT_BYTES
        if self._read >= wire.STREAM_WINDOW // 4:
            self._sender.tell(protocol.CREDIT, reply.number, self._read)
            self._read = 0
        return ASGIResponse.FromString(content)

    def _is_over(self) -> bool:
        return self._reply.has_ended and not self._reply.values


class GrpcHost:
    """Does for each request of a bundle what gRPC's server does for one that comes alone."""

    has_flow_control = True

    def __init__(self, replica: Any, receiver: Receiver) -> None:
        self._replica, self._receiver = replica, receiver

    async def handle(self, request: Any, bundled: Bundled) -> None:
        (content, is_stream), replica, receiver = request, self._replica, self._receiver
        message, context = ASGIRequest.FromString(content), _Context(receiver, bundled)
        if not is_stream:
            response = await replica.HandleRequestWithRejection(message, context)
            receiver.answer(bundled, response.SerializeToString())
            return
        async with aclosing(
            replica.HandleRequestWithRejectionStreaming(message, context)
        ) as chunks:
            async for response in chunks:
                await receiver.send_chunk(bundled, response.SerializeToString())

    def pack(self, sealed: bytes) -> tuple[Any, int] | None:
        return (sealed, len(sealed)) if len(sealed) <= wire.LARGEST_PAYLOAD else None

    def pack_error(self, error: BaseException) -> bytes:
        """Ray sends a handler's errors as answers. These are of its own serialising."""
        return f"Unexpected {type(error)}: {error}".encode(errors="backslashreplace")

    def ends_the_actor(self, error: BaseException) -> bool:
        return False


class _Context:
    """Stands in for gRPC's context of a bundled call, as far as Ray uses one."""

    def __init__(self, receiver: Receiver, bundled: Bundled) -> None:
        self._receiver, self._bundled = receiver, bundled

    async def send_initial_metadata(self, pairs: list[tuple[str, str]]) -> None:
        said = dict(pairs)
        accepted, load = said["accepted"] == "1", int(said["num_ongoing_requests"])
        await self._receiver.acknowledge(self._bundled, accepted, load)
