"""How long work takes. The tuner, the window, every queue and the autoscaler read this model.

It answers three questions, each by a known method:

- How long may the next run take? TCP's estimator of round trips (Jacobson and Karels, 1988).
- What does a batch of some size take on average? A Kalman filter.
- What does padding cost? Least squares, with exponential forgetting.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from serve_ext._core.averages import Recent

_MEAN_GAIN, _DEVIATION_GAIN = 1 / 8, 1 / 4
# A size is measured, and no longer inferred, after this many batches.
ENOUGH_BATCHES = 3
_COLD_BATCHES = 20
# A first run that takes this many times as long as later ones has loaded or compiled something.
_STALL = 4
_PADDING_MEMORY = 0.98
_PADDING_BATCHES, _PADDING_S = 8, 0.5
# A batch is never taken to be cheaper than this share of an item of mean length.
_LEAST_OVERHEAD = 0.25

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


class Observation(NamedTuple):
    """One batch that ran to its end."""

    size: float
    # What it got done, in items of the usual cost.
    work: float
    seconds: float
    calls: int = 0

    @property
    def item_s(self) -> float:
        return self.seconds / self.work

    def is_a_stall_beside(self, usual: "Observation") -> bool:
        return self.seconds >= _STALL * usual.seconds * max(1, self.size / usual.size)


class CostModel:
    """The cost of one kind of work: a batched function, a route, or a replica's requests."""

    def __init__(self) -> None:
        # Of the next run, whatever its size. Both bounds start at 0.
        self.is_known = False
        self.least_s = self.most_s = 0.0
        self._mean_s = self._deviation_s = 0.0
        self.padding = Padding()
        self.resize([1])

    def ran(self, seconds: float, completed: bool = True) -> None:
        """Work that failed or was cancelled would have taken at least this long."""
        error = seconds - self._mean_s
        if error < 0 and not completed:
            return
        if self.is_known:
            self._mean_s += _MEAN_GAIN * error
            self._deviation_s += _DEVIATION_GAIN * (abs(error) - self._deviation_s)
        else:
            self._mean_s, self._deviation_s, self.is_known = seconds, seconds / 2, True
        self.least_s = max(0.0, self._mean_s - 2 * self._deviation_s)
        self.most_s = self._mean_s + 4 * self._deviation_s

    def resize(self, sizes: Sequence[int]) -> None:
        """Begin anew, with this ladder of batch sizes."""
        self.curve = CostCurve(sizes)
        self._largest_run = Observation(0, 0, 0)
        # The numbers of calls with which a batch has run.
        self._seen: set[int] = set()
        self._early_runs: list[Observation] | None = []

    def observe(self, batch: Observation) -> bool:
        """True for the first run of its size, which may have been a compilation."""
        if batch.size >= self._largest_run.size:
            self._largest_run = batch
        calls = batch.calls or round(batch.size)
        is_first = calls not in self._seen
        self._seen.add(calls)
        # First runs count only until a second run shows what is usual.
        if self._early_runs is not None and is_first:
            self._early_runs.append(batch)
        elif self._early_runs is not None:
            self.curve = CostCurve(self.curve.sizes)
            for each in self._early_runs:
                if not each.is_a_stall_beside(batch):
                    self.curve.observe(each.size, each.item_s, each.seconds)
            self._early_runs = None
        # Later ones count if they were quicker than expected all the same.
        if self._early_runs or not is_first or batch.item_s * batch.size < self.seconds(batch.size):
            self.curve.observe(batch.size, batch.item_s, batch.seconds)
        return is_first

    def has_compiled(self, calls: int) -> None:
        """A batch of so many has run, and its time is of no use. The next one's is."""
        self._seen.add(calls)
        self._early_runs = None

    def seconds(self, size: float) -> float:
        """The mean time of a batch of this size. It is 0 until some batch has run."""
        return self.curve.seconds(size) if self.curve.observations else 0.0

    def has_measured(self, size: float) -> bool:
        rung = max(0, bisect_right(self.curve.sizes, size) - 1)
        return self.curve.batches(rung) >= ENOUGH_BATCHES

    def best_rate(self, largest: float, chosen: float | None) -> float:
        """Work a second at the best size up to `largest`, even if traffic never reaches that.

        Beyond the sizes that have run, cost is taken to go on in a straight line. Unless a size
        has been `chosen` for it, the function uses the largest whatever that costs.
        """
        if self.curve.observations < _COLD_BATCHES:
            # The curve is still mostly its prior, by which a batch saves nothing. To hope for the
            # best is safe, as a replica whose slots are all taken counts as fully used.
            return largest / self._largest_run.seconds
        top = max(filter(self.has_measured, self.curve.sizes), default=1)
        if chosen and chosen < top:
            largest = min(largest, chosen)
        if largest <= top:
            return largest / self.seconds(largest)
        slope = max(0.0, self.seconds(top) - self.seconds(top / 2)) / (top / 2)
        rate = largest / (self.seconds(top) + slope * (largest - top))
        return max(rate, top / self.seconds(top)) if chosen else rate

    @property
    def is_cold(self) -> bool:
        return self.curve.observations < _COLD_BATCHES


class CostCurve:
    """The time for one item at each batch size, and how well that is known.

    The method is a Kalman filter with a log link (a dynamic generalised linear model: West,
    Harrison and Migon, 1985). Its state is the logarithm of the mean time for one item, at each
    rung of a ladder of sizes. It averages times and not their logarithms, as throughput is items
    over total time. The rungs are correlated, so a batch of one size tells of the others too, and a
    machine that slows down moves them all together and changes no comparison between them.
    """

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
        """The logarithm of the mean time for an item, at each rung."""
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


class Padding:
    """Fits seconds = fixed + slope x padded length, over recent batches."""

    def __init__(self) -> None:
        self._longest = Recent()
        self._busy_s = 0.0
        self._weight = self._mean_x = self._mean_y = self._xx = self._xy = 0.0

    def record(self, longest: float, padded: float, seconds: float) -> None:
        self._longest.add(longest)
        self._busy_s += seconds
        self._weight = self._weight * _PADDING_MEMORY + 1
        dx = padded - self._mean_x
        self._mean_x += dx / self._weight
        self._mean_y += (seconds - self._mean_y) / self._weight
        self._xx = self._xx * _PADDING_MEMORY + dx * (padded - self._mean_x)
        self._xy = self._xy * _PADDING_MEMORY + dx * (seconds - self._mean_y)

    @property
    def is_known(self) -> bool:
        has_run = self._longest.count >= _PADDING_BATCHES and self._busy_s >= _PADDING_S
        return has_run and self._xx > 0

    def overhead(self, mean_length: float) -> float:
        """The fixed cost of a batch, in units of length."""
        if not self.is_known:
            return mean_length
        slope = self._xy / self._xx
        if slope <= 0:
            return math.inf
        return max(self._mean_y / slope - self._mean_x, _LEAST_OVERHEAD * mean_length)

    def weight(self, longest: float, padded: float) -> float:
        """How costly a batch's lengths make it, against one as large of the usual length."""
        overhead = self.overhead(longest)
        if not (longest and self._longest.count) or overhead == math.inf:
            return 1.0
        return (overhead + padded) / (overhead + padded * self._longest.mean / longest)


def _shrunk(recent: Recent, expected: float) -> float:
    count = min(recent.count, _NOISE_BATCHES)
    return (count * recent.mean + _FEW * expected) / (count + _FEW)


def _mix(values: list[float], low: int, high: int, weight: float) -> float:
    return values[low] + weight * (values[high] - values[low])
