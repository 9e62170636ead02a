"""Gives a replica's bundles to the receiver, and their requests to Ray's own request handling."""

import asyncio
import pickle
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial
from typing import Any

from ray.exceptions import AsyncioActorExit
from ray.serve._private.common import ReplicaQueueLengthInfo, StreamingHTTPRequest

from serve_ext._transport import family, wire
from serve_ext._transport.adapter import body, codec, errors
from serve_ext._transport.adapter.metrics import BundleMetric
from serve_ext._transport.adapter.tasks import Tasks
from serve_ext._transport.receiver import Receiver
from serve_ext.extension import contained, is_marked

# On Ray's Replica.
_HOST = "_serve_ext_bundles"
_DRAIN_POLL_S = 0.01
_body: ContextVar[bytes | None] = ContextVar("body", default=None)
# There is one replica in a process.
_tasks: list[Tasks] = []


class _Host:
    """Does for each request of a bundle what Ray's actor does for one that comes alone."""

    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self.receiver = Receiver(self)
        self.metric = BundleMetric()
        _tasks[:] = [Tasks()]

    seal = staticmethod(codec.seal)
    pack = staticmethod(codec.pack)
    pack_error = staticmethod(errors.pack)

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

    def ends_the_actor(self, error: BaseException) -> bool:
        return isinstance(error, AsyncioActorExit)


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


def hand_over(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    async def outputs() -> AsyncGenerator[Any, None]:
        async with aclosing(vars(replica)[_HOST].receiver.hand_over(*args[1:])) as steps:
            yield ReplicaQueueLengthInfo(await anext(steps), 0)
            async for result in steps:
                yield result

    is_ours = args and args[0].call_method == wire.TOKEN and _HOST in vars(replica)
    return outputs() if is_ours else wrapped(*args, **kwargs)


async def hear(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    if args[1:] != (wire.TOKEN,):
        return await wrapped(*args, **kwargs)
    verb, router, numbers = args[0]
    if verb == wire.GREET and _HOST not in vars(replica) and _can_take_bundles(replica):
        vars(replica)[_HOST] = _Host(replica)
    if _HOST not in vars(replica):
        return False
    receiver = vars(replica)[_HOST].receiver
    if verb == wire.FETCH:
        return receiver.fetch(*numbers)
    receiver.cancel(router, numbers)
    return True


def _can_take_bundles(replica: Any) -> bool:
    """Groups leave from the replica's loop, so a handler that blocked it would hold them up."""
    has_own_loop = replica._user_callable_wrapper._run_user_code_in_separate_thread
    return bool(has_own_loop) and is_marked(replica, "transport")


def begin_request(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    unpacked = wrapped(*args, **kwargs)
    with contained("beginning a request"):
        if args[0].is_http_request and (parent := family.current.get()):
            (scope, from_proxy), *rest = unpacked
            content = _body.get()
            _body.set(None)
            kind = body.Fetched if content is None else partial(body.Carried, content)
            return (scope, kind(from_proxy, parent)), *rest
    return unpacked


def adopt_task(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    submitted = wrapped(*args, **kwargs)
    if (parent := family.current.get()) and parent.adopts:
        with contained("noting a request's task"):
            _tasks[0].adopt(parent, submitted)
    return submitted


async def drain(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> None:
    """A request stops counting when it ends, which is before its answer has left in a group."""
    await wrapped(*args, **kwargs)
    while (host := vars(replica).get(_HOST)) and host.receiver.owes_answers():
        await asyncio.sleep(_DRAIN_POLL_S)
