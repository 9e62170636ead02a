"""Whether lower work must leave a few slots free.

Otherwise an urgent request finds every slot taken, and gets one only when a batch ends, which is
just too late for the next batch.
"""

import math
from collections.abc import Sequence

from serve_ext._admission.policy.terms import PRIORITIES

_MEMORY_S = 10.0


class Headroom:
    """Remembers which priorities a router has seen lately."""

    def __init__(self) -> None:
        self._seen_at = [-math.inf] * len(PRIORITIES)

    def arrived(self, priority: int, now: float) -> None:
        self._seen_at[priority] = now

    def is_needed(self, waiting: Sequence[int], now: float) -> bool:
        """It is while all that wait are below a priority that may come again."""
        best = next((priority for priority, count in enumerate(waiting) if count), 0)
        return any(now - seen_at < _MEMORY_S for seen_at in self._seen_at[:best])
