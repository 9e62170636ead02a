"""Runs a blocking handler on threads of its own.

FROZEN: users' pickled classes name `call` and `iterate` in this module.
"""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from copy import copy
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from serve_ext._batching import stored_extras, torch_modes, turns
from serve_ext._batching.host import Settings

_END = object()


class Job:
    """One piece of work for a thread. Once submitted, it always runs."""

    def __init__(
        self, work: Callable[[], Any], successor: Callable[[], "Job | None"] = lambda: None
    ) -> None:
        self.work = work
        # Asked, on the thread, when the work has succeeded.
        self.successor = successor
        # An error is passed as a value, as a future refuses `StopIteration`.
        self.outcome: Future[tuple[Any, BaseException | None]] = Future()
        self.outcome.set_running_or_notify_cancel()

    async def result(self) -> Any:
        value, error = await asyncio.wrap_future(self.outcome)
        if error is not None:
            raise error
        return value


class _Worker:
    """One thread, and the number of batches that it has been given."""

    def __init__(self) -> None:
        self.submit = ThreadPoolExecutor(1, "serve_ext_batch").submit
        self.batches = 0


class Threads:
    """One function's threads. They last as long as it does, as GPU libraries keep state on each."""

    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._lock = threading.Lock()

    def start(self, job: Job, count: int) -> None:
        """Run the job, and then its successors, on one of `count` threads."""
        worker = self._take(count)
        worker.submit(self._work_in, torch_modes.of_this_thread(), job, worker)

    async def iterate(
        self, handler: Generator[Any, None, Any], count: int, overlaps: bool
    ) -> AsyncIterator[Any]:
        worker, context = self._take(count), copy_context()
        chunks = _under(torch_modes.of_this_thread(), handler)

        def submit(work: Callable[[], Any], frees: _Worker | None = None) -> Job:
            job = Job(partial(context.run, work))
            worker.submit(self._work, job, frees)
            return job

        def step() -> Any:
            chunk = next(chunks, _END)
            # The handler may refill it.
            return copy(chunk) if type(chunk) in (list, dict) else chunk

        # With overlap, the thread works on one chunk while the loop delivers the one before.
        steps = deque(submit(step) for _ in range(1 + overlaps))
        try:
            while (chunk := await steps.popleft().result()) is not _END:
                yield chunk
                if not overlaps:
                    await turns.reading()
                steps.append(submit(step))
        finally:
            await submit(chunks.close, frees=worker).result()

    def _take(self, count: int) -> _Worker:
        with self._lock:
            if len(self._workers) < count and all(each.batches for each in self._workers):
                self._workers.append(_Worker())
            worker = min(self._workers[:count], key=lambda each: each.batches)
            worker.batches += 1
        return worker

    def _work_in(self, modes: torch_modes.Modes, job: Job, frees: _Worker) -> None:
        with modes():
            self._work(job, frees)

    def _work(self, job: Job | None, frees: _Worker | None) -> None:
        while job:
            finished, outcome = job, _attempt(job.work)
            job = None if outcome[1] is not None else _attempt(finished.successor)[0]
            # First, so that the batch which this outcome lets in finds the thread free.
            if frees and not job:
                with self._lock:
                    frees.batches -= 1
            del finished.work
            finished.outcome.set_result(outcome)
            del finished, outcome


def _under(
    modes: torch_modes.Modes, chunks: Generator[Any, None, Any]
) -> Generator[Any, None, None]:
    with modes():
        yield from chunks


def _attempt(work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return work(), None
    except BaseException as error:
        return None, error


# Not on the settings themselves, as those are pickled with the user's class.
_threads: WeakKeyDictionary[Settings, Threads] = WeakKeyDictionary()


def threads_of(settings: Settings) -> Threads:
    return _threads.setdefault(settings, Threads())


async def call(settings: Settings, work: Callable[[], Any]) -> Any:
    job = Job(partial(copy_context().run, work))
    threads_of(settings).start(job, settings.max_concurrent_batches)
    return await job.result()


def iterate(settings: Settings, chunks: Generator[Any, None, Any]) -> AsyncIterator[Any]:
    count, overlaps = settings.max_concurrent_batches, stored_extras.overlaps(settings)
    return threads_of(settings).iterate(chunks, count, overlaps)
