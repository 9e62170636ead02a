"""Step 2 of a call's way: it waits in a bucket until the policy puts it in a batch."""

import asyncio
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import Context
from typing import Any

from serve_ext import _log
from serve_ext._batching.bucket import Bucket
from serve_ext._batching.call import Call, abort, fail, model_of
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.inflight import InFlight
from serve_ext._batching.ordering import Ordering
from serve_ext._batching.planner import Planner
from serve_ext._batching.policy.plan import Batch
from serve_ext._batching.slots import SharedSlots, Slots
from serve_ext._batching.standby import Planned, Standby, ThreadRun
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
        self.planner = Planner(function, self.slots, self._buckets.values(), self.ordering)
        self._standby = Standby(function, self.slots) if function.threads else None
        self._largest = function.max_batch_size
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

    def length(self) -> int:
        """Safe to call from another thread."""
        return sum(len(bucket.calls) for bucket in list(self._buckets.values()))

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

    def start_batches(self, only_full: bool) -> None:
        if not self.stopped():
            self._sort_arrivals()
            self._start_batches(only_full)

    def _wake(self) -> None:
        woken, self._woken = self._woken, None
        if woken and not woken.done():
            woken.set_result(None)

    def _left(self, bucket: Bucket, call: Call) -> None:
        if self.ordering:
            self.ordering.left(call)
        self._drop_if_empty(bucket)
        self._wake()

    async def _drive(self) -> None:
        while True:
            self._sort_arrivals()
            delay_s = self._start_batches()
            for bucket in self._buckets.values():
                bucket.watch()
            self._function.host.queue_length(self.length())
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
        largest = max(self._largest if self._is_filling else 0, function.max_batch_size)
        waiting: dict[int, Call] = {}
        for call in self.arrivals:
            given = call.flattened_args
            if (
                given[::2] != names
                or call.self_arg is not instance
                or call.request_context.multiplexed_model_id != model
            ):
                if not (bucket := self._bucket_for(call, largest)):
                    continue
                instance, model, waiting = bucket.instance, model_of(call), bucket.calls
                untouched = call.flattened_args is given and not function.inspects
                names = given[::2] if untouched else None
            call.queued_at = queued_at = queued_at + _APART_S
            waiting[id(call.future)] = call
        function.calls += len(self.arrivals)
        function.tuner.comebacks.arrived(len(self.arrivals), self._arrived_at)
        self.arrivals.clear()
        if self.ordering and self.ordering.is_needed:
            self.ordering.enroll(self._buckets.values(), self.planner.has_lists)

    def _bucket_for(self, call: Call, largest: float) -> Bucket | None:
        """None if the call has failed, as a user's function or key may make it."""
        try:
            function = self._function
            layout, users_key = function.prepare(call, largest)
            if call.future.done():
                return None
            instance, model = call.self_arg, model_of(call)
            if model and not function.models_take_turns:
                function.tuner.mixing.has_models, model = True, ""
            key = (id(instance), model, layout, users_key)
            if key not in self._buckets:
                self._buckets[key] = Bucket(key, instance, layout, self._left)
            return self._buckets[key]
        except BaseException as error:
            fail(call.future, error)
            return None

    def _start_batches(self, only_full: bool = False) -> float | None:
        """Start all that may start. Return how long until it is worth looking again unprompted."""
        function, slots, standby = self._function, self.slots, self._standby
        with slots.lock:
            if standby and (claimed := standby.withdraw()):
                self._adopt(*claimed)
            while self._buckets:
                self._take_up_settings()
                now, buckets = function.clock(), list(self._buckets.values())
                has_slot = slots.has_free(now)
                stands_by = standby and not has_slot and slots.may_be_passed_on()
                look_again_s = None if slots.blocked_since == math.inf else _OTHER_LOOP_S
                if not (has_slot or stands_by):
                    return look_again_s
                rules = self.planner.rules(buckets[0], self._ceiling, self._wait_s, now)
                plan = self.planner.plan(buckets, rules, now)
                if not isinstance(plan, Batch):
                    self._is_filling = has_slot
                    return look_again_s or max(_SHORTEST_SLEEP_S, plan - now)
                if (only_full or stands_by) and plan.reason not in ("full", "length"):
                    return None
                if plan.reason in ("timeout", "quiet") and function.host.are_callers_on_their_way():
                    self.loop.call_soon(self._wake)
                    return None
                if not function.are_within(function.host.stock_limit(), plan.items):
                    function.host.will_run(function.tuner.sizes.rung_size(plan.size))
                planned = Planned(buckets[plan.bucket], plan, rules.size)
                if standby and stands_by:
                    standby.offer(planned)
                    return None
                if not self._start(planned, now):
                    return None
        self._is_filling, slots.blocked_since = False, math.inf
        self.planner.has_lists = bool(self.arrivals) and self.planner.has_lists
        return None

    def _start(self, planned: Planned, now: float) -> bool:
        """False if it must wait a few turns of the loop."""
        function, (bucket, plan, _) = self._function, planned
        if function.concurrency > 1 and not function.overlaps and not self._spacer.lets_through():
            return False
        self.planner.will_start(bucket, plan.items, now)
        if bucket.take(plan.items, function.executor.closes_streams):
            self._is_filling = False
            run = self._standby.start(planned) if self._standby else None
            if self.ordering and self.ordering.is_on:
                self.ordering.started(plan.items)
            self.in_flight.start(planned, now, run)
        self._drop_if_empty(bucket)
        return True

    def _adopt(self, planned: Planned, run: ThreadRun) -> None:
        """Catch up with a thread that has claimed a batch."""
        bucket, calls = planned.bucket, planned.plan.items
        self.planner.will_start(bucket, calls, run.started_at)
        for call in calls:
            bucket.calls.pop(id(call.future), None)
        self._drop_if_empty(bucket)
        if self.ordering and self.ordering.is_on:
            self.ordering.started(calls)
        self.in_flight.start(planned, run.started_at, run)

    def _drop_if_empty(self, bucket: Bucket) -> None:
        if not bucket.calls and self._buckets.get(bucket.key) is bucket:
            del self._buckets[bucket.key]

    def _take_up_settings(self) -> None:
        function = self._function
        if not self._is_filling:
            if function.measure and function.max_batch_size != self._largest:
                for call in self._queued():
                    function.refuse_if_oversized(call, function.max_batch_size)
            self._largest = function.max_batch_size
            self._ceiling, self._wait_s = function.ceiling, function.wait_s

    def _queued(self) -> list[Call]:
        return [call for bucket in self._buckets.values() for call in bucket.calls.values()]

    def _stop(self, driver: asyncio.Task[None]) -> None:
        if not driver.cancelled() and (error := driver.exception()):
            _log.fault("forming a batch", error)
        self._on_stop(self)
        if self._standby:
            with self.slots.lock:
                self._standby.withdraw()
        abort(self.arrivals + self._queued())
        self.arrivals.clear()
        self._buckets.clear()
