"""How many requests a replica admits now, beneath the limit that we sized.

The rest wait in the routers, where any replica can take them, and where backpressure and
cancellation see them. The window opens at Ray's default, and grows to what the batches have earned,
unless a setting of Serve's, the size of the payloads or more failures allow less.
"""

import math
from bisect import bisect_right
from collections.abc import Hashable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from serve_ext._core.failures import FailureGuard
from serve_ext._core.stats import Recent
from serve_ext._deploy.limits import MOST_SIZED

if TYPE_CHECKING:
    from serve_ext._batching.tuner import Tuner

# Work for this long is kept in hand, to cover a request's way from the router to the batch queue.
_REFILL_S = 0.25
# Admitted work takes at most this share of a timeout.
_TIMEOUT_SHARE = 0.5
# Where stock Ray keeps no promise about time, we take at most this many times as long as it does.
_STOCK_FACTOR = 1.5
# With each batch. That is enough for one doubling to run while the next gathers.
_MOST_GROWTH = 3
PAYLOAD_BYTES = 128 * 2**20
# The items of lists are averaged over about this many requests.
_LIST_MEMORY = 32
_SAMPLED, _DEEPEST = 4, 3
_POINTER_BYTES = 8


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
    # How many items it can do in the time that admitted work may take.
    items_in_time: float = 0
    is_growing: bool = False


def need_of(tuner: "Tuner", concurrency: int, floor: int, timeouts: Mapping[str, float]) -> Need:
    """`timeouts` are Serve's settings that bound how long admitted work may take, by name."""
    # What a request adds to a batch's size. From here on, sizes are in requests.
    sizes, ceiling, unit = tuner.sizes, tuner.sizes.ceiling, tuner.size_of_a_request()
    unit = max(unit, ceiling / MOST_SIZED) if unit != 1 else 1

    def count(size: float) -> int:
        return max(1, round(size / unit))

    def cost(requests: float) -> float:
        return tuner.cost.seconds(requests * unit)

    most = count(ceiling)
    # A stock replica holds `floor` requests: one batch that runs, and one that waits.
    stock_s = cost(1) + cost(min(most, max(1, floor - 1)))
    allowed_s, setting = min(
        ((_allowed_s(seconds, stock_s), name) for name, seconds in timeouts.items()),
        default=(math.inf, ""),
    )
    largest = most
    if 2 * cost(most) > allowed_s:
        largest = max(1, bisect_right(range(1, most + 1), allowed_s / 2, key=cost))
    # In slow start, the step after the next gathers while that one runs.
    size, following = (min(count(sizes.next_size(ahead)), largest) for ahead in (1, 2))
    rate = concurrency * size / cost(size)
    # Similar lengths can be found only among the calls that have been let in.
    wanted_s = max(_REFILL_S, tuner.lookahead * size / rate) if tuner.knows_lengths else _REFILL_S
    in_hand = rate * min(wanted_s, allowed_s - cost(size))
    requests = concurrency * size + max(following, math.ceil(in_hand))
    if sizes.next_size() == sizes.stock < ceiling and not tuner.knows_lengths:
        # Nothing has been earned.
        requests = max(floor, concurrency + 1)
    bound = Bound(requests, setting if size == largest < most else "batch size")
    largest_batch = math.inf if largest == most else max(largest, floor) * unit
    running = concurrency * min(size, count(sizes.size()))
    return Need(
        bound, running, largest_batch, rate * allowed_s, sizes.is_growing and size < largest
    )


def _allowed_s(timeout_s: float, stock_s: float) -> float:
    if stock_s > timeout_s:
        return _STOCK_FACTOR * stock_s
    return max(_TIMEOUT_SHARE * timeout_s, stock_s)


class Window:
    """One replica's window, between Ray's default limit and the one that we sized."""

    def __init__(self, floor: int, ceiling: int) -> None:
        self.floor, self.ceiling = floor, ceiling
        self.needs: dict[Hashable, Need] = {}
        # For failures outside batches, by how many requests the replica held.
        self.failures = FailureGuard()
        self._earned = floor
        # What the deployments that this one feeds admit, if we sized it for them.
        self.downstream: int | None = None
        self._payloads = Recent(memory=8)
        # Until a payload has been seen, none bounds it.
        self._fitting = MOST_SIZED
        # Both fade with each request.
        self._list_items = self._requests = 0.0

    @property
    def has_lists(self) -> bool:
        return self._list_items > 0

    def learn(self, function: Hashable, need: Need) -> None:
        """A batch has ended."""
        self._earned = min(self.ceiling, _MOST_GROWTH * self.bound().requests)
        self.needs[function] = need

    def note_outcome(self, held: int, has_failed: bool) -> bool:
        """A request has ended that began as one of `held`. True if the window may have changed."""
        before = self.failures.largest
        doublings = math.ceil(math.log2(max(1, held / self.floor)))
        self.failures.observe(self.floor * 2**doublings, doublings > 0, has_failed)
        return self.failures.largest != before

    def note_stall(self, held: int) -> None:
        """Every request that it holds has suffered from it."""
        for _ in range(held):
            self.note_outcome(held, has_failed=True)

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
    def is_growing(self) -> bool:
        return any(need.is_growing for need in list(self.needs.values()))

    def bound(self) -> Bound:
        needs = list(self.needs.values())
        bound = Bound(0, "")
        if needs:
            largest = max(need.bound for need in needs)
            bound = Bound(sum(need.bound.requests for need in needs), largest.reason)
            bound = min(bound, Bound(self._earned, "slow start"))
        if self._list_items > self._requests > 0:
            items = min((need.items_in_time for need in needs), default=0)
            if (lists := items * self._requests / self._list_items) < bound.requests:
                bound = Bound(int(lists), "list items")
        if self.downstream is not None and self.downstream >= bound.requests:
            bound = Bound(self.downstream, "downstream")
        fitting = max(self._fitting, sum(need.running for need in needs))
        # A caller cannot tell whether its callee's batches need the payloads, so it follows that.
        if fitting < min(bound.requests, self.ceiling) and bound.reason != "downstream":
            bound = Bound(fitting, "payload bytes")
        if self.failures.largest < bound.requests:
            bound = Bound(int(self.failures.largest), "failures")
        if bound.requests > self.ceiling:
            return Bound(self.ceiling, "ceiling")
        if bound.requests > self.floor:
            return bound
        return Bound(self.floor, "failures" if bound.reason == "failures" else "Ray's default")


def bytes_of(value: Any, depth: int = _DEEPEST) -> float:
    """A quick estimate of an argument's memory. A container is judged by its first few members."""
    kind = type(value)
    if kind in (bytes, bytearray, str):
        return len(value)
    if kind in (list, tuple, dict):
        members = list(islice(value.values() if isinstance(value, Mapping) else value, _SAMPLED))
        if not (members and depth):
            return _POINTER_BYTES * len(value)
        return sum(bytes_of(each, depth - 1) for each in members) / len(members) * len(value)
    # Looked up on the type, so that no `__getattr__` of the user's runs.
    if hasattr(kind, "nbytes") and isinstance(size := value.nbytes, int):
        return size
    return value.ByteSize() if hasattr(kind, "SerializeToString") else _POINTER_BYTES
