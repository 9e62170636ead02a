"""What has come back for one request. The router's loop writes it, and any thread may wait."""

import asyncio
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from serve_ext._futures import resolve

# A reader that finds chunk after chunk at hand lets its event loop turn this often.
_TURN_EVERY_S = 0.005
# What it waits for, and how it is woken.
_Waiter = tuple[Callable[[], bool], asyncio.Future[None] | threading.Event]


class Reply:
    """One request's acknowledgement, values and end.

    It takes no lock: a waiter first joins a deque and then looks again, while the writer first
    changes the state and then empties the deque.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.acknowledgement: tuple[bool, int] | None = None
        self.values: deque[Any] = deque()
        self.has_ended = False
        self.error: BaseException | None = None
        self.packed_error: bytes | None = None
        self.is_cancelled = False
        # For a unary request: makes the actor call that takes it over, and gives Ray's result.
        self.take_over: Callable[[], Awaitable[Any]] | None = None
        # Routes the request again, and gives the result of that.
        self.resend: Callable[[], Awaitable[Any]] | None = None
        self.moves: set[asyncio.Task[None]] = set()
        self.successor: Any = None
        # The object of the bundle's stream that raised, if the whole bundle failed.
        self.failed_object: Any = None
        # Hears of each change, on the router's loop.
        self.watcher: Callable[[Reply], None] | None = None
        self._waiters: deque[_Waiter] = deque()
        self._callbacks: deque[Callable[[Any], object]] = deque()
        self._reading_since = math.inf

    def is_acknowledged(self) -> bool:
        return self.acknowledgement is not None or self.has_ended

    def is_readable(self) -> bool:
        return bool(self.values or self.successor or (self.has_ended and not self.moves))

    def discard_values(self) -> None:
        """Nobody can read them any more."""
        self.values = deque(maxlen=0)

    def end(self, error: BaseException | None) -> None:
        self.error, self.has_ended = error, True
        self._call_back()

    def when_ended(self, callback: Callable[[Any], object]) -> None:
        self._callbacks.append(callback)
        if self.has_ended:
            self._call_back()

    async def until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            self._waiters.append((ready, woken := asyncio.get_running_loop().create_future()))
            if not ready():
                await woken

    async def until_the_next_chunk(self) -> None:
        """On Ray's path each chunk is waited for, so a long backlog starves no other task."""
        if not self.is_readable():
            await self.until(self.is_readable)
            self._reading_since = math.inf
        elif (now := time.monotonic()) < self._reading_since:
            self._reading_since = now
        elif now - self._reading_since > _TURN_EVERY_S:
            await asyncio.sleep(0)
            self._reading_since = math.inf
            await self.until(self.is_readable)

    def wake_when_readable(self, woken: asyncio.Future[None]) -> None:
        """The caller must then look for itself."""
        self._waiters.append((self.is_readable, woken))

    def block_until(self, ready: Callable[[], bool], timeout_s: float | None) -> bool:
        start = time.monotonic()
        while not ready():
            self._waiters.append((ready, woken := threading.Event()))
            left_s = None if timeout_s is None else timeout_s - (time.monotonic() - start)
            if not ready() and not woken.wait(left_s):
                return False
        return True

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.popleft()
            except IndexError:  # Another thread took it.
                return
            try:
                callback(self.error)
            except Exception as error:
                # It may be a user's router's, and must not cost the other requests their answers.
                asyncio.get_event_loop().call_exception_handler(
                    {"message": "A request's done callback failed", "exception": error}
                )


def wake(replies: Iterable[Reply]) -> None:
    """Signals each other event loop once, which costs far less than once for each request."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for reply in replies:
        if reply.watcher:
            reply.watcher(reply)
        for _ in range(len(reply._waiters)):
            ready, waiter = reply._waiters.popleft()
            if not ready():
                # One that was cancelled has gone.
                if isinstance(waiter, threading.Event) or not waiter.done():
                    reply._waiters.append((ready, waiter))
            elif isinstance(waiter, threading.Event):
                waiter.set()
            else:
                by_loop[waiter.get_loop()].append(waiter)
    _resolve(by_loop.pop(asyncio.get_running_loop(), ()))
    for loop, futures in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        resolve(future, None)
