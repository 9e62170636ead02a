"""Estimates what a batch of any size costs, from the batches that have run.

The method is a Kalman filter (Kalman, 1960). Its state is the logarithm of the time for one item,
at each rung of a ladder of sizes. Logarithms keep a rare long stall from outweighing other batches.
The rungs are correlated, so a batch of one size tells of the others too, and a machine that slows
down moves them all together and changes no comparison between them.
"""

import math
from bisect import bisect_left

from serve_ext._recent import Recent

# Standard deviations, before any batch has run. For each doubling of the size, the time for an
# item changes by a trend that holds for the whole ladder, and by a step of its own.
_TREND, STEP = 0.35, 0.25
# A batch's time varies with its items, which average out in a large batch, and with the machine.
_ITEM_NOISE, _MACHINE_NOISE = 0.5, 0.1
# Seconds of work in which the machine's speed may move by a factor of e, and in which the shape of
# the curve may become as uncertain as it was at first.
_SPEED_MEMORY_S, _SHAPE_MEMORY_S = 50.0, 300.0
# The noise is a mean over this many batches. Until there are a few, what was expected stands in.
_NOISE_BATCHES, _FEW = 50, 4
# In standard deviations: a usual error, the most that one counts for, and the sum that is a change.
_SLACK, _OUTLIER, _ALARM = 1.0, 3.0, 7.0


class CostCurve:
    """The time for one item at each batch size, and how well that is known."""

    def __init__(self, ceiling: int) -> None:
        self.sizes = [ceiling]
        while self.sizes[0] > 1:
            self.sizes.insert(0, (self.sizes[0] + 1) // 2)
        self._heights = heights = [math.log2(size) for size in self.sizes]
        self._shape = [[_TREND**2 * a * b + STEP**2 * min(a, b) for b in heights] for a in heights]
        # The level is unknown, which a large variance common to all rungs expresses.
        self._covariance = [[value + 1e4 for value in row] for row in self._shape]
        self._means = [0.0] * len(heights)
        self._noise = [Recent(_NOISE_BATCHES) for _ in heights]
        self._expected_noise = [_ITEM_NOISE**2 / size + _MACHINE_NOISE**2 for size in self.sizes]
        self._noise_over_expected = Recent(_NOISE_BATCHES)
        self._last_seen: dict[int, float] = {}
        self._rise = self._fall = 0.0

    def observe(self, size: float, item_s: float, seconds: float) -> None:
        """A batch of this size took `seconds`, which is `item_s` for each item."""
        at, seen = self._between(size), math.log(item_s)
        rung = at[1] if at[2] > 0.5 else at[0]
        error = seen - _mix(self._means, *at)
        # Stalls only add time, so a rung's first few batches prove little if they are slow. The
        # very first has nothing to be slower than.
        stall = max(0, error) / (1 + self._noise[rung].count) if self._last_seen else 1
        noise = self._noise_at(rung)
        variance = _mix([_mix(row, *at) for row in self._covariance], *at)
        # One long batch is still only one chance for things to change.
        speed, shape = (min(seconds, 1) / each for each in (_SPEED_MEMORY_S, _SHAPE_MEMORY_S))
        if self._has_changed(error / math.sqrt(variance + speed + noise)):
            speed, shape = speed + error**2, shape + min(error**2, 1)
        self._learn_noise(rung, seen)

        covariance = self._covariance = [
            [value + speed + shape * prior for value, prior in zip(row, priors, strict=True)]
            for row, priors in zip(self._covariance, self._shape, strict=True)
        ]
        links = [_mix(row, *at) for row in covariance]
        total = _mix(links, *at) + self._noise_at(rung) + stall**2
        for index, link in enumerate(links):
            gain = link / total
            self._means[index] += gain * error
            row = covariance[index]
            covariance[index] = [a - gain * b for a, b in zip(row, links, strict=True)]

    def log_costs(self) -> list[float]:
        """Of the mean time for an item at each rung. Half the noise turns a median into a mean."""
        return [mean + self._noise_at(rung) / 2 for rung, mean in enumerate(self._means)]

    def doubt(self, rung: int, other: int) -> float:
        """The standard error of the difference between two rungs' log costs."""
        covariance = self._covariance
        variance = covariance[rung][rung] + covariance[other][other] - 2 * covariance[rung][other]
        return math.sqrt(max(0.0, variance))

    def batches(self, rung: int) -> int:
        return self._noise[rung].count + (rung in self._last_seen)

    def seconds(self, size: float) -> float:
        return size * math.exp(_mix(self.log_costs(), *self._between(size)))

    def _between(self, size: float) -> tuple[int, int, float]:
        """The rungs on either side of a size, and how near it is to the upper one."""
        heights, height = self._heights, math.log2(max(1, size))
        high = min(bisect_left(heights, height), len(heights) - 1)
        low = max(0, high - 1)
        return low, high, min(1.0, (height - heights[low]) / (heights[high] - heights[low] or 1))

    def _noise_at(self, rung: int) -> float:
        expected = self._expected_noise[rung] * _shrunk(self._noise_over_expected, 1)
        return _shrunk(self._noise[rung], expected) + 1e-4

    def _learn_noise(self, rung: int, seen: float) -> None:
        """From successive differences (von Neumann, 1941), which a drift or a step hardly moves."""
        if rung in self._last_seen:
            self._noise[rung].add(noise := (seen - self._last_seen[rung]) ** 2 / 2)
            self._noise_over_expected.add(noise / self._expected_noise[rung])
        self._last_seen[rung] = seen

    def _has_changed(self, error: float) -> bool:
        """The CUSUM test (Page, 1954). No single error, however large, passes it."""
        error = max(-_OUTLIER, min(error, _OUTLIER))
        self._rise = max(0.0, self._rise + error - _SLACK)
        self._fall = max(0.0, self._fall - error - _SLACK)
        if max(self._rise, self._fall) < _ALARM:
            return False
        self._rise = self._fall = 0.0
        return True


def _shrunk(recent: Recent, expected: float) -> float:
    count = min(recent.count, _NOISE_BATCHES)
    return (count * recent.mean + _FEW * expected) / (count + _FEW)


def _mix(values: list[float], low: int, high: int, weight: float) -> float:
    return values[low] + weight * (values[high] - values[low])
