"""The replica's end of one channel: the events that have yet to leave, and who waits for that."""

import asyncio
import pickle
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from async_timeout import timeout

from serve_ext import _clock
from serve_ext._futures import resolve
from serve_ext._transport import wire

# A router that is busy sends more within this time, which saves it a new channel.
_LINGER_S = 0.25
# Answers are held up if a group waits this long, and this long for each of its events. The second
# is about what a request costs on Ray's path, where each answer leaves on its own.
_HELD_UP_S, _HELD_UP_EACH_S = 0.02, 0.002
# Fewer such groups in a row may only have met the garbage collector.
_HELD_UP_GROUPS = 3
# A stream waits no longer than this for the router to catch up, as its word may have been lost.
_LONGEST_WAIT_S = 0.1


class Promptness:
    """Whether handlers block the loop from which groups leave, while finished answers wait."""

    def __init__(self) -> None:
        self._streak = 0

    def left(self, events: int, waited_s: float) -> None:
        is_late = waited_s > max(_HELD_UP_S, events * _HELD_UP_EACH_S)
        self._streak = self._streak + 1 if is_late else 0

    @property
    def is_held_up(self) -> bool:
        return self._streak >= _HELD_UP_GROUPS


class Outbox:
    """Holds the events that wait to go back to one router. It runs on the replica's loop."""

    def __init__(self, promptness: Promptness | None, lingers: bool) -> None:
        """There is no `promptness` where user code has a loop of its own."""
        # The requests that have not ended.
        self.numbers: set[int] = set()
        # That of the channel's own call, which Ray takes for the parent of what they call.
        self.context = copy_context()
        self._promptness, self._lingers = promptness, lingers
        self._loop = asyncio.get_running_loop()
        self._events: deque[tuple[int, int, Any, int]] = deque()
        self._added = self._sent = 0
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        # When the oldest value that is still here was added.
        self._value_since: float | None = None
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()
        self._exit: BaseException | None = None
        # The bytes that have left in groups, and how many of them the router is known to have read.
        self._sent_bytes = self._read_bytes = 0
        self._has_read = asyncio.Event()

    def add(self, number: int, event: int, detail: Any = None, size: int = 0) -> None:
        if event == wire.VALUE and self._value_since is None:
            self._value_since = _clock.now()
        self._events.append((number, event, detail, size + wire.EVENT_BYTES))
        self._added += 1
        self._changed.set()

    def exit(self, error: BaseException) -> None:
        self._exit = error
        self._changed.set()

    def departure(self) -> asyncio.Future[None]:
        """Returns a future that is done once the event that was just added has left."""
        self._waiters.append((self._added, departed := self._loop.create_future()))
        return departed

    async def after_the_answers(self) -> None:
        """A handler that is about to start may block this loop, so what is ready goes first."""
        if self._value_since is not None and self._promptness:
            async with self._turn:
                if self._value_since is not None:
                    await self.departure()

    def note_read(self, total: int) -> None:
        self._read_bytes = max(self._read_bytes, total)
        self._has_read.set()

    async def until_the_router_keeps_up(self) -> None:
        """A channel is read in order, so whatever is piled up in it delays every request on it."""
        if self._sent_bytes - self._read_bytes > wire.CHANNEL_WINDOW:
            self._has_read.clear()
            with suppress(asyncio.TimeoutError):
                async with timeout(_LONGEST_WAIT_S):
                    await self._has_read.wait()

    async def groups(self) -> AsyncGenerator[bytes, None]:
        while await self._has_more():
            if self._exit:
                raise self._exit
            group = self._next_group()
            pickled = pickle.dumps((group, bool(self._promptness and self._promptness.is_held_up)))
            self._sent_bytes += len(pickled)
            yield pickled
            self._sent += len(group)
            while self._waiters and self._waiters[0][0] <= self._sent:
                resolve(self._waiters.popleft()[1], None)

    async def _has_more(self) -> bool:
        while not (self._events or self._exit):
            self._changed.clear()
            if self.numbers:
                await self._changed.wait()
                continue
            if self._lingers:
                timer = self._loop.call_later(_LINGER_S, self._changed.set)
                await self._changed.wait()
                timer.cancel()
            if not self.numbers:
                return False
        return True

    def _next_group(self) -> list[tuple[int, int, Any]]:
        group: list[tuple[int, int, Any]] = []
        room, events = wire.MOST_BYTES, self._events
        while events and (not group or events[0][3] <= room):
            number, event, detail, size = events.popleft()
            group.append((number, event, detail))
            room -= size
            if event >= wire.ENDED:
                self.numbers.discard(number)
        if self._value_since is not None:
            if self._promptness:
                self._promptness.left(len(group), _clock.now() - self._value_since)
            self._value_since = _clock.now() if events else None
        return group
