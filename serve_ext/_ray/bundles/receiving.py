"""Gives a replica's bundles to the receiver, and their requests to Ray's own request handling."""

import asyncio
import pickle
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from contextvars import Context
from functools import partial
from typing import Any

import ray

from serve_ext._core import protocol
from serve_ext._core.stats import STATS
from serve_ext._log import contained
from serve_ext._ray import features
from serve_ext._ray.bundles import body
from serve_ext._ray.bundles.by_actor import ActorHost
from serve_ext._ray.bundles.by_grpc import GrpcHost
from serve_ext._ray.bundles.relay import Relays
from serve_ext._ray.names import ReplicaQueueLengthInfo
from serve_ext._ray.this_replica import here
from serve_ext._replica.served import being_served
from serve_ext._transport.receiver import Bundled, Receiver

_DRAIN_POLL_S = 0.01
_SWEEP_EVERY_S = 0.05


class Bundles:
    """Holds all that one replica needs to receive bundles and to answer them."""

    def __init__(self, replica: Any) -> None:
        has_own_loop = replica._user_callable_wrapper._run_user_code_in_separate_thread
        self.receiver = receiver = Receiver(shares_its_loop=not has_own_loop)
        self.by_actor, self.by_grpc = ActorHost(replica, receiver), GrpcHost(replica, receiver)
        self.relays, self.tasks = Relays(receiver), Tasks()
        self.sizes = STATS.series("serve_ext_bundle_size")


# This replica's, from when a router has first greeted it.
bundles: Bundles | None = None


def let_go() -> None:
    global bundles
    bundles = None


def hear(verb: str, router: str, *details: Any) -> Any:
    global bundles
    if verb == protocol.GREET and not bundles and features.BUNDLES in here.profile.features:
        bundles = Bundles(here.ray_replica)
    if not bundles:
        if verb == protocol.GREET:
            return False
        raise RuntimeError("This replica no longer takes bundles.")
    if verb == protocol.FETCH:
        return bundles.receiver.fetch(*details)
    if verb == protocol.ADD:
        bundles.sizes.add(len(details[1]))
        bundles.receiver.add(router, *details)
    elif verb == protocol.CANCEL:
        bundles.receiver.cancel(router, *details)
    elif verb == protocol.CREDIT:
        bundles.receiver.credit(router, *details)
    elif verb == protocol.READ:
        bundles.receiver.read(router, *details)
    elif verb == protocol.RELAY:
        bundles.relays.hear(router, *details)
    return True


def serve_channel(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if not (bundles and args and args[0].call_method == protocol.TOKEN):
        return wrapped(*args, **kwargs)
    metadata, verb, router, detail = args
    if verb == protocol.RELAY:
        return bundles.relays.yield_again(router, detail)
    channel, bundle, lingers = pickle.loads(detail)
    bundles.sizes.add(len(bundle))
    host = bundles.by_actor if metadata._by_reference else bundles.by_grpc
    return bundles.receiver.serve(host, router, channel, bundle, lingers)


def hand_over(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    async def outputs(receiver: Receiver) -> AsyncGenerator[Any, None]:
        async with aclosing(receiver.hand_over(*args[1:])) as steps:
            yield ReplicaQueueLengthInfo(await anext(steps), 0)
            async for result in steps:
                yield result

    if bundles and args and args[0].call_method == protocol.TOKEN:
        return outputs(bundles.receiver)
    return wrapped(*args, **kwargs)


def receive_for(bundled: Bundled, from_proxy: Any) -> Any:
    """ASGI's `receive` for a bundled HTTP request."""
    content, bundled.body = bundled.body, None
    if content is None:
        return body.Fetched(from_proxy, bundled)
    return body.Carried(content, from_proxy, bundled)


def adopt_task(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    submitted = wrapped(*args, **kwargs)
    if bundles and (request := being_served()) and (parent := request.bundle):
        with contained("noting a request's task"):
            if parent.adopts:
                bundles.tasks.adopt(parent, submitted)
    return submitted


async def drain(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    """A request stops counting when it ends, which is before its answer has left in a group."""
    await wrapped(*args, **kwargs)
    while bundles and bundles.receiver.owes_answers():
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
