"""Sees from the requests that a queue loses whether it is overloaded, and how long callers wait."""

import math
from collections import deque
from typing import NamedTuple

# Requests "keep" being lost after this many occasions, each with some service since the last.
# One caller who cancels many calls at once is one occasion.
_OCCASIONS, _REMEMBERED_OCCASIONS = 3, 8
_LEAST_SHARE = 0.1
_REMEMBERED_WAITS = 32
# A loss is evidence for this many times as long as its caller was willing to wait.
_MEMORY = 2


class _Occasion(NamedTuple):
    """When it is forgotten, and the counts as they stood before it."""

    until: float
    served: int
    lost: int


class Patience(NamedTuple):
    """How long callers wait before they hang up."""

    # Three in four wait at least this long.
    usual_s: float = math.inf
    # One who has waited this long is evidently not of that kind.
    outlasted_s: float = math.inf


class Losses:
    """The requests that left one queue unserved, since it was last empty."""

    def __init__(self) -> None:
        self.served = 0
        self._lost = 0
        self._occasions: deque[_Occasion] = deque(maxlen=_REMEMBERED_OCCASIONS)
        self._waits: deque[float] = deque(maxlen=_REMEMBERED_WAITS)
        self._patience: Patience | None = None

    def lost(self, willing_s: float, hung_up: bool, now: float) -> None:
        """`hung_up`: no budget had announced when the caller would leave."""
        self._expire(now)
        occasion = _Occasion(now + _MEMORY * willing_s, self.served, self._lost)
        if self._occasions and self._occasions[-1].served == self.served:
            earlier = self._occasions.pop()
            occasion = earlier._replace(until=max(earlier.until, occasion.until))
        self._occasions.append(occasion)
        self._lost += 1
        if hung_up:
            self._waits.append(willing_s)
            self._patience = None

    def forget(self) -> None:
        self._occasions.clear()
        self._waits.clear()
        self._patience = None

    def is_overloaded(self, now: float) -> bool:
        self._expire(now)
        if len(self._occasions) < _OCCASIONS:
            return False
        first = self._occasions[0]
        lost, served = self._lost - first.lost, self.served - first.served
        return lost >= _LEAST_SHARE * (lost + served)

    def patience(self) -> Patience:
        if self._patience is None:
            waits = sorted(self._waits)
            self._patience = (
                Patience(waits[len(waits) // 4], _MEMORY * waits[-1]) if waits else Patience()
            )
        return self._patience

    def _expire(self, now: float) -> None:
        while self._occasions and self._occasions[0].until < now:
            self._occasions.popleft()
            if not self._occasions:
                self.forget()
