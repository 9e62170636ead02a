"""Summaries of a stream of values."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate


class Recent:
    """The mean of roughly the last `memory` values."""

    def __init__(self, memory: int = 200) -> None:
        self.count = 0
        self.mean = 0.0
        self._memory = memory

    def add(self, value: float) -> None:
        self.count += 1
        self.mean += (value - self.mean) / min(self.count, self._memory)


def percentiles(weighted: Iterable[tuple[float, float]]) -> list[float]:
    """The 1st to the 100th percentile of values that each have a weight."""
    values, weights = zip(*sorted(weighted), strict=True)
    sums = list(accumulate(weights))
    return [
        values[bisect_left(sums, sums[-1] * rank / 100, hi=len(sums) - 1)] for rank in range(1, 101)
    ]
