"""Step 2 of a call's way: it waits in a bucket until the policy puts it in a batch."""

import asyncio
import math
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from contextvars import Context
from typing import Any

from serve_ext import _log
from serve_ext._batching.bucket import Bucket
from serve_ext._batching.call import Call, abort
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.inflight import InFlight
from serve_ext._batching.ordering import Ordering
from serve_ext._batching.policy import rounds
from serve_ext._batching.policy.plan import Batch, Rules, next_batch
from serve_ext._batching.policy.wait import NO_REGROUP
from serve_ext._batching.slots import SharedSlots, Slots
from serve_ext._batching.turns import Spacer

# Loops do not signal each other, so one that waits for another's batch looks again this often.
_OTHER_LOOP_S = 0.002
# Timers may fire a little early, and a shorter sleep would then be a busy loop.
_SHORTEST_SLEEP_S = 0.001
_LONGEST_SLEEP_S = 3600.0
# Calls made in one turn of the loop share one reading of the clock. This much keeps them in order.
_APART_S = 1e-7


class BatchQueue:
    """One event loop's waiting calls to one function, and the task that forms batches of them."""

    def __init__(
        self,
        function: BatchedFunction,
        shared: SharedSlots,
        loop: asyncio.AbstractEventLoop,
        on_stop: Callable[["BatchQueue"], None],
    ) -> None:
        self.loop = loop
        self.slots = Slots(function, shared, loop)
        self.in_flight = InFlight(function, self.slots, self)
        report = function.host.admission_report
        self.ordering = Ordering(function, loop, report) if report else None
        self._on_stop = on_stop
        # The calls of this turn of the loop. Sorting them into buckets is cheaper in bulk.
        self.arrivals: list[Call] = []
        self._arrived_at = 0.0
        self._function = function
        self._buckets: dict[Hashable, Bucket] = {}
        # The settings in force. As on stock, a batch that has begun to fill keeps its own.
        self._ceiling, self._wait_s = function.ceiling, function.wait_s
        self._is_filling = False
        self._spacer = Spacer(loop, self._wake)
        self._woken: asyncio.Future[None] | None = None
        # An empty context, so that nothing of the first caller's reaches other callers' batches.
        self.driver = Context().run(loop.create_task, self._drive())
        self.driver.add_done_callback(self._stop, context=Context())
        # An idle queue may be collected along with its function, and that is no error.
        self.driver._log_destroy_pending = False  # type: ignore[attr-defined]

    def expect_arrivals(self) -> None:
        function = self._function
        self._arrived_at = now = function.clock()
        function.tuner.waits.arrived(
            now, bool(self._buckets or self.in_flight.batches), function.wait_s
        )
        self._wake()

    def wake_from_any_thread(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._wake)

    def stopped(self) -> bool:
        return self.driver.done() or self.loop.is_closed()

    def slot_freed(self) -> None:
        if self._buckets:
            self._wake()

    def batch_ended(self, calls: list[Call], started_at: float, now: float) -> None:
        if self.ordering and (self.ordering.is_on or self._function.has_met_terms):
            self.ordering.ended(calls, started_at, now)

    def has_arrival_since(self, moment: float) -> bool:
        return self._arrived_at > moment and bool(self._buckets)

    def start_full_batches(self) -> None:
        self._sort_arrivals()
        self._start_batches(only_full=True)

    def _wake(self) -> None:
        woken, self._woken = self._woken, None
        if woken and not woken.done():
            woken.set_result(None)

    def _left(self, bucket: Bucket, call: Call) -> None:
        if self.ordering:
            self.ordering.left(call)
        if not bucket.calls and self._buckets.get(bucket.key) is bucket:
            del self._buckets[bucket.key]
        self._wake()

    async def _drive(self) -> None:
        while True:
            self._sort_arrivals()
            delay_s = self._start_batches()
            queued = 0
            for bucket in self._buckets.values():
                bucket.watch()
                queued += len(bucket.calls)
            self._function.host.queue_length(queued)
            woken = self._woken = self.loop.create_future()
            if delay_s is None:
                await woken
            else:
                timer = self.loop.call_later(min(delay_s, _LONGEST_SLEEP_S), self._wake)
                try:
                    await woken
                finally:
                    timer.cancel()

    def _sort_arrivals(self) -> None:
        function, queued_at = self._function, self._arrived_at - len(self.arrivals) * _APART_S
        # A call that passes the same parameters as the one before goes in the same bucket.
        names: list[Any] | None = None
        instance, model = None, ""
        ceiling = max(self._ceiling, function.ceiling) if self._is_filling else function.ceiling
        waiting: dict[int, Call] = {}
        for call in self.arrivals:
            given = call.flattened_args
            if (
                given[::2] != names
                or call.self_arg is not instance
                or call.request_context.multiplexed_model_id != model
            ):
                if not (layout := function.prepare(call, ceiling)):
                    continue
                instance, model = call.self_arg, call.request_context.multiplexed_model_id
                key = (id(instance), model, layout)
                if key not in self._buckets:
                    self._buckets[key] = Bucket(key, instance, model, layout, self._left)
                waiting = self._buckets[key].calls
                untouched = call.flattened_args is given and not function.inspects
                names = given[::2] if untouched else None
            call.queued_at = queued_at = queued_at + _APART_S
            waiting[id(call.future)] = call
        function.tuner.comebacks.arrived(len(self.arrivals), self._arrived_at)
        self.arrivals.clear()
        if self.ordering and self.ordering.is_needed:
            self.ordering.enroll(self._buckets.values())

    def _start_batches(self, only_full: bool = False) -> float | None:
        """Start all that may start. Return how long until it is worth looking again unprompted."""
        function, slots = self._function, self.slots
        with slots.lock:
            while self._buckets:
                self._take_up_settings()
                now, buckets = function.clock(), list(self._buckets.values())
                has_slot = slots.has_free(now)
                if not has_slot:
                    buckets = [
                        bucket for bucket in buckets if slots.round_that_invited(bucket.model)
                    ]
                look_again_s = None if slots.blocked_since == math.inf else _OTHER_LOOP_S
                if not buckets:
                    return look_again_s
                rules = self._rules(buckets[0], now)
                if ordering := self.ordering if self.ordering and self.ordering.is_on else None:
                    plan = ordering.plan(buckets, rules, now)
                else:
                    plan = next_batch([bucket.calls.values() for bucket in buckets], rules, now)
                if not isinstance(plan, Batch):
                    self._is_filling = has_slot
                    return look_again_s or max(_SHORTEST_SLEEP_S, plan - now)
                if only_full and plan.reason != "full":
                    return None
                bucket = buckets[plan.bucket]
                round_ = slots.round_that_invited(bucket.model)
                is_spaced = function.concurrency > 1 and not (round_ or function.overlaps)
                if is_spaced and not self._spacer.lets_through():
                    return None
                invited = set() if round_ else self._companions(bucket)
                if bucket.take(plan.items, function.executor.streams):
                    self._is_filling = False
                    if ordering:
                        ordering.started(plan.items)
                    self.in_flight.start(
                        bucket, plan, round_ or slots.take(invited), rules.size, now
                    )
                if not bucket.calls:
                    self._buckets.pop(bucket.key, None)
        self._is_filling, slots.blocked_since = False, math.inf
        return None

    def _take_up_settings(self) -> None:
        function = self._function
        if not self._is_filling:
            if function.measure and function.ceiling != self._ceiling:
                for call in self._queued():
                    function.refuse_if_oversized(call, function.ceiling)
            self._ceiling, self._wait_s = function.ceiling, function.wait_s

    def _rules(self, first: Bucket, now: float) -> Rules:
        function, wait_s = self._function, self._wait_s
        waiting: list[Collection[Call]] = [
            bucket.calls.values() for bucket in self._buckets.values()
        ]
        is_hurried = any(each.invited for each in self.slots.rounds) or (
            len(waiting) > 1 and rounds.would_fill_a_batch(waiting, self._ceiling)
        )
        if is_hurried:
            wait_s = rounds.hurried_wait_s(wait_s, function.tuner.last_run_s, function.concurrency)
        # Counting the admitted requests takes time, and a full batch goes whatever the count.
        is_full = not function.measure and len(first.calls) >= self._ceiling
        at_limit = not is_full and self._at_limit(waiting)
        adaptive = function.host.adaptive(self.loop)
        rules = function.tuner.rules(self._ceiling, wait_s, at_limit, adaptive, now)
        if is_hurried and function.concurrency == 1:
            # Every model id would wait for the one whose callers regroup.
            return rules._replace(regroup=NO_REGROUP)
        return rules

    def _companions(self, first: Bucket) -> set[Hashable]:
        if len(self._buckets) == 1:
            return set()
        oldest = (
            (bucket.model, next(iter(bucket.calls.values()))) for bucket in self._buckets.values()
        )
        return rounds.companions(first.model, oldest, self._ceiling)

    def _queued(self) -> list[Call]:
        return [call for bucket in self._buckets.values() for call in bucket.calls.values()]

    def _at_limit(self, waiting: list[Collection[Call]]) -> bool:
        host = self._function.host
        limit, groups = host.limit(), [*waiting, *(each.calls for each in self.in_flight.batches)]
        if sum(map(len, groups)) < limit:
            return False
        live = (call for calls in groups for call in calls if not call.future.done())
        return len(set(map(host.request_of, live)) - {None}) >= limit

    def _stop(self, driver: asyncio.Task[None]) -> None:
        if not driver.cancelled() and (error := driver.exception()):
            _log.fault("forming a batch", error)
        self._on_stop(self)
        abort(self.arrivals + self._queued())
        self.arrivals.clear()
        self._buckets.clear()
