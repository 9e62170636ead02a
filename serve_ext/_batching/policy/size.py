"""Chooses the batch size. Stock's is the incumbent, and any other has to earn its place.

It begins with TCP's slow start: the size doubles while there is a backlog and each step pays. From
then on it is a bandit over the rungs of a `CostCurve`. Another size is tried while its confidence
bound says that it may be the better choice (UCB: Auer, Cesa-Bianchi and Fischer, 2002).
"""

import math
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from serve_ext._batching.policy.cost import CostCurve

# What each doubling beyond stock's size must save of an item's time, as all then wait longer.
_WORTH_A_DOUBLING = 0.03
# What a size below stock's must save, unless the user has let us choose.
_CLEAR_GAIN = 0.1
# In standard errors: to be tried, a size may be this far behind. To take over, it must be ahead.
_OPTIMISM, _PROOF = 2.5, 1.0
# A trial must stand to gain this much, or two sizes that are as good would be compared for ever.
_WORTH_A_TRIAL = 0.05
_ENOUGH_BATCHES, _COLD_BATCHES = 3, 20
# Trials of smaller sizes may lose this share of the model's time, and so may those of larger ones.
# Each counts as losing a tenth of its own time at least.
_TRIAL_SHARE, _TRIAL_FEE = 0.02, 0.1
_MOST_SAVED_S = 0.5
# The queue's own time between two batches, which the handler's time leaves out.
_BETWEEN_BATCHES_S = 0.001
# A first run that takes this many times as long as later ones has loaded or compiled something.
_STALL = 4


class Observation(NamedTuple):
    """One batch that ran to its end."""

    size: float
    # What it got done, in items of the usual cost.
    work: float
    seconds: float
    # For a trial: the size that would have run otherwise.
    instead_of: float | None = None
    # Whether more requests wanted to come in than the replica let in.
    had_backlog: bool = True
    calls: int = 0

    @property
    def item_s(self) -> float:
        return self.seconds / self.work


class SizeLearner:
    """Finds the batch size to use, at or below a ceiling, and what any size costs."""

    def __init__(self, ceiling: int, stock: float = math.inf, is_free: bool = False) -> None:
        """`stock`: the largest batch that stock Ray would form. `is_free`: any gain will do."""
        self.ceiling, self.stock = ceiling, int(max(1, min(stock, ceiling)))
        # No size above this is used or tried. The owner may change it at any time.
        self.largest = ceiling
        # What one call adds to a batch. A size below that would run the same batch as the next.
        self.unit = 1.0
        self._sizes = ladder(ceiling, self.stock)
        self._curve = CostCurve(self._sizes)
        self._rung = self._stock_rung = self._sizes.index(self.stock)
        heights = [math.log2(size / self.stock) for size in self._sizes]
        self._margins = [
            _WORTH_A_DOUBLING * height if height >= 0 else _CLEAR_GAIN * (not is_free)
            for height in heights
        ]
        self._is_free = is_free
        self._is_in_slow_start = self.stock < ceiling
        self._score_to_beat = math.inf
        self._has_had_backlog = is_free and self.stock == ceiling
        # By whether the size is larger: a costly trial must not stop those that go the other way.
        self._saved_s = {False: 0.0, True: 0.0}
        self._largest_run = Observation(0, 0, 0)
        # By the number of calls: how long its first run took, until a second has been seen.
        self._first_runs: dict[int, float | None] = {}
        self._early_runs: list[Observation] | None = []
        self._stalls = 0

    @property
    def observations(self) -> int:
        return self._curve.observations

    @property
    def is_growing(self) -> bool:
        return self._is_in_slow_start and self.size() < min(self.ceiling, self.largest)

    def observe(self, batch: Observation) -> None:
        if batch.work <= 0:
            return
        batch = batch._replace(seconds=batch.seconds + _BETWEEN_BATCHES_S)
        self._has_had_backlog |= batch.had_backlog
        if batch.size >= self._largest_run.size:
            self._largest_run = batch
        is_first_run = self._note_run(batch)
        # A first run may be a compilation. It counts only until a second shows what is usual.
        if self._early_runs is not None and is_first_run:
            self._early_runs.append(batch)
        elif self._early_runs is not None:
            self._curve = CostCurve(self._sizes)
            for each in self._early_runs:
                if each.seconds < _STALL * batch.seconds * max(1, each.size / batch.size):
                    self._curve.observe(each.size, each.item_s, each.seconds)
            self._early_runs = None
        # Or if it was quicker than expected all the same.
        if (
            self._early_runs
            or not is_first_run
            or batch.item_s * batch.size < self.cost(batch.size)
        ):
            self._curve.observe(batch.size, batch.item_s, batch.seconds)
        if self._is_in_slow_start:
            self._step_up(batch, is_first_run)
        else:
            self._charge(batch)
        if not is_first_run:
            self._choose()

    def size(self) -> int:
        return min(self._sizes[self._rung], self.largest)

    def next_size(self, ahead: int = 1) -> int:
        """The largest size that may be tried next, or `ahead` steps on in slow start."""
        if not (self.observations and self._has_had_backlog):
            return self.size()
        if self._is_in_slow_start:
            return min(self._sizes[min(self._rung + ahead, len(self._sizes) - 1)], self.largest)
        return max([self.size(), *self._trials(math.inf)])

    def to_take(self, backlog: float, last_size: float) -> int:
        """The size of the next batch, when this much waits."""
        size = self.next_size() if self._is_in_slow_start else self.size()
        if not self._is_in_slow_start:
            # A comparison needs both sizes, so the one that went last is not tried again.
            size = next((each for each in self._trials(backlog) if each != last_size), size)
        if size < self.stock and backlog < self.stock - self.unit and not self._is_free:
            return min(self.stock, self.largest)
        is_new = self.unit == 1 and self.stock < backlog < size and backlog not in self._first_runs
        if is_new and self._stalls > 1:
            # Each new size stalls, so only the rungs are worth it.
            return self._sizes[bisect_right(self._sizes, backlog) - 1]
        return size

    def rung_size(self, size: float) -> int:
        """The smallest size on the ladder that holds this one."""
        return self._sizes[min(bisect_left(self._sizes, size), len(self._sizes) - 1)]

    def cost(self, size: float) -> float:
        """Seconds for a batch of this size. It means nothing before the first observation."""
        return self._curve.seconds(size)

    def has_run(self, size: float) -> bool:
        """Whether the cost at about this size is measured, and not inferred."""
        return self._curve.batches(max(0, bisect_right(self._sizes, size) - 1)) >= _ENOUGH_BATCHES

    def quicker_size(self) -> int | None:
        """A size below stock's that has been seen to serve clearly more."""
        curve, scores, stock = self._curve, self._scores(), self._stock_rung
        tried = [rung for rung, size in enumerate(self._sizes) if self.has_run(size)]
        if len(tried) < 2 or tried[-1] > stock:
            return None
        best = min(tried, key=lambda rung: scores[rung] + _PROOF * curve.doubt(rung, tried[-1]))
        return self._sizes[best] if scores[best] < curve.log_costs()[tried[-1]] else None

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

    def _charge(self, batch: Observation) -> None:
        if usual := batch.instead_of:
            # By the estimates, so that one chance delay does not end all trials.
            lost_s = self.cost(batch.size) - batch.size * self.cost(usual) / usual
            self._saved_s[batch.size > usual] -= lost_s + _TRIAL_FEE * self.cost(batch.size)
        for way, saved_s in self._saved_s.items():
            self._saved_s[way] = min(saved_s + _TRIAL_SHARE * batch.seconds, _MOST_SAVED_S)

    def _note_run(self, batch: Observation) -> bool:
        calls = batch.calls or round(batch.size)
        is_first, first_s = calls not in self._first_runs, self._first_runs.get(calls)
        self._first_runs[calls] = batch.item_s if is_first else None
        self._stalls += bool(first_s and first_s > _STALL * batch.item_s)
        return is_first

    def _scores(self) -> list[float]:
        return [sum(each) for each in zip(self._curve.log_costs(), self._margins, strict=True)]

    def _step_up(self, batch: Observation, is_first_run: bool) -> None:
        """A size that pays even at its first run needs no second."""
        rung, ran = self._rung, self._curve.nearest(batch.size)
        score = math.log(batch.item_s) + self._margins[ran]
        if ran <= rung:
            if self._curve.batches(rung) or self._score_to_beat == math.inf:
                self._score_to_beat = self._scores()[rung]
        elif score < self._score_to_beat:
            self._rung, self._score_to_beat = ran, score
        elif not is_first_run:
            self._is_in_slow_start = False
        self._is_in_slow_start &= self._rung < len(self._sizes) - 1

    def _is_back(self, rung: int) -> bool:
        """Whether it lies on the way from the size in use to stock's, and so is safe to try."""
        return min(self._rung, self._stock_rung) <= rung <= max(self._rung, self._stock_rung)

    def _choose(self) -> None:
        curve, scores, rung = self._curve, self._scores(), self._rung
        lowest = min(bisect_left(self._sizes, self.unit), rung)

        def wary(other: int) -> float:
            # No proof is asked of a step back towards stock's size.
            return scores[other] + (not self._is_back(other)) * _PROOF * curve.doubt(other, rung)

        known = (
            other
            for other in range(lowest, len(scores))
            if other == rung
            or curve.batches(other) >= (1 if self._is_back(other) else _ENOUGH_BATCHES)
        )
        best = min(known, key=wary) if curve.batches(rung) or rung == self._stock_rung else rung
        if best != rung and (best >= self._stock_rung or self._has_had_backlog):
            self._rung, self._is_in_slow_start = best, self._is_in_slow_start and best > rung
            # The trials have paid off.
            self._saved_s = {way: max(0.0, saved_s) for way, saved_s in self._saved_s.items()}

    def _trials(self, backlog: float) -> list[int]:
        """The sizes that may do better under this backlog, smallest first."""
        if not (self.observations and self._has_had_backlog):
            return []
        sizes, stock, scores = self._sizes, self._stock_rung, self._scores()
        rung = bisect_right(sizes, self.size()) - 1
        # What has been earned is weighed against the steps beside it, and against stock's.
        rivals = {rung - 1, rung + 1, stock} if rung > stock else {*range(rung + 2), stock}

        def is_hopeful(other: int) -> bool:
            # Trials may run a debt of one batch, but a step back is first saved up for. If it may
            # well be better, it needs no budget.
            is_back, batch_s = self._is_back(other), self.cost(self.size())
            has_budget = self._saved_s[other > rung] > (_MOST_SAVED_S / 2 if is_back else -batch_s)
            if not (has_budget or is_back):
                return False
            doubt = self._curve.doubt(other, rung) * (_OPTIMISM if has_budget else _PROOF)
            # No batch is quicker than the queue, so a handler that takes no time is never split.
            best = max(scores[other] - doubt, math.log(_BETWEEN_BATCHES_S / sizes[other]))
            return best < scores[rung] - _WORTH_A_TRIAL

        def is_possible(other: int) -> bool:
            if other > rung:
                return other < len(sizes) and sizes[other] <= min(backlog, self.largest)
            if other < stock and self.observations < _ENOUGH_BATCHES:
                return False
            return self.unit <= sizes[other] < backlog >= self.stock - self.unit

        return [
            sizes[each]
            for each in sorted(rivals - {rung})
            if is_possible(each) and is_hopeful(each)
        ]


def ladder(ceiling: int, stock: int) -> list[int]:
    """The ceiling and its halvings, with stock's size in the place of the nearest."""
    sizes = [ceiling]
    while sizes[0] > 1:
        sizes.insert(0, (sizes[0] + 1) // 2)
    nearest = min(sizes, key=lambda size: abs(math.log(size / stock)))
    return sorted({*sizes} - {nearest} | {1, stock, ceiling})
