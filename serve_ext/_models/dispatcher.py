"""Gives replicas to the requests that wait in a router for a model.

Each model's requests are a group of the router's queue, so those of a model that is slow to load
hold up no others.
"""

import asyncio
import heapq
from collections.abc import Callable, Container, Hashable, Iterator
from contextvars import Context
from itertools import islice
from typing import NamedTuple

from serve_ext import _clock
from serve_ext._core.protocol import READY
from serve_ext._core.wait_queue import WaitQueue, rank_of
from serve_ext._models import placing
from serve_ext._models.view import Shelf
from serve_ext._models.watcher import Watcher
from serve_ext._routing.pool import Replica, ReplicaPool
from serve_ext._routing.routed import Routed

# While requests wait, their time passes, and that may change where they should go.
_LOOK_AGAIN_S = 0.05
# So many models that no replica has are looked at in one pass, however many wait.
_MOST_UNPLACED = 16


class ModelGroup(NamedTuple):
    """The group of the requests that wait for one model."""

    model: str


class Router(NamedTuple):
    """What a dispatcher needs of the router that it works in."""

    waiting: WaitQueue[Routed]
    # The replicas that a request must not go to.
    avoided: Callable[[Routed], Container[Hashable]]
    # Gives a waiting request its replica. False if the request has just been cancelled.
    give: Callable[[Routed, Replica], bool]
    # Finds out when this replica has room for so many requests.
    ask_after: Callable[[Replica, int], None]
    run: Callable[[Callable[[], None]], object]


class Dispatcher:
    """Places one router's requests by their models. It runs on that router's event loop."""

    def __init__(self, pool: ReplicaPool, router: Router) -> None:
        self.watcher = Watcher(pool, self.changed)
        self._pool, self._loop, self._router = pool, pool.loop, router
        self._shelves, self._waiting = self.watcher.shelves, router.waiting
        self._has_requests = False
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.Handle | None = None

    def arrived(self) -> None:
        self._has_requests = True
        self.changed()

    def changed(self) -> None:
        """Look at the waiting requests again, once in this turn of the loop."""
        if self._has_requests and not self._soon:
            self._soon = self._loop.call_soon(self._router.run, self._pass, context=Context())

    def _pass(self) -> None:
        self._soon = None
        wanted: dict[Replica, int] = {}
        heads = [(rank_of(head), group, head) for group, head in self._heads()]
        heapq.heapify(heads)
        while heads:
            _, group, head = heapq.heappop(heads)
            if self._place(group, head, wanted) and (following := self._waiting.next(group)):
                heapq.heappush(heads, (rank_of(following), group, following))
        for replica, count in wanted.items():
            self._router.ask_after(replica, count)
        self._has_requests = any(type(group) is ModelGroup for group in self._waiting.groups)
        if self._has_requests and not self._timer:
            self.watcher.keep_awake()
            again_s = min(_LOOK_AGAIN_S, max(self._shelves.load_s, _LOOK_AGAIN_S / 10))
            self._timer = self._loop.call_later(again_s, self._tick, context=Context())

    def _tick(self) -> None:
        self._timer = None
        self.changed()

    def _heads(self) -> Iterator[tuple[ModelGroup, Routed]]:
        """The first request for each model that some replica has, and for some of the others."""
        waiting, shelves = self._waiting, self._shelves
        groups = set(islice(waiting.groups, _MOST_UNPLACED + 1))
        if len(groups) > _MOST_UNPLACED:
            placed = {g for g in map(ModelGroup, shelves.models()) if g in waiting.groups}
            unplaced = islice((g for g in waiting.groups if g not in placed), _MOST_UNPLACED)
            groups = {*placed, *unplaced, *(each.group for each in waiting.leaders())}
        for group in groups:
            if type(group) is ModelGroup and (head := waiting.next(group)):
                yield group, head

    def _place(self, group: ModelGroup, head: Routed, wanted: dict[Replica, int]) -> bool:
        """Returns whether a request of the group has left the queue."""
        now, shelves, model = self._loop.time(), self._shelves, group.model
        queued, waited_s = self._waiting.size_of(group), _clock.now() - head.since
        avoided = self._router.avoided(head)
        avoided = () if all(each.replica.key in avoided for each in shelves) else avoided
        choice = placing.choose(shelves, model, avoided, queued, waited_s, now)
        # The newest request has the most to gain from another copy.
        request = (self._waiting.least_urgent(group) if choice.is_a_copy else None) or head
        if self._send(request, model, choice, now):
            return True
        if choice.is_a_copy:
            staying = placing.among_holders(shelves, model, avoided, now)
            if self._send(head, model, staying, now):
                return True
            choice = choice._replace(shelves=choice.shelves + staying.shelves)
        for shelf in choice.shelves:
            is_cold = shelf.state_of(model) != READY
            if not shelf.replica.has_room(now) and (not is_cold or shelf.takes_a_cold_request()):
                wanted[shelf.replica] = wanted.get(shelf.replica, 0) + (1 if is_cold else queued)
        return False

    def _send(self, request: Routed, model: str, choice: placing.Choice, now: float) -> bool:
        for shelf in choice.shelves:
            if shelf.replica.has_room(now) and (not choice.is_cold or shelf.takes_a_cold_request()):
                request.copies = placing.copies_on(self._shelves, shelf) if choice.is_cold else None
                if self._router.give(request, shelf.replica) and choice.is_cold:
                    self._note_cold(request, shelf, model, now)
                return True
        return False

    def _note_cold(self, request: Routed, shelf: Shelf, model: str, now: float) -> None:
        own, number = shelf.replica.own, request.stamp.order if request.stamp else None
        self._shelves.sent_cold(shelf, model, lambda: number in own, now)
