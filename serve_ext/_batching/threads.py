"""Runs a blocking handler on threads of its own.

This module is pickled by value with the user's class, so it imports nothing of ours.
"""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from copy import copy
from functools import partial
from typing import Any

# The turns of the event loop that callers get to read their results, before the handler runs again.
READING_TURNS = 9
_ATTRIBUTE = "_serve_ext_threads"
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")

_Modes = Callable[[], AbstractContextManager[None]]


async def reading_time() -> None:
    for _ in range(READING_TURNS):
        await asyncio.sleep(0)


class Job:
    """One piece of work for a thread. Once submitted, it always runs."""

    def __init__(
        self, work: Callable[[], Any], successor: "Callable[[], Job | None] | None" = None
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

    def __reduce__(self) -> tuple[Any, ...]:
        # A function that was tried out locally can still be deployed.
        return bool, ()

    def start(self, job: Job, count: int) -> None:
        """Run the job, and then its successors, on one of `count` threads."""
        worker = self._take(count)
        worker.submit(self._work_in, _torch_modes(), job, worker)

    async def call(self, work: Callable[[], Any], count: int) -> Any:
        self.start(job := Job(partial(copy_context().run, work)), count)
        return await job.result()

    async def iterate(
        self, handler: Generator[Any, None, Any], count: int, overlaps: bool = False
    ) -> AsyncIterator[Any]:
        worker, context, end = self._take(count), copy_context(), object()
        chunks = _under(_torch_modes(), handler)

        def submit(work: Callable[[], Any], frees: _Worker | None = None) -> Job:
            job = Job(partial(context.run, work))
            worker.submit(self._work, job, frees)
            return job

        def step() -> Any:
            chunk = next(chunks, end)
            # The handler may refill it.
            return copy(chunk) if type(chunk) in (list, dict) else chunk

        # With overlap, the thread works on one chunk while the loop delivers the one before.
        steps = deque(submit(step) for _ in range(1 + overlaps))
        try:
            while (chunk := await steps.popleft().result()) is not end:
                yield chunk
                if not overlaps:
                    await reading_time()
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

    def _work_in(self, modes: _Modes, job: Job, frees: _Worker) -> None:
        with modes():
            self._work(job, frees)

    def _work(self, job: Job | None, frees: _Worker | None) -> None:
        while job:
            finished, outcome, job = job, _attempt(job.work), None
            if outcome[1] is None and finished.successor:
                job = _attempt(finished.successor)[0]
            # First, so that the batch which this outcome lets in finds the thread free.
            if frees and not job:
                with self._lock:
                    frees.batches -= 1
            del finished.work
            finished.outcome.set_result(outcome)
            del finished, outcome


def of(holder: Any) -> Threads:
    """A function's threads, whichever queue calls it. They are kept with its settings."""
    threads: Threads = vars(holder).get(_ATTRIBUTE) or Threads()
    vars(holder)[_ATTRIBUTE] = threads
    return threads


def _attempt(work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return work(), None
    except BaseException as error:
        return None, error


def _under(modes: _Modes, chunks: Generator[Any, None, Any]) -> Generator[Any, None, None]:
    with modes():
        yield from chunks


def _autocasts(torch: Any) -> dict[str, Any]:
    """For each kind of device on which this thread has autocast on: the type that it casts to."""
    if not hasattr(torch, "get_autocast_dtype"):
        # Before 2.4, PyTorch has a pair of functions for each kind.
        casts = {"cuda": torch.get_autocast_gpu_dtype(), "cpu": torch.get_autocast_cpu_dtype()}
        are_on = {"cuda": torch.is_autocast_enabled(), "cpu": torch.is_autocast_cpu_enabled()}
        return {kind: dtype for kind, dtype in casts.items() if are_on[kind]}
    kinds = filter(torch.amp.is_autocast_available, _AUTOCAST_DEVICES)
    return {
        kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)
    }


def _torch_modes() -> _Modes:
    """PyTorch keeps some settings for each thread. A handler gets those of its event loop's.

    That is where `__init__` ran, and where an `async def` handler would have seen them.
    """
    torch: Any = sys.modules.get("torch")
    # Another thread may still be importing it.
    if not hasattr(torch, "inference_mode"):
        return nullcontext
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    device, has_cache = torch.empty(0).device, torch.is_autocast_cache_enabled()
    casts = _autocasts(torch)
    # To ask a GPU that is not in use would start it.
    gpus = [each for each in (torch.cuda, vars(torch).get("xpu")) if each and each.is_initialized()]
    streams = [(each, each.current_device(), each.current_stream()) for each in gpus]

    @contextmanager
    def applied() -> Iterator[None]:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(inference))
            modes.enter_context(torch.set_grad_enabled(grad))
            # A default device slows every call of PyTorch's down, even if it is the CPU.
            if device.type != "cpu":
                modes.enter_context(device)
            for gpu, number, stream in streams:
                modes.enter_context(gpu.device(number))
                modes.enter_context(gpu.stream(stream))
            for kind, dtype in casts.items():
                modes.enter_context(torch.autocast(kind, dtype, cache_enabled=has_cache))
            yield

    return applied
