"""Gives the policy what it needs to plan a batch: the rules, and the waiting calls in order."""

from collections.abc import Collection, Sequence

from serve_ext._batching.bucket import Bucket
from serve_ext._batching.call import Call
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.ordering import Ordering
from serve_ext._batching.policy import fairness
from serve_ext._batching.policy.plan import (
    Batch,
    Rules,
    first_ready,
    next_batch,
    would_fill_a_batch,
)
from serve_ext._batching.policy.tuner import Situation
from serve_ext._batching.policy.wait import brief_wait_s
from serve_ext._batching.slots import Slots


class Planner:
    """Plans the batches of one queue."""

    def __init__(
        self,
        function: BatchedFunction,
        slots: Slots,
        buckets: Collection[Bucket],
        ordering: Ordering | None,
    ) -> None:
        # Whether a call of `serve_ext.map` has come since the queue was last empty.
        self.has_lists = False
        self._function = function
        self._slots = slots
        self._buckets = buckets
        self._ordering = ordering
        self._rotation = fairness.Rotation()

    def rules(self, first: Bucket, ceiling: int, wait_s: float, now: float) -> Rules:
        function = self._function
        waiting: list[Collection[Call]] = [bucket.calls.values() for bucket in self._buckets]
        if len(waiting) > 1 and would_fill_a_batch(waiting, ceiling):
            wait_s = brief_wait_s(wait_s, function.tuner.last_run_s)
        # Counting the admitted requests takes time, and a full batch goes whatever the count.
        is_full = not function.measure and len(first.calls) >= ceiling
        at_limit = not is_full and self._at_limit(waiting)
        stock_limit, leeway = function.host.stock_limit(), function.leeway(self._slots.loop)
        is_within_stock = leeway.size and function.are_within(stock_limit, first.calls.values())
        situation = Situation(leeway, stock_limit, at_limit, is_within_stock)
        return function.tuner.rules(ceiling, wait_s, situation, now)

    def plan(self, buckets: Sequence[Bucket], rules: Rules, now: float) -> Batch[Call] | float:
        """The batch to run now, or else the time at which to ask again."""
        rotation = self._rotation if self.has_lists else None
        if self._ordering and self._ordering.is_on:
            return self._ordering.plan(buckets, rules, now, rotation)
        if not rotation:
            return next_batch([bucket.calls.values() for bucket in buckets], rules, now)
        lines = enumerate(rotation.in_turn(bucket.calls.values()) for bucket in buckets)
        in_order = sorted(lines, key=lambda each: rotation.place(each[1][0]))
        return first_ready(((index, line, rules) for index, line in in_order), now)

    def will_start(self, bucket: Bucket, calls: list[Call], now: float) -> None:
        if self.has_lists:
            self._rotation.served(calls, bucket.calls.values(), now)

    def _at_limit(self, waiting: list[Collection[Call]]) -> bool:
        host = self._function.host
        running = (batch.calls for batch in self._slots.holders)
        limit, groups = host.limit(), [*waiting, *running]
        if sum(map(len, groups)) < limit:
            return False
        live = [call for calls in groups for call in calls if not call.future.done()]
        if self.has_lists and any(flow and flow.has_more for flow in map(fairness.flow_of, live)):
            return False
        return len(set(map(host.request_of, live)) - {None}) >= limit
