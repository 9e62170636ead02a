"""Sees whether work fails more often at sizes beyond stock's, and keeps to those where it does not.

Errors that strike all sizes alike must cost no gain. A sequential likelihood ratio test (Wald,
1945) tells them from errors whose chance grows with the size, as when a bad item fails its batch.
"""

import math
from collections import defaultdict

from serve_ext._core.averages import Recent

# So few failures are no reason to keep to a smaller size.
_TOLERANCE = 0.01
# In nats. One failure in one try is just enough to show more than that.
_SIGNIFICANT, _ALIKE = 4.5, 3.0
_MEMORY = 1000
# Up to this many failures at stock's size may have been bad luck.
_FEW, _WELL_KNOWN = 2.5, 200
# A failed item is paid off with this many others before the next trial, and more for each trial.
_FIRST_PRICE, _PRICE_GROWTH, _HIGHEST_PRICE = 40, 4, 40_000
# While the evidence leans the other way, more of it is needed soon.
_PRICE_IN_DOUBT = 5


class _Record:
    """Recent tries, and how many of them failed."""

    def __init__(self) -> None:
        self.tries = self.failures = 0.0

    @property
    def rate(self) -> float:
        return self.failures / self.tries if self.tries else 0.0

    @property
    def doubt(self) -> float:
        """Two standard errors of the rate."""
        return 2 * math.sqrt(self.failures) / max(1, self.tries)

    def fade(self) -> None:
        self.tries *= 1 - 1 / _MEMORY
        self.failures *= 1 - 1 / _MEMORY

    def add(self, has_failed: bool) -> None:
        self.fade()
        self.tries += 1
        self.failures += has_failed

    def evidence(self, allowed: float) -> float:
        """The log likelihood ratio of its own rate to the allowed one."""
        if self.rate <= allowed:
            return 0.0
        sides = (self.failures, allowed), (self.tries - self.failures, 1 - allowed)
        return sum(
            count * math.log(count / self.tries / rate) for count, rate in sides if count > 0
        )


class FailureGuard:
    """Gives the largest size that does not fail more often than stock's."""

    def __init__(self) -> None:
        # 0 stands for stock's.
        self.largest: float = math.inf
        self._stock, self._stock_size = _Record(), Recent()
        self._beyond: defaultdict[int, _Record] = defaultdict(_Record)
        # The items that must still be served before the next trial.
        self._debt = 0.0
        self._price = _FIRST_PRICE / _PRICE_GROWTH
        # Of the failures since the last success: whether each was beyond stock's size.
        self._streak: set[bool] = set()

    def observe(self, size: int, is_beyond: bool, has_failed: bool, items: int = 1) -> None:
        if is_beyond:
            self._beyond[size].add(has_failed)
            # So that what an outage showed does not excuse failures for ever.
            self._stock.fade()
        else:
            self._stock.add(has_failed)
            self._stock_size.add(size)
        # Failures that stepping back did not stop may have been an outage. A trial tells.
        was_outage = not has_failed and len(self._streak) > 1
        self._streak = self._streak | {is_beyond} if has_failed else set()
        if not (has_failed or self._debt):
            return
        blame = self._blame()
        if blame <= -_ALIKE or was_outage:
            self._debt = 0.0
        elif has_failed and is_beyond:
            if blame > 0 and not self._debt:
                self._price = min(self._price * _PRICE_GROWTH, _HIGHEST_PRICE)
            self._debt += items * (self._price if blame > 0 else _PRICE_IN_DOUBT)
        else:
            self._debt = max(0.0, self._debt - items)
            if blame < 0 and self._stock.tries > _WELL_KNOWN:
                self._debt = min(self._debt, _PRICE_IN_DOUBT * max(self._beyond))
        usual = max(0.0, self._stock.rate - self._stock.doubt) + _TOLERANCE
        worse = (size for size, record in self._beyond.items() if record.rate > usual)
        self.largest = min(worse, default=0) // 2 if self._debt else math.inf

    def _blame(self) -> float:
        """The log likelihood ratio of too many failures that come with size, to any others."""
        stock = self._stock
        if self._evidence(_TOLERANCE) < _SIGNIFICANT:
            self._price = _FIRST_PRICE / _PRICE_GROWTH
            return -math.inf
        is_worse = self._evidence(stock.rate + stock.doubt + _TOLERANCE) >= _SIGNIFICANT
        if is_worse or stock.failures < _FEW:
            return math.inf
        records = [*self._beyond.items(), (self._stock_size.mean or 1, stock)]
        tries = sum(record.tries for _, record in records)
        mean_size = sum(size * record.tries for size, record in records) / tries
        ratio = sum(each.failures * math.log(size / mean_size) for size, each in records)
        # Many tries at stock's size cannot make up for too few beyond it.
        is_unsure = stock.tries > _WELL_KNOWN and self._evidence(stock.rate) < _ALIKE
        return min(ratio, -1.0) if is_unsure else ratio

    def _evidence(self, allowed: float) -> float:
        return sum(record.evidence(allowed) for record in self._beyond.values())
