"""One router's replicas, filed by what can be done with them, and the requests waiting on them."""

import asyncio
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import islice
from typing import Protocol

from serve_ext._policy.replica_view import ReplicaView
from serve_ext._policy.turns import Turn

# Looking through a set of replicas stops here, so that its cost does not grow with their number.
_SCAN = 64


class NoLine(Exception):
    """The replica runs without the plugin, so it keeps no line."""


class Link(Protocol):
    """The way to one replica."""

    keeps_line: bool

    async def probe(self, deadline_s: float) -> int: ...

    async def ask(self, wants: int, unused: int) -> Turn: ...


class Replica(ReplicaView):
    def __init__(self, key: Hashable, limit: int, link: Link) -> None:
        super().__init__(limit)
        self.key = key
        self.link = link
        self.keeps_line = link.keeps_line
        # The one question in flight, be it a probe or a wait in line.
        self.question: asyncio.Task[None] | None = None
        # Set while a probe is in flight and within its deadline.
        self.due: asyncio.Future[None] | None = None


Shelf = OrderedDict[Hashable, Replica]


class Board:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.replicas: dict[Hashable, Replica] = {}
        self.free: Shelf = OrderedDict()
        # Not free, and nothing will tell us when it is unless we ask.
        self.unsure: Shelf = OrderedDict()
        # Counts the changes that are worth waking for.
        self.news = 0
        self._sleepers: dict[asyncio.Future[bool], tuple[float, int]] = {}
        self._waking = False

    def add(self, replica: Replica) -> None:
        self.replicas[replica.key] = replica
        self.file(replica)

    def drop(self, key: Hashable) -> None:
        self.free.pop(key, None)
        self.unsure.pop(key, None)
        if (replica := self.replicas.pop(key, None)) and replica.question:
            replica.question.cancel()

    def look_up(self, keys: Iterable[Hashable]) -> list[Replica]:
        """Those that are still here."""
        return [self.replicas[key] for key in keys if key in self.replicas]

    def file(self, replica: Replica) -> None:
        """Call this after any change to a replica."""
        key, now = replica.key, self.loop.time()
        if self.replicas.get(key) is not replica:
            return
        shelf = None
        if replica.has_room(now):
            shelf = self.free
        elif not replica.question and (replica.frees_unseen(now) or not replica.known(now)):
            shelf = self.unsure
        for other in (self.free, self.unsure):
            if other is not shelf:
                other.pop(key, None)
        if shelf is not None and key not in shelf:
            shelf[key] = replica
            self.announce()

    def among(self, shelf: Shelf, pool: Collection[Hashable]) -> Iterator[Replica]:
        """Replicas both on the shelf and in the pool. Each call starts where the last stopped."""
        for key in list(islice(shelf if len(shelf) <= len(pool) else pool, _SCAN)):
            if key in shelf:
                shelf.move_to_end(key)
                if key in pool:
                    yield shelf[key]

    def announce(self) -> None:
        self.news += 1
        self._start_waking()

    async def sleep(
        self,
        since: float,
        seen: int,
        timeout_s: float,
        or_until: Collection[asyncio.Future[None]] = (),
    ) -> bool:
        """Wait for news later than `seen`. False if the time ran out first."""
        woken: asyncio.Future[bool] = self.loop.create_future()

        def wake(cause: object) -> None:
            if not woken.done():
                woken.set_result(cause is not None)

        self._sleepers[woken] = (since, seen)
        timer = self.loop.call_later(timeout_s, wake, None)
        for future in or_until:
            future.add_done_callback(wake)
        if seen != self.news:
            self._start_waking()
        try:
            return await woken
        finally:
            del self._sleepers[woken]
            timer.cancel()
            for future in or_until:
                future.remove_done_callback(wake)

    def _start_waking(self) -> None:
        if self._sleepers and not self._waking:
            self._waking = True
            self.loop.call_soon(self._wake_oldest)

    def _wake_oldest(self) -> None:
        """One sleeper per turn of the loop, so that the rest sleep on once the slot is taken."""
        self._waking = False
        if not (self.free or self.unsure):
            return
        behind = [
            woken
            for woken, (_, seen) in self._sleepers.items()
            if seen != self.news and not woken.done()
        ]
        if behind:
            min(behind, key=self._sleepers.__getitem__).set_result(True)
            self._start_waking()
