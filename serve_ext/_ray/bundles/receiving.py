"""Gives a replica's bundles to the receiver, and their requests to Ray's own request handling."""

import asyncio
import pickle
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import Context
from functools import partial
from typing import Any

import ray
from ray.exceptions import AsyncioActorExit
from ray.serve._private.common import ReplicaQueueLengthInfo, StreamingHTTPRequest

from serve_ext._core import protocol
from serve_ext._core.request import current
from serve_ext._core.stats import STATS
from serve_ext._log import contained
from serve_ext._ray.bundles import body, codec
from serve_ext._ray.metadata import request_of
from serve_ext._ray.this_replica import here
from serve_ext._transport.receiver import Bundled, Receiver

_DRAIN_POLL_S = 0.01
_SWEEP_EVERY_S = 0.05


class BundleHost:
    """Does for each request of a bundle what Ray's actor does for one that comes alone."""

    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self.receiver, self.tasks = Receiver(self), Tasks()
        self.sizes = STATS.series("serve_ext_bundle_size")

    seal = staticmethod(codec.seal)
    pack = staticmethod(codec.pack)
    pack_error = staticmethod(codec.pack_error)

    async def handle(self, request: Any, bundled: Bundled) -> AsyncGenerator[Any, None]:
        pickled_metadata, packed_args, packed_kwargs, content = request
        metadata = pickle.loads(pickled_metadata)
        request_of(metadata).bundle, bundled.body = bundled, content
        args = [codec.unpack(each) for each in packed_args]
        kwargs = {name: codec.unpack(each) for name, each in packed_kwargs.items()}
        if metadata.is_http_request or metadata.is_grpc_request:
            args = [pickle.loads(args[0])]
        if content is not None:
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


def hear(verb: str, router: str, *details: Any) -> Any:
    if verb == protocol.GREET and not here.bundles and "transport" in here.profile.features:
        # Groups leave from the replica's loop, so a handler that blocked it would hold them up.
        has_own_loop = here.rays._user_callable_wrapper._run_user_code_in_separate_thread
        here.bundles = BundleHost(here.rays) if has_own_loop else None
    if not (host := here.bundles):
        return False
    if verb == protocol.FETCH:
        return host.receiver.fetch(*details)
    if verb == protocol.CANCEL:
        host.receiver.cancel(router, *details)
    return True


def serve_bundle(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not ((host := here.bundles) and args and args[0].call_method == protocol.TOKEN):
        return wrapped(*args, **kwargs)
    router, bundle = pickle.loads(args[1])
    host.sizes.add(len(bundle))
    return host.receiver.serve(router, bundle)


def hand_over(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    async def outputs(receiver: Receiver) -> AsyncGenerator[Any, None]:
        async with aclosing(receiver.hand_over(*args[1:])) as steps:
            yield ReplicaQueueLengthInfo(await anext(steps), 0)
            async for result in steps:
                yield result

    if (host := here.bundles) and args and args[0].call_method == protocol.TOKEN:
        return outputs(host.receiver)
    return wrapped(*args, **kwargs)


def receive_for(bundled: Bundled, from_proxy: Any) -> Any:
    """ASGI's `receive` for a bundled HTTP request."""
    content, bundled.body = bundled.body, None
    if content is None:
        return body.Fetched(from_proxy, bundled)
    return body.Carried(content, from_proxy, bundled)


def adopt_task(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    submitted = wrapped(*args, **kwargs)
    if (host := here.bundles) and (request := current.get()) and (parent := request.bundle):
        with contained("noting a request's task"):
            if parent.adopts:
                host.tasks.adopt(parent, submitted)
    return submitted


async def drain(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    """A request stops counting when it ends, which is before its answer has left in a group."""
    await wrapped(*args, **kwargs)
    while (host := here.bundles) and host.receiver.owes_answers():
        await asyncio.sleep(_DRAIN_POLL_S)


class Tasks:
    """The Ray tasks and actor calls that bundled requests have made, so that they can be cancelled.

    That takes a live reference, which also keeps the task's result in memory. So each is let go as
    soon as its task is seen to have ended.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._watched: dict[Any, tuple[Bundled, Callable[[], None]]] = {}
        self._is_sweeping = False

    def adopt(self, parent: Bundled, submitted: Any) -> None:
        first = submitted[0] if isinstance(submitted, list) and submitted else submitted
        if isinstance(first, ray.ObjectRefGenerator):
            first = first.completed()
        if isinstance(first, ray.ObjectRef):
            parent.adopt(cancel := partial(_cancel, first))
            self._watched[first] = parent, cancel
            if not self._is_sweeping:
                self._loop.call_soon_threadsafe(self._sweep_soon, context=Context())

    def _sweep_soon(self) -> None:
        if self._watched and not self._is_sweeping:
            self._is_sweeping = True
            self._loop.call_later(_SWEEP_EVERY_S, self._sweep)

    def _sweep(self) -> None:
        self._is_sweeping, watched = False, self._watched.copy()
        with contained("looking for a request's finished tasks"):
            ended = set(
                ray.wait([*watched], num_returns=len(watched), timeout=0, fetch_local=False)[0]
            )
            for reference, (parent, cancel) in watched.items():
                if reference in ended or cancel not in parent.children:
                    parent.release(cancel)
                    del self._watched[reference]
        self._sweep_soon()


def _cancel(reference: Any) -> None:
    with contained("cancelling a request's task"):
        ray.cancel(reference)
