"""Step 3 of a call's way: its batch runs, is learned from, and is answered."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any, Protocol, TypeVar

from serve_ext import _log
from serve_ext._admission import scope
from serve_ext._batching import turns
from serve_ext._batching.bucket import Bucket
from serve_ext._batching.call import Call, RunningBatch, abort
from serve_ext._batching.executor import Results
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.overlap import Overlap
from serve_ext._batching.policy.mixing import by_model
from serve_ext._batching.policy.tuner import BatchSample, Load
from serve_ext._batching.slots import Slots
from serve_ext._batching.standby import Planned, ThreadRun

T = TypeVar("T")


class Feeder(Protocol):
    """What running batches need from the queue that they came from."""

    def stopped(self) -> bool: ...

    def length(self) -> int: ...

    def slot_freed(self) -> None: ...

    def batch_ended(self, calls: list[Call], started_at: float, now: float) -> None: ...

    def has_arrival_since(self, moment: float) -> bool: ...

    def start_batches(self, only_full: bool) -> None: ...


class InFlight:
    """One queue's batches, from their start until their callers are answered."""

    def __init__(self, function: BatchedFunction, slots: Slots, feeder: Feeder) -> None:
        # With the wall-clock time of their start, for Ray's debugging accessor.
        self.batches: dict[RunningBatch, float] = {}
        self._function = function
        self._slots = slots
        self._feeder = feeder
        self._overlap = Overlap(function, slots.loop)

    def start(self, planned: Planned, now: float, run: ThreadRun | None) -> None:
        """A blocking handler's `run` is under way already."""
        function, (bucket, plan, size_in_use) = self._function, planned
        batch = run.batch if run else RunningBatch(plan.items)
        self._slots.holders.append(batch)
        self.batches[batch] = time.time()
        parts = by_model(plan.items) if function.tuner.mixing.has_models else [plan.items]
        sample = function.tuner.started(plan, parts, function.requests_in(plan.items), now)
        queued_at = batch.calls[0].queued_at
        filling_s = max(0.0, now - max(queued_at, self._slots.free_since))
        function.host.batch_started(sample, plan.reason, size_in_use, filling_s, now - queued_at)
        batch.task = self._task_for(plan.items, self._run(bucket, batch, parts, sample, run))
        batch.task.add_done_callback(self._ended_abruptly)

    def _task_for(self, calls: list[Call], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """It has a copy of the oldest call's context."""
        return calls[0].context.run(self._slots.loop.create_task, work)

    async def _run(
        self,
        bucket: Bucket,
        batch: RunningBatch,
        parts: list[list[Call]],
        sample: BatchSample,
        run: ThreadRun | None,
    ) -> None:
        function, calls = self._function, batch.calls
        start = run.started_at if run else function.clock()
        if len(parts) == 1:
            results = await self._run_part(bucket, batch, calls, run)
        else:
            tasks = [self._task_for(each, self._serve_part(bucket, batch, each)) for each in parts]
            results = () if all(await asyncio.gather(*tasks)) else None
        now = function.clock()
        run_s = run.run_s if run and run.run_s is not None else now - start
        learn = partial(
            self._learn, sample, None if results is None else run_s, self._has_backlog(len(calls))
        )
        # Before the callers wake, so that their next calls do not seem to overlap this batch.
        self._finish(batch)
        try:
            function.inside_s += sum(now - call.queued_at for call in calls)
            function.service.observe(run_s, completed=results is not None)
            self._feeder.batch_ended(calls, start, now)
            with _log.contained("learning from a batch"):
                function.host.has_run(function.tuner.sizes.rung_size(sample.size))
                function.tuner.ended(sample, results is None, now)
                load = Load(function.concurrency, self._feeder.length())
                function.tuner.answered(sample, run_s, load, function.wait_s, now)
            if function.overlaps:
                learn(0.0)
                self._release(batch)
                # In an empty context, as this one is the handler's.
                with _log.contained("starting a batch early"):
                    if run:
                        # The thread works while the loop answers.
                        Context().run(self._feeder.start_batches, only_full=False)
                    # A call that arrived meanwhile shows that the handler leaves the loop free.
                    elif (
                        results
                        and self._feeder.has_arrival_since(start)
                        and Context().run(self._start_next_first, calls, results, run_s)
                    ):
                        results = None
        finally:
            if results:
                function.executor.answer(calls, results)
            if batch in self._slots.holders:
                self._release_once_read(batch, function.executor.late_callers_of(calls), learn, now)

    def _has_backlog(self, running: int) -> bool:
        host, waiting = self._function.host, self._feeder.length()
        return (
            host.is_full() or waiting + running >= host.limit() or waiting >= self._function.ceiling
        )

    def _release_once_read(
        self,
        batch: RunningBatch,
        late_callers: turns.LateCallers,
        learn: Callable[[float], None],
        since: float,
    ) -> None:
        function, was_held = self._function, False

        def wait(*_: object) -> None:
            turns.after(turns.READING, self._slots.loop, check)

        def check() -> None:
            nonlocal was_held
            if late := late_callers():
                was_held = True
                asyncio.ensure_future(late).add_done_callback(wait)
            else:
                # The model has waited for them, so that is part of what this size costs.
                learn(function.clock() - since if was_held else 0.0)
                self._release(batch)

        wait()

    def _learn(
        self, sample: BatchSample, run_s: float | None, had_backlog: bool, held_s: float
    ) -> None:
        function = self._function
        with _log.contained("learning from a batch"):
            if run_s is not None:
                function.tuner.succeeded(sample, run_s + held_s, had_backlog, function.wait_s)
            function.share_what_is_known()

    async def _run_part(
        self, bucket: Bucket, batch: RunningBatch, calls: list[Call], run: ThreadRun | None = None
    ) -> Results | None:
        function = self._function
        function.enter(batch)
        start, first_try = function.clock(), run.job.result if run else None
        results = await function.executor.run(bucket, calls, self._feeder.stopped, first_try)
        if handlers_scope := scope.current.get():
            handlers_scope.close()
        function.host.batch_ended((run and run.run_s) or function.clock() - start)
        return results

    async def _serve_part(self, bucket: Bucket, batch: RunningBatch, calls: list[Call]) -> bool:
        """One model id's calls, which are answered without waiting for the others."""
        if results := await self._run_part(bucket, batch, calls):
            self._function.executor.answer(calls, results)
        return results is not None

    def _start_next_first(self, calls: list[Call], results: Results, run_s: float) -> bool:
        """Start a full batch ahead of the last one's answers. False if none was started."""
        if self._feeder.stopped() or not self._overlap.is_worth_trying():
            return False
        running = len(self.batches)
        self._feeder.start_batches(only_full=True)
        if len(self.batches) == running:
            return False
        self._overlap.answer_soon(calls, results, run_s, next(reversed(self.batches)))
        return True

    def _ended_abruptly(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            _log.fault("running a batch", error)
        for batch in [batch for batch in self.batches if batch.task is task]:
            abort(batch.calls)
            self._finish(batch)
            self._release(batch)

    def _finish(self, batch: RunningBatch) -> None:
        del self.batches[batch]
        if batch.task:
            batch.task.remove_done_callback(self._ended_abruptly)
        # Tasks that the handler started may keep the batch, but must not keep its payloads.
        batch.calls, batch.task = [], None

    def _release(self, batch: RunningBatch) -> None:
        self._slots.release(batch)
        self._feeder.slot_freed()
