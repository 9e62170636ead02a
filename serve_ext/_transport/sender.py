"""The router's end: gathers the requests for one replica into bundles, and sorts the replies.

Gathering is Nagle's algorithm (RFC 896). A request goes at once unless an earlier bundle has yet to
be acknowledged, so bundles grow with the load and a lone request never waits. Bundles share a
channel, so answers are grouped by when they are ready and not by when their requests came.
"""

import asyncio
import itertools
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any, NamedTuple, Protocol

from serve_ext._core import protocol
from serve_ext._log import contained
from serve_ext._transport import wire
from serve_ext._transport.reply import Reply, wake

# On a slow network, requests wait no longer than this for an earlier bundle's acknowledgement.
_LONGEST_WAIT_S = 0.02
# Large values and results that are passed on are cheaper on Ray's path. After one, we keep to it.
_PAUSE_S = 10.0
# Ray remembers each object of a stream until its end, so an older channel takes no more bundles.
_CHANNEL_S = 10.0


# Calls back on the router's loop, once data that is in this process has reached its requests.
CatchUp = Callable[[Callable[[], None]], None]
Bundle = list[tuple[int, Any]]


class NotUnderstood(Exception):
    """The replica no longer takes bundles. It ran nothing that it has not acknowledged."""


class Link(Protocol):
    """The way to one replica's actor."""

    async def greet(self) -> bool | None:
        """Whether the replica takes bundles. None if it could not be asked."""

    def open(self, channel: int, bundle: Bundle, parent: Hashable) -> AsyncIterator[Any]:
        """Yields something to `read` for each group."""

    async def read(self, group: Any) -> bytes: ...

    async def say(self, verb: str, *details: Any) -> Any: ...

    def fetch(self, key: int) -> Any: ...

    def error_of(self, packed: Any) -> BaseException: ...

    def cancellation(self) -> BaseException: ...


class Outgoing(NamedTuple):
    """A request that is ready for a bundle."""

    # Gives it and its size in bytes as it leaves, as more of an HTTP body may have come by then.
    build: Callable[[], tuple[Any, int]]
    catch_up: CatchUp | None = None
    # The Ray task whose cancellation must reach it. Only that task's requests share its bundle.
    parent: Hashable = None

    @classmethod
    def of(cls, request: Any, size: int, parent: Hashable = None) -> "Outgoing":
        """Wrap a request that is built already."""
        return cls(lambda: (request, size), None, parent)


class _Channel:
    """The router's end of one streaming call."""

    def __init__(self, number: int, opened_at: float) -> None:
        self.number, self.opened_at = number, opened_at
        self.replies: dict[int, Reply] = {}
        # The requests that the replica has yet to mention, with their sizes.
        self.unheard: dict[Reply, tuple[Any, int]] = {}


class Sender:
    """One router's bundles to one replica. All its methods run on the router's loop."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._outbox: dict[Reply, Outgoing] = {}
        self._catch_up: CatchUp | None = None
        self._is_catching_up = False
        self._to_cancel: list[int] = []
        # By their parent. Only those that the replica is known to have.
        self._channels: dict[Hashable, _Channel] = {}
        # The first request of each bundle that is on its way.
        self._unacknowledged: set[Reply] = set()
        self._due: asyncio.Handle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_understood: bool | None = None
        self._paused_until = 0.0

    def is_open(self) -> bool:
        if self.loop.time() < self._paused_until:
            return False
        if self._is_understood is None and not self._tasks:
            self.start(self._greet())
        return bool(self._is_understood)

    def pause(self) -> None:
        self._paused_until = self.loop.time() + _PAUSE_S

    def new_reply(self) -> Reply:
        return Reply(next(self._numbers))

    def send(self, reply: Reply, request: Outgoing) -> None:
        """Queue the request for a bundle.

        From here on, whatever goes wrong ends up in the reply.
        """
        self._outbox[reply] = request
        self._catch_up = request.catch_up or self._catch_up
        if len(self._outbox) >= wire.MOST_REQUESTS:
            self._flush()
        elif self._due is None and not self._is_catching_up:
            # After this turn of the loop at the soonest, which may bring more requests.
            wait_s = _LONGEST_WAIT_S if self._unacknowledged else 0
            self._due = self.loop.call_later(wait_s, self._depart)

    def cancel(self, reply: Reply) -> None:
        if reply.has_ended:
            for move in reply.moves:
                move.cancel()
            if reply.successor:
                reply.successor.cancel()
        if reply.has_ended or reply.is_cancelled:
            return
        reply.is_cancelled = True
        if self._outbox.pop(reply, None):
            reply.end(self.link.cancellation())
            wake([reply])
        elif reply.acknowledgement:
            # Any sooner, the message might overtake the bundle.
            self._cancel_soon(reply.number)

    def abandon(self, reply: Reply) -> None:
        """Cancel it, and end it here at once, as gRPC does."""
        self.cancel(reply)
        if not reply.has_ended:
            reply.end(self.link.cancellation())
        wake([reply])

    def tell(self, verb: str, *details: Any) -> None:
        """If it fails, so does the channel, and that is where requests hear of it."""

        async def say() -> None:
            with suppress(Exception):
                await self.link.say(verb, *details)

        self.start(say())

    def hand_over(self, reply: Reply) -> None:
        """Have the rest of the request served by an actor call of its own."""
        if reply.take_over and not (reply.moves or reply.is_readable()):
            self._move(reply, reply.take_over)

    def _move(self, reply: Reply, find_successor: Callable[[], Awaitable[Any]]) -> None:
        async def move() -> None:
            try:
                reply.successor = await find_successor() or reply.successor
            except Exception as error:
                reply.error = error

        def moved(task: asyncio.Task[None]) -> None:
            reply.moves.remove(task)
            wake([reply])

        reply.moves.add(task := self.start(move()))
        task.add_done_callback(moved)

    def _cancel_soon(self, number: int) -> None:
        if not self._to_cancel:
            self.loop.call_soon(self._send_cancellations, context=Context())
        self._to_cancel.append(number)

    def _send_cancellations(self) -> None:
        numbers, self._to_cancel = self._to_cancel, []
        self.tell(protocol.CANCEL, numbers)

    def start(self, work: Any) -> asyncio.Task[None]:
        # In an empty context, or Ray would cancel the whole bundle with the first one's parent.
        self._tasks.add(task := Context().run(self.loop.create_task, work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _greet(self) -> None:
        self._is_understood = await self.link.greet()
        if self._is_understood is None:
            self.pause()

    def _depart(self) -> None:
        if self._is_catching_up:
            return
        if self._catch_up:
            with contained("waiting for a request's body"):
                self._catch_up(self._caught_up)
                self._is_catching_up = True
        if not self._is_catching_up:
            self._flush()

    def _caught_up(self) -> None:
        self._is_catching_up = False
        self._flush()

    def _flush(self) -> None:
        if self._due:
            self._due.cancel()
        outbox, self._outbox, self._due, self._catch_up = self._outbox, {}, None, None
        filling: dict[Hashable, tuple[dict[Reply, tuple[Any, int]], int]] = {}
        for reply, (build, _, parent) in outbox.items():
            try:
                built = _, size = build()
            except Exception as error:
                reply.end(error)
                wake([reply])
                continue
            bundle, room = filling.get(parent, ({}, 0))
            if size > room:
                bundle, room = {}, wire.MOST_BYTES
                self._unacknowledged.add(reply)
                # It starts on the next turn of the loop, by when the bundle is whole.
                self.start(self._deliver(bundle, parent))
            bundle[reply], filling[parent] = built, (bundle, room - size)

    async def _deliver(self, requests: dict[Reply, tuple[Any, int]], parent: Hashable) -> None:
        channel, now = self._channels.get(parent), self.loop.time()
        if is_new := channel is None or now - channel.opened_at > _CHANNEL_S:
            channel = _Channel(next(self._numbers), now)
        assert channel is not None
        channel.unheard.update(requests)
        channel.replies.update((reply.number, reply) for reply in requests)
        replies, bundle = list(requests), [(r.number, each) for r, (each, _) in requests.items()]
        requests.clear()
        if is_new:
            await self._listen(channel, bundle, parent)
            return
        try:
            await self.link.say(protocol.ADD, channel.number, bundle)
        except Exception as error:
            self._lost(channel, [each for each in replies if each in channel.unheard], error)

    async def _listen(self, channel: _Channel, bundle: Bundle, parent: Hashable) -> None:
        group, read, reported = None, 0, 0
        try:
            async for group in self.link.open(channel.number, bundle, parent):
                events, is_held_up = pickle.loads(content := await self.link.read(group))
                if (read := read + len(content)) - reported >= wire.CHANNEL_WINDOW // 2:
                    self.tell(protocol.READ, channel.number, reported := read)
                if channel.opened_at >= self._channels.get(parent, channel).opened_at:
                    self._channels[parent] = channel
                if is_held_up:
                    self.pause()
                self._sort(events, channel)
        except Exception as error:
            for reply in channel.replies.values():
                reply.failed_object = group
            self._lost(channel, list(channel.replies.values()), error)
        except asyncio.CancelledError:
            self._lost(channel, list(channel.replies.values()), self.link.cancellation())
            raise
        finally:
            if self._channels.get(parent) is channel:
                del self._channels[parent]
        # These crossed the channel's end on their way, and so have not run.
        crossed, channel.unheard = channel.unheard, {}
        self._heard_of(crossed)
        for reply, built in crossed.items():
            self.send(reply, Outgoing.of(*built, parent))

    def _lost(self, channel: _Channel, replies: list[Reply], error: BaseException) -> None:
        if is_refusal := isinstance(error, NotUnderstood):
            self._is_understood = False
        for reply in replies:
            del channel.replies[reply.number]
            if channel.unheard.pop(reply, None) and is_refusal:
                # So that the router sends it again.
                reply.acknowledgement = (False, 0)
            reply.end(error)
        wake(replies)
        self._heard_of(replies)

    def _heard_of(self, replies: Iterable[Reply]) -> None:
        if self._unacknowledged:
            self._unacknowledged.difference_update(replies)
            if not self._unacknowledged:
                self._depart()

    def _sort(self, events: list[tuple[int, int, Any]], channel: _Channel) -> None:
        changed: list[Reply] = []
        try:
            for number, event, detail in events:
                if reply := channel.replies.get(number):
                    changed.append(reply)
                    if event == wire.VALUE:
                        reply.values.append(detail)
                    else:
                        self._follow(reply, event, detail, channel)
        finally:
            wake(changed)
            self._heard_of(changed)

    def _follow(self, reply: Reply, event: int, detail: Any, channel: _Channel) -> None:
        channel.unheard.pop(reply, None)
        if event == wire.ACKNOWLEDGED:
            reply.acknowledgement = detail
            if reply.is_cancelled:
                self._cancel_soon(reply.number)
        elif event == wire.HELD:
            self.pause()
            reply.values.append(self.link.fetch(detail))
        else:
            if event == wire.ABORTED:
                # What its caller then sees depends on Ray's release, so Ray decides.
                self.hand_over(reply)
            elif event == wire.RETURNED and reply.resend and not reply.is_cancelled:
                self._move(reply, reply.resend)
            reply.packed_error = detail
            error = None if event == wire.ENDED else self.link.cancellation()
            del channel.replies[reply.number]
            reply.end(self.link.error_of(detail) if detail else error)
