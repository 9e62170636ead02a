"""Turns a batched function's settings, and what has been learned, into the planner's rules."""

import math
from typing import NamedTuple

from serve_ext._batching.policy.measure import Measure
from serve_ext._batching.policy.memory import MemoryBound
from serve_ext._batching.policy.mixing import Mixing
from serve_ext._batching.policy.padding import OverheadLearner
from serve_ext._batching.policy.plan import Batch, Rules, T
from serve_ext._batching.policy.size import Observation, SizeLearner
from serve_ext._batching.policy.wait import NO_REGROUP, Comebacks, Regroup, WaitLearner
from serve_ext._recent import Recent


class BatchSample(NamedTuple):
    """The measurements of one batch, without its payloads."""

    size: float
    calls: int
    # For a trial: the size that would have run otherwise.
    instead_of: float | None
    units: float
    # Calls queued before this time would have been in the batch, had we not cut it short.
    cut_before: float
    # The size for each model id.
    parts: tuple[float, ...]
    was_grouped: bool | None
    # Where lengths are known: the longest, the sum of them all, and the padded sum.
    longest: float = 0
    useful: float = 0
    padded: float = 0


class Tuner:
    """All that has been learned about one batched function."""

    def __init__(self, measure: Measure | None = None, knows_lengths: bool = False) -> None:
        self.knows_lengths = knows_lengths
        self.waits = WaitLearner()
        self.comebacks = Comebacks()
        self.mixing = Mixing()
        self._instead_of: float | None = None
        self.last_run_s: float | None = None
        self._measure = measure
        self._overhead = OverheadLearner() if knows_lengths else None
        self._ceiling = 1
        self.sizes = SizeLearner(1)
        self._batches = 0
        self._last_size = 0.0
        self.memory = MemoryBound()
        # The largest size that the replica has time for.
        self.largest: float = math.inf
        self._regroup = NO_REGROUP
        self._is_joining, self._is_adaptive = False, True
        # Where lengths are known, a call's work depends on its length.
        self._work, self._work_calls = Recent(memory=50), Recent(memory=50)
        self._recent_size, self._recent_calls = Recent(memory=8), Recent(memory=8)

    def size_of_a_call(self) -> float:
        """What a call has lately added to a batch's size, in the units of a `batch_size_fn`."""
        calls = self._recent_calls
        return self._recent_size.mean / calls.mean if calls.count else 1.0

    def best_call_s(self, most_calls: float) -> float | None:
        """A call's share of a batch's time, at the best size that so many calls can reach."""
        if not self.sizes.observations:
            return None
        unit = self.size_of_a_call()
        largest = max(1.0, min(self._ceiling, most_calls * unit))
        return (
            self._work.mean
            / self._work_calls.mean
            / self.sizes.best_rate(largest, self._is_adaptive)
        )

    def rules(
        self, ceiling: int, wait_s: float, at_limit: bool, adaptive: bool, now: float
    ) -> Rules:
        if ceiling != self._ceiling:
            self._ceiling, self.sizes = ceiling, SizeLearner(ceiling)
        self._is_adaptive = adaptive
        self.sizes.largest = int(min(ceiling, self.largest, self.memory.largest(now)))
        if not adaptive:
            return Rules(
                ceiling,
                wait_s,
                ceiling,
                lambda _: ceiling,
                at_limit=at_limit,
                measure=self._measure,
                # An endless overhead asks for full batches, still of the nearest lengths.
                overhead=(lambda _: math.inf) if self._overhead else None,
            )
        if self._is_joining and self.comebacks.are_all_back():
            self._regroup = NO_REGROUP
        return Rules(
            ceiling,
            wait_s,
            self.sizes.size(),
            self._size_to_take,
            self.waits.quiet_at(now, wait_s),
            self._regroup,
            at_limit,
            self._measure,
            self._overhead.overhead if self._overhead else None,
            knows_overhead=bool(self._overhead and self._overhead.is_known),
            groups_models=self.mixing.groups_next() if self.mixing.has_models else None,
        )

    def _size_to_take(self, backlog: float) -> int:
        size = self.sizes.size()
        if self._batches < 2:
            return size
        # A comparison needs both sizes, so the one that went last is not tried again.
        trials = [each for each in self.sizes.trials(backlog) if each != self._last_size]
        self._instead_of = min(size, backlog) if trials else None
        return trials[0] if trials else size

    def started(
        self, batch: Batch[T], parts: list[list[T]], wait_s: float, now: float
    ) -> BatchSample:
        items, early = batch.items, batch.reason == "quiet"
        instead_of, self._instead_of = self._instead_of if batch.cap else None, None
        self._last_size = batch.size
        self.waits.went(now, early)
        cut_before = -math.inf
        if early:
            cut_before = items[0].queued_at + wait_s
        elif batch.cap and batch.cap < self.sizes.size():
            cut_before = math.inf
        each = [sum(item.size for item in part) if self._measure else len(part) for part in parts]
        sizes = tuple(each) if len(each) > 1 else (batch.size,)
        sample = BatchSample(
            batch.size, len(items), instead_of, sum(each), cut_before, sizes, batch.was_grouped
        )
        if not self._overhead:
            return sample
        lengths = [item.length for item in items]
        longest = max(lengths)
        return sample._replace(longest=longest, useful=sum(lengths), padded=longest * len(items))

    def succeeded(
        self, sample: BatchSample, seconds: float, wait_s: float, now: float, slots: int = 1
    ) -> None:
        self.waits.ran(seconds, wait_s)
        self.comebacks.answered(sample.calls, seconds, now)
        self.last_run_s = seconds
        if sample.was_grouped is not None and sample.units and not sample.instead_of:
            self.mixing.ran(self.sizes.size(), sample.was_grouped, seconds / sample.units)
        if self._measure:
            self._recent_size.add(sample.size)
            self._recent_calls.add(sample.calls)
        units, size_before = sample.units, self.sizes.size()
        self._batches += 1
        if self._batches == 2:
            # The first call may have paid for loading and compiling, so forget it now.
            self.sizes = SizeLearner(self._ceiling)
        if self._overhead and self._batches > 1:
            units *= self._overhead.weight(sample.longest, sample.padded)
            self._overhead.record(sample.longest, sample.padded, seconds)
        self._work.add(units)
        self._work_calls.add(sample.calls)
        self.sizes.unit = self.size_of_a_call()
        self.sizes.observe(Observation(sample.size, units, seconds, sample.instead_of))

        # If a size that was too small cut this batch, every waiting call is in too small a group.
        was_too_small = size_before <= sample.size < self.sizes.size()
        cut_before = now if was_too_small else min(sample.cut_before, now)
        if cut_before > -math.inf:
            self._regroup, self._is_joining = Regroup.after(cut_before, seconds, wait_s, now), False
        elif wait_s and self._joining_would_pay(sample.size, slots):
            self._regroup, self._is_joining = Regroup(now, now + self.comebacks.within_s), True

    def _joining_would_pay(self, size: float, slots: int) -> bool:
        """Whether a slot should idle until this batch's callers can join the waiting ones.

        It would then serve one group of callers for each slot, where one more group took turns.
        """
        sizes, growth = self.sizes, (slots + 1) / slots
        if growth * size > sizes.size() or not self.comebacks.are_usual():
            return False
        saved_s = growth * sizes.cost(size) - sizes.cost(growth * size)
        return saved_s > self.comebacks.within_s or not sizes.has_run(growth * size)
