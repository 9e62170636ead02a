"""How lists and single calls share batches: round robin, with sparse flows first (as in RFC 8290).

Each list stands in line with one call at a time. When one of those is served, the lists go behind
the single calls, and that list behind the other lists. Their other calls fill the spare places.
"""

import math
from collections.abc import Collection, Iterable

from serve_ext._batching.policy.plan import Item, T


class Flow:
    """The calls that one `serve_ext.map` makes."""

    def __init__(self) -> None:
        self.served_at = -math.inf
        # Whether it has items that it has not yet made calls for.
        self.has_more = True


def flow_of(call: Item) -> Flow | None:
    return getattr(call, "flow", None)


class Rotation:
    """The order of one queue's line."""

    def __init__(self) -> None:
        self._lists_sent_back_at = -math.inf

    def place(self, call: Item) -> tuple[float, float]:
        """For a single call, or the oldest of a list. The least goes first."""
        if not (flow := flow_of(call)):
            return call.queued_at, 0.0
        own = max(flow.served_at, call.queued_at)
        return max(self._lists_sent_back_at, own), own

    def in_turn(self, calls: Iterable[T]) -> list[T]:
        """`calls` are oldest first."""
        laps: dict[Flow, int] = {}

        def turn(call: T) -> tuple[int, tuple[float, float]]:
            lap = 0
            if flow := flow_of(call):
                laps[flow] = lap = laps.get(flow, -1) + 1
            return lap, self.place(call)

        return sorted(calls, key=turn)

    def served(self, batch: Collection[Item], waiting: Iterable[Item], now: float) -> None:
        """`waiting` is oldest first, and still has the batch in it."""
        self._lists_sent_back_at = min(self._lists_sent_back_at, now)
        oldest: dict[Flow, Item] = {}
        for call in waiting:
            if its_flow := flow_of(call):
                oldest.setdefault(its_flow, call)
        taken = set(map(id, batch))
        for flow, call in oldest.items():
            if id(call) in taken:
                # Behind all that arrive before the next batch.
                flow.served_at, self._lists_sent_back_at = now, math.inf
