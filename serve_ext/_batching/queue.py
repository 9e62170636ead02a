"""Holds one event loop's calls to a batched function, and starts the planned batches."""

import asyncio
import math
import time
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any

from serve_ext import _log
from serve_ext._batching.call import Call, Run, current_run, fail
from serve_ext._batching.handover import Handover
from serve_ext._batching.lane import Lane
from serve_ext._batching.runner import Results
from serve_ext._policy.batch_plan import Batch, next_batch
from serve_ext._policy.batch_tuner import Work

if TYPE_CHECKING:
    from serve_ext._batching.function import BatchedFunction

# Loops do not signal each other, so one that waits for another's batch looks again this often.
_OTHER_LOOP_S = 0.002
# Timers may fire a little early, and a shorter sleep would then be a busy loop.
_SHORTEST_SLEEP_S = 0.001
_LONGEST_SLEEP_S = 3600.0
# Calls of one turn of the loop share a reading of the clock. This keeps them in order.
_APART_S = 1e-7
_STOPPED = "The batch queue stopped before this call ended. The next call starts a new one."


class BatchQueue:
    def __init__(self, function: "BatchedFunction", loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        # With the wall-clock time of their start, for Ray's debugging accessor.
        self.runs: dict[Run, float] = {}
        # Since when this queue has had work that another loop's batch keeps from starting.
        self.blocked_since = math.inf
        # The calls of this turn of the loop. Sorting them into lanes is cheaper in bulk.
        self.arrivals: list[Call] = []
        self._arrived_at = 0.0
        self._function = function
        self._lanes: dict[Hashable, Lane] = {}
        self._free_since = -math.inf
        self._handover = Handover(function, loop)
        self._checked_ceiling = function.ceiling
        self._woken: asyncio.Future[None] | None = None
        # An empty context, so that nothing of the first caller's reaches other callers' batches.
        self.driver = Context().run(loop.create_task, self._drive())
        self.driver.add_done_callback(self._stop, context=Context())
        # An idle queue may be collected along with its function, and that is no error.
        self.driver._log_destroy_pending = False  # type: ignore[attr-defined]

    def expect_arrivals(self) -> None:
        function = self._function
        self._arrived_at = now = function.clock()
        function.tuner.waits.arrived(now, bool(self._lanes or self.runs), function.wait_s)
        self._wake()

    def wake_from_any_thread(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self._wake)

    def blockers(self, call: Call) -> Collection[Run]:
        runs = self._function.runs()
        own = [run for run in runs if id(call) in map(id, run.calls)]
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
        instance = model = None
        waiting: dict[int, Call] = {}
        for call in self.arrivals:
            given = call.flattened_args
            if (
                given[::2] != names
                or call.self_arg is not instance
                or call.request_context.multiplexed_model_id != model
            ):
                if not (layout := function.prepare(call)):
                    continue
                instance, model = call.self_arg, call.request_context.multiplexed_model_id
                key = (id(instance), model, layout)
                if key not in self._lanes:
                    self._lanes[key] = Lane(key, instance, layout, self._left)
                waiting = self._lanes[key].calls
                untouched = call.flattened_args is given and not function.inspects
                names = given[::2] if untouched else None
            call.queued_at = queued_at = queued_at + _APART_S
            waiting[id(call.future)] = call
        self.arrivals.clear()

    def _start_batches(self, only_full: bool = False) -> float | None:
        """Start all that may start. Return how long until it is worth looking again unprompted."""
        function = self._function
        if function.ceiling != self._checked_ceiling:
            self._checked_ceiling = function.ceiling
            if function.measure:
                for call in self._queued():
                    function.refuse_if_oversized(call)
        with function.starting:
            while self._lanes and len(self.runs) < function.concurrency:
                now = function.clock()
                if len(function.queues) > 1 and self._must_yield(now):
                    return _OTHER_LOOP_S
                self.blocked_since = math.inf
                lanes = list(self._lanes.values())
                waiting = [lane.calls.values() for lane in lanes]
                at_limit, adaptive = self._at_limit(waiting), function.host.adaptive(self.loop)
                rules = function.tuner.rules(
                    function.ceiling, function.wait_s, at_limit, adaptive, now
                )
                plan = next_batch(waiting, rules, now)
                if not isinstance(plan, Batch):
                    return max(_SHORTEST_SLEEP_S, plan - now)
                if only_full and plan.reason != "full":
                    break
                lane = lanes[plan.lane]
                if lane.take(plan.items, function.runner.streams):
                    self._start(lane, plan, rules.size, now)
                if not lane.calls:
                    del self._lanes[lane.key]
        self.blocked_since = math.inf
        return None

    def _must_yield(self, now: float) -> bool:
        self.blocked_since = min(self.blocked_since, now)
        queues = self._function.live_queues()
        ahead = sum(queue.blocked_since < self.blocked_since for queue in queues)
        return ahead + sum(len(queue.runs) for queue in queues) >= self._function.concurrency

    def _queued(self) -> list[Call]:
        return [call for lane in self._lanes.values() for call in lane.calls.values()]

    def _at_limit(self, lanes: Sequence[Collection[Call]]) -> bool:
        function = self._function
        if not function.measure and len(lanes[0]) >= function.ceiling:
            return False  # A full batch goes anyway, so spare the count.
        limit, groups = function.host.limit(), [*lanes, *(run.calls for run in self.runs)]
        if sum(map(len, groups)) < limit:
            return False
        live = (call for calls in groups for call in calls if not call.future.done())
        return len(set(map(function.host.request_of, live)) - {None}) >= limit

    def _start(self, lane: Lane, batch: Batch[Call], size_in_use: int, now: float) -> None:
        function, calls = self._function, batch.items
        run = Run(calls)
        self.runs[run] = time.time()
        work, queued_at = function.tuner.started(batch, function.wait_s, now), calls[0].queued_at
        filling_s = now - max(queued_at, self._free_since)
        function.host.batch_started(work, batch.reason, size_in_use, filling_s, now - queued_at)
        run.task = self.loop.create_task(self._run(lane, run, work))
        run.task.add_done_callback(self._ended_abruptly)

    async def _run(self, lane: Lane, run: Run, work: Work) -> None:
        function = self._function
        current_run.set(run)
        start = function.clock()
        calls = run.calls
        results = await function.runner.run(lane, calls, self._stopped)
        now = function.clock()
        try:
            # Before the callers wake, so that their next calls do not seem to overlap this batch.
            self._finish(run, now)
            function.host.batch_ended(now - start)
            if results is not None:
                with _log.contained("learning from a batch"):
                    function.tuner.succeeded(work, now - start, function.wait_s, now)
            # A call that arrived meanwhile shows that the handler leaves the loop free.
            if results and self._lanes and self._arrived_at > start:
                with _log.contained("starting a batch early"):
                    # In an empty context, as this one is the handler's.
                    if Context().run(self._hand_over, calls, results, now - start):
                        results = None
        finally:
            if results:
                function.runner.answer(calls, results)

    def _hand_over(self, calls: list[Call], results: Results, run_s: float) -> bool:
        """Start a full batch ahead of the last one's answers. False if none was started."""
        if self._stopped() or not self._handover.is_worth_trying(results):
            return False
        running = len(self.runs)
        self._sort_arrivals()
        self._start_batches(only_full=True)
        if len(self.runs) == running:
            return False
        self._handover.answer_soon(calls, results, run_s, next(reversed(self.runs)))
        return True

    def _ended_abruptly(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            _log.fault("running a batch", error)
        for run in [run for run in self.runs if run.task is task]:
            self._abort(run.calls)
            self._finish(run, self._free_since)

    def _finish(self, run: Run, now: float) -> None:
        if len(self.runs) >= self._function.concurrency:
            self._free_since = now
        del self.runs[run]
        if run.task:
            run.task.remove_done_callback(self._ended_abruptly)
        # Tasks that the handler started may keep the run, but must not keep its payloads.
        run.calls, run.task = [], None
        if self._lanes:
            self._wake()

    def _stopped(self) -> bool:
        return self.driver.done() or self.loop.is_closed()

    def _stop(self, driver: asyncio.Task[None]) -> None:
        if not driver.cancelled() and (error := driver.exception()):
            _log.fault("forming a batch", error)
        if self._function.queues.get(self.loop) is self:
            del self._function.queues[self.loop]
        self._abort(self.arrivals + self._queued())
        self.arrivals.clear()
        self._lanes.clear()

    @staticmethod
    def _abort(calls: list[Call]) -> None:
        for call in calls:
            if not call.future.done():
                fail(call.future, RuntimeError(_STOPPED))
