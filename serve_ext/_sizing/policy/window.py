"""How many requests a replica admits now, beneath the limit that we sized.

The rest wait in the routers, where any replica can take them, and where backpressure and
cancellation see them. The window is what the batches need, by Little's law, unless a setting of
Serve's or the size of the payloads allows less.
"""

import math
from bisect import bisect_right
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol

from serve_ext._recent import Recent
from serve_ext._sizing.policy.limits import MOST_SIZED

# Work for this long is kept in hand, to cover a request's way from the router to the batch queue.
_REFILL_S = 0.25
# Admitted work takes at most this share of a timeout.
_TIMEOUT_SHARE = 0.5
# Where stock Ray keeps no promise about time, we take at most this many times as long as it does.
_STOCK_FACTOR = 1.5
PAYLOAD_BYTES = 128 * 2**20
# The items of lists are averaged over about this many requests.
_LIST_MEMORY = 32


class Sizes(Protocol):
    """What a batched function has learned about its sizes."""

    def size(self) -> int: ...

    def trials(self) -> list[int]: ...

    def size_that_pays(self) -> int: ...

    def cost(self, size: float) -> float: ...


class _InRequests:
    """Sizes in the units of a `batch_size_fn`, as numbers of requests of the usual size."""

    def __init__(self, sizes: Sizes, size_of_a_request: float) -> None:
        self._sizes = sizes
        self._unit = size_of_a_request

    def count(self, size: float) -> int:
        return max(1, round(size / self._unit))

    def size(self) -> int:
        return self.count(self._sizes.size())

    def trials(self) -> list[int]:
        return list(map(self.count, self._sizes.trials()))

    def size_that_pays(self) -> int:
        return self.count(self._sizes.size_that_pays())

    def cost(self, size: float) -> float:
        return self._sizes.cost(size * self._unit)


class Bound(NamedTuple):
    """A number of requests, and the name of what sets it."""

    requests: int
    reason: str


class Need(NamedTuple):
    """What one batched function asks of the window."""

    bound: Bound
    # The requests without which its running batches would be too small to pay.
    running: int = 0
    largest_batch: float = math.inf
    # How many items it can do in the time that admitted work may take. 0 until its cost is known.
    items_in_time: float = 0


def need_of(
    sizes: Sizes,
    ceiling: int,
    concurrency: int,
    floor: int,
    timeouts: Mapping[str, float],
    unit: float = 1,
) -> Need:
    """`timeouts` are Serve's settings that bound how long admitted work may take, by name.

    `unit` is what a request adds to a batch's size.
    """
    if unit != 1:
        unit = max(unit, ceiling / MOST_SIZED)
        sizes = _InRequests(sizes, unit)
        ceiling = sizes.count(ceiling)
    # A stock replica holds `floor` requests: one batch that runs, and one that waits.
    stock_s = sizes.cost(1) + sizes.cost(min(ceiling, max(1, floor - 1)))
    allowed_s, setting = min(
        ((_allowed_s(seconds, stock_s), name) for name, seconds in timeouts.items()),
        default=(math.inf, ""),
    )
    largest = ceiling
    if 2 * sizes.cost(ceiling) > allowed_s:
        largest = max(1, bisect_right(range(1, ceiling + 1), allowed_s / 2, key=sizes.cost))
    # Smaller sizes are tried first, and need no room.
    size = min(max([sizes.size(), *sizes.trials()[:1]]), largest)
    batch_s = sizes.cost(size)
    in_hand = concurrency * size / batch_s * min(_REFILL_S, allowed_s - batch_s)
    requests = concurrency * size + max(size, math.ceil(in_hand))
    bound = Bound(requests, setting if size == largest < ceiling else "batch size")
    running = concurrency * min(size, sizes.size_that_pays())
    largest_batch = math.inf if largest == ceiling else max(largest, floor) * unit
    return Need(bound, running, largest_batch, concurrency * size / batch_s * allowed_s)


def _allowed_s(timeout_s: float, stock_s: float) -> float:
    if stock_s > timeout_s:
        return _STOCK_FACTOR * stock_s
    return max(_TIMEOUT_SHARE * timeout_s, stock_s)


class Window:
    """One replica's window, between Ray's default limit and the one that we sized."""

    def __init__(self, floor: int, ceiling: int, cold: int) -> None:
        self.floor, self.ceiling = floor, ceiling
        # For one full batch of each function, until some function is called.
        self.cold = cold
        self.needs: dict[Hashable, Need] = {}
        # What the deployments that this one feeds admit, if we sized it for them.
        self.downstream: int | None = None
        self._payloads = Recent(memory=8)
        self._fitting = ceiling
        # Both fade with each request.
        self._list_items = self._requests = 0.0

    @property
    def has_lists(self) -> bool:
        return self._list_items > 0

    def note_request(self) -> None:
        fade = 1 - 1 / _LIST_MEMORY
        self._requests = self._requests * fade + 1
        self._list_items = self._list_items * fade if self._list_items > 1 else 0.0

    def note_list(self, items: int) -> None:
        self._list_items += items

    def note_payload(self, size: float) -> bool:
        """True if the window may have changed."""
        self._payloads.add(size)
        before = self._fitting
        self._fitting = min(self.ceiling, int(PAYLOAD_BYTES / max(1, self._payloads.mean)))
        return self._fitting != before

    @property
    def is_cold(self) -> bool:
        """Whether it has batched functions, and knows the cost of none."""
        return self.cold > 0 and all(need.bound.reason == "cold" for need in self.needs.values())

    def bound(self) -> Bound:
        needs = list(self.needs.values())
        bound = Bound(self.cold, "cold")
        if needs:
            largest = max(need.bound for need in needs)
            bound = Bound(sum(need.bound.requests for need in needs), largest.reason)
        if self._list_items > self._requests > 0:
            items = min((need.items_in_time for need in needs), default=0) or self.cold
            if (lists := items * self._requests / self._list_items) < bound.requests:
                bound = Bound(int(lists), "list items")
        if self.downstream is not None and self.downstream >= bound.requests:
            bound = Bound(self.downstream, "downstream")
        fitting = max(self._fitting, sum(need.running for need in needs))
        # A caller cannot tell whether its callee's batches need the payloads, so it follows that.
        if fitting < min(bound.requests, self.ceiling) and bound.reason != "downstream":
            bound = Bound(fitting, "payload bytes")
        if bound.requests > self.ceiling:
            return Bound(self.ceiling, "ceiling")
        return bound if bound.requests >= self.floor else Bound(self.floor, "Ray's default")
