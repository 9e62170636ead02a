"""Chooses the batch size: the smallest whose rate is within a few percent of the best.

This is a bandit over the rungs of a `CostCurve`. Another size is tried while its confidence bound
says that it may be the better choice (UCB: Auer, Cesa-Bianchi and Fischer, 2002). Only the next
larger rung is ever tried, as a batch that is far too large takes long.
"""

import math
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from serve_ext._batching.policy.cost import STEP, CostCurve

_TOLERANCE = 0.03
# A size is tried if it is within this many standard errors of being the choice.
_OPTIMISM = 2.0
# Until a size has run this often, it is chosen only if it is better beyond doubt.
_ENOUGH_BATCHES = 3
_COLD_BATCHES = 20
# Trials of smaller sizes may lose this share of the model's time, and so may those of larger ones.
# Each counts as losing a tenth of its own time at least.
_TRIAL_SHARE, _TRIAL_FEE = 0.02, 0.1
_MOST_SAVED_S = 0.5
# The queue's own time between two batches, which the handler's time leaves out.
_BETWEEN_BATCHES_S = 0.001
# Learning starts from the largest of three sizes: the first batch's, what a stock replica would
# run, and what surely takes under this long.
_STOCK_SIZE, _SURELY_QUICK_S = 5, 0.5
# It starts again if a batch takes this many times as long as was expected.
_SURPRISE = 4


class Observation(NamedTuple):
    """One batch that ran to its end."""

    size: float
    # What it got done, in items of the usual cost.
    work: float
    seconds: float
    # For a trial: the size that would have run otherwise.
    instead_of: float | None = None


class SizeLearner:
    """Finds the batch size to use, at or below a ceiling, and what any size costs."""

    def __init__(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self.observations = 0
        # No size above this is used or tried. The owner may change it at any time.
        self.largest = ceiling
        # What one call adds to a batch. A size below that would run the same batch as the next.
        self.unit = 1.0
        self._curve = CostCurve(ceiling)
        self._sizes = self._curve.sizes
        self._rung = self._paying_rung = len(self._sizes) - 1
        self._costs: list[float] = []
        # By whether the size is larger: a costly trial must not stop those that go the other way.
        self._saved_s = {False: 0.0, True: 0.0}
        self._largest_run = Observation(0, 0, 0)

    def observe(self, batch: Observation) -> None:
        if batch.work <= 0:
            return
        seconds = batch.seconds + _BETWEEN_BATCHES_S
        if batch.instead_of and self.observations:
            usual_s = batch.work * self.cost(batch.instead_of) / batch.instead_of
            self._saved_s[batch.size > batch.instead_of] -= seconds - usual_s + _TRIAL_FEE * seconds
        for way, saved_s in self._saved_s.items():
            self._saved_s[way] = min(saved_s + _TRIAL_SHARE * seconds, _MOST_SAVED_S)
        start = max(_STOCK_SIZE * self.unit, _SURELY_QUICK_S * batch.work / seconds)
        is_largest = batch.size >= self._largest_run.size
        # A small batch that is slower than expected only shows that batching pays.
        may_mislead = is_largest and not self.has_run(self.size())
        if not self.observations:
            self._rung = bisect_right(self._sizes, max(batch.size, start)) - 1
        elif may_mislead and seconds > _SURPRISE * self.cost(batch.size):
            # The size in use was a guess. The curve would take this for a stall, and try it again.
            self._rung = min(self._rung, bisect_right(self._sizes, start) - 1)
        self._curve.observe(batch.size, seconds / batch.work, seconds)
        self.observations += 1
        if is_largest:
            self._largest_run = batch._replace(seconds=seconds)
        self._choose()

    def size(self) -> int:
        return min(self._sizes[self._rung], self.largest)

    def cost(self, size: float) -> float:
        """Seconds for a batch of this size. It means nothing before the first observation."""
        return self._curve.seconds(size)

    def has_run(self, size: float) -> bool:
        """Whether the cost at about this size is measured, and not inferred."""
        return self._curve.batches(max(0, bisect_right(self._sizes, size) - 1)) >= _ENOUGH_BATCHES

    def best_rate(self, largest: float, is_chosen: bool = True) -> float:
        """Work a second at the best size up to `largest`, even if traffic never reaches that.

        Beyond the sizes that have run, cost is taken to go on in a straight line. Unless the size
        `is_chosen` by this learner, the largest is used whatever it costs.
        """
        if self.observations < _COLD_BATCHES:
            # The curve is still mostly its prior, by which a batch saves nothing. To hope for the
            # best is safe, as a replica whose slots are all taken counts as fully used.
            return largest / self._largest_run.seconds
        largest = min(largest, self.largest)
        top = max((size for size in self._sizes if self.has_run(size)), default=1)
        if is_chosen and self.size() < top:
            largest = min(largest, self.size())
        if largest <= top:
            return largest / self.cost(largest)
        slope = max(0.0, self.cost(top) - self.cost(top / 2)) / (top / 2)
        rate = largest / (self.cost(top) + slope * (largest - top))
        return max(rate, top / self.cost(top)) if is_chosen else rate

    def size_that_pays(self) -> int:
        """The size below which the rate is seen to suffer. The size in use may be a guess."""
        return min(self._sizes[self._paying_rung], self.size())

    def trials(self, backlog: float = math.inf) -> list[int]:
        """The sizes that may do better than what this backlog would get, smallest first."""
        if not self._costs:
            return []
        # They may run a debt of one batch, so that a trial which stalled does not end all trials.
        most_debt_s = self.cost(self.size())
        costs, sizes = self._costs, self._sizes
        usual = min(self._rung, max(0, bisect_right(sizes, backlog) - 1))
        hopeful = {
            min(sizes[rung], self.largest)
            for rung, cost in enumerate(costs[: usual + 2])
            if self._saved_s[rung > usual] > -most_debt_s
            and cost - costs[usual] - _OPTIMISM * self._curve.doubt(rung, usual)
            < (_TOLERANCE if rung < usual else -_TOLERANCE)
            # No batch is quicker than the queue, so a handler that takes no time is never split.
            and math.log(_BETWEEN_BATCHES_S / sizes[rung]) < costs[usual] + _TOLERANCE
        }
        return sorted(
            size for size in hopeful if self.size() != size and self.unit <= size <= backlog
        )

    def _choose(self) -> None:
        costs = self._costs = self._curve.log_costs()
        wary = [cost + self._handicap(rung) for rung, cost in enumerate(costs)]
        lowest = min(bisect_left(self._sizes, self.unit), len(costs) - 1)
        if (rung := lowest + _smallest_near_best(wary[lowest:])) != self._rung:
            # The trials have paid off.
            self._rung = rung
            self._saved_s = {way: max(0.0, saved_s) for way, saved_s in self._saved_s.items()}
        self._paying_rung = _smallest_near_best(costs)

    def _handicap(self, rung: int) -> float:
        """The larger of two sizes has to prove itself, as it makes every request wait longer."""
        curve = self._curve
        doubt = curve.doubt(rung, self._rung)
        # Light traffic may never reach the size in use, but can still compare a size with the next.
        rivals = self._rung, min(rung + 1, self._rung)
        if curve.batches(rung) < _ENOUGH_BATCHES or not any(map(curve.batches, rivals)):
            return doubt
        return doubt / 2 if rung > self._rung else -min(doubt, STEP) / 2


def _smallest_near_best(log_costs: list[float]) -> int:
    good_enough = min(log_costs) + _TOLERANCE
    return next(rung for rung, cost in enumerate(log_costs) if cost <= good_enough)
