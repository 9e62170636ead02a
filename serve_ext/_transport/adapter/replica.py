"""Gives a replica's bundles to the receiver, and their requests to Ray's own request handling."""

import asyncio
import pickle
import traceback
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import ray
from ray.exceptions import AsyncioActorExit, RayTaskError
from ray.serve._private.common import StreamingHTTPRequest

from serve_ext._transport import family, wire
from serve_ext._transport.adapter import body, codec
from serve_ext._transport.adapter.metrics import BundleMetric
from serve_ext._transport.family import Family
from serve_ext._transport.receiver import Receiver
from serve_ext.extension import contained, is_marked

# On Ray's Replica.
_HOST = "_serve_ext_bundles"
_DRAIN_POLL_S = 0.01
_body: ContextVar[bytes | None] = ContextVar("body", default=None)


class _Host:
    """Does for each request of a bundle what Ray's actor does for one that comes alone."""

    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self.receiver = Receiver(self)
        self.metric = BundleMetric()

    pack = staticmethod(codec.pack)

    async def handle(self, request: Any) -> AsyncGenerator[Any, None]:
        pickled_metadata, packed_args, packed_kwargs, content = request
        metadata = pickle.loads(pickled_metadata)
        args = [codec.unpack(each) for each in packed_args]
        kwargs = {name: codec.unpack(each) for name, each in packed_kwargs.items()}
        if metadata.is_http_request or metadata.is_grpc_request:
            args = [pickle.loads(args[0])]
        if content is not None:
            _body.set(content)
            args = [_asking_late(args[0])]
        outputs = self._replica.handle_request_with_rejection(metadata, *args, **kwargs)
        async with aclosing(outputs):
            load = await anext(outputs)
            yield load.accepted, load.num_ongoing_requests
            async for value in outputs:
                if metadata.is_grpc_request:
                    value = metadata.grpc_context, value.SerializeToString()
                yield value

    def failure(self, error: BaseException) -> Any:
        if isinstance(error, AsyncioActorExit):
            raise error  # Ray must see it end an actor task.
        cause = error.cause if isinstance(error, RayTaskError) else error
        trace = "".join(traceback.format_exception(error))
        worker = ray._private.worker.global_worker
        actor = repr(worker.actors[worker.actor_id])
        method = "handle_request_with_rejection"
        return RayTaskError(method, trace, cause, actor_repr=actor, actor_id=worker.actor_id.hex())


def _asking_late(request: Any) -> Any:
    """Ray looks the proxy's actor up for each request, and most of ours never need it."""
    return StreamingHTTPRequest(
        request.asgi_scope, receive_asgi_messages=lambda each: request.receive_asgi_messages(each)
    )


def serve_bundle(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    if not (args and args[0].call_method == wire.TOKEN and _HOST in vars(replica)):
        return wrapped(*args, **kwargs)
    host, (router, bundle) = vars(replica)[_HOST], pickle.loads(args[1])
    host.metric.record(len(bundle))
    return host.receiver.serve(router, bundle)


async def hear(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    if args[1:] != (wire.TOKEN,):
        return await wrapped(*args, **kwargs)
    verb, router, numbers = args[0]
    if verb == wire.GREET and _HOST not in vars(replica) and is_marked(replica, "transport"):
        vars(replica)[_HOST] = _Host(replica)
    if _HOST not in vars(replica):
        return False
    receiver = vars(replica)[_HOST].receiver
    if verb == wire.COLLECT:
        return await receiver.collect(router, *numbers)
    receiver.cancel(router, numbers)
    return True


def begin_request(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    unpacked = wrapped(*args, **kwargs)
    with contained("beginning a request"):
        if not (parent := family.current.get()):
            if args[0]._by_reference and is_marked(replica, "transport"):
                family.current.set(Family(is_bundled=False))
        elif (content := _body.get()) is not None:
            _body.set(None)
            (scope, from_proxy), *rest = unpacked
            return (scope, body.Receive(content, from_proxy, parent)), *rest
    return unpacked


def cancel_children(_: Any) -> None:
    if parent := family.current.get():
        parent.cancel()


def adopt_task(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    submitted = wrapped(*args, **kwargs)
    if (parent := family.current.get()) and parent.is_bundled:
        with contained("noting a request's task"):
            first = submitted[0] if isinstance(submitted, list) and submitted else submitted
            if isinstance(first, ray.ObjectRefGenerator):
                first = first.completed()
            if isinstance(first, ray.ObjectRef):
                # By its id, as the reference would keep the task's result in memory.
                parent.adopt(partial(_cancel_task, first.binary()))
    return submitted


def _cancel_task(object_id: bytes) -> None:
    # Ray raises TypeError once the task's last reference is gone.
    with contained("cancelling a request's task"), suppress(TypeError):
        ray.cancel(ray.ObjectRef(object_id))


async def drain(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> None:
    """A request stops counting when it ends, which is before its answer has left in a group."""
    await wrapped(*args, **kwargs)
    while (host := vars(replica).get(_HOST)) and host.receiver.open_bundles:
        await asyncio.sleep(_DRAIN_POLL_S)
