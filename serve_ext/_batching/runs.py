"""One queue's batches in progress, from their start until their callers are answered."""

import asyncio
import math
import time
from collections.abc import Hashable
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING

from serve_ext import _log
from serve_ext._batching import turns
from serve_ext._batching.call import Call, Round, Run, abort, current_run
from serve_ext._batching.handover import Handover
from serve_ext._batching.lane import Lane
from serve_ext._batching.runner import Results
from serve_ext._policy.batch_plan import Batch
from serve_ext._policy.batch_tuner import Work

if TYPE_CHECKING:
    from serve_ext._batching.function import BatchedFunction
    from serve_ext._batching.queue import BatchQueue


class Runs:
    def __init__(self, function: "BatchedFunction", queue: "BatchQueue") -> None:
        # With the wall-clock time of their start, for Ray's debugging accessor.
        self.active: dict[Run, float] = {}
        self.rounds: list[Round] = []
        self._function = function
        self._queue = queue
        self._free_since = -math.inf
        self._handover = Handover(function, queue.loop)

    def round_for(self, model: Hashable) -> Round | None:
        return next((each for each in self.rounds if model in each.invited), None)

    def open_round(self, invited: set[Hashable]) -> Round:
        self.rounds.append(opened := Round(invited))
        return opened

    def start(
        self, lane: Lane, batch: Batch[Call], place: Round, size_in_use: int, now: float
    ) -> None:
        function, calls = self._function, batch.items
        run = Run(calls)
        place.invited.discard(lane.model)
        place.is_shared |= bool(place.runs)
        place.runs.add(run)
        self.active[run] = time.time()
        work, queued_at = function.tuner.started(batch, function.wait_s, now), calls[0].queued_at
        filling_s = now - max(queued_at, self._free_since)
        function.host.batch_started(work, batch.reason, size_in_use, filling_s, now - queued_at)
        run.task = self._queue.loop.create_task(self._run(lane, run, work))
        run.task.add_done_callback(self._ended_abruptly)

    async def _run(self, lane: Lane, run: Run, work: Work) -> None:
        function = self._function
        current_run.set(run)
        start = function.clock()
        calls = run.calls
        results = await function.runner.run(lane, calls, self._queue.stopped)
        now = function.clock()
        # Before the callers wake, so that their next calls do not seem to overlap this batch.
        place = self._finish(run)
        try:
            function.host.batch_ended(now - start)
            if results is not None:
                with _log.contained("learning from a batch"):
                    function.tuner.succeeded(
                        work, now - start, function.wait_s, now, place.is_shared
                    )
            if function.overlaps and not place.runs:
                self._vacate(place)
                # A call that arrived meanwhile shows that the handler leaves the loop free.
                if results and self._queue.has_arrival_since(start):
                    with _log.contained("starting a batch early"):
                        # In an empty context, as this one is the handler's.
                        if Context().run(self._hand_over, calls, results, now - start):
                            results = None
        finally:
            if results:
                function.runner.answer(calls, results)
            if not place.runs and place in self.rounds:
                turns.after(turns.READING, self._queue.loop, partial(self._vacate, place))

    def _hand_over(self, calls: list[Call], results: Results, run_s: float) -> bool:
        """Start a full batch ahead of the last one's answers. False if none was started."""
        if self._queue.stopped() or not self._handover.is_worth_trying():
            return False
        running = len(self.active)
        self._queue.start_full_batches()
        if len(self.active) == running:
            return False
        self._handover.answer_soon(calls, results, run_s, next(reversed(self.active)))
        return True

    def _ended_abruptly(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            _log.fault("running a batch", error)
        for run in [run for run in self.active if run.task is task]:
            abort(run.calls)
            if not (place := self._finish(run)).runs:
                self._vacate(place)

    def _finish(self, run: Run) -> Round:
        place = next(each for each in self.rounds if run in each.runs)
        place.runs.remove(run)
        if not place.runs:
            place.invited.clear()
        del self.active[run]
        if run.task:
            run.task.remove_done_callback(self._ended_abruptly)
        # Tasks that the handler started may keep the run, but must not keep its payloads.
        run.calls, run.task = [], None
        return place

    def _vacate(self, place: Round) -> None:
        if len(self.rounds) >= self._function.concurrency:
            self._free_since = self._function.clock()
        self.rounds.remove(place)
        self._queue.run_ended()
