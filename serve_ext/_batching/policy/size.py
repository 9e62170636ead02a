"""Learns the batch size, at or below the ceiling, at which a unit of work costs the least.

Sizes form a ladder of halvings. Each rung keeps the mean cost of its recent batches. A rung is
tried when, at its most hopeful, it would beat the one in use, and trials are paid for from a
small share of the model's time.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator

# Nothing changes until the model has worked this long.
_EVIDENCE_S = 1.0
_TRIAL_SHARE = 0.03
_MOST_SAVED_S = 10.0
# A rung remembers about this many seconds of its batches, within these counts.
_WINDOW_S, _LEAST_WINDOW, _MOST_WINDOW = 8.0, 64, 256
_SAMPLES_TO_WIN = 3
# To replace the ceiling, a size must be this much cheaper. A trial must promise twice as much.
_MARGIN = 0.05
# In standard errors. Leaving the size that the user set takes the most proof.
_ERRORS_TO_TRY = 1.5
_ERRORS_TO_MOVE = 0.5
_ERRORS_TO_LEAVE = 2.5
# What is known of a rung is doubted by a factor of e after this many full batches of work.
_DOUBT_BATCHES = 1500
# The workload has changed when a size's cost moves this far from the mean of its first samples.
_CHANGE = math.log(1.25)
_SAMPLES_TO_SETTLE = 16
# A rung needs no more trials once it is known this well, against the error of the usual size.
_KNOWN_ENOUGH = 0.7
# An untried larger size is budgeted at this many times the usual cost.
_UNTRIED_COST = 1.5
# Averaging is taken to smooth out no more items than this.
_MOST_SMOOTHED = 25
# A first batch that cost this many times the second may have been compiled for its shape.
_COMPILED = 3


class _Rung:
    """What is known of one batch size."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.samples = 0
        # Seconds per unit of work. It outlives `forget`, as a hint of what a trial would lose.
        self.cost = 0.0
        self.size = 0.0
        self.seen_at = 0.0
        self._settled = (0.0, 0.0)
        self._work = 0.0
        self._variance = 0.0

    def add(self, size: float, work: float, seconds: float) -> None:
        cost = seconds / work
        if self.samples == 1 and cost < self.cost / _COMPILED:
            self.forget()
        window = _WINDOW_S / (self.cost * self._work or seconds)
        self.samples = min(self.samples + 1, int(max(_LEAST_WINDOW, min(window, _MOST_WINDOW))))
        self.size += (size - self.size) / self.samples
        self._work += (work - self._work) / self.samples
        error = cost - self.cost
        self.cost += error * min(1.0, work / self._work / self.samples)
        self._variance += (error * (cost - self.cost) - self._variance) / self.samples

    def has_moved(self) -> bool:
        cost, error = self._settled
        if self.samples <= _SAMPLES_TO_SETTLE or not cost:
            self._settled = (self.cost, self.error)
            return False
        return abs(math.log(self.cost / cost)) > max(_CHANGE, 3 * error)

    def forget(self) -> None:
        self.samples = 0

    @property
    def work_per_size(self) -> float:
        return self._work / (self.size or 1)

    @property
    def variation(self) -> float:
        """Standard deviation relative to the mean. Until samples tell, items are taken to vary."""
        observed = max(0.0, self._variance) / self.cost**2
        return math.sqrt(observed + 1 / min(self.cap, _MOST_SMOOTHED) / self.samples)

    @property
    def error(self) -> float:
        return self.variation / math.sqrt(self.samples)


class SizeLearner:
    """Finds the batch size with the lowest cost for each item."""

    def __init__(self, ceiling: int) -> None:
        self._caps = [ceiling]
        while self._caps[0] > 1:
            self._caps.insert(0, (self._caps[0] + 1) // 2)
        self._rungs = [_Rung(cap) for cap in self._caps]
        self._best = len(self._rungs) - 1
        self._busy_s = 0.0
        self._saved_s = 0.0
        self._work_done = 0.0  # In full batches.

    @property
    def size(self) -> int:
        return self._caps[self._best]

    def size_to_take(self, backlog: float) -> int:
        if self._busy_s < _EVIDENCE_S or self._saved_s <= 0:
            return self.size
        reach = self._rung_of(backlog)
        usual = self._rungs[min(self._best, reach)]
        if not usual.samples:
            return self.size
        if reach == len(self._rungs) - 1 and not self._rungs[reach].cost:
            return self._caps[reach]  # Stock's choice needs no excuse.
        hopeful = [
            self._rungs[index]
            for index, hope in self._hopes(reach, usual)
            if hope < usual.cost * (1 - 2 * _MARGIN)
            and self._rungs[index] is not usual
            and self._affordable(index, usual)
        ]
        # Small batches are by far the quickest to learn from.
        trial = min(hopeful, key=lambda rung: (rung.samples + 1) * rung.cap**2, default=None)
        return trial.cap if trial else self.size

    def record(self, size: float, cap: int | None, work: float, seconds: float) -> None:
        """`cap` is the size that held the batch back, if any. `work` is what it got done."""
        if work <= 0 or seconds <= 0 or len(self._rungs) == 1:
            return
        index = self._rung_of(cap or size)
        rung, usual = self._rungs[index], self._rungs[self._best]
        self._busy_s += seconds
        self._work_done += size / self._caps[-1]
        self._saved_s = min(self._saved_s + _TRIAL_SHARE * seconds, _MOST_SAVED_S)
        if rung is not usual and cap and usual.samples:
            self._saved_s -= seconds - work * usual.cost
        if self._work_done - rung.seen_at > _DOUBT_BATCHES / 4:
            rung.samples = min(rung.samples, _SAMPLES_TO_WIN)
        rung.add(size, work, seconds)
        rung.seen_at = self._work_done
        if rung.has_moved():
            for each in self._rungs:
                each.forget()
        if self._busy_s >= _EVIDENCE_S:
            self._reconsider()

    def _rung_of(self, size: float) -> int:
        return min(bisect_left(self._caps, size), len(self._caps) - 1)

    def _hopes(self, reach: int, usual: _Rung) -> Iterator[tuple[int, float]]:
        """The rungs that a trial could teach us about, each with the least that it might cost."""
        # A batch takes no less time than a smaller one, which bounds the cost of unseen rungs.
        least_time = 0.0
        for index, rung in enumerate(self._rungs[: reach + 1]):
            if not rung.samples or self._is_unproven(index):
                if not (self._best < index and self._is_uphill(index)):
                    yield index, least_time / rung.cap
                continue
            doubt = (self._work_done - rung.seen_at) / _DOUBT_BATCHES
            cost = rung.cost * math.exp(-doubt)
            least_time = max(least_time, cost * min(rung.size, rung.cap))
            if rung.samples < _SAMPLES_TO_WIN or rung.error + doubt >= _KNOWN_ENOUGH * usual.error:
                yield index, cost * math.exp(-_ERRORS_TO_TRY * rung.error)

    def _is_unproven(self, index: int) -> bool:
        # The way back up must not be barred by one slow batch, or by old ones.
        rung = self._rungs[index]
        return not rung.cost or (index == self._best + 1 and rung.samples < 2)

    def _is_uphill(self, index: int) -> bool:
        """Whether an unseen rung lies between two that are both worse than the usual size."""
        usual_cost = self._rungs[self._best].cost
        below, above = self._rungs[self._best + 1 : index], self._rungs[index + 1 :]
        return all(
            any(rung.samples and rung.cost > usual_cost for rung in side) for side in (below, above)
        )

    def _affordable(self, index: int, usual: _Rung) -> bool:
        rung = self._rungs[index]
        if rung.cap < usual.cap:
            return True
        # One large batch of a harmful size takes long, so its loss must be saved up first.
        expected = _UNTRIED_COST * usual.cost if self._is_unproven(index) else rung.cost
        loss_s = (expected - usual.cost) * rung.cap * usual.work_per_size
        return loss_s <= self._saved_s

    def _reconsider(self) -> None:
        seen = [index for index in range(self._best + 1) if self._rungs[index].samples]
        if not seen:
            return
        holder = seen[-1]
        for index, rung in enumerate(self._rungs):
            rival = self._rungs[holder]
            if index == holder or rung.samples < _SAMPLES_TO_WIN:
                continue
            advantage = math.log(rival.cost / rung.cost)
            # A few samples can agree by luck, so they are given at least the rival's spread.
            own_error = max(rung.variation, rival.variation) / math.sqrt(rung.samples)
            error = math.hypot(own_error, rival.error)
            leaves_ceiling = self._best == len(self._rungs) - 1
            proof = (_ERRORS_TO_LEAVE if leaves_ceiling else _ERRORS_TO_MOVE) * error
            if advantage > proof + (_MARGIN if leaves_ceiling else 0):
                if index > holder:
                    # If bigger has become better, what we knew of still bigger sizes is stale.
                    for larger in self._rungs[index + 1 :]:
                        larger.forget()
                holder = self._best = index
                # What the trials gained on the old size must not pay for trials against the new.
                self._saved_s = min(self._saved_s, _TRIAL_SHARE * self._busy_s)
