"""Turns a batched function's settings, and what has been learned, into the planner's rules."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from serve_ext._batching import shapes
from serve_ext._batching.call import Batch, Call
from serve_ext._batching.mixing import Mixing
from serve_ext._batching.size import SizeLearner
from serve_ext._batching.wait import Linger
from serve_ext._core.averages import Recent
from serve_ext._core.cost import CostModel, Observation
from serve_ext._core.failures import FailureGuard

RAYS_WAIT_S = 0.01
# Grouping by length or by model id looks this many batches deep.
LOOKAHEAD = 8
# One huge item, or a neighbour on the GPU, may have used the memory. So that bound does not last.
_MEMORY_DOUBLES_EVERY_S = 3600.0
_SAMPLED_EVERY_S = 0.05


class Limits(NamedTuple):
    """The settings of the replica around a batch queue, as they are now."""

    # How many requests it admits at once, and how many it would without the plugin.
    limit: float = math.inf
    stock_limit: float = math.inf
    # False if the user set the limit, and outside a replica, where there is none.
    has_default_limit: bool = False
    adaptive: bool | str = "auto"


class Tunable(NamedTuple):
    """Which settings a queue may tune. The rest stay as the user set them, or as on stock."""

    size: bool = False
    # Whether a size below stock's needs no clear gain.
    any_gain: bool = False
    shorter_wait: bool = False
    longer_wait: bool = False

    @classmethod
    def under(cls, limits: Limits, wait_s: float, knows_lengths: bool) -> "Tunable":
        if limits.adaptive != "auto":
            return cls(*[bool(limits.adaptive)] * 4)
        is_default = limits.has_default_limit
        return cls(
            size=knows_lengths or is_default,
            any_gain=knows_lengths,
            shorter_wait=is_default and wait_s <= RAYS_WAIT_S,
            longer_wait=is_default and wait_s == RAYS_WAIT_S,
        )


class Tuner:
    """All that has been learned about one batched function."""

    def __init__(self, knows_lengths: bool = False, fixed: Sequence[int] | None = None) -> None:
        """If `fixed` is given, the handler sees only those sizes, and any other batch is padded."""
        self.knows_lengths, self.has_models, self.fixed = knows_lengths, False, fixed
        self.cost = CostModel()
        self.sizes = SizeLearner(self.cost, 1)
        self.mixing = Mixing()
        self.failures = FailureGuard()
        # None while the wait is as the user set it.
        self.linger: Linger | None = None
        self.ceiling, self.tunable = 1, Tunable()
        # The largest size that the replica has time for, and that has not ended a replica.
        self.largest: float = math.inf
        # Any larger size has yet to be tried, and may be the end of the replica.
        self.proven: float = math.inf
        self.last_run_s: float | None = None
        self._settings: tuple[object, ...] = ()
        self._wait_s, self._stock_limit = 0.0, math.inf
        # The largest size that should fit in memory, and since when that is believed.
        self._fitting, self._fitting_since = math.inf, 0.0
        self._last_size = self._unseen_s = 0.0
        # Where lengths are known, a call's work depends on its length.
        self._work, self._work_calls = Recent(memory=50), Recent(memory=50)
        self._size, self._calls, self._requests = (Recent(memory=8) for _ in range(3))

    # For the planner.

    @property
    def lookahead(self) -> int:
        """How many batches' worth of calls the next one is chosen from."""
        return LOOKAHEAD if self.knows_lengths or self.has_models else 1

    def prepare(self, ceiling: int, wait_s: float, limits: Limits, now: float) -> None:
        """Take up the settings that hold for the next batch."""
        if (settings := (ceiling, wait_s, limits[1:])) != self._settings:
            before = self.ceiling, self._stock_limit, self.tunable.any_gain
            self._settings, self.ceiling, self._wait_s = settings, ceiling, wait_s
            self._stock_limit = limits.stock_limit
            self.tunable = tunable = Tunable.under(limits, wait_s, self.knows_lengths)
            may_linger = tunable.shorter_wait or tunable.longer_wait
            self.linger = (self.linger or Linger()) if may_linger else None
            self._fit_the_ladder(before != (ceiling, self._stock_limit, tunable.any_gain))
        self._bound_the_size(now)

    def keeps_whole(self, calls: list[Call]) -> bool:
        """A few large requests form as large a batch as they would on stock."""
        if not self.tunable.size:
            return True
        if self.sizes.size() < self.sizes.stock:
            return False
        owners: set[Hashable] = {None}
        for call in calls if len(calls) > self._stock_limit else ():
            owners.add(call.owner)
            if len(owners) - 1 > self._stock_limit:
                return False
        return True

    def full_size(self) -> int:
        """The size that counts as full: the ceiling, or a better one below it."""
        if not self.tunable.size:
            return self.ceiling
        return self.sizes.next_size() if self.sizes.is_growing else self.sizes.size()

    def size_to_take(self, backlog: float, is_whole: bool) -> tuple[int, float | None]:
        """Returns the next batch's size and, if that is a trial, the size that it displaces."""
        if not self.tunable.size:
            return self.ceiling, None
        sizes = self.sizes
        usual, size = sizes.size(), sizes.to_take(backlog, self._last_size)
        taken, otherwise = min(size, backlog), min(usual, backlog)
        is_trial = taken != otherwise and not usual < taken < sizes.stock - sizes.unit
        return self.ceiling if is_whole and size >= usual else size, otherwise if is_trial else None

    def padded(self, size: float) -> float:
        return shapes.holding(self.fixed, size) if self.fixed else size

    def first_part(self, calls: int) -> int:
        """Until the size that holds them all has been measured, it gets them all."""
        if not (self.fixed and self.cost.has_measured(self.padded(calls))):
            return calls
        return shapes.first_part(self.fixed, calls, self.cost.seconds)

    # For the window and the autoscaler.

    def is_beyond_stock(self, requests: int) -> bool:
        return requests > self._stock_limit

    def size_of_a_request(self) -> float:
        return self._size.mean / self._requests.mean if self._requests.count else 1.0

    def size_of_a_call(self) -> float:
        """What a call has lately added to a batch's size, in the units of a `batch_size_fn`."""
        return self._size.mean / self._calls.mean if self._calls.count else 1.0

    def best_call_s(self, most_calls: float) -> float | None:
        """A call's share of a batch's time, at the best size that so many calls can reach."""
        if not self.cost.curve.observations:
            return None
        largest = max(1.0, min(self.ceiling, most_calls * self.size_of_a_call()))
        rate = self.sizes.best_rate(largest, self.tunable.size)
        return self._work.mean / self._work_calls.mean / rate

    # What happens to a batch.

    def started(self, batch: Batch, parts: list[list[Call]], now: float) -> None:
        batch.count, batch.parts, self._last_size = len(batch.calls), (batch.size,), batch.size
        if len(parts) > 1:
            batch.parts = tuple(sum(call.size for call in part) for part in parts)
        if self.knows_lengths:
            batch.longest = max(call.length for call in batch.calls)
            batch.padded = batch.longest * batch.count
        if self.linger:
            self.linger.went(now, is_early=batch.reason == "quiet")

    def ended(self, batch: Batch, has_succeeded: bool, run_s: float, now: float) -> None:
        self.cost.ran(run_s, has_succeeded)
        if self.tunable.size:
            is_beyond = self.is_beyond_stock(batch.requests)
            size = self.sizes.rung_size(batch.size) if is_beyond else math.ceil(batch.size) or 1
            self.failures.observe(size, is_beyond, not has_succeeded, batch.requests)
            self._bound_the_size(now)

    def ran_out_of_memory(self, size: float, is_beyond_stock: bool, now: float) -> float | None:
        """Multiplicative decrease. Returns the new bound, if there is one."""
        half = max(1, size // 2)
        may_shrink = self.tunable.any_gain or (self.tunable.size and is_beyond_stock)
        if not (may_shrink and half < self._fits_in_memory(now)):
            return None
        self._fitting, self._fitting_since = half, now
        return half

    def answered(self, batch: Batch, run_s: float, slots: int, waiting: int, now: float) -> None:
        if linger := self.linger:
            linger.answered(batch.count, run_s, now)
            may_hold = self._wait_s and self.tunable.longer_wait and self.cost.curve.observations
            loop = linger.closed_loop
            if may_hold and (
                self._lacks_calls_for_the_next_step(batch, waiting)
                or (
                    loop.is_seen() and self._saves(batch.size, slots, waiting) > loop.think_time_s()
                )
            ):
                linger.hold(now)

    def succeeded(self, batch: Batch, seconds: float, had_backlog: bool) -> None:
        self.last_run_s, work = seconds, sum(batch.parts) if len(batch.parts) > 1 else batch.size
        if self.linger:
            self.linger.ran(seconds, self._wait_s)
        if batch.was_grouped is not None and work and not batch.instead_of:
            self.mixing.ran(self.sizes.size(), batch.was_grouped, seconds / work)
        self._size.add(batch.size)
        self._calls.add(batch.count)
        self._requests.add(batch.requests or batch.count)
        # The first batch may have paid for loading the model.
        if self.knows_lengths and self._work.count:
            work *= self.cost.padding.weight(batch.longest, batch.padded)
            self.cost.padding.record(batch.longest, batch.padded, seconds)
        self._work.add(work)
        self._work_calls.add(batch.count)
        # Where we do not choose the size, only capacity is read from the curve. A sample will do.
        if self._unseen_s < _SAMPLED_EVERY_S and not (self.tunable.size or self.cost.is_cold):
            self._unseen_s += seconds
            return
        self._unseen_s = seconds
        self._fit_the_ladder()
        self.sizes.unit = self.size_of_a_call()
        seen = Observation(batch.size, work, seconds, batch.count)
        if self.fixed:
            # It shows what the padded size costs.
            size = self.padded(batch.size)
            seen = Observation(size, work * size / batch.size, seconds, int(size))
        self.sizes.observe(seen, batch.instead_of, had_backlog)

    def _lacks_calls_for_the_next_step(self, batch: Batch, waiting: int) -> bool:
        """Whether a step of slow start has ended with a backlog, but too few wait for the next.

        The window holds only two batches during a trial. So the rest of the next step's calls are
        in the routers, and come in as this batch's are answered.
        """
        sizes = self.sizes
        if not (sizes.is_growing and sizes.size() < batch.size < sizes.next_size(2)):
            return False
        return batch.size / 2 < waiting * sizes.unit < sizes.next_size(2)

    def _saves(self, size: float, slots: int, waiting: int) -> float:
        """The seconds gained if a slot idles until this batch's callers can join the waiting ones.

        It would then serve one group of callers for each slot, where one more group took turns.
        """
        seconds, growth = self.cost.seconds, (slots + 1) / slots
        if growth * size > self.sizes.next_size():
            # Not all can join, but those who wait could go in as large a batch as this one.
            rest = waiting * self.sizes.unit
            return seconds(rest) - rest * seconds(size) / size if rest < size else 0.0
        if not self.cost.has_measured(growth * size):
            return math.inf
        return growth * seconds(size) - seconds(growth * size)

    def _fit_the_ladder(self, have_settings_changed: bool = False) -> None:
        """Its rungs depend on the settings, and on how much the first requests brought."""
        stock = max(1, min(self.ceiling, self._stock_limit * self.size_of_a_request()))
        stock, ceiling = self.padded(stock), int(self.padded(self.ceiling))
        is_first = not self.cost.curve.observations
        if have_settings_changed or is_first or not 1 / 2 < stock / self.sizes.stock < 2:
            self.sizes = SizeLearner(self.cost, ceiling, stock, self.tunable.any_gain, self.fixed)

    def _fits_in_memory(self, now: float) -> float:
        doublings = min((now - self._fitting_since) // _MEMORY_DOUBLES_EVERY_S, 32)
        return float(self._fitting * 2**doublings)

    def _bound_the_size(self, now: float) -> None:
        largest, stock = min(self.largest, self._fits_in_memory(now)), self.sizes.stock
        if not self.tunable.any_gain:
            largest = max(largest, stock)
        if self.failures.largest < stock and self.tunable.shorter_wait:
            # With a short wait, stock seldom gets all its requests into one batch.
            stock -= stock // 5
        largest = min(largest, max(self.failures.largest, stock))
        if self.fixed and largest < self.ceiling:
            # Padding must not take a batch past a bound.
            largest = max((size for size in self.fixed if size <= largest), default=largest)
        self.sizes.largest = int(min(self.ceiling, largest))
