"""Groups items of similar length, weighing padding against the fixed cost of one more batch."""

import math
from collections.abc import Sequence

from serve_ext._recent import Recent

_MEMORY = 0.98
_EVIDENCE_BATCHES = 8
_EVIDENCE_S = 0.5
# A batch is never taken to be cheaper than this share of an item of mean length.
_LEAST_OVERHEAD = 0.25
# A smaller batch is preferred if it is within this share of the best one's efficiency.
_TOLERANCE = 0.03


def similar_to_oldest(
    lengths: Sequence[float], most: int, overhead: float, may_halve: bool = False
) -> list[int]:
    """Indices of the most efficient batch around item 0, nearest in length first.

    Efficiency is useful length over `overhead` plus padded length. With `may_halve`, the batch is
    halved while that loses next to nothing, so that long items do not hold everyone else up.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    below = order.index(0) - 1
    above = below + 2
    group, useful, longest = [0], lengths[0], lengths[0]
    best_count, best, efficiencies = 1, 0.0, []
    while True:
        efficiency = useful / ((overhead + len(group) * longest) or 1)
        efficiencies.append(efficiency)
        if efficiency >= best:
            best_count, best = len(group), efficiency
        if len(group) >= min(most, len(order)):
            good_enough = (1 - _TOLERANCE) * best if may_halve and best else math.inf
            while best_count > 1 and efficiencies[(best_count - 1) // 2] >= good_enough:
                best_count = (best_count + 1) // 2
            return group[:best_count]
        pad_shorter = longest - lengths[order[below]] if below >= 0 else math.inf
        pad_all = (lengths[order[above]] - longest) * len(group) if above < len(order) else math.inf
        if pad_all <= pad_shorter:
            index, above = order[above], above + 1
        else:
            index, below = order[below], below - 1
        group.append(index)
        useful, longest = useful + lengths[index], max(longest, lengths[index])


class OverheadLearner:
    """Fits seconds = fixed + slope x padded length, over recent batches."""

    def __init__(self) -> None:
        self._longest = Recent()
        self._busy_s = 0.0
        self._weight = self._mean_x = self._mean_y = self._xx = self._xy = 0.0

    def weight(self, longest: float, padded: float) -> float:
        """How costly a batch's lengths make it, against one as large of the usual length."""
        overhead = self.overhead(longest)
        if not (longest and self._longest.count) or overhead == math.inf:
            return 1.0
        return (overhead + padded) / (overhead + padded * self._longest.mean / longest)

    def record(self, longest: float, padded: float, seconds: float) -> None:
        self._longest.add(longest)
        self._busy_s += seconds
        self._weight = self._weight * _MEMORY + 1
        dx = padded - self._mean_x
        self._mean_x += dx / self._weight
        self._mean_y += (seconds - self._mean_y) / self._weight
        self._xx = self._xx * _MEMORY + dx * (padded - self._mean_x)
        self._xy = self._xy * _MEMORY + dx * (seconds - self._mean_y)

    @property
    def is_known(self) -> bool:
        has_run = self._longest.count >= _EVIDENCE_BATCHES and self._busy_s >= _EVIDENCE_S
        return has_run and self._xx > 0

    def overhead(self, mean_length: float) -> float:
        """The fixed cost of a batch, in units of length."""
        if not self.is_known:
            return mean_length
        slope = self._xy / self._xx
        if slope <= 0:
            return math.inf
        return max(self._mean_y / slope - self._mean_x, _LEAST_OVERHEAD * mean_length)
