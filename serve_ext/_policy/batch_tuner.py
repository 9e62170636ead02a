"""Turns a batched function's settings, and what has been learned, into rules for the planner."""

import math
from typing import NamedTuple

from serve_ext._policy.batch_measure import Measure
from serve_ext._policy.batch_plan import Batch, Rules, T
from serve_ext._policy.batch_size import SizeLearner
from serve_ext._policy.batch_wait import WaitLearner
from serve_ext._policy.padding import OverheadLearner


class Work(NamedTuple):
    """What one batch amounts to, without its payloads."""

    size: float
    cap: int | None
    units: float
    # The share of the padded length that is padding, where lengths are known.
    padding: float | None


class Tuner:
    def __init__(self, measure: Measure | None = None, knows_lengths: bool = False) -> None:
        self.waits = WaitLearner()
        self._measure = measure
        self._overhead = OverheadLearner() if knows_lengths else None
        self._ceiling = 1
        self._sizes = SizeLearner(1)
        self._warm = False

    def rules(
        self, ceiling: int, wait_s: float, at_limit: bool, adaptive: bool, now: float
    ) -> Rules:
        if ceiling != self._ceiling:
            self._ceiling, self._sizes = ceiling, SizeLearner(ceiling)
        if not adaptive:
            # An endless overhead asks for full batches, still of the nearest lengths.
            overhead = (lambda _: math.inf) if self._overhead else None
            return Rules(
                ceiling,
                wait_s,
                ceiling,
                lambda _: ceiling,
                math.inf,
                at_limit,
                self._measure,
                overhead,
            )
        return Rules(
            ceiling,
            wait_s,
            self._sizes.size,
            self._sizes.size_to_take,
            self.waits.quiet_at(now, wait_s),
            at_limit,
            self._measure,
            self._overhead.overhead if self._overhead else None,
        )

    def started(self, batch: Batch[T], now: float) -> Work:
        self.waits.went(now, early=batch.reason == "quiet")
        items = batch.items
        if self._overhead:
            lengths = [item.length for item in items]
            padded = max(lengths) * len(items)
            return Work(batch.size, batch.cap, padded, 1 - sum(lengths) / padded if padded else 0)
        units = sum(item.size for item in items) if self._measure else len(items)
        return Work(batch.size, batch.cap, units, None)

    def succeeded(self, work: Work, seconds: float, wait_s: float) -> None:
        self.waits.ran(seconds, wait_s)
        if not self._warm:
            # The first call pays for loading and compiling.
            self._warm = True
            return
        self._sizes.record(work.size, work.cap, work.units, seconds)
        if self._overhead:
            self._overhead.record(work.units, seconds)
