"""Turns a batched function's settings, and what has been learned, into the planner's rules."""

import math
from functools import partial
from typing import NamedTuple

from serve_ext._batching.policy.measure import Measure
from serve_ext._batching.policy.memory import MemoryBound
from serve_ext._batching.policy.mixing import Mixing
from serve_ext._batching.policy.padding import OverheadLearner
from serve_ext._batching.policy.plan import Batch, Rules, T
from serve_ext._batching.policy.settings import Leeway
from serve_ext._batching.policy.size import Observation, SizeLearner
from serve_ext._batching.policy.wait import NO_REGROUP, Comebacks, Regroup, WaitLearner
from serve_ext._failures import FailureGuard
from serve_ext._recent import Recent


class BatchSample(NamedTuple):
    """The measurements of one batch, without its payloads."""

    size: float
    calls: int
    # The requests that its calls came from.
    requests: int
    # For a trial: the size that would have run otherwise.
    instead_of: float | None
    units: float
    # The size for each model id.
    parts: tuple[float, ...]
    was_grouped: bool | None
    # Where lengths are known: the longest, the sum of them all, and the padded sum.
    longest: float = 0
    useful: float = 0
    padded: float = 0


class Load(NamedTuple):
    """How many batches may run at once, and how many calls wait for one."""

    slots: int
    waiting: int


class Situation(NamedTuple):
    """What the replica around the queue allows now."""

    leeway: Leeway
    # How many requests a stock replica would admit.
    stock_requests: float
    # Every request that the replica admits is in the queue or in a batch.
    at_limit: bool = False
    # No more requests wait than a stock replica could hold.
    is_within_stock: bool = False


class Tuner:
    """All that has been learned about one batched function."""

    def __init__(self, measure: Measure | None = None, knows_lengths: bool = False) -> None:
        self.knows_lengths = knows_lengths
        self.waits = WaitLearner()
        self.comebacks = Comebacks()
        self.mixing = Mixing()
        self.sizes = SizeLearner(1)
        self.memory = MemoryBound()
        self.failures = FailureGuard()
        # The largest size that the replica has time for, and that has not ended a replica.
        self.largest: float = math.inf
        self.last_run_s: float | None = None
        self.situation = Situation(Leeway(), math.inf)
        self._measure = measure
        self._overhead = OverheadLearner() if knows_lengths else None
        self._ceiling = 1
        self._instead_of: float | None = None
        self._last_size = 0.0
        self._regroup = NO_REGROUP
        # What the learner was made for.
        self._basis: tuple[object, ...] = ()
        # Where lengths are known, a call's work depends on its length.
        self._work, self._work_calls = Recent(memory=50), Recent(memory=50)
        self._recent_size, self._recent_calls = Recent(memory=8), Recent(memory=8)
        self._recent_requests = Recent(memory=8)

    def size_of_a_request(self) -> float:
        requests = self._recent_requests
        return self._recent_size.mean / requests.mean if requests.count else 1.0

    def is_beyond_stock(self, requests: int) -> bool:
        return requests > self.situation.stock_requests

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
            / self.sizes.best_rate(largest, self.situation.leeway.size)
        )

    def rules(self, ceiling: int, wait_s: float, situation: Situation, now: float) -> Rules:
        self._ceiling, self.situation, leeway = ceiling, situation, situation.leeway
        self._renew_the_learner()
        self._bound_the_size(now)
        sizes = self.sizes
        if self.comebacks.are_all_back():
            self._regroup = NO_REGROUP
        # A few large requests form as large a batch as they would on stock.
        is_whole = not leeway.size or (situation.is_within_stock and sizes.size() >= sizes.stock)
        overhead = (
            (self._overhead.overhead if leeway.size else _endless) if self._overhead else None
        )
        return Rules(
            ceiling,
            wait_s,
            ceiling if is_whole else sizes.next_size() if sizes.is_growing else sizes.size(),
            partial(self._size_to_take, is_whole) if leeway.size else lambda _: ceiling,
            self.waits.quiet_at(now, wait_s) if leeway.shorter_wait else math.inf,
            self._regroup,
            situation.at_limit,
            self._measure,
            overhead,
            knows_overhead=bool(leeway.size and self._overhead and self._overhead.is_known),
            groups_models=self.mixing.groups_next() if self.mixing.has_models else None,
        )

    def _renew_the_learner(self) -> None:
        """Its rungs depend on the settings, and on how much the first requests brought."""
        situation, is_first = self.situation, not self.sizes.observations
        basis = self._ceiling, situation.stock_requests, situation.leeway.any_gain
        stock = min(self._ceiling, situation.stock_requests * self.size_of_a_request())
        if basis != self._basis or is_first or not 1 / 2 < stock / self.sizes.stock < 2:
            self._basis = basis
            self.sizes = SizeLearner(self._ceiling, stock, situation.leeway.any_gain)

    def _bound_the_size(self, now: float) -> None:
        sizes, largest = self.sizes, min(self.largest, self.memory.largest(now))
        stock = sizes.stock
        if not self.situation.leeway.any_gain:
            largest = max(largest, stock)
        if self.failures.largest < stock and self.situation.leeway.shorter_wait:
            # With a short wait, stock seldom gets all its requests into one batch.
            stock -= stock // 5
        sizes.largest = int(min(self._ceiling, largest, max(self.failures.largest, stock)))

    def _size_to_take(self, is_whole: bool, backlog: float) -> int:
        usual, size = self.sizes.size(), self.sizes.to_take(backlog, self._last_size)
        taken, otherwise = min(size, backlog), min(usual, backlog)
        is_trial = taken != otherwise and not usual < taken < self.sizes.stock - self.sizes.unit
        self._instead_of = otherwise if is_trial else None
        return self._ceiling if is_whole and size >= usual else size

    def started(
        self, batch: Batch[T], parts: list[list[T]], requests: int, now: float
    ) -> BatchSample:
        items = batch.items
        instead_of, self._instead_of = self._instead_of if batch.cap else None, None
        self._last_size = batch.size
        self.waits.went(now, early=batch.reason == "quiet")
        each = [sum(item.size for item in part) if self._measure else len(part) for part in parts]
        sizes = tuple(each) if len(each) > 1 else (batch.size,)
        sample = BatchSample(
            batch.size, len(items), requests, instead_of, sum(each), sizes, batch.was_grouped
        )
        if not self._overhead:
            return sample
        lengths = [item.length for item in items]
        longest = max(lengths)
        return sample._replace(longest=longest, useful=sum(lengths), padded=longest * len(items))

    def ended(self, sample: BatchSample, has_failed: bool, now: float) -> None:
        is_beyond = self.is_beyond_stock(sample.requests)
        size = self.sizes.rung_size(sample.size) if is_beyond else math.ceil(sample.size) or 1
        self.failures.observe(size, is_beyond, has_failed, sample.requests)
        self._bound_the_size(now)

    def succeeded(
        self, sample: BatchSample, seconds: float, had_backlog: bool, wait_s: float
    ) -> None:
        self.waits.ran(seconds, wait_s)
        self.last_run_s = seconds
        if sample.was_grouped is not None and sample.units and not sample.instead_of:
            self.mixing.ran(self.sizes.size(), sample.was_grouped, seconds / sample.units)
        self._recent_size.add(sample.size)
        self._recent_calls.add(sample.calls)
        self._recent_requests.add(sample.requests or sample.calls)
        units = sample.units
        # The first batch may have paid for loading the model.
        if self._overhead and self._work.count:
            units *= self._overhead.weight(sample.longest, sample.padded)
            self._overhead.record(sample.longest, sample.padded, seconds)
        self._work.add(units)
        self._work_calls.add(sample.calls)
        self._renew_the_learner()
        self.sizes.unit = self.size_of_a_call()
        self.sizes.observe(
            Observation(sample.size, units, seconds, sample.instead_of, had_backlog, sample.calls)
        )

    def answered(
        self, sample: BatchSample, seconds: float, load: Load, wait_s: float, now: float
    ) -> None:
        self.comebacks.answered(sample.calls, seconds, now)
        may_hold = wait_s and self.situation.leeway.longer_wait and self.sizes.observations
        if may_hold and self.comebacks.are_usual() and self._joining_would_pay(sample.size, load):
            self._regroup = Regroup(now, now + self.comebacks.within_s)

    def _joining_would_pay(self, size: float, load: Load) -> bool:
        """Whether a slot should idle until this batch's callers can join the waiting ones.

        It would then serve one group of callers for each slot, where one more group took turns.
        """
        sizes, growth, away_s = self.sizes, (load.slots + 1) / load.slots, self.comebacks.usual_s()
        if growth * size > sizes.next_size():
            # Not all can join, but those who wait could go in as large a batch as this one.
            waiting = load.waiting * sizes.unit
            saved_s = sizes.cost(waiting) - waiting * sizes.cost(size) / size
            return waiting < size and saved_s > away_s
        saved_s = growth * sizes.cost(size) - sizes.cost(growth * size)
        return saved_s > away_s or not sizes.has_run(growth * size)


def _endless(_: float) -> float:
    """As a batch's fixed cost, this asks for full batches, still of the nearest lengths."""
    return math.inf
