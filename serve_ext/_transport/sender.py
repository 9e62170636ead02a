"""The router's end: gathers the requests for one replica into bundles, and sorts the replies.

Gathering is Nagle's algorithm (RFC 896). A request goes at once unless an earlier bundle has yet to
be acknowledged, so bundles grow with the load and a lone request never waits.
"""

import asyncio
import itertools
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextvars import Context
from typing import Any, NamedTuple, Protocol

from serve_ext._log import contained
from serve_ext._transport import wire
from serve_ext._transport.reply import Reply, wake

# On a slow network, requests wait no longer than this for an earlier bundle's acknowledgement.
_LONGEST_WAIT_S = 0.02
# Large values and results that are passed on are cheaper on Ray's path. After one, we keep to it.
_PAUSE_S = 10.0


# Calls back on the router's loop, once data that is in this process has reached its requests.
CatchUp = Callable[[Callable[[], None]], None]


class NotUnderstood(Exception):
    """The replica no longer takes bundles, and ran nothing of this one."""


class Link(Protocol):
    """The way to one replica's actor."""

    async def greet(self) -> bool | None:
        """Whether the replica takes bundles. None if it could not be asked."""

    def send(self, bundle: list[tuple[int, Any]], parent: Hashable) -> AsyncIterator[Any]:
        """Yields an awaitable for each group in the reply."""

    def cancel(self, numbers: list[int]) -> None: ...

    def fetch(self, key: int) -> Any: ...

    async def take_over(self, number: int, metadata: Any) -> Any: ...

    def error_of(self, packed: Any) -> BaseException: ...

    def cancellation(self) -> BaseException: ...


class Outgoing(NamedTuple):
    """A request that is ready for a bundle."""

    # Gives it and its size in bytes as it leaves, as more of an HTTP body may have come by then.
    build: Callable[[], tuple[Any, int]]
    catch_up: CatchUp | None = None
    # The Ray task whose cancellation must reach it. Only that task's requests share its bundle.
    parent: Hashable = None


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
        self._unacknowledged = 0
        self._due: asyncio.Handle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_understood: bool | None = None
        self._paused_until = 0.0

    def is_open(self) -> bool:
        if self.loop.time() < self._paused_until:
            return False
        if self._is_understood is None and not self._tasks:
            self._start(self._greet())
        return bool(self._is_understood)

    def pause(self) -> None:
        self._paused_until = self.loop.time() + _PAUSE_S

    def new_reply(self) -> Reply:
        return Reply(next(self._numbers))

    def send(self, reply: Reply, request: Outgoing) -> None:
        """From here on, whatever goes wrong ends up in the reply."""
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

        reply.moves.add(task := self._start(move()))
        task.add_done_callback(moved)

    def _cancel_soon(self, number: int) -> None:
        if not self._to_cancel:
            self.loop.call_soon(self._send_cancellations, context=Context())
        self._to_cancel.append(number)

    def _send_cancellations(self) -> None:
        numbers, self._to_cancel = self._to_cancel, []
        self.link.cancel(numbers)

    def _start(self, work: Any) -> asyncio.Task[None]:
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
        filling: dict[Hashable, tuple[dict[Reply, Any], int]] = {}
        for reply, (build, _, parent) in outbox.items():
            try:
                request, size = build()
            except Exception as error:
                reply.end(error)
                wake([reply])
                continue
            bundle, room = filling.get(parent, ({}, 0))
            if size > room:
                bundle, room = {}, wire.MOST_BYTES
                self._unacknowledged += 1
                # It starts on the next turn of the loop, by when the bundle is whole.
                self._start(self._deliver(bundle, parent))
            bundle[reply], filling[parent] = request, (bundle, room - size)

    async def _deliver(self, bundle: dict[Reply, Any], parent: Hashable) -> None:
        replies, is_acknowledged = {reply.number: reply for reply in bundle}, False
        error: BaseException | None = None
        group = None
        try:
            groups = self.link.send([(each.number, bundle[each]) for each in bundle], parent)
            bundle.clear()
            async for group in groups:
                self._sort(pickle.loads(await group), replies)
                if not is_acknowledged:
                    is_acknowledged = True
                    self._acknowledged()
        except NotUnderstood:
            self._is_understood = False
            for reply in replies.values():
                # As a refusal, so that the router sends it again.
                reply.acknowledgement = (False, 0)
        except Exception as failure:
            error = failure
            for reply in replies.values():
                reply.failed_object = group
        except asyncio.CancelledError:
            error = self.link.cancellation()
            raise
        finally:
            for reply in replies.values():
                reply.end(error)
            wake(replies.values())
            if not is_acknowledged:
                self._acknowledged()

    def _acknowledged(self) -> None:
        self._unacknowledged -= 1
        if not self._unacknowledged:
            self._depart()

    def _sort(self, events: list[tuple[int, int, Any]], replies: dict[int, Reply]) -> None:
        changed: list[Reply] = []
        try:
            for number, event, detail in events:
                changed.append(reply := replies[number])
                if event == wire.ACKNOWLEDGED:
                    reply.acknowledgement = detail
                    if reply.is_cancelled:
                        self._cancel_soon(number)
                elif event == wire.VALUE:
                    reply.values.append(detail)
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
                    replies.pop(number).end(self.link.error_of(detail) if detail else error)
        finally:
            wake(changed)
