"""A batched function of this process, as a list's callee."""

import math
from collections.abc import Callable, Hashable
from typing import Any

from serve_ext._batching.adapter.queue import calls_to_keep_busy
from serve_ext._ray import load
from serve_ext._sizing.adapter.replica import replica
from serve_ext.extension import contained


class BatchedCallee:
    """Lists keep in flight, between them, what the function's queue can use."""

    shares_errors = True

    def __init__(self, function: Callable[[Any], Any], holder: Any) -> None:
        self.identity: Hashable = id(holder)
        self.add_unsent: Callable[[int], None] = load.tallies[id(holder)].add_unsent
        self._function = function
        self._holder = holder

    def room(self, in_flight: int, lists: int) -> int:
        return math.ceil(calls_to_keep_busy(self._holder) / lists) - in_flight

    async def call(self, item: Any, on_room: Callable[[], None]) -> Any:
        return await self._function(item)

    def count(self, items: int) -> None:
        if items and (gate := replica.gate):
            with contained("counting a list's items"):
                gate.note_list(items)
