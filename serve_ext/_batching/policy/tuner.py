"""Turns a batched function's settings, and what has been learned, into the planner's rules."""

import math
from typing import NamedTuple

from serve_ext._batching.policy.measure import Measure
from serve_ext._batching.policy.padding import OverheadLearner
from serve_ext._batching.policy.plan import Batch, Rules, T
from serve_ext._batching.policy.size import SizeLearner
from serve_ext._batching.policy.wait import NO_REGROUP, Regroup, WaitLearner


class BatchSample(NamedTuple):
    """The measurements of one batch, without its payloads."""

    size: float
    cap: int | None
    units: float
    # Calls queued before this time would have been in the batch, had we not cut it short.
    cut_before: float
    # Where lengths are known: the longest, the sum of them all, and the padded sum.
    longest: float = 0
    useful: float = 0
    padded: float = 0


class Tuner:
    """All that has been learned about one batched function."""

    def __init__(self, measure: Measure | None = None, knows_lengths: bool = False) -> None:
        self.waits = WaitLearner()
        self.last_run_s: float | None = None
        self._measure = measure
        self._overhead = OverheadLearner() if knows_lengths else None
        self._ceiling = 1
        self._sizes = SizeLearner(1)
        self._warm = False
        self._regroup = NO_REGROUP

    def rules(
        self, ceiling: int, wait_s: float, at_limit: bool, adaptive: bool, now: float
    ) -> Rules:
        if ceiling != self._ceiling:
            self._ceiling, self._sizes = ceiling, SizeLearner(ceiling)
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
        return Rules(
            ceiling,
            wait_s,
            self._sizes.size,
            self._sizes.size_to_take,
            self.waits.quiet_at(now, wait_s),
            self._regroup,
            at_limit,
            self._measure,
            self._overhead.overhead if self._overhead else None,
        )

    def started(self, batch: Batch[T], wait_s: float, now: float) -> BatchSample:
        items, early = batch.items, batch.reason == "quiet"
        self.waits.went(now, early)
        cut_before = -math.inf
        if early:
            cut_before = items[0].queued_at + wait_s
        elif batch.cap and batch.cap < self._sizes.size:
            cut_before = math.inf
        units = sum(item.size for item in items) if self._measure else len(items)
        if not self._overhead:
            return BatchSample(batch.size, batch.cap, units, cut_before)
        lengths = [item.length for item in items]
        longest = max(lengths)
        return BatchSample(
            batch.size, batch.cap, units, cut_before, longest, sum(lengths), longest * len(items)
        )

    def succeeded(
        self, sample: BatchSample, seconds: float, wait_s: float, now: float, shared: bool = False
    ) -> None:
        """`shared`: it ran beside other model ids, so its time says little about its size."""
        self.waits.ran(seconds, wait_s)
        self.last_run_s = seconds
        if shared:
            return
        if not self._warm:
            # The first call pays for loading and compiling.
            self._warm = True
            return
        units, size_before = sample.units, self._sizes.size
        if self._overhead:
            units *= self._overhead.weight(sample.longest, sample.padded)
            self._overhead.record(sample.longest, sample.padded, seconds)
        self._sizes.record(sample.size, sample.cap, units, seconds)

        # A size that has just grown leaves every waiting call in too small a group.
        cut_before = now if self._sizes.size > size_before else min(sample.cut_before, now)
        if cut_before > -math.inf:
            self._regroup = Regroup.after(cut_before, seconds, wait_s, now)
