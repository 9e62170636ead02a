"""Step 3 of a call's way: its batch holds a slot, runs, is answered, and is learned from.

A result may be a view of a buffer, or an index into `self`, that the next batch overwrites. Ray's
queue takes some turns of the event loop to start that batch, and callers behind `gather` or
`wait_for` depend on them without knowing. So a batch keeps its slot for at least as many.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

from serve_ext import _log
from serve_ext._batching.call import Batch, Call, abort, has_given_up
from serve_ext._batching.executor import Executor, Results
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.mixing import by_model
from serve_ext._batching.threads import READING_TURNS, Job
from serve_ext._core.timeline import CODE
from serve_ext._core.wait_queue import WaitQueue

# Starting the next batch takes two turns more.
_TURNS_BEFORE_RELEASE = READING_TURNS - 2
_LOOK_AGAIN_S = 0.005
_LEARNING = "learning from a batch"


def move(calls: list[Call], part: int, now: float) -> None:
    """Move the calls whose requests are being timed on to another part of their timelines."""
    for call in calls:
        if timeline := call.timeline:
            timeline.move(call.part, part, now)
            call.part = part


class Ahead(Protocol):
    """What a runner needs of `prefetch.py`, which gets the next batch under way early."""

    def claim(self) -> Job | None: ...

    def starts_next_first(
        self, batch: Batch, calls: list[Call], results: Results | None, run_s: float
    ) -> bool: ...


class Runner:
    """Runs one queue's batches, from their start until their slots are free."""

    def __init__(
        self,
        function: BatchedFunction,
        loop: asyncio.AbstractEventLoop,
        waiting: WaitQueue[Call],
        wake: Callable[[], None],
        is_stopped: Callable[[], bool],
    ) -> None:
        """`wake` tells the queue that a slot is free, and `is_stopped` asks if it has ended."""
        self.executor = Executor(function, is_stopped)
        self.prefetch: Ahead | None = None
        # The batches that hold a slot.
        self.holders: list[Batch] = []
        # Those whose handler has not returned, with the wall-clock time of their start.
        self.running: dict[Batch, float] = {}
        self._function, self._loop, self._waiting, self._wake = function, loop, waiting, wake
        # When a slot last came free after all had been taken.
        self._free_since = -math.inf

    def start(self, batch: Batch, now: float, job: Job | None = None) -> None:
        """Give the batch a slot and run it. With a `job`, a thread has begun it already."""
        function, calls, prefetch = self._function, batch.calls, self.prefetch
        batch.report = function.host.start(function.tuner.padded(batch.size))
        if job is None and function.threads and not self.executor.streams:
            job = self.executor.job_for(batch, prefetch.claim if prefetch else None)
            function.threads.start(job, function.concurrency)
        self.holders.append(batch)
        self.running[batch] = time.time()
        parts = by_model(calls) if function.tuner.has_models else [calls]
        function.tuner.started(batch, parts, now)
        self._count(batch, now)
        # It gets a copy of the oldest call's context.
        batch.task = calls[0].context.run(self._loop.create_task, self._run(batch, parts, job))
        batch.task.add_done_callback(self._ended_abruptly)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Takes every slot, once the batches that run have ended."""
        held = [Batch([], 0, "full", 0) for _ in range(self._function.concurrency)]
        self.holders += held
        try:
            while len(self.holders) > len(held):
                await asyncio.sleep(_LOOK_AGAIN_S)
            yield
        finally:
            for each in held:
                self._release(each)

    async def _run(self, batch: Batch, parts: list[list[Call]], job: Job | None) -> None:
        function, calls, prefetch = self._function, batch.calls, self.prefetch
        if not job:
            batch.started_at = function.clock()
        if len(parts) == 1:
            results = await self.executor.run(batch, calls, job)
        else:
            tasks = [
                part[0].context.run(self._loop.create_task, self._serve_part(batch, part))
                for part in parts
            ]
            results = () if all(await asyncio.gather(*tasks)) else None
        now, has_succeeded, had_backlog = (
            function.clock(),
            results is not None,
            self._has_backlog(batch),
        )
        run_s = now - batch.started_at if batch.run_s is None else batch.run_s

        def release() -> None:
            self.learn(batch, run_s if has_succeeded else None, had_backlog)
            self._release(batch)

        # Before the callers wake, so that their next calls do not seem to overlap this batch.
        self._finish(batch, has_succeeded)
        try:
            self._ended(batch, calls, has_succeeded, run_s, now)
            if prefetch:
                release()
                if prefetch.starts_next_first(batch, calls, results, run_s):
                    results = None
        finally:
            if results:
                self.executor.answer(calls, results)
            if batch in self.holders:
                self._after_turns(_TURNS_BEFORE_RELEASE, release)

    async def _serve_part(self, batch: Batch, calls: list[Call]) -> bool:
        """One model id's calls, which are answered without waiting for the others."""
        if results := await self.executor.run(batch, calls):
            self.executor.answer(calls, results)
        return results is not None

    def _after_turns(self, turns: int, then: Callable[[], None]) -> None:
        if turns:
            self._loop.call_soon(self._after_turns, turns - 1, then)
        else:
            then()

    def _ended_abruptly(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            _log.fault("running a batch", error)
        for batch in [batch for batch in self.running if batch.task is task]:
            abort(batch.calls)
            self._finish(batch, has_succeeded=False)
            self._release(batch)

    def _finish(self, batch: Batch, has_succeeded: bool) -> None:
        del self.running[batch]
        if batch.report:
            with _log.contained(_LEARNING):
                batch.report(has_succeeded)
        move(batch.calls, CODE, self._function.clock())
        if batch.task:
            batch.task.remove_done_callback(self._ended_abruptly)
        batch.calls, batch.task = [], None

    def _release(self, batch: Batch) -> None:
        if len(self.holders) >= self._function.concurrency:
            self._free_since = self._function.clock()
        self.holders.remove(batch)
        if self._waiting.size:
            self._wake()

    # What is counted and learned.

    def _count(self, batch: Batch, now: float) -> None:
        function, oldest = self._function, batch.calls[0].since
        stats = function.stats
        stats.last_started_at = now
        stats.filling_ms.add(1000 * max(0.0, now - max(oldest, self._free_since)))
        stats.queued_ms.add(1000 * (now - oldest))
        for size in batch.parts:
            stats.batches.add()
            stats.size.add(size)
            stats.utilization.add(100 * size / function.ceiling)
        stats.reasons[batch.reason,].add()
        stats.size_in_use.set(batch.size_in_use)
        if batch.padded:
            stats.padding.add(100 - 100 * sum(call.length for call in batch.calls) / batch.padded)
        if batch.reason == "limit" and function.measure:
            function.host.went_short(batch.size, function.ceiling)

    def _has_backlog(self, batch: Batch) -> bool:
        """Whether more requests wanted to come in than the replica let in."""
        function, waiting = self._function, self._waiting.size
        is_at_the_limit = waiting + batch.count >= function.host.limits(self._loop).limit
        return waiting >= function.ceiling or is_at_the_limit or function.host.is_full()

    def _ended(
        self, batch: Batch, calls: list[Call], has_succeeded: bool, run_s: float, now: float
    ) -> None:
        function, waiting = self._function, self._waiting
        with _log.contained(_LEARNING):
            function.inside_s += now * len(calls) - sum([call.since for call in calls])
            if function.has_met_terms or waiting.losses.occasions:
                for call in calls:
                    waiting.ended(call, now, has_given_up(call))
            if waiting.accounts:
                self._charge(calls, run_s, now)
            function.tuner.ended(batch, has_succeeded, run_s, now)
            function.tuner.answered(batch, run_s, function.concurrency, waiting.size, now)

    def _charge(self, calls: list[Call], run_s: float, now: float) -> None:
        """Share the batch's time among its calls, by their lengths or sizes if they have any."""
        function = self._function
        amounts = [call.length or call.size for call in calls]
        unit_s = run_s / (sum(amounts) or 1)
        for call, amount in zip(calls, amounts, strict=True):
            function.usage.served(call.terms.tenant, unit_s * amount, 0, now)
            # A stream may end long before its batch, so its request's own time says more.
            if not self.executor.streams:
                function.host.charge(call, unit_s * amount, call.started_at - call.since)

    def learn(self, batch: Batch, seconds: float | None, had_backlog: bool) -> None:
        function, tuner = self._function, self._function.tuner
        with _log.contained(_LEARNING):
            if seconds is not None:
                tuner.succeeded(batch, seconds, had_backlog)
            if tuner.cost.curve.observations:
                tuner.largest = function.host.fit_window(tuner, function.concurrency)
