"""How much each model is wanted in one replica, and so which is the best to unload.

A model's worth is its rate of requests, times what it costs to load, over its size, as in
Greedy-Dual-Size-Frequency (Cherkasova, 1998). As in TinyLFU, the counts fade, and are also kept for
models that are not loaded.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Container

from serve_ext._core.averages import Recent

# A count fades by a factor of e in this time, and so does a model's use of slots in the second.
_COUNT_MEMORY_S, _BUSY_MEMORY_S = 30.0, 2.0
# A rise in demand shows in this many of the latest requests, as in LRU-K (O'Neil, 1993).
_LATEST = 4
# The chance that any one request is a model's last for a long time. With it, a silence shows how
# likely a model is to be still in use, as in the BG/NBD model (Fader, Hardie and Lee, 2005).
_DROPOUT = 0.1
MOST_REMEMBERED = 4096


class Demand:
    """What one replica has seen of one model. Any thread may read it."""

    def __init__(self) -> None:
        self.load_s: float | None = None
        self.bytes: float | None = None
        self._count, self._latest = 0.0, deque[float](maxlen=_LATEST)
        self._first_at = math.inf
        self._users, self._busy, self._busy_at = 0, 0.0, 0.0

    def asked(self, now: float) -> None:
        self._count = self._faded(now) + 1
        self._latest.append(now)
        self._first_at = min(self._first_at, now)

    def rate(self, now: float) -> float:
        """Requests a second. It follows a rise or a fall within a few of them."""
        if not self._latest:
            return 0.0
        count, idle_s = self._faded(now), now - self._latest[-1]
        # The first request only starts the clock, so a model that is asked for once counts little.
        first = math.exp((self._first_at - now) / _COUNT_MEMORY_S)
        rate = (count - first) / (1 + _COUNT_MEMORY_S * (1 - first)) + first / _COUNT_MEMORY_S
        rate /= 1 + _DROPOUT * math.expm1(min(rate * idle_s, 50))
        if len(self._latest) == _LATEST and idle_s < self._latest[-1] - self._latest[0]:
            return max(rate, (_LATEST - 3) / (now - self._latest[0]))
        return rate

    def used_by(self, users: int, now: float) -> None:
        self._busy, self._users, self._busy_at = self.busy(now), users, now

    def busy(self, now: float) -> float:
        """How many requests have lately been using it at a time."""
        kept = math.exp(min(0.0, self._busy_at - now) / _BUSY_MEMORY_S)
        return self._users + (self._busy - self._users) * kept

    def _faded(self, now: float) -> float:
        return self._count and self._count * math.exp((self._latest[-1] - now) / _COUNT_MEMORY_S)


class Demands:
    """The demand for each model that a replica holds or has lately been asked for."""

    def __init__(self) -> None:
        self.by_model: OrderedDict[str, Demand] = OrderedDict()
        # Of all models: how long a load takes, how long a request uses one, and their bytes.
        self.load_s, self.use_s, self.bytes = Recent(8), Recent(32), Recent(32)
        self.most_bytes = 0.0

    def asked(self, model: str, kept: Container[str], now: float) -> Demand:
        """Count a request. The models in `kept` are never forgotten."""
        demand = self.of(model)
        self.by_model.move_to_end(model)
        demand.asked(now)
        if len(self.by_model) > MOST_REMEMBERED:
            if (oldest := next(iter(self.by_model))) in kept:
                self.by_model.move_to_end(oldest)
                oldest = next((each for each in self.by_model if each not in kept), model)
            if oldest != model:
                del self.by_model[oldest]
        return demand

    def of(self, model: str) -> Demand:
        return self.by_model.get(model) or self.by_model.setdefault(model, Demand())

    def loaded(self, model: str, seconds: float, size: float | None) -> None:
        demand = self.of(model)
        demand.load_s, demand.bytes = seconds, size
        self.load_s.add(seconds)
        if size is not None:
            self.bytes.add(size)
            self.most_bytes = max(self.most_bytes, size)

    def expected_bytes(self, model: str) -> float:
        """A model that has never been loaded may be as large as any other."""
        known = self.of(model).bytes
        return self.most_bytes if known is None else known

    def worth(self, model: str, now: float) -> float:
        """Its requests a second, scaled to a model of the usual cost and size."""
        if not (demand := self.by_model.get(model)):
            return 0.0
        cost = demand.load_s / self.load_s.mean if demand.load_s and self.load_s.mean else 1.0
        size = demand.bytes / self.bytes.mean if demand.bytes and self.bytes.mean else 1.0
        return demand.rate(now) * cost / size
