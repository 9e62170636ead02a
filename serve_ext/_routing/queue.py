"""A router's waiting requests, and the searches that find replicas for them."""

import asyncio
import math
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from serve_ext import _clock
from serve_ext._core.request import NORMAL, PRIORITIES, Terms
from serve_ext._core.wait_queue import Report, WaitQueue
from serve_ext._futures import resolve
from serve_ext._routing.routed import Routed

# The two groups that are searched for. A replica that is found for a request of the first may serve
# any of them.
ANY_REPLICA, OWN_REPLICA = "any", "own"
# Slots are kept for a priority for this long after it was last seen.
_HEADROOM_S = 10.0
# A request that waited less than this did not lose its caller by waiting.
_BRIEF_S = 0.02
# Routine requests are timed one at a time, and no more often than this.
_SAMPLED_EVERY_S = 0.1


class Unroutable(Exception):
    """The user's router class raised for this request."""


class Finder(Protocol):
    """Finds replicas for a router's queue."""

    async def find(self, request: Routed) -> Any:
        """Wait for a replica that has room for this request, and return it."""

    def most_searches(self, group: Hashable) -> int: ...

    def assign(self, request: Routed, replica: Any) -> None: ...

    def unassign(self, request: Routed) -> None:
        """Give back the slot of a request that was cancelled before it could be sent."""

    def keep_headroom(self, is_needed: bool) -> None: ...

    def other_group_changed(self) -> None:
        """A request of any other group has come or gone. Such a one gets its replica by `give`."""

    def refusal(self, is_displaced: bool) -> Exception: ...

    def searches_changed(self, count: int) -> None: ...

    def fail(self, error: Exception) -> None:
        """A fault of ours. It must close the queue."""


class RouterQueue:
    """Everything here runs on the router's event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop, finder: Finder, report: Report | None):
        self.waiting: WaitQueue[Routed] = WaitQueue(loop, _clock.now, report, self._refuse)
        self._loop, self._finder = loop, finder
        # For each group: the requests that a search is under way for.
        self._searches: dict[Hashable, dict[Routed, asyncio.Task[None]]] = {
            ANY_REPLICA: {},
            OWN_REPLICA: {},
        }
        # As on stock, these wait for a replica that is found for another request.
        self._unroutable: set[Routed] = set()
        self._seen_at = [-math.inf] * len(PRIORITIES)
        self._timed, self._sample_after = 0, -math.inf

    def note(self, request: Routed) -> None:
        """Hears of every request, whether or not it has to wait."""
        if request.group == ANY_REPLICA:
            self._seen_at[request.terms.priority] = request.since

    async def wait(self, request: Routed, is_retry: bool) -> Any:
        """The request's replica. None if the queue has closed meanwhile."""
        future = request.future = self._loop.create_future()
        self.waiting.add(request, is_retry)
        self._changed(request.group)
        try:
            return await future
        except asyncio.CancelledError:
            if future.cancelled():
                self._drop(request)
            elif not future.exception() and future.result() is not None:
                self._finder.unassign(request)
            raise

    def displace_for(self, terms: Terms) -> bool:
        """The queue is full. Returns True if another request has been refused to make room."""
        if not (last := self.waiting.to_displace(terms)):
            return False
        self.waiting.refuse(last, partial(self._refuse, is_displaced=True))
        return True

    def evict(self, request: Routed, error: BaseException) -> None:
        self.waiting.leave(request, has_given_up=False)
        self._end(request, error)

    def replicas_changed(self) -> None:
        for group in self._searches:
            self._changed(group)

    def close(self) -> None:
        waiting = sorted(self.waiting, key=lambda each: (each.terms.priority, each.number))
        for request in waiting:
            self.waiting.leave(request, has_given_up=False)
            self._stop_searching_for(request)
            resolve(request.future, None)

    # How long requests take, which says who is too late.

    def starts_timing(self, request: Routed) -> bool:
        """Whether to time this request. If so, `ended` must follow.

        Of the requests with no budget, priority or wait, a sample is enough.
        """
        is_routine = request.terms.deadline == math.inf and request.terms.priority == NORMAL
        if is_routine and request.started_at - request.since < _BRIEF_S:
            if self._timed or request.started_at < self._sample_after:
                return False
            self._sample_after = request.started_at + _SAMPLED_EVERY_S
        self._timed += 1
        return True

    def ended(self, request: Routed, now: float, has_completed: bool, has_given_up: bool) -> None:
        self._timed -= 1
        request.cost.ran(now - request.started_at, has_completed)
        self.waiting.ended(request, now, has_given_up)

    # The searches.

    def _changed(self, group: Hashable) -> None:
        if group not in self._searches:
            self._finder.other_group_changed()
            return
        searches, before = self._searches[group], len(self._searches[group])
        while request := self._unsought(group):
            searches[request] = task = self._loop.create_task(self._search(request))
            task.add_done_callback(self._search_ended)
        if len(searches) != before:
            self._count_searches()
        # Otherwise an urgent request finds every slot taken, and gets one only when a batch ends,
        # which is just too late for the next batch.
        best = next((at for at, count in enumerate(self.waiting.waiting) if count), 0)
        since = _clock.now() - _HEADROOM_S
        self._finder.keep_headroom(any(seen_at > since for seen_at in self._seen_at[:best]))

    def _unsought(self, group: Hashable) -> Routed | None:
        searches, unroutable = self._searches[group], self._unroutable
        if len(searches) >= self._finder.most_searches(group):
            return None
        upcoming = self.waiting.upcoming(len(searches) + len(unroutable) + 1, group)
        return next((r for r in upcoming if not (r in searches or r in unroutable)), None)

    async def _search(self, first: Routed) -> None:
        """It goes on to the next request, which saves a task for each."""
        request: Routed | None = first
        group, searches = first.group, self._searches[first.group]
        while request:
            replica = error = None
            try:
                replica = await self._finder.find(request)
            except Unroutable as raised:
                error = raised.__cause__ or raised
            task = searches.pop(request)
            if error is None:
                self._give_to_the_next(request, replica)
            elif group == ANY_REPLICA:
                self._unroutable.add(request)
            else:
                self.evict(request, error)
            if request := self._unsought(group):
                searches[request] = task
            self._changed(group)

    def _give_to_the_next(self, sought: Routed, replica: Any) -> None:
        group = sought.group
        while request := self.waiting.next(group) if group == ANY_REPLICA else sought:
            if self.give(request, replica) or group != ANY_REPLICA:
                return

    def give(self, request: Routed, replica: Any) -> bool:
        """The request leaves the queue. Returns False if it had been cancelled."""
        # A request that has been cancelled hears of it only in the next turn of the loop.
        if is_there := not request.future.done():
            self._finder.assign(request, replica)
            self.waiting.serve([request], _clock.now())
            if not (is_there := resolve(request.future, replica)):
                self._finder.unassign(request)
        else:
            self.waiting.leave(request, has_given_up=True)
        self._stop_searching_for(request)
        return is_there

    def _search_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._finder.fail(error)
        self._count_searches()

    def _count_searches(self) -> None:
        self._finder.searches_changed(sum(map(len, self._searches.values())))

    def _stop_searching_for(self, request: Routed) -> None:
        self._unroutable.discard(request)
        if task := self._searches.get(request.group, {}).pop(request, None):
            task.cancel()

    def _drop(self, request: Routed) -> None:
        self.waiting.leave(request, has_given_up=True)
        self._stop_searching_for(request)
        self._changed(request.group)

    def _refuse(self, request: Routed, is_displaced: bool = False) -> None:
        self._end(request, self._finder.refusal(is_displaced))

    def _end(self, request: Routed, error: BaseException) -> None:
        with suppress(asyncio.InvalidStateError):  # It has been cancelled.
            request.future.set_exception(error)
        self._drop(request)
