"""The replica's end: runs each request of a bundle in its own task, and groups what is ready."""

import asyncio
import itertools
import pickle
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing
from contextvars import Context
from typing import Any, Protocol

from serve_ext._transport import wire

# A message may cross a request's end on the way. Ray then still cancels that request's calls.
_CROSSING_S = 10.0
# A router fetches a value at once. One that has not done so by then has died.
_HELD_S = 600.0


class Host(Protocol):
    """What Serve's replica does for a bundle."""

    def handle(self, request: Any, bundled: "Bundled") -> AsyncGenerator[Any, None]:
        """Yields the acknowledgement, and then the request's values."""

    def seal(self, value: Any) -> Any:
        """Serialises the value, so that nothing can change it or fail to send it."""

    def pack(self, sealed: Any) -> tuple[Any, int] | None:
        """The packed value and its size. None if it has to be an object of its own."""

    def pack_error(self, error: BaseException) -> bytes: ...

    def ends_the_actor(self, error: BaseException) -> bool: ...


class _Outbox:
    """The events of one bundle that have yet to be sent."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self.acknowledged = asyncio.Event()
        self.exit: BaseException | None = None
        self._events: deque[tuple[int, int, Any, int]] = deque()

    def add(self, number: int, event: int, detail: Any = None, size: int = 0) -> None:
        self._events.append((number, event, detail, size))
        self.changed.set()

    def next_group(self) -> list[tuple[int, int, Any]]:
        group: list[tuple[int, int, Any]] = []
        room, events = wire.MOST_BYTES, self._events
        while events and (not group or events[0][3] <= room):
            number, event, detail, size = events.popleft()
            group.append((number, event, detail))
            room -= size
        if not events:
            self.changed.clear()
        return group


class Bundled:
    """What an actor call of its own would be to a request of a bundle.

    When a caller cancels an actor call, Ray cancels the calls that it has made. A bundle is one
    call for many requests, so each keeps its own list of them. Any thread may add to that.
    """

    task: asyncio.Task[None]

    def __init__(self, number: int, outbox: _Outbox) -> None:
        self.number, self.outbox = number, outbox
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
        """To its router, as its handler has not started."""
        self.is_returned = self.has_answered = True
        self.cancel()

    def cancel(self) -> None:
        """Calls that it makes from now on, as in a `finally`, run to their end."""
        if not self.is_cancelled:
            self.is_cancelled, self.adopts = True, False
            for cancel in list(self.children):
                self.release(cancel)
                cancel()
            self.task.cancel()


class Receiver:
    """Every bundle on one replica."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._running: dict[tuple[str, int], Bundled] = {}
        self._open_bundles = 0
        self._held: dict[int, tuple[Any, asyncio.TimerHandle]] = {}
        self._held_keys = itertools.count()

    def owes_answers(self) -> bool:
        return bool(self._open_bundles or self._held)

    async def serve(self, router: str, bundle: list[tuple[int, Any]]) -> AsyncIterator[bytes]:
        outbox, numbers = _Outbox(), {number for number, _ in bundle}
        for number, request in bundle:
            running = self._running[router, number] = Bundled(number, outbox)
            running.task = asyncio.create_task(self._run(router, running, request))
        del running, request
        bundle.clear()
        self._open_bundles += 1
        try:
            while numbers:
                await outbox.changed.wait()
                if outbox.exit:
                    raise outbox.exit
                group = outbox.next_group()
                numbers -= {number for number, event, _ in group if event >= wire.ENDED}
                yield pickle.dumps(group)
                outbox.acknowledged.set()
        finally:
            self._open_bundles -= 1
            # A task that is cancelled before its first step could not tidy up.
            asyncio.get_running_loop().call_soon(self.cancel, router, numbers)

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
        number, outbox = running.number, running.outbox
        try:
            async with aclosing(self._host.handle(request, running)) as outputs:
                outbox.add(number, wire.ACKNOWLEDGED, acknowledgement := await anext(outputs))
                if acknowledgement[0]:
                    # A router retries what was not acknowledged, so that must not have run.
                    await outbox.acknowledged.wait()
                async for value in outputs:
                    self._answer(running, self._host.seal(value))
        except BaseException as error:
            self._fail(running, error)
        else:
            outbox.add(number, wire.ENDED)
        finally:
            self._end(router, running)

    def _answer(self, running: Bundled, sealed: Any) -> None:
        running.has_answered = True
        if running.outcome:
            running.outcome.set_result((sealed, None))
        elif packed := self._host.pack(sealed):
            running.outbox.add(running.number, wire.VALUE, *packed)
        else:
            key, loop = next(self._held_keys), asyncio.get_running_loop()
            self._held[key] = sealed, loop.call_later(_HELD_S, self.fetch, key, context=Context())
            running.outbox.add(running.number, wire.HELD, key)

    def _fail(self, running: Bundled, error: BaseException) -> None:
        if self._host.ends_the_actor(error):
            running.outbox.exit = error
            running.outbox.changed.set()
            return
        event, packed = wire.ENDED, None
        if running.is_returned:
            event = wire.RETURNED
        elif isinstance(error, asyncio.CancelledError):
            event = wire.CANCELLED if running.is_cancelled else wire.ABORTED
        else:
            try:
                packed = self._host.pack_error(error)
            except Exception as obstacle:
                event, packed = wire.ABORTED, self._host.pack_error(obstacle)
        if event == wire.ABORTED and not running.outcome:
            running.outcome = asyncio.get_running_loop().create_future()
        if not running.outcome:
            running.has_answered = True
        elif not running.outcome.done():
            running.outcome.set_result((None, error))
        running.outbox.add(running.number, event, packed, len(packed or b""))

    def _end(self, router: str, running: Bundled) -> None:
        running.adopts, key = False, (router, running.number)
        is_uncollected = running.outcome and not running.has_answered
        if running.children or is_uncollected:
            running.outcome = running.outcome if is_uncollected else None
            asyncio.get_running_loop().call_later(_CROSSING_S, self._forget, key, context=Context())
        else:
            del self._running[key]

    def _forget(self, key: tuple[str, int]) -> None:
        self._running.pop(key).children.clear()
