"""Holds one event loop's calls to a batched function, and starts the planned batches."""

import asyncio
import math
from collections.abc import Collection, Hashable
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any

from serve_ext import _log
from serve_ext._batching.call import Call, Run, abort
from serve_ext._batching.lane import Lane
from serve_ext._batching.runs import Runs
from serve_ext._batching.turns import Spacer
from serve_ext._policy import rounds
from serve_ext._policy.batch_plan import Batch, Rules, next_batch

if TYPE_CHECKING:
    from serve_ext._batching.function import BatchedFunction

# Loops do not signal each other, so one that waits for another's batch looks again this often.
_OTHER_LOOP_S = 0.002
# Timers may fire a little early, and a shorter sleep would then be a busy loop.
_SHORTEST_SLEEP_S = 0.001
_LONGEST_SLEEP_S = 3600.0
# Calls of one turn of the loop share a reading of the clock. This keeps them in order.
_APART_S = 1e-7


class BatchQueue:
    def __init__(self, function: "BatchedFunction", loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.runs = Runs(function, self)
        # Since when this queue has had work that another loop's batch keeps from starting.
        self.blocked_since = math.inf
        # The calls of this turn of the loop. Sorting them into lanes is cheaper in bulk.
        self.arrivals: list[Call] = []
        self._arrived_at = 0.0
        self._function = function
        self._lanes: dict[Hashable, Lane] = {}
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
        function.tuner.waits.arrived(now, bool(self._lanes or self.runs.active), function.wait_s)
        self._wake()

    def wake_from_any_thread(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._wake)

    def blockers(self, call: Call) -> Collection[Collection[Run]]:
        groups = [list(each.runs) for each in self._function.rounds()]
        if own := [run for runs in groups for run in runs if id(call) in map(id, run.calls)]:
            return [own]
        invited = self.runs.round_for(call.request_context.multiplexed_model_id)
        return () if invited or len(groups) < self._function.concurrency else groups

    def stopped(self) -> bool:
        return self.driver.done() or self.loop.is_closed()

    def run_ended(self) -> None:
        if self._lanes:
            self._wake()

    def has_arrival_since(self, moment: float) -> bool:
        return self._arrived_at > moment and bool(self._lanes)

    def start_full_batches(self) -> None:
        self._sort_arrivals()
        self._start_batches(only_full=True)

    def _wake(self) -> None:
        woken, self._woken = self._woken, None
        if woken and not woken.done():
            woken.set_result(None)

    def _left(self, lane: Lane) -> None:
        if not lane.calls and self._lanes.get(lane.key) is lane:
            del self._lanes[lane.key]
        self._wake()

    async def _drive(self) -> None:
        while True:
            self._sort_arrivals()
            delay_s = self._start_batches()
            queued = 0
            for lane in self._lanes.values():
                lane.watch()
                queued += len(lane.calls)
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
        # A call that is spelled like the one before it needs no binding of its own.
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
                if key not in self._lanes:
                    self._lanes[key] = Lane(key, instance, model, layout, self._left)
                waiting = self._lanes[key].calls
                untouched = call.flattened_args is given and not function.inspects
                names = given[::2] if untouched else None
            call.queued_at = queued_at = queued_at + _APART_S
            waiting[id(call.future)] = call
        self.arrivals.clear()

    def _start_batches(self, only_full: bool = False) -> float | None:
        """Start all that may start. Return how long until it is worth looking again unprompted."""
        function, runs = self._function, self.runs
        with function.starting:
            while self._lanes:
                self._take_up_settings()
                now, lanes = function.clock(), list(self._lanes.values())
                has_place = self._has_place(now)
                if not has_place:
                    lanes = [lane for lane in lanes if runs.round_for(lane.model)]
                look_again_s = None if self.blocked_since == math.inf else _OTHER_LOOP_S
                if not lanes:
                    return look_again_s
                rules = self._rules(lanes[0], now)
                plan = next_batch([lane.calls.values() for lane in lanes], rules, now)
                if not isinstance(plan, Batch):
                    self._is_filling = has_place
                    return look_again_s or max(_SHORTEST_SLEEP_S, plan - now)
                if only_full and plan.reason != "full":
                    return None
                lane = lanes[plan.lane]
                place = runs.round_for(lane.model)
                is_spaced = function.concurrency > 1 and not (place or function.overlaps)
                if is_spaced and not self._spacer.lets_through():
                    return None
                invited = set() if place else self._companions(lane)
                if lane.take(plan.items, function.runner.streams):
                    self._is_filling = False
                    runs.start(lane, plan, place or runs.open_round(invited), rules.size, now)
                if not lane.calls:
                    del self._lanes[lane.key]
        self._is_filling, self.blocked_since = False, math.inf
        return None

    def _take_up_settings(self) -> None:
        function = self._function
        if not self._is_filling:
            if function.measure and function.ceiling != self._ceiling:
                for call in self._queued():
                    function.refuse_if_oversized(call, function.ceiling)
            self._ceiling, self._wait_s = function.ceiling, function.wait_s

    def _rules(self, first: Lane, now: float) -> Rules:
        function, wait_s = self._function, self._wait_s
        waiting: list[Collection[Call]] = [lane.calls.values() for lane in self._lanes.values()]
        if any(each.invited for each in self.runs.rounds) or (
            len(waiting) > 1 and rounds.would_fill_a_batch(waiting, self._ceiling)
        ):
            wait_s = rounds.hurried_wait_s(wait_s, function.tuner.last_run_s, function.concurrency)
        # A full batch goes anyway, so spare the count.
        is_full = not function.measure and len(first.calls) >= self._ceiling
        at_limit = not is_full and self._at_limit(waiting)
        adaptive = function.host.adaptive(self.loop)
        return function.tuner.rules(self._ceiling, wait_s, at_limit, adaptive, now)

    def _companions(self, first: Lane) -> set[Hashable]:
        if len(self._lanes) == 1:
            return set()
        oldest = ((lane.model, next(iter(lane.calls.values()))) for lane in self._lanes.values())
        return rounds.companions(first.model, oldest, self._ceiling)

    def _has_place(self, now: float) -> bool:
        """Whether a round may open. Of several loops, the one that has waited longest is first."""
        function, waited_since = self._function, min(self.blocked_since, now)
        self.blocked_since = math.inf
        if len(self.runs.rounds) >= function.concurrency:
            return False
        if len(function.queues) > 1:
            ahead = sum(queue.blocked_since < waited_since for queue in function.live_queues())
            if ahead + len(function.rounds()) >= function.concurrency:
                self.blocked_since = waited_since
        return self.blocked_since == math.inf

    def _queued(self) -> list[Call]:
        return [call for lane in self._lanes.values() for call in lane.calls.values()]

    def _at_limit(self, waiting: list[Collection[Call]]) -> bool:
        host = self._function.host
        limit, groups = host.limit(), [*waiting, *(run.calls for run in self.runs.active)]
        if sum(map(len, groups)) < limit:
            return False
        live = (call for calls in groups for call in calls if not call.future.done())
        return len(set(map(host.request_of, live)) - {None}) >= limit

    def _stop(self, driver: asyncio.Task[None]) -> None:
        if not driver.cancelled() and (error := driver.exception()):
            _log.fault("forming a batch", error)
        if self._function.queues.get(self.loop) is self:
            del self._function.queues[self.loop]
        abort(self.arrivals + self._queued())
        self.arrivals.clear()
        self._lanes.clear()
