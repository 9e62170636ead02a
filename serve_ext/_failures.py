"""Sees whether work fails more often at sizes beyond stock's, and keeps to those where it does not.

The test is a generalised likelihood ratio. Each size's failures are weighed against the rate at
stock's size, so errors that strike all sizes alike cost no gain.
"""

import math
from collections import defaultdict

# This much more failure is tolerated. A trial's failures are paid off at this rate before the next.
_TOLERANCE = 0.01
# In nats. One failure in one try is just enough, where stock's size has had none.
_CONVICTS, _ACQUITS = 4.5, 3.0
_MEMORY = 1000
# After a conviction, stock's size runs until this much is known of it.
_BASELINE_TRIES = 20


class _Record:
    """Recent tries, and how many of them failed."""

    def __init__(self) -> None:
        self.tries = self.failures = 0.0

    def fade(self) -> None:
        self.tries *= 1 - 1 / _MEMORY
        self.failures *= 1 - 1 / _MEMORY

    def add(self, has_failed: bool) -> None:
        self.fade()
        self.tries += 1
        self.failures += has_failed

    def excess(self, allowed: float) -> float:
        return self.failures - allowed * self.tries

    def evidence(self, allowed: float) -> float:
        """The log likelihood ratio of its own rate to the allowed one."""
        if self.excess(allowed) <= 0:
            return 0.0
        sides = (self.failures, allowed), (self.tries - self.failures, 1 - allowed)
        return sum(
            count * math.log(count / self.tries / rate) for count, rate in sides if count > 0
        )


class FailureGuard:
    """Gives the largest size that does not fail more often than stock's."""

    def __init__(self) -> None:
        self.largest: float = math.inf
        self._stock = _Record()
        self._beyond: defaultdict[int, _Record] = defaultdict(_Record)
        # The items that must still be served before the next trial.
        self._debt = 0.0
        self._convictions = 0

    def observe(self, size: int | None, has_failed: bool, items: int = 1) -> None:
        """`size` is None for work that is no larger than on stock."""
        if size is None:
            self._stock.add(has_failed)
        else:
            self._beyond[size].add(has_failed)
            # So that what an outage showed does not excuse failures for ever.
            self._stock.fade()
        if self.largest == math.inf and not has_failed:
            return
        allowed = self._allowed()
        evidence = sum(record.evidence(allowed) for record in self._beyond.values())
        if self.largest == math.inf:
            if evidence < _CONVICTS:
                return
            self._debt = 2**self._convictions / _TOLERANCE * self._excess(allowed, items)
        self._debt -= items
        if self._debt <= 0:
            self._beyond.clear()
            self._convictions += 1
        self.largest = math.inf if self._debt <= 0 or evidence < _ACQUITS else self._clean(allowed)

    def _allowed(self) -> float:
        """Stock's rate, with the benefit of one standard error."""
        failures, tries = self._stock.failures, self._stock.tries + 1
        doubt = math.sqrt(failures * (1 - failures / tries)) / tries
        return min(failures / tries + doubt + _TOLERANCE, 1 - _TOLERANCE)

    def _excess(self, allowed: float, items: int) -> float:
        return items * sum(max(0.0, each.excess(allowed)) for each in self._beyond.values())

    def _clean(self, allowed: float) -> int:
        """The largest size that has a clean record, with all below it. 0 stands for stock's."""
        largest = 0
        for size in sorted(self._beyond) if self._stock.tries >= _BASELINE_TRIES else ():
            if self._beyond[size].excess(allowed) > 0:
                break
            largest = size
        return largest
