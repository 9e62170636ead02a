"""Turns a bundled stream into Ray's own generator of references. Both ends are here.

Only an actor call has one, and the caller cannot wait to learn which chunks are on their way. So
the stream goes on as it is, and the router hands what is unread to a call that yields it again.
Later streams take Ray's path.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray

from serve_ext._core import protocol
from serve_ext._ray.bundles import codec
from serve_ext._ray.bundles.by_actor import ActorLink
from serve_ext._transport.receiver import Receiver
from serve_ext._transport.reply import Reply
from serve_ext._transport.sender import Sender

# The call that yields a stream may start after the last of it has come.
_CROSSING_S = 60.0


def as_references(sender: Sender, link: ActorLink, reply: Reply) -> tuple[Any, Future[None]]:
    """The generator, and when its call has started. Any thread may ask.

    Until then `ray.cancel` would end the call unseen by the replica, and the stream would run on.
    """
    has_started: Future[None] = Future()

    async def forward() -> None:
        has_ended = False
        with suppress(Exception):  # The replica has gone, and the generator says so.
            try:
                # An actor starts one caller's calls in their order.
                await link.say(protocol.RELAY, reply.number, [], None)
            finally:
                has_started.set_result(None)
            while not has_ended:
                await reply.until(reply.is_readable)
                values = [reply.values.popleft() for _ in range(len(reply.values))]
                has_ended = reply.has_ended
                end = (bool(reply.error), reply.packed_error) if has_ended else None
                await link.say(protocol.RELAY, reply.number, values, end)

    sender.pause()
    objects = link.stream(protocol.RELAY, reply.number)
    has_started.set_running_or_notify_cancel()
    sender.loop.call_soon_threadsafe(lambda: sender.start(forward()))
    return objects, has_started


class Relays:
    """Keeps the streams that one replica hands over from a bundle to a call of their own."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._queues: defaultdict[tuple[str, int], asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    def hear(self, router: str, number: int, values: list[Any], end: Any) -> None:
        self._queues[router, number].put_nowait((values, end))
        if end:
            loop = asyncio.get_running_loop()
            loop.call_later(_CROSSING_S, self._queues.pop, (router, number), None)

    async def yield_again(self, router: str, number: int) -> AsyncIterator[Any]:
        queue, end = self._queues[router, number], None
        try:
            while not end:
                values, end = await queue.get()
                for each in values:
                    yield await each if isinstance(each, ray.ObjectRef) else codec.unopened(each)
        finally:
            self._receiver.cancel(router, [number])
        has_failed, packed = end
        if has_failed:
            raise codec.unpack_error(packed) if packed else asyncio.CancelledError
