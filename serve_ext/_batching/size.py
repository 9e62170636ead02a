"""Chooses the batch size. Stock's is the incumbent, and any other has to earn its place.

It begins with TCP's slow start: the size doubles while there is a backlog and each step pays. From
then on it is a bandit over the rungs of the cost curve. Another size is tried while its confidence
bound says that it may be the better choice (UCB: Auer, Cesa-Bianchi and Fischer, 2002).
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import add

from serve_ext._core.cost import ENOUGH_BATCHES, CostModel, Observation

# What each doubling beyond stock's size must save of an item's time, as all then wait longer.
_WORTH_A_DOUBLING = 0.03
# What a size below stock's must save, unless the user has let us choose. A step of slow start must
# save as much, as one run cannot tell a smaller gain from a delay on a busy machine.
_CLEAR_GAIN = 0.1
# In standard errors: to be tried, a size may be this far behind. To take over, it must be ahead.
_OPTIMISM, _PROOF = 2.5, 1.0
# A trial must stand to gain this much, or two sizes that are as good would be compared for ever.
_WORTH_A_TRIAL = 0.05
# Trials of smaller sizes may lose this share of the model's time, and so may those of larger ones.
# Each counts as losing a tenth of its own time at least.
_TRIAL_SHARE, _TRIAL_FEE = 0.02, 0.1
_MOST_SAVED_S = 0.5
_CHANCE = 1.5
# The queue's own time between two batches, which the handler's time leaves out.
_BETWEEN_BATCHES_S = 0.001


class SizeLearner:
    """Finds the batch size to use, at or below a ceiling."""

    def __init__(
        self,
        cost: CostModel,
        ceiling: int,
        stock: float = math.inf,
        is_free: bool = False,
        fixed: Sequence[int] | None = None,
    ) -> None:
        """`stock` is the largest batch that stock Ray would form.

        If `is_free` is set, a size below that needs no clear gain to be chosen.
        """
        self.ceiling, self.stock = ceiling, int(max(1, min(stock, ceiling)))
        # No size above this is used or tried. The owner may change it at any time.
        self.largest = ceiling
        # What one call adds to a batch. A size below that would run the same batch as the next.
        self.unit = 1.0
        self._sizes = [each for each in fixed or ladder(ceiling, self.stock) if each <= ceiling]
        self._cost = cost
        cost.resize(self._sizes)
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
        # Whether requests waited at the latest batch. Few of them may be inside a narrow window.
        self._is_behind = False
        # By whether the size is larger: a costly trial must not stop those that go the other way.
        self._saved_s = {False: 0.0, True: 0.0}
        self._scores = self._margins
        self._last_run: Observation | None = None

    @property
    def is_growing(self) -> bool:
        return self._is_in_slow_start and self.size() < min(self.ceiling, self.largest)

    def observe(
        self, batch: Observation, instead_of: float | None = None, had_backlog: bool = True
    ) -> None:
        """Learn from a batch.

        For a trial, `instead_of` is the size that would have run otherwise.
        """
        if batch.work <= 0:
            return
        batch = Observation(batch.size, batch.work, batch.seconds + _BETWEEN_BATCHES_S, batch.calls)
        self._has_had_backlog |= had_backlog
        self._is_behind = had_backlog
        is_first_run = self._cost.observe(batch)
        # The logarithm of an item's time at each rung, with what that rung must beat it by.
        self._scores = list(map(add, self._cost.curve.log_costs(), self._margins))
        if self._is_in_slow_start:
            self._step_up(batch, is_first_run)
        else:
            self._charge(batch, instead_of)
        self._last_run = batch
        if not is_first_run:
            self._choose()

    def size(self) -> int:
        return min(self._sizes[self._rung], self.largest)

    def next_size(self, ahead: int = 1) -> int:
        """The largest size that may be tried next, or `ahead` steps on in slow start."""
        if not (self._cost.curve.observations and self._has_had_backlog):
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
        has_backlog = self._is_behind or backlog >= self.stock - self.unit
        if size < self.stock and not (has_backlog or self._is_free):
            return min(self.stock, self.largest)
        return size

    def rung_size(self, size: float) -> int:
        """The smallest size on the ladder that holds this one."""
        return self._sizes[min(bisect_left(self._sizes, size), len(self._sizes) - 1)]

    def quicker_size(self) -> int | None:
        """A size below stock's that has been seen to serve clearly more."""
        curve, scores, stock = self._cost.curve, self._scores, self._stock_rung
        tried = [rung for rung, size in enumerate(self._sizes) if self._cost.has_measured(size)]
        if len(tried) < 2 or tried[-1] > stock:
            return None
        best = min(tried, key=lambda rung: scores[rung] + _PROOF * curve.doubt(rung, tried[-1]))
        return self._sizes[best] if scores[best] < curve.log_costs()[tried[-1]] else None

    def best_rate(self, largest: float, is_in_charge: bool = True) -> float:
        """Work a second, at the best size up to `largest` that the function would use."""
        largest = largest if self._cost.is_cold else min(largest, self.largest)
        return self._cost.best_rate(largest, self.size() if is_in_charge else None)

    def _charge(self, batch: Observation, usual: float | None) -> None:
        if usual:
            # By the estimates, so that one chance delay does not end all trials.
            trial_s = self._cost.seconds(batch.size)
            lost_s = trial_s - batch.size * self._cost.seconds(usual) / usual
            self._saved_s[batch.size > usual] -= lost_s + _TRIAL_FEE * trial_s
        for way, saved_s in self._saved_s.items():
            self._saved_s[way] = min(saved_s + _TRIAL_SHARE * batch.seconds, _MOST_SAVED_S)

    def _step_up(self, batch: Observation, is_first_run: bool) -> None:
        """One run is enough to show a clear gain. Any other is left to the bandit's trials."""
        rung, ran, before = self._rung, self._cost.curve.nearest(batch.size), self._last_run
        score = math.log(batch.item_s) + self._margins[ran]
        if ran <= rung:
            if self._cost.curve.batches(rung) or self._score_to_beat == math.inf:
                # A busy machine only ever adds time, so a slower run is no reason to step up.
                self._score_to_beat = min(self._score_to_beat, self._scores[rung], score)
        elif score + _CLEAR_GAIN < self._score_to_beat:
            # No larger batch is really quicker than a smaller one, so one of the two was chance.
            if not (is_first_run and before and batch.seconds < before.seconds / _CHANCE):
                self._rung, self._score_to_beat = ran, score
        elif not (is_first_run and before and batch.is_a_stall_beside(before)):
            self._is_in_slow_start = False
        self._is_in_slow_start &= self._rung < len(self._sizes) - 1

    def _is_back(self, rung: int) -> bool:
        """Whether it lies on the way from the size in use to stock's, and so is safe to try."""
        return min(self._rung, self._stock_rung) <= rung <= max(self._rung, self._stock_rung)

    def _choose(self) -> None:
        curve, scores, rung = self._cost.curve, self._scores, self._rung
        lowest = min(bisect_left(self._sizes, self.unit), rung)

        def wary(other: int) -> float:
            # No proof is asked of a step back towards stock's size.
            return scores[other] + (not self._is_back(other)) * _PROOF * curve.doubt(other, rung)

        known = (
            other
            for other in range(lowest, len(scores))
            if other == rung
            or curve.batches(other) >= (1 if self._is_back(other) else ENOUGH_BATCHES)
        )
        best = min(known, key=wary) if curve.batches(rung) or rung == self._stock_rung else rung
        if best != rung and (best >= self._stock_rung or self._has_had_backlog):
            self._rung, self._is_in_slow_start = best, self._is_in_slow_start and best > rung
            # The trials have paid off.
            self._saved_s = {way: max(0.0, saved_s) for way, saved_s in self._saved_s.items()}

    def _trials(self, backlog: float) -> list[int]:
        """The sizes that may do better under this backlog, smallest first."""
        if not (self._cost.curve.observations and self._has_had_backlog):
            return []
        sizes, stock, scores = self._sizes, self._stock_rung, self._scores
        rung = bisect_right(sizes, self.size()) - 1
        # What has been earned is weighed against the steps beside it, and against stock's.
        rivals = {rung - 1, rung + 1, stock} if rung > stock else {*range(rung + 2), stock}

        def is_hopeful(other: int) -> bool:
            # Trials may run a debt of one batch, but a step back is first saved up for. If it may
            # well be better, it needs no budget.
            is_back, batch_s = self._is_back(other), self._cost.seconds(self.size())
            has_budget = self._saved_s[other > rung] > (_MOST_SAVED_S / 2 if is_back else -batch_s)
            if not (has_budget or is_back):
                return False
            doubt = self._cost.curve.doubt(other, rung) * (_OPTIMISM if has_budget else _PROOF)
            # No batch is quicker than the queue, so a handler that takes no time is never split.
            best = max(scores[other] - doubt, math.log(_BETWEEN_BATCHES_S / sizes[other]))
            return best < scores[rung] - _WORTH_A_TRIAL

        def is_possible(other: int) -> bool:
            if other > rung:
                return other < len(sizes) and sizes[other] <= min(backlog, self.largest)
            if other < stock and self._cost.curve.observations < ENOUGH_BATCHES:
                return False
            holds_a_call, leaves_some = self.unit <= sizes[other], sizes[other] < backlog
            # With a shorter queue, no size would serve more requests than arrive.
            has_backlog = backlog >= self.stock - self.unit
            return holds_a_call and leaves_some and has_backlog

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
