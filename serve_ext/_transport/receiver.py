"""The replica's end: runs each request of a bundle in its own task."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from contextvars import Context
from typing import Any, Protocol

from serve_ext._transport import wire
from serve_ext._transport.outbox import Outbox, Promptness

# A message may cross a request's end on the way. Ray then still cancels that request's calls.
_CROSSING_S = 10.0
# A router fetches a value at once. One that has not done so by then has died.
_HELD_S = 600.0


class Host(Protocol):
    """What Serve's replica does for a bundle that has come by one of Ray's transports."""

    # Whether that transport holds a stream back for a slow reader.
    has_flow_control: bool

    async def handle(self, request: Any, bundled: "Bundled") -> None:
        """Calls the receiver's `acknowledge`, and then its `answer` for each value."""

    def pack(self, sealed: Any) -> tuple[Any, int] | None:
        """The packed value and its size. None if it has to travel on its own."""

    def pack_error(self, error: BaseException) -> bytes: ...

    def ends_the_actor(self, error: BaseException) -> bool: ...


class Bundled:
    """What an actor call of its own would be to a request of a bundle.

    When a caller cancels an actor call, Ray cancels the calls that it has made. A bundle is one
    call for many requests, so each keeps its own list of them. Any thread may add to that.
    """

    # None once it has ended. The task's context refers to this, and would keep both alive.
    task: asyncio.Task[None] | None = None

    def __init__(self, number: int, host: Host, outbox: Outbox) -> None:
        self.number, self.host, self.outbox = number, host, outbox
        # Of a stream: the bytes that its reader has yet to take, and the wait for that.
        self.unread = 0
        # The bytes that it has put into the outbox since it last made way for other streams.
        self.unsent = 0
        self.credited: asyncio.Future[None] | None = None
        # The HTTP body, if that came along, until the request takes it.
        self.body: bytes | None = None
        self.is_cancelled = self.has_answered = self.is_returned = False
        # Tasks that outlive the request still have its context, and must not pile calls up.
        self.adopts = True
        self.children: dict[Callable[[], object], None] = {}
        # For an actor call that has taken the request over, or yet may: (the result, the error).
        self.outcome: asyncio.Future[tuple[Any, BaseException | None]] | None = None

    def adopt(self, cancel: Callable[[], object]) -> None:
        if self.adopts:
            self.children[cancel] = None

    def release(self, cancel: Callable[[], object]) -> None:
        self.children.pop(cancel, None)

    def may_return(self) -> bool:
        return not (self.outcome or self.is_cancelled)

    def give_back(self) -> None:
        """Return the request to its router, which is safe as its handler has not started."""
        self.is_returned = self.has_answered = True
        self.cancel()

    def cancel(self) -> None:
        """Calls that it makes from now on, as in a `finally`, run to their end."""
        if not self.is_cancelled:
            self.is_cancelled, self.adopts = True, False
            for cancel in list(self.children):
                self.release(cancel)
                cancel()
            if self.task:
                self.task.cancel()


class Receiver:
    """Receives the bundles of every router that sends to one replica."""

    def __init__(self, shares_its_loop: bool) -> None:
        """`shares_its_loop` is True where the user's code runs on the receiver's event loop."""
        self._promptness = Promptness() if shares_its_loop else None
        self._channels: dict[tuple[str, int], tuple[Host, Outbox]] = {}
        self._running: dict[tuple[str, int], Bundled] = {}
        self._held: dict[int, tuple[Any, asyncio.TimerHandle]] = {}
        self._held_keys = itertools.count()

    def owes_answers(self) -> bool:
        return bool(self._channels or self._held)

    async def serve(
        self, host: Host, router: str, channel: int, bundle: list[tuple[int, Any]], lingers: bool
    ) -> AsyncIterator[bytes]:
        outbox = Outbox(self._promptness, lingers)
        self._channels[router, channel] = host, outbox
        try:
            self.add(router, channel, bundle)
            async with aclosing(outbox.groups()) as groups:
                async for group in groups:
                    yield group
        finally:
            del self._channels[router, channel]
            # A task that is cancelled before its first step could not tidy up.
            asyncio.get_running_loop().call_soon(self.cancel, router, outbox.numbers)

    def add(self, router: str, channel: int, bundle: list[tuple[int, Any]]) -> None:
        """If the channel has closed meanwhile, its router sends these again."""
        if found := self._channels.get((router, channel)):
            host, outbox = found
            for number, request in bundle:
                running = self._running[router, number] = Bundled(number, host, outbox)
                work = self._run(router, running, request)
                running.task = outbox.context.run(asyncio.create_task, work)
                outbox.numbers.add(number)
        bundle.clear()

    async def acknowledge(self, running: Bundled, accepted: bool, load: int) -> None:
        running.outbox.add(running.number, wire.ACKNOWLEDGED, (accepted, load))
        if accepted:
            # A router retries what was not acknowledged, so that must not have run.
            await running.outbox.departure()
            await running.outbox.after_the_answers()

    def answer(self, running: Bundled, sealed: Any) -> None:
        """Send a value.

        It is `sealed`, or serialised, so nothing can change it or fail to send it.
        """
        running.has_answered = True
        if running.outcome:
            running.outcome.set_result((sealed, None))
        elif packed := running.host.pack(sealed):
            running.outbox.add(running.number, wire.VALUE, *packed)
            running.unsent += packed[1] + wire.EVENT_BYTES
        else:
            key, loop = next(self._held_keys), asyncio.get_running_loop()
            self._held[key] = sealed, loop.call_later(_HELD_S, self.fetch, key, context=Context())
            running.outbox.add(running.number, wire.HELD, key)
            running.unsent += wire.LARGEST_PAYLOAD

    async def send_chunk(self, running: Bundled, sealed: Any) -> None:
        self.answer(running, sealed)
        is_heavy = running.unsent >= wire.MOST_BYTES
        if self._promptness or is_heavy:
            # The stream's next step may block this loop, or its chunks may crowd out the others'.
            await running.outbox.departure()
        if is_heavy:
            running.unsent = 0
            await running.outbox.until_the_router_keeps_up()
        if running.host.has_flow_control:
            running.unread += len(sealed) + wire.EVENT_BYTES
            while running.unread >= wire.STREAM_WINDOW:
                running.credited = asyncio.get_running_loop().create_future()
                await running.credited

    def read(self, router: str, channel: int, total: int) -> None:
        """The router has read so many bytes of a channel in all."""
        if found := self._channels.get((router, channel)):
            found[1].note_read(total)

    def credit(self, router: str, number: int, read: int) -> None:
        """A stream's reader has taken so many bytes more."""
        if running := self._running.get((router, number)):
            running.unread -= read
            if running.credited and not running.credited.done():
                running.credited.set_result(None)

    def cancel(self, router: str, numbers: Iterable[int]) -> None:
        for number in numbers:
            if running := self._running.get((router, number)):
                running.cancel()

    async def hand_over(self, router: str, number: int) -> AsyncGenerator[Any, None]:
        """Ends one unary request in an actor call of its own, as if it had come that way.

        First yields whether it can. If not, the result is on its way already.
        """
        running = self._running.get((router, number))
        if running is None or running.has_answered:
            yield False
            return
        outcome = running.outcome = running.outcome or asyncio.get_running_loop().create_future()
        try:
            yield True
            result, error = await asyncio.shield(outcome)
        finally:
            if not outcome.done():
                running.cancel()
        if error:
            raise error
        yield result

    def fetch(self, key: int) -> Any:
        sealed, expiry = self._held.pop(key)
        expiry.cancel()
        return sealed

    async def _run(self, router: str, running: Bundled, request: Any) -> None:
        try:
            await running.host.handle(request, running)
        except BaseException as error:
            self._fail(running, error)
        else:
            running.outbox.add(running.number, wire.ENDED)
        finally:
            self._end(router, running)

    def _fail(self, running: Bundled, error: BaseException) -> None:
        if running.host.ends_the_actor(error):
            running.outbox.exit(error)
            return
        event, packed = wire.ENDED, None
        if running.is_returned:
            event = wire.RETURNED
        elif isinstance(error, asyncio.CancelledError):
            event = wire.CANCELLED if running.is_cancelled else wire.ABORTED
        else:
            try:
                packed = running.host.pack_error(error)
            except Exception as obstacle:
                event, packed = wire.ABORTED, running.host.pack_error(obstacle)
        if event == wire.ABORTED and not running.outcome:
            running.outcome = asyncio.get_running_loop().create_future()
        if not running.outcome:
            running.has_answered = True
        elif not running.outcome.done():
            running.outcome.set_result((None, error))
        running.outbox.add(running.number, event, packed, len(packed or b""))

    def _end(self, router: str, running: Bundled) -> None:
        running.adopts, running.task, key = False, None, (router, running.number)
        is_uncollected = running.outcome and not running.has_answered
        if running.children or is_uncollected:
            running.outcome = running.outcome if is_uncollected else None
            asyncio.get_running_loop().call_later(_CROSSING_S, self._forget, key, context=Context())
        else:
            del self._running[key]

    def _forget(self, key: tuple[str, int]) -> None:
        self._running.pop(key).children.clear()
