"""Holds one event loop's calls to a batched function, and starts the planned batches."""

import asyncio
import math
import time
from collections.abc import Collection, Hashable
from contextlib import suppress
from contextvars import Context
from itertools import chain
from typing import TYPE_CHECKING, Any

from serve_ext import _log
from serve_ext._batching.arguments import Layout
from serve_ext._batching.call import Call, Lane, Run, current_run, fail
from serve_ext._batching.streams import dropped_unread
from serve_ext._policy.batch_plan import Batch, next_batch
from serve_ext._policy.batch_tuner import Work

if TYPE_CHECKING:
    from serve_ext._batching.function import BatchedFunction

# Loops do not signal each other, so one that waits for another's batch looks again this often.
_OTHER_LOOP_S = 0.002
_LONGEST_SLEEP_S = 3600.0
_STOPPED = "The batch queue stopped before this call ended. The next call starts a new one."


class BatchQueue:
    def __init__(self, function: "BatchedFunction", loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        # With the wall-clock time of their start, for Ray's debugging accessor.
        self.runs: dict[Run, float] = {}
        # Since when this queue has had work that another loop's batch keeps from starting.
        self.blocked_since = math.inf
        self._function = function
        self._lanes: dict[Hashable, Lane] = {}
        self._free_since = -math.inf
        self._checked_ceiling = function.ceiling
        self._woken: asyncio.Future[None] | None = None
        # Empty, so that nothing of the first caller's context reaches other callers' batches.
        self._context = Context()
        self.driver = Context().run(loop.create_task, self._drive())
        self.driver.add_done_callback(self._stop, context=self._context)

    def put(self, call: Call, key: Hashable, instance: Any, layout: Layout) -> None:
        function = self._function
        call.queued_at = now = function.clock()
        function.tuner.waits.arrived(now, bool(self._lanes or self.runs), function.wait_s)
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = Lane(key, instance, layout, self._left)
        lane.calls[id(call.future)] = call
        call.future.add_done_callback(lane.leave, context=self._context)
        if self._woken:
            self._wake()

    def wake_from_any_thread(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._wake)

    def blockers(self, call: Call) -> Collection[Run]:
        runs = self._function.runs()
        own = [run for run in runs if call in run.calls]
        return own or (runs if len(runs) >= self._function.concurrency else ())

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
            delay_s = self._start_batches()
            self._function.host.queue_length(sum(len(lane.calls) for lane in self._lanes.values()))
            woken = self._woken = self.loop.create_future()
            if delay_s is None:
                await woken
            else:
                timer = self.loop.call_later(min(delay_s, _LONGEST_SLEEP_S), self._wake)
                try:
                    await woken
                finally:
                    timer.cancel()

    def _start_batches(self) -> float | None:
        """Start all that may start. Return how long until it is worth looking again unprompted."""
        function = self._function
        if function.ceiling != self._checked_ceiling:
            self._checked_ceiling = function.ceiling
            if function.measure:
                self._drop([call for call in self._queued() if function.refuse_if_oversized(call)])
        with function.starting:
            while self._lanes and len(self.runs) < function.concurrency:
                now = function.clock()
                if len(function.queues) > 1 and self._must_yield(now):
                    return _OTHER_LOOP_S
                self.blocked_since = math.inf
                adaptive = function.host.adaptive(self.loop)
                rules = function.tuner.rules(
                    function.ceiling, function.wait_s, self._at_limit(), adaptive, now
                )
                plan = next_batch(
                    [lane.calls.values() for lane in self._lanes.values()], rules, now
                )
                if not isinstance(plan, Batch):
                    return max(0.0, plan - now)
                if not self._drop_departed(plan.items):
                    self._start(plan, rules.size, now)
        self.blocked_since = math.inf
        return None

    def _must_yield(self, now: float) -> bool:
        self.blocked_since = min(self.blocked_since, now)
        queues = self._function.live_queues()
        ahead = sum(queue.blocked_since < self.blocked_since for queue in queues)
        return ahead + sum(len(queue.runs) for queue in queues) >= self._function.concurrency

    def _queued(self) -> list[Call]:
        return [call for lane in self._lanes.values() for call in lane.calls.values()]

    def _at_limit(self) -> bool:
        host = self._function.host
        limit = host.limit()
        groups: list[Collection[Call]] = [lane.calls.values() for lane in self._lanes.values()]
        groups += [run.calls for run in self.runs]
        if sum(map(len, groups)) < limit:
            return False
        if not self._function.measure and len(groups[0]) >= self._function.ceiling:
            return False  # A full batch goes anyway, so spare the count.
        calls = chain.from_iterable(groups)
        return (
            len({host.request_of(call) for call in calls if not call.future.done()} - {None})
            >= limit
        )

    def _drop(self, calls: list[Call]) -> None:
        for call in calls:
            for lane in list(self._lanes.values()):
                lane.leave(call.future)

    def _drop_departed(self, calls: list[Call]) -> bool:
        """Remove callers that have gone without our hearing yet. True if there were any."""
        lane = self._lane_of(calls[0])
        streams = self._function.runner.streams
        if not streams and not any(call.future.done() for call in calls):
            return False
        before = len(lane.calls)
        for key, call in [(id(call.future), call) for call in calls]:
            if call.future.done() or (streams and dropped_unread(call)):
                del lane.calls[key]
        self._left(lane)
        return len(lane.calls) < before

    def _lane_of(self, call: Call) -> Lane:
        return next(lane for lane in self._lanes.values() if id(call.future) in lane.calls)

    def _start(self, batch: Batch[Call], size_in_use: int, now: float) -> None:
        function, calls = self._function, batch.items
        lane = self._lane_of(calls[0])
        run = Run(lane, calls)
        self.runs[run] = time.time()
        waiting, leave = lane.calls, lane.leave
        for call in calls:
            del waiting[id(call.future)]
            call.future.remove_done_callback(leave)
        self._left(lane)
        work, queued_at = function.tuner.started(batch, now), calls[0].queued_at
        filling_s = now - max(queued_at, self._free_since)
        function.host.batch_started(work, batch.reason, size_in_use, filling_s, now - queued_at)
        run.task = self.loop.create_task(self._run(run, work))
        # Covers a task that is cancelled before its first step.
        run.task.add_done_callback(lambda _: self._finish(run))

    async def _run(self, run: Run, work: Work) -> None:
        function = self._function
        current_run.set(run)
        start = function.clock()
        try:
            clean = await function.runner.run(run.lane, run.calls, self._stopped)
        finally:
            self._finish(run)
        seconds = function.clock() - start
        function.host.batch_ended(seconds)
        if clean:
            with _log.contained("learning from a batch"):
                function.tuner.succeeded(work, seconds, function.wait_s)

    def _finish(self, run: Run) -> None:
        if self.runs.pop(run, None) is None:
            return
        if len(self.runs) + 1 >= self._function.concurrency:
            self._free_since = self._function.clock()
        # Tasks that the handler started may keep the run, but must not keep its payloads.
        calls, run.calls = run.calls, []
        if not self.loop.is_closed():
            self._abort(calls)
            self._wake()

    def _stopped(self) -> bool:
        return self.driver.done() or self.loop.is_closed()

    def _stop(self, driver: asyncio.Task[None]) -> None:
        if not driver.cancelled() and (error := driver.exception()):
            _log.fault("forming a batch", error)
        if self._function.queues.get(self.loop) is self:
            del self._function.queues[self.loop]
        self._abort(self._queued())
        self._lanes.clear()

    @staticmethod
    def _abort(calls: list[Call]) -> None:
        for call in calls:
            if not call.future.done():
                fail(call.future, RuntimeError(_STOPPED))
