"""Gathers the items that wait for one deployment into lists. It runs on the router's event loop.

A list waits in the router while it is still empty, and is filled once it has a replica, with as
many items as that replica has free slots. So every item counts as the request that it would have
been, and it waits here, where its priority, its budget and its cancellation can act.

When a list is made follows Nagle's algorithm (RFC 896): at once if a replica is idle or a batch's
worth waits, and otherwise after a short wait in which more items can come.
"""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial
from itertools import count
from typing import Any, Protocol

from serve_ext import _clock
from serve_ext._core.protocol import Intake
from serve_ext._core.wait_queue import Report, WaitQueue
from serve_ext._routing.items import Destination, Item, ItemList

# While a replica is busy, it is sent a list that is not full no more often than this.
GAP_S = 0.005
# Ray's gRPC transport refuses a message of twice MOST_BYTES.
MOST_ITEMS, MOST_BYTES = 1024, 2 * 2**20
# Gives an item's arguments as they travel, and their size in bytes.
Pack = Callable[[Item], tuple[Any, int]]


class Carrier(Protocol):
    """Takes a gatherer's lists to the replicas, and outcomes to the callers."""

    def replicas(self) -> int: ...

    def room_to_wait(self) -> float:
        """How many more items may wait before `max_queued_requests` refuses one."""

    def send(self, sent: ItemList) -> None:
        """Find the list a replica, and call `fill`. `ended` must follow."""

    def cancel(self, sent: ItemList) -> None: ...

    def drop(self, sent: ItemList, index: int) -> None:
        """Tell the replica that nobody waits for this item any more."""

    def fail(self, item: Item, error: BaseException) -> None: ...

    def refuse(self, item: Item, why: str) -> None: ...

    def waiting_changed(self, items: int, queued: int) -> None:
        """So many items wait, and so many count as queued requests beside the empty lists."""


class _Lane:
    """The items and the lists that have one destination."""

    def __init__(self) -> None:
        self.waiting = 0
        # The lists that wait for a replica, and the number of those that replicas are working on.
        self.empty: list[ItemList] = []
        self.in_flight = 0
        # What the latest replica takes, when its list left, and whether it lacked room for more.
        self.intake: Intake | None = None
        self.left_at, self.was_cut_short = -math.inf, False
        self.timer: asyncio.TimerHandle | None = None


class Gatherer:
    """The items that wait in one router, and the lists that carry the others."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, carrier: Carrier, report: Report | None
    ) -> None:
        self.waiting: WaitQueue[Item] = WaitQueue(loop, _clock.now, report, self._shed)
        self._loop, self._carrier = loop, carrier
        self._lanes: dict[Destination, _Lane] = {}
        self._numbers = count()
        self._empty_lists = 0

    # Items come and go.

    def add(self, items: Iterable[Item]) -> None:
        now, room, changed = _clock.now(), self._carrier.room_to_wait(), {}
        destination = lane = None
        admitted: list[Item] = []
        for item in items:
            if item.future.done():
                continue
            # A map holds its own items back, so they take no room, and nor do their lists.
            needs = 1 - self._empty_lists if item.flow else 1
            if room < needs:
                self.waiting.add_all(admitted)
                admitted.clear()
                if not self._displace_for(item):
                    self._carrier.refuse(item, "full")
                    continue
            if lane is None or item.group is not destination:
                lane = changed[destination := item.group] = self._lane(item.group)
            room -= not item.flow
            item.since = now
            admitted.append(item)
            lane.waiting += 1
        self.waiting.add_all(admitted)
        for each in changed:
            self._advance(each)

    def withdraw(self, item: Item) -> None:
        """Its caller has been cancelled, or has run out of time."""
        if item.line is not None:
            self._leave(item, has_given_up=True)
            self._advance(item.group)
        elif sent := item.sent_in:
            self.waiting.ended(item, _clock.now(), has_given_up=True)
            item.sent_in, sent.wanted = None, sent.wanted - 1
            if sent.wanted:
                self._carrier.drop(sent, item.index)
            else:
                self._carrier.cancel(sent)

    def put_back(self, items: Iterable[Item]) -> None:
        """These items have been in a list, and wait again in their old positions."""
        for item in sorted(items, key=lambda each: each.number, reverse=True):
            if not item.future.done():
                self.waiting.add(item, is_retry=True)
                self._lane(item.group).waiting += 1

    def take_waiting(self, method: str | None = None) -> list[Item]:
        """Remove the items that wait for this method, or for any."""
        taken = [item for item in self.waiting if method in (None, item.group.method)]
        for item in taken:
            self._leave(item, has_given_up=False)
        for destination in {item.group for item in taken}:
            self._advance(destination)
        return sorted(taken, key=lambda each: each.number)

    def waiting_for(self, sent: ItemList) -> int:
        return self._lanes[sent.destination].waiting

    # A list's life.

    def fill(self, sent: ItemList, slots: int, intake: Intake | None, pack: Pack) -> list[Any]:
        """The list has a replica with so many free slots. Returns its items as `pack` gave them.

        With no `intake`, the replica takes single items only. A single item may not be packed.
        """
        lane, now = self._lanes[sent.destination], _clock.now()
        lane.intake = intake or lane.intake
        per_slot = intake.per_slot if intake else 1
        most = min(self._share(sent.destination, lane, intake), slots * per_slot) if intake else 1
        upcoming = self.waiting.upcoming(most, sent.destination)
        taken: list[Item] = []
        packed: list[Any] = []
        # The room is counted in the items of a map, of which `per_slot` go in a slot.
        room, size = slots * per_slot, 0
        for item in upcoming:
            if (needs := 1 if item.flow else per_slot) > room:
                break
            if len(upcoming) > 1:
                try:
                    entry, its_size = pack(item)
                except Exception as error:
                    self._leave(item, has_given_up=False)
                    self._carrier.fail(item, error)
                    continue
                if (size := size + its_size) > MOST_BYTES and taken:
                    break
                packed.append(entry)
            room -= needs
            item.sent_in, item.index, item.runs = sent, len(taken), item.runs + 1
            taken.append(item)
        self.waiting.serve(taken, now)
        sent.items, sent.first = dict(enumerate(taken)), None
        sent.count = sent.wanted = len(taken)
        sent.slots = slots - room // per_slot
        lane.waiting -= len(taken)
        lane.in_flight += bool(taken)
        lane.left_at, lane.was_cut_short = now, room < per_slot
        self._stop_waiting(lane, sent)
        self._advance(sent.destination)
        return packed

    def unfill(self, sent: ItemList, items: Iterable[Item]) -> None:
        """The list, which `settle` has emptied, waits for a replica again. So do these items."""
        self._lane(sent.destination).empty.append(sent)
        self._empty_lists += 1
        self.put_back(items)
        self._advance(sent.destination)

    def settle(self, sent: ItemList, indexes: Iterable[int]) -> list[Item]:
        """Take these items out of their list. `advance` or `ended` must follow."""
        items = [sent.items.pop(index) for index in indexes]
        for item in items:
            if item.sent_in:
                item.sent_in, sent.wanted = None, sent.wanted - 1
        if items and not sent.items:
            self._lanes[sent.destination].in_flight -= 1
        return items

    def advance(self, sent: ItemList) -> None:
        """Make the next list for that one's destination, if it is due."""
        self._advance(sent.destination)

    def ended(self, sent: ItemList, error: BaseException | None) -> None:
        """Its request is over. If that failed before it had a replica, it was one item's."""
        if (lane := self._lanes.get(sent.destination)) and sent in lane.empty:
            self._stop_waiting(lane, sent)
            if error and (item := self.waiting.next(sent.destination)):
                self._leave(item, has_given_up=False)
                self._carrier.fail(item, error)
        self._advance(sent.destination)

    # When a list is made, and how long it is.

    def _advance(self, destination: Destination) -> None:
        if not (lane := self._lanes.get(destination)):
            return
        if lane.waiting and not lane.empty:
            wait_s = self._due_at(destination, lane) - _clock.now()
            if wait_s <= 0:
                self._make_a_list(destination, lane)
            elif not lane.timer:
                make = partial(self._make_a_list, destination, lane)
                lane.timer = self._loop.call_later(wait_s, make, context=Context())
        elif not lane.waiting:
            self._cancel_the_timer(lane)
            for sent in lane.empty[:]:
                self._stop_waiting(lane, sent)
                self._carrier.cancel(sent)
            if not lane.in_flight:
                del self._lanes[destination]
        self._count()

    def _due_at(self, destination: Destination, lane: _Lane) -> float:
        replicas, intake = self._replicas(destination), lane.intake
        if not intake or lane.in_flight < replicas * intake.concurrency:
            return -math.inf
        # Where slots are short, each that came free would otherwise get a small list of its own.
        if lane.waiting >= intake.batch and not lane.was_cut_short:
            return -math.inf
        return lane.left_at + GAP_S / replicas

    def _share(self, destination: Destination, lane: _Lane, intake: Intake) -> int:
        """The idle replicas share the items evenly. Any other gets a batch of them at least."""
        replicas = self._replicas(destination)
        if (idle := replicas - lane.in_flight) > 0:
            return min(MOST_ITEMS, math.ceil(lane.waiting / idle))
        return min(MOST_ITEMS, max(intake.batch, math.ceil(lane.waiting / replicas)))

    def _replicas(self, destination: Destination) -> int:
        """A model or a session is taken to be on one replica."""
        return 1 if destination.model or destination.session else max(1, self._carrier.replicas())

    def _make_a_list(self, destination: Destination, lane: _Lane) -> None:
        self._cancel_the_timer(lane)
        if not lane.empty and (first := self.waiting.next(destination)):
            lane.empty.append(sent := ItemList(next(self._numbers), first))
            self._empty_lists += 1
            self._carrier.send(sent)
            self._count()

    def _count(self) -> None:
        waiting = self.waiting
        queued = max(0, waiting.size - waiting.in_maps - self._empty_lists)
        self._carrier.waiting_changed(waiting.size, queued)

    def _stop_waiting(self, lane: _Lane, sent: ItemList) -> None:
        lane.empty.remove(sent)
        self._empty_lists -= 1

    @staticmethod
    def _cancel_the_timer(lane: _Lane) -> None:
        if lane.timer:
            lane.timer.cancel()
            lane.timer = None

    # Items that leave unserved.

    def _lane(self, destination: Destination) -> _Lane:
        return self._lanes.get(destination) or self._lanes.setdefault(destination, _Lane())

    def _leave(self, item: Item, has_given_up: bool) -> None:
        self.waiting.leave(item, has_given_up)
        self._lanes[item.group].waiting -= 1

    def _displace_for(self, item: Item) -> bool:
        if not (last := self.waiting.to_displace(item.terms)):
            return False
        self.waiting.refuse(last, partial(self._shed, why="displaced"))
        return True

    def _shed(self, item: Item, why: str = "shed") -> None:
        self._lanes[item.group].waiting -= 1
        self._carrier.refuse(item, why)
        self._loop.call_soon(self._advance, item.group, context=Context())
