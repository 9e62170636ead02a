"""Lets a blocking handler's thread go on to the next batch without waiting for the event loop.

That needs `overlap`. While every thread is busy, the queue keeps its next full batch on offer, and
plans it anew whenever a call comes or goes. The calls stay in their bucket until the loop learns
that a thread has claimed them. So they can be cancelled or overtaken up to the last moment.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from serve_ext._batching.bucket import Bucket
from serve_ext._batching.call import Call, RunningBatch
from serve_ext._batching.executor import Results
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.policy.plan import Batch
from serve_ext._batching.slots import Slots
from serve_ext._batching.threads import Job


class Planned(NamedTuple):
    """A batch that is ready to start."""

    bucket: Bucket
    plan: Batch[Call]
    size_in_use: int


class ThreadRun:
    """A batch's first try on a thread."""

    def __init__(
        self, function: BatchedFunction, planned: Planned, successor: Callable[[], Job | None]
    ) -> None:
        self.batch = RunningBatch(planned.plan.items)
        self.started_at = function.clock()
        # Timed on the thread, as the loop may hear of its end much later.
        self.run_s: float | None = None
        context = planned.plan.items[0].context.copy()
        context.run(function.enter, self.batch)
        self.job = Job(partial(context.run, self._work, function, planned), successor)

    def _work(self, function: BatchedFunction, planned: Planned) -> Results:
        start = function.clock()
        results = function.executor.call_here(planned.bucket, planned.plan.items)
        self.run_s = function.clock() - start
        return results


class Standby:
    """One queue's batch on offer. The loop holds the slots' lock whenever it calls a method."""

    def __init__(self, function: BatchedFunction, slots: Slots) -> None:
        self._function = function
        self._lock = slots.lock
        self._offered: Planned | None = None
        self._claimed: ThreadRun | None = None

    def offer(self, planned: Planned) -> None:
        self._offered = planned

    def withdraw(self) -> tuple[Planned, ThreadRun] | None:
        """Returns the batch if a thread has claimed it."""
        planned, run, self._offered, self._claimed = self._offered, self._claimed, None, None
        return (planned, run) if planned and run else None

    def start(self, planned: Planned) -> ThreadRun:
        """Give a batch to an idle thread."""
        assert self._function.threads is not None
        run = ThreadRun(self._function, planned, self._claim)
        self._function.threads.start(run.job, self._function.concurrency)
        return run

    def _claim(self) -> Job | None:
        with self._lock:
            planned = self._offered
            if self._claimed or not planned or any(c.future.done() for c in planned.plan.items):
                return None
            self._claimed = ThreadRun(self._function, planned, self._claim)
            return self._claimed.job
