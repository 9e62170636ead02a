"""Enforces `max_concurrent_batches`, across all the event loops that call one function."""

import asyncio
import math
import threading
from collections.abc import Collection

from serve_ext._batching.call import Call, RunningBatch
from serve_ext._batching.function import BatchedFunction


class SharedSlots:
    """Every event loop's use of one function's slots."""

    def __init__(self) -> None:
        self.by_loop: dict[asyncio.AbstractEventLoop, Slots] = {}
        # Held while a batch starts, as the loops run on different threads.
        self.lock = threading.RLock()

    def live(self) -> list["Slots"]:
        """A loop that has stopped must not hold the others up."""
        return [slots for loop, slots in list(self.by_loop.items()) if loop.is_running()]


class Slots:
    """One event loop's use of the slots."""

    def __init__(
        self, function: BatchedFunction, shared: SharedSlots, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.loop = loop
        self.lock = shared.lock
        # A batch keeps its slot until its callers have had time to read their results.
        self.holders: list[RunningBatch] = []
        # Since when another loop's batches have kept this loop's from starting.
        self.blocked_since = math.inf
        # When a slot last came free after all had been taken.
        self.free_since = -math.inf
        self._function = function
        self._shared = shared
        shared.by_loop[loop] = self

    def has_free(self, now: float) -> bool:
        """Of several loops that want a slot, the one that has waited longest gets it."""
        concurrency, waited_since = self._function.concurrency, min(self.blocked_since, now)
        self.blocked_since = math.inf
        if len(self.holders) >= concurrency:
            return False
        if len(self._shared.by_loop) > 1:
            loops = self._shared.live()
            ahead = sum(each.blocked_since < waited_since for each in loops)
            if ahead + sum(len(each.holders) for each in loops) >= concurrency:
                self.blocked_since = waited_since
        return self.blocked_since == math.inf

    def may_be_passed_on(self) -> bool:
        """Whether a batch that ends may leave its slot to this loop's next, with nobody asked."""
        function, is_alone = self._function, len(self._shared.by_loop) == 1
        return function.overlaps and is_alone and len(self.holders) == function.concurrency

    def release(self, batch: RunningBatch) -> None:
        if len(self.holders) >= self._function.concurrency:
            self.free_since = self._function.clock()
        self.holders.remove(batch)

    def blockers(self, call: Call) -> Collection[RunningBatch]:
        batches = [batch for slots in self._shared.live() for batch in slots.holders[:]]
        if own := [batch for batch in batches if id(call) in map(id, batch.calls)]:
            return own
        return () if len(batches) < self._function.concurrency else batches
