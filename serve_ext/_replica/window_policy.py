"""How many requests a replica admits now, beneath the limit that we sized.

The rest wait in the routers, where any replica can take them, and where backpressure and
cancellation see them. The window opens at Ray's default, and grows to what the batches have earned,
unless a setting of Serve's, the size of the payloads or more failures allow less.
"""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from serve_ext._core.averages import Recent
from serve_ext._core.failures import FailureGuard
from serve_ext._deploy.limits import MOST_SIZED

# Work for this long is kept in hand, to cover a request's way from the router to the batch queue.
REFILL_S = 0.25
# Admitted work takes at most this share of a timeout.
_TIMEOUT_SHARE = 0.5
# Where stock Ray keeps no promise about time, we take at most this many times as long as it does.
_STOCK_FACTOR = 1.5
PAYLOAD_BYTES = 128 * 2**20
# The items of lists, and the time outside batches, are averaged over about this many requests.
_MEMORY = 32


class Bound(NamedTuple):
    """A number of requests, and the name of what sets it."""

    requests: int
    reason: str


class Need(NamedTuple):
    """What one batched function asks of the window."""

    bound: Bound
    largest_batch: float = math.inf
    # Its time for one item, and for all that a stock replica would hold.
    item_s: float = 0
    stock_s: float = 0
    is_growing: bool = False


def time_allowed(timeouts: Mapping[str, float], stock_s: float) -> tuple[float, str]:
    """How long admitted work may take, and the setting that decides it."""

    def under(timeout_s: float) -> float:
        if stock_s > timeout_s:
            return _STOCK_FACTOR * stock_s
        return max(_TIMEOUT_SHARE * timeout_s, stock_s)

    return min(((under(each), name) for name, each in timeouts.items()), default=(math.inf, ""))


class WindowPolicy:
    """Works out one replica's window, between Ray's default limit and the one that we sized."""

    def __init__(self, stock_limit: int, limit: int) -> None:
        self.stock_limit, self.limit = stock_limit, limit
        self.needs: dict[Hashable, Need] = {}
        # For failures outside batches, by how many requests the replica held.
        self.failures = FailureGuard()
        # What the deployments that this one feeds admit, if we sized it for them.
        self.downstream: int | None = None
        # Serve's settings that bound how long admitted work may take, by name.
        self.timeouts: Mapping[str, float] = {}
        # What requests bring, and what their handlers make of that and pass to a batch.
        self._payloads, self._arguments = Recent(memory=8), Recent(memory=8)
        # A request's time on the event loop and in its threads, and the value that is in force.
        self._outside, self._outside_s = Recent(_MEMORY), 0.0
        # Until a payload has been seen, none bounds it.
        self._fitting = MOST_SIZED
        # Both fade with each request.
        self._list_items = self._requests = 0.0

    @property
    def has_lists(self) -> bool:
        return self._list_items > 0

    def learn(self, function: Hashable, need: Need) -> None:
        """Take in what a batched function needs, now that one of its batches has ended."""
        self.needs[function] = need

    def note_outcome(self, held: int, has_failed: bool) -> bool:
        """A request has ended that began as one of `held`. True if the window may have changed."""
        before = self.failures.largest
        doublings = math.ceil(math.log2(max(1, held / self.stock_limit)))
        self.failures.observe(self.stock_limit * 2**doublings, doublings > 0, has_failed)
        return self.failures.largest != before

    def note_request(self) -> None:
        fade = 1 - 1 / _MEMORY
        self._requests = self._requests * fade + 1
        self._list_items = self._list_items * fade if self._list_items > 1 else 0.0

    def note_list(self, items: float) -> None:
        self._list_items += items

    def note_time_outside(self, seconds: float) -> bool:
        """A request has ended that took so long outside batches. True if the window may move."""
        self._outside.add(seconds)
        # A change that adds little to the time of a whole window is not worth a new bound.
        is_news = abs(self._outside.mean - self._outside_s) * self.limit > REFILL_S / 10
        self._outside_s = self._outside.mean if is_news else self._outside_s
        return is_news

    def note_payload(self, size: float, is_an_argument: bool = False) -> bool:
        """Take in the size of one payload. Returns True if the window may have changed."""
        (self._arguments if is_an_argument else self._payloads).add(size)
        # The larger, and not the sum, as they are often the same object.
        each, before = max(1, self._payloads.mean, self._arguments.mean), self._fitting
        self._fitting = min(self.limit, int(PAYLOAD_BYTES / each))
        return self._fitting != before

    @property
    def is_growing(self) -> bool:
        return any(need.is_growing for need in list(self.needs.values()))

    def bound(self) -> Bound:
        needs = list(self.needs.values())
        bound = Bound(0, "")
        if needs:
            largest = max(need.bound for need in needs)
            bound = Bound(sum(need.bound.requests for need in needs), largest.reason)
        if self.downstream is not None and self.downstream >= bound.requests:
            bound = Bound(self.downstream, "downstream")
        if (in_time := self._in_time(needs)) and in_time.requests < bound.requests:
            bound = in_time
        if self._fitting < min(bound.requests, self.limit):
            bound = Bound(self._fitting, "payload bytes")
        if self.failures.largest < bound.requests:
            bound = Bound(int(self.failures.largest), "failures")
        if bound.requests > self.limit:
            return Bound(self.limit, "ceiling")
        if bound.requests > self.stock_limit:
            return bound
        return Bound(
            self.stock_limit, "failures" if bound.reason == "failures" else "Ray's default"
        )

    def _in_time(self, needs: list[Need]) -> Bound | None:
        """The requests that can end in time, where each takes more than one item's share."""
        items = self._list_items / self._requests if self._requests else 0
        item_s = max((need.item_s for need in needs), default=0)
        lists_s = (items - 1) * item_s if items > 1 else 0
        stock_s = sum(need.stock_s for need in needs) + self.stock_limit * self._outside_s
        allowed_s = max(REFILL_S, time_allowed(self.timeouts, stock_s)[0])
        # A need has allowed for one item already. What matters here is much more than that.
        if max(lists_s, self._outside_s) <= item_s / 10 or allowed_s == math.inf:
            return None
        requests = int(allowed_s / (item_s + lists_s + self._outside_s))
        return Bound(
            requests, "list items" if lists_s > self._outside_s else "work outside batches"
        )
