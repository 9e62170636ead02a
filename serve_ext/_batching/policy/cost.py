"""Estimates what a batch of any size costs, from the batches that have run.

The method is a Kalman filter with a log link (a dynamic generalised linear model: West, Harrison
and Migon, 1985). Its state is the logarithm of the mean time for one item, at each rung of a ladder
of sizes. It averages times and not their logarithms, as throughput is items over total time. The
rungs are correlated, so a batch of one size tells of the others too, and a machine that slows down
moves them all together and changes no comparison between them.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

from serve_ext._recent import Recent

# Standard deviations, before any batch has run. For each doubling of the size, the time for an
# item changes by a trend that holds for the whole ladder, and by a step of its own.
_TREND, _STEP = 0.35, 0.25
# A batch's time varies with the machine, and with its items, which partly average out.
_ITEM_NOISE, _MACHINE_NOISE = 0.8, 0.1
# Seconds of work in which the machine's speed may move by a factor of e, and in which the shape of
# the curve may become as uncertain as it was at first.
_SPEED_MEMORY_S, _SHAPE_MEMORY_S = 50.0, 300.0
# The least move of a log cost that counts as a change, and the priors' worth of doubt that it adds.
_MOVE, _SHAPE_AFTER_A_CHANGE = 0.15, 3
# The noise is a mean over this many batches. Until there are a few, what was expected stands in.
_NOISE_BATCHES, _FEW = 50, 4
# In standard deviations: a usual error, the most that one counts for, and the sum that is a change.
_SLACK, _OUTLIER, _ALARM = 1.0, 3.0, 7.0


class CostCurve:
    """The time for one item at each batch size, and how well that is known."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self.observations = 0
        self._heights = heights = [math.log2(size) for size in self.sizes]
        self._shape = [[_TREND**2 * a * b + _STEP**2 * min(a, b) for b in heights] for a in heights]
        # The level is unknown, which a large variance common to all rungs expresses.
        self._covariance = [[value + 1e4 for value in row] for row in self._shape]
        self._means = [0.0] * len(heights)
        self._noise = [Recent(_NOISE_BATCHES) for _ in heights]
        self._expected_noise = [
            _ITEM_NOISE**2 / size**0.5 + _MACHINE_NOISE**2 for size in self.sizes
        ]
        self._noise_over_expected = Recent(_NOISE_BATCHES)
        self._last_seen: dict[int, float] = {}
        # For each rung, an earlier estimate and its variance.
        self._anchors: dict[int, tuple[float, float]] = {}
        self._rise = self._fall = 0.0

    def observe(self, size: float, item_s: float, seconds: float) -> None:
        """A batch of this size took `seconds`, which is `item_s` for each item."""
        if not self.observations:
            self._means = [math.log(item_s)] * len(self._means)
        self.observations += 1
        at, rung = self._between(size), self.nearest(size)
        mean_s, noise = math.exp(_mix(self._means, *at)), self._noise_at(rung)
        error = item_s / mean_s - 1
        variance = _mix([_mix(row, *at) for row in self._covariance], *at)
        # One long batch is still only one chance for things to change.
        speed, shape = (min(seconds, 1) / each for each in (_SPEED_MEMORY_S, _SHAPE_MEMORY_S))
        has_changed = self._has_changed(error / math.sqrt(variance + speed + noise))
        if has_changed:
            speed += math.log(item_s / mean_s) ** 2
        if has_changed or self._has_moved(rung, variance):
            # Nothing says whether other sizes have changed in the same way.
            shape += _SHAPE_AFTER_A_CHANGE
            self._anchors.clear()

        covariance = self._covariance = [
            [value + speed + shape * prior for value, prior in zip(row, priors, strict=True)]
            for row, priors in zip(self._covariance, self._shape, strict=True)
        ]
        links = [_mix(row, *at) for row in covariance]
        variance = _mix(links, *at)
        total = variance + noise
        # The mean at this size moves by the Kalman gain's share of the error, in seconds.
        step = math.log1p(variance / total * error) / variance
        for index, link in enumerate(links):
            self._means[index] += link * step
            row = covariance[index]
            covariance[index] = [a - link / total * b for a, b in zip(row, links, strict=True)]
        self._learn_noise(rung, item_s, math.exp(_mix(self._means, *at)))

    def nearest(self, size: float) -> int:
        low, high, weight = self._between(size)
        return high if weight > 0.5 else low

    def log_costs(self) -> list[float]:
        """Of the mean time for an item at each rung."""
        return self._means

    def doubt(self, rung: int, other: int) -> float:
        """The standard error of the difference between two rungs' log costs."""
        covariance = self._covariance
        variance = covariance[rung][rung] + covariance[other][other] - 2 * covariance[rung][other]
        return math.sqrt(max(0.0, variance))

    def batches(self, rung: int) -> int:
        return self._noise[rung].count + (rung in self._last_seen)

    def seconds(self, size: float) -> float:
        return size * math.exp(_mix(self._means, *self._between(size)))

    def _between(self, size: float) -> tuple[int, int, float]:
        """The rungs on either side of a size, and how near it is to the upper one."""
        heights, height = self._heights, math.log2(max(1, size))
        high = min(bisect_left(heights, height), len(heights) - 1)
        low = max(0, high - 1)
        return low, high, min(1.0, (height - heights[low]) / (heights[high] - heights[low] or 1))

    def _noise_at(self, rung: int) -> float:
        expected = self._expected_noise[rung] * _shrunk(self._noise_over_expected, 1)
        return _shrunk(self._noise[rung], expected) + 1e-4

    def _learn_noise(self, rung: int, seen: float, mean: float) -> None:
        """From successive differences (von Neumann, 1941), which a drift or a step hardly moves."""
        if rung in self._last_seen:
            noise = ((seen - self._last_seen[rung]) / mean) ** 2 / 2
            # One jump may be a change, which so much noise would hide.
            self._noise[rung].add(noise := min(noise, _OUTLIER**2 * self._noise_at(rung)))
            self._noise_over_expected.add(noise / self._expected_noise[rung])
        self._last_seen[rung] = seen

    def _has_moved(self, rung: int, variance: float) -> bool:
        """The filter may have followed a change too quickly for the errors to show it."""
        mean, then = self._anchors.setdefault(rung, (self._means[rung], variance))
        if variance < then / 2:
            self._anchors[rung] = self._means[rung], variance
        return abs(self._means[rung] - mean) > _MOVE + _OUTLIER * math.sqrt(then + variance)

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
