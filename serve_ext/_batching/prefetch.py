"""`overlap=True`: the next full batch starts before the last one's callers have their answers.

Serve spends about a millisecond of the event loop on each answer, and the model would idle
meanwhile. There are two ways to get ahead of that:

- A blocking handler's thread takes the next batch itself. While every thread is busy, the queue
  keeps that batch on offer, and plans it anew whenever a call comes or goes. So calls can be
  cancelled or overtaken up to the last moment.
- An `async def` handler's answers are held for a moment. That is given up, with exponential
  backoff, for a handler that blocks the loop, as the answers would wait for its whole run.
"""

import asyncio
from contextvars import Context
from typing import Protocol

from serve_ext._batching.call import Batch, Call
from serve_ext._batching.executor import Results
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.runner import Runner
from serve_ext._batching.threads import Job
from serve_ext._core.wait_queue import WaitQueue
from serve_ext._log import contained

# The answers are held this long, so that the model's thread need not fight them for the GIL.
_HEAD_START_S, _HEAD_START_SHARE = 0.003, 0.05
# Answers that waited for this share of a run were held up by the handler.
_HELD_UP_SHARE = 0.5
# Each time in a row that they were, more batches go by before the next try.
_REST_GROWTH, _LONGEST_REST = 4, 1024


class Queue(Protocol):
    """What a prefetcher needs of the batch queue that owns it."""

    function: BatchedFunction
    loop: asyncio.AbstractEventLoop
    waiting: WaitQueue[Call]
    runner: Runner
    arrived_at: float

    def is_stopped(self) -> bool: ...

    def start_batches(self, only_full: bool) -> object: ...

    def take(self, batch: Batch, now: float) -> None: ...


class Prefetch:
    """Gets one queue's next batch under way."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._function = queue, queue.function
        self._has_jobs = bool(queue.function.threads and not queue.runner.executor.streams)
        self._offered: Batch | None = None
        self._claimed: Job | None = None
        self._rest = self._rest_left = 0

    def starts_next_first(
        self, batch: Batch, calls: list[Call], results: Results | None, run_s: float
    ) -> bool:
        """A batch has left its slot. True if its answers are now ours to deliver."""
        queue, running = self._queue, len(self._queue.runner.running)
        # A call that arrived meanwhile shows that the handler leaves the loop free.
        is_loop_free = queue.arrived_at > batch.started_at and queue.waiting.size
        may_hold = not self._has_jobs and results and is_loop_free and self._may_try()
        if (may_hold or self._has_jobs) and not queue.is_stopped():
            with contained("starting a batch early"):
                # In an empty context, as this one is the handler's.
                Context().run(queue.start_batches, only_full=not self._has_jobs)
        if not (results and may_hold and len(queue.runner.running) > running):
            return False
        # A copy, as the handler may refill its list.
        self._answer_soon(calls, tuple(results), run_s, next(reversed(queue.runner.running)))
        return True

    # For an `async def` handler.

    def _may_try(self) -> bool:
        self._rest_left -= 1
        # To the deadlock check, a held answer would look like a wait for the next batch.
        return self._rest_left < 0 and not self._function.is_nested

    def _answer_soon(self, calls: list[Call], results: Results, run_s: float, after: Batch) -> None:
        loop, clock = self._queue.loop, self._function.clock
        pause_s, held_at = min(_HEAD_START_S, _HEAD_START_SHARE * run_s), clock()

        def answer() -> None:
            self._queue.runner.executor.answer(calls, results)
            loop.call_later(pause_s, learn, clock() - held_at)

        def learn(held_s: float) -> None:
            # The next batch may even have ended before the answers were well on their way.
            was_held_up = after.task is None or held_s > _HELD_UP_SHARE * run_s
            rest = min(max(1, self._rest) * _REST_GROWTH, _LONGEST_REST)
            self._rest = self._rest_left = rest if was_held_up else 0

        loop.call_later(pause_s, answer, context=Context())

    # For a blocking handler.

    def may_offer(self, loops: int) -> bool:
        """Whether a batch that ends may leave its slot to this loop's next, with nobody asked."""
        is_just_full = len(self._queue.runner.holders) == self._function.concurrency
        return self._has_jobs and loops == 1 and is_just_full

    def offer(self, batch: Batch) -> None:
        self._offered = batch

    def claim(self) -> Job | None:
        """Take the batch that is on offer. A thread calls this when its own batch has succeeded."""
        with self._function.lock:
            batch = self._offered
            if self._claimed or not batch or any(call.future.done() for call in batch.calls):
                return None
            self._claimed = self._queue.runner.executor.job_for(batch, self.claim)
            return self._claimed

    def withdraw(self) -> tuple[Batch, Job] | None:
        """Returns the batch if a thread has claimed it."""
        with self._function.lock:
            batch, job, self._offered, self._claimed = self._offered, self._claimed, None, None
        return (batch, job) if batch and job else None

    def catch_up(self) -> None:
        if claimed := self.withdraw():
            batch, job = claimed
            self._queue.take(batch, batch.started_at)
            self._queue.runner.start(batch, batch.started_at, job)
