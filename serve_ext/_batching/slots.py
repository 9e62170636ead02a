"""Enforces `max_concurrent_batches`, across all the event loops that call one function."""

import asyncio
import math
import threading
from collections.abc import Collection, Hashable

from serve_ext._batching.call import Call, RunningBatch
from serve_ext._batching.function import BatchedFunction


class Round:
    """Batches of different model ids that run together in one slot."""

    def __init__(self, invited: set[Hashable]) -> None:
        # The model ids that may still start a batch in this round.
        self.invited = invited
        self.batches: set[RunningBatch] = set()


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
    """One event loop's use of the slots. Each slot holds one round."""

    def __init__(
        self, function: BatchedFunction, shared: SharedSlots, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.loop = loop
        self.lock = shared.lock
        self.rounds: list[Round] = []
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
        if len(self.rounds) >= concurrency:
            return False
        if len(self._shared.by_loop) > 1:
            loops = self._shared.live()
            ahead = sum(each.blocked_since < waited_since for each in loops)
            if ahead + sum(len(each.rounds) for each in loops) >= concurrency:
                self.blocked_since = waited_since
        return self.blocked_since == math.inf

    def may_be_passed_on(self) -> bool:
        """Whether a batch that ends may leave its slot to this loop's next, with nobody asked."""
        return len(self._shared.by_loop) == 1 and len(self.rounds) == self._function.concurrency

    def round_that_invited(self, model: Hashable) -> Round | None:
        return next((each for each in self.rounds if model in each.invited), None)

    def take(self, invited: set[Hashable]) -> Round:
        self.rounds.append(opened := Round(invited))
        return opened

    def release(self, ended: Round) -> None:
        if len(self.rounds) >= self._function.concurrency:
            self.free_since = self._function.clock()
        self.rounds.remove(ended)

    def blockers(self, call: Call) -> Collection[Collection[RunningBatch]]:
        groups = [list(each.batches) for slots in self._shared.live() for each in slots.rounds[:]]
        if own := [each for group in groups for each in group if id(call) in map(id, each.calls)]:
            return [own]
        invited = self.round_that_invited(call.request_context.multiplexed_model_id)
        return () if invited or len(groups) < self._function.concurrency else groups
