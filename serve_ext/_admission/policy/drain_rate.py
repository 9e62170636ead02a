"""How quickly a queue moves while requests wait in it."""

import math

_MEMORY_S = 2.0


class DrainRate:
    """Requests served over the time spent with a backlog, both decaying exponentially."""

    def __init__(self) -> None:
        self._served = self._busy_s = 0.0
        self._since = math.inf

    def backlog_began(self, now: float) -> None:
        self._since = now

    def served(self, count: int, now: float) -> None:
        gap_s, self._since = max(0.0, now - self._since), now
        kept = math.exp(-gap_s / _MEMORY_S)
        self._served, self._busy_s = self._served * kept + count, self._busy_s * kept + gap_s

    def seconds_for(self, requests: int) -> float:
        return max(0, requests) * self._busy_s / self._served if self._served else 0.0
