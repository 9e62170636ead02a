"""One router's replicas, and the requests that wait for them."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any, Protocol

from serve_ext._core.protocol import LoadReport
from serve_ext._futures import resolve
from serve_ext._routing.outliers import Health
from serve_ext._routing.replica_view import ReplicaView, Siblings

# Looking through a set of replicas stops here, so that its cost does not grow with their number.
_SCAN = 64


class NotUnderstood(Exception):
    """The replica runs without the plugin, or with another release of it."""


class Link(Protocol):
    """The way to one replica."""

    has_waitlist: bool
    actor_id: object

    async def probe(self, deadline_s: float) -> int: ...

    async def ask(self, wants: int, unused: int) -> LoadReport: ...

    async def say(self, verb: str, *details: object) -> Any:
        """Send one of the protocol's messages, and return the answer."""

    def tell(self, verb: str, *details: object) -> Any:
        """Send one that needs no answer."""


class Replica(ReplicaView):
    """One replica as a router sees it, with the way to reach it."""

    def __init__(self, key: Hashable, limit: int, link: Link, siblings: Siblings) -> None:
        super().__init__(limit, siblings)
        self.key, self.health = key, Health(key)
        self.link = link
        self.has_waitlist = link.has_waitlist
        # The one question in flight: a probe, or a request for slots from the waitlist.
        self.question: asyncio.Task[None] | None = None
        # Set while a probe is in flight and within its deadline.
        self.due: asyncio.Future[None] | None = None

    def has_room(self, now: float) -> bool:
        return not self.health.is_shut_out(now) and super().has_room(now)


ReplicaSet = OrderedDict[Hashable, Replica]


class ReplicaPool:
    """One router's replicas, indexed by whether they have room."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.replicas: dict[Hashable, Replica] = {}
        self.siblings = Siblings()
        self.free: ReplicaSet = OrderedDict()
        # Replicas that are not known to be free, and that we must ask to learn when they are.
        self.unsure: ReplicaSet = OrderedDict()
        # Rises with each change that a waiting request should look at.
        self.version = 0
        self.listener: Callable[[], None] | None = None
        self._sleepers: dict[asyncio.Future[bool], tuple[float, int]] = {}
        self._waking = False
        self._last_lost: Hashable = None

    def add(self, replica: Replica) -> None:
        self.replicas[replica.key] = replica
        self.reindex(replica)

    def drop(self, key: Hashable) -> None:
        self.free.pop(key, None)
        self.unsure.pop(key, None)
        if (replica := self.replicas.pop(key, None)) and replica.question:
            replica.question.cancel()

    def look_up(self, keys: Iterable[Hashable]) -> list[Replica]:
        """The replicas with these keys, less any that have left."""
        return [self.replicas[key] for key in keys if key in self.replicas]

    def reindex(self, replica: Replica) -> None:
        """Call this after any change to a replica."""
        key, now = replica.key, self.loop.time()
        if self.replicas.get(key) is not replica:
            return
        group, may_ask = None, not (replica.question or replica.health.is_shut_out(now))
        if replica.has_room(now):
            group = self.free
        elif may_ask and (replica.frees_unseen(now) or not replica.known(now)):
            group = self.unsure
        for other in (self.free, self.unsure):
            if other is not group:
                other.pop(key, None)
        if group is not None and key not in group:
            group[key] = replica
            self.announce()

    def lost(self, replica: Replica) -> None:
        """Others may have gone with it, as on one node. So each is asked before it is used."""
        if replica.key != self._last_lost:
            self._last_lost = replica.key
            for each in self.replicas.values():
                each.doubt()
                self.reindex(each)

    def keep_headroom(self, is_needed: bool) -> None:
        was_kept, self.siblings.keep_headroom = self.siblings.keep_headroom, is_needed
        if was_kept and not is_needed:
            # The others are looked at again when one of their requests ends.
            for replica in islice(self.replicas.values(), _SCAN):
                self.reindex(replica)

    def among(self, group: ReplicaSet, candidates: Collection[Hashable]) -> Iterator[Replica]:
        """The group's replicas that are candidates. Each call starts where the last one stopped."""
        for key in list(islice(group if len(group) <= len(candidates) else candidates, _SCAN)):
            if key in group:
                group.move_to_end(key)
                if key in candidates:
                    yield group[key]

    def announce(self) -> None:
        self.version += 1
        if self.listener:
            self.listener()
        self._start_waking()

    async def sleep(
        self,
        turn: float,
        seen: int,
        timeout_s: float,
        or_until: Collection[asyncio.Future[None]] = (),
    ) -> bool:
        """Wait until `version` has passed `seen`. False if the time ran out first."""
        woken: asyncio.Future[bool] = self.loop.create_future()

        def wake(cause: object) -> None:
            resolve(woken, cause is not None)

        self._sleepers[woken] = (turn, seen)
        timer = self.loop.call_later(timeout_s, wake, None)
        for future in or_until:
            future.add_done_callback(wake)
        if seen != self.version:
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
        """Wake one request a turn of the loop, so that the rest sleep on if it takes the slot."""
        self._waking = False
        if not (self.free or self.unsure):
            return
        behind = [
            woken
            for woken, (_, seen) in self._sleepers.items()
            if seen != self.version and not woken.done()
        ]
        if behind:
            resolve(min(behind, key=self._sleepers.__getitem__), True)
            self._start_waking()
