"""Step 4 of a call's way: the handler is called, and every caller gets its own outcome."""

import asyncio
import gc
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from itertools import islice
from typing import Any

from serve_ext import _log
from serve_ext._batching.arguments import invoke
from serve_ext._batching.call import Batch, Call, current_batch, fail
from serve_ext._batching.errors import Isolation, is_out_of_memory, let_go_of_frames
from serve_ext._batching.exclusion import EXCLUSION
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.streams import StreamFanout
from serve_ext._batching.threads import Job, reading_time
from serve_ext._core import request
from serve_ext._steps import timed

Results = Sequence[Any]

# A shorter step of a handler may only have waited for the GIL or for a CPU.
_NOTICEABLE_S = 0.02
_WITHHELD = (
    "The batched function failed with {kind}, and this call could not be retried alone. "
    "The message is withheld, as it may quote another caller's input."
)


def blocking_advice(function: str, blocked_ms: float) -> str:
    """The log and the doctor both say this."""
    return (
        f"{function} blocks its event loop for {blocked_ms:.0f} ms at a time, so no request can "
        f"queue meanwhile. Write it as `def {function}`, without `async`, under @serve_ext.batch: "
        "it then runs on a thread of its own."
    )


class _PartlyStreamed(Exception):
    """A stream failed after its first chunk, so a retry would repeat what callers have seen."""


class Executor:
    """Calls a batch handler, and retries parts of a batch that was too large or has a bad item."""

    def __init__(self, function: BatchedFunction, is_stopped: Callable[[], bool]) -> None:
        handler = function.handler
        self.streams = inspect.isasyncgenfunction(handler) or inspect.isgeneratorfunction(handler)
        # On stock, a stream runs to its end whether or not it is read.
        self.closes_streams = self.streams and not function.as_stock
        self._function, self._is_stopped = function, is_stopped
        self._isolation = Isolation() if function.extras.isolate_errors else None
        self._has_blocked = self._has_told_of_blocking = False

    async def run(self, batch: Batch, calls: list[Call], job: Job | None = None) -> Results | None:
        """If the handler gets through the calls at the first try, return what is left to `answer`.

        Otherwise settle every call. A `job` is a first try that is already under way.
        """
        function, served = self._function, self._enter(batch)
        start = function.clock()
        try:
            results: Results | None = await (job.result() if job else self._attempt(calls))
            if self._isolation:
                self._isolation.succeeded()
        except BaseException as error:
            results, untried = None, self._after_failure(error, calls, [], len(calls), 1)
        else:
            untried = []
        if untried:
            await self._retry(calls, untried)
        if served:
            served.terms = request.NO_TERMS
        function.stats.run_ms.add(1000 * (batch.run_s or function.clock() - start))
        return results

    def answer(self, calls: Sequence[Call], results: Results) -> None:
        if self._isolation:
            for call, result in zip(calls, results, strict=True):
                if isinstance(result, BaseException):
                    fail(call, result)
                    self._function.stats.isolated_errors.add()
        for call, result in zip(calls, results, strict=True):
            if not (future := call.future).done():
                future.set_result(result)

    def job_for(self, batch: Batch, successor: Callable[[], Job | None] | None) -> Job:
        """A blocking handler's first try. Any thread may ask for it."""
        clock, calls = self._function.clock, batch.calls

        def work() -> Results:
            served, start = self._enter(batch), clock()
            try:
                results = self._call_here(calls)
            finally:
                if served:
                    served.terms = request.NO_TERMS
            batch.run_s = clock() - start
            return results

        batch.started_at = clock()
        return Job(partial(calls[0].context.copy().run, work), successor)

    def _enter(self, batch: Batch) -> request.Request | None:
        """Turn a copy of the oldest call's context into that of the batch's handler."""
        served = None
        if self._function.has_met_terms:
            served = request.with_terms(request.loosest(call.terms for call in batch.calls))
        request.enter(served)
        self._function.host.leave_request()
        current_batch.set(batch)
        return served

    # One try.

    async def _attempt(self, calls: Sequence[Call]) -> Results | None:
        function = self._function
        if function.threads and not self.streams:
            work = partial(self._call_here, calls)
            results: Results = await function.threads.call(work, function.concurrency)
            return results
        with function.host.scope(calls):
            if self.streams:
                return await self._stream(calls)
            return self._one_each(await self._timed(invoke(function.handler, calls)), len(calls))

    def _call_here(self, calls: Sequence[Call]) -> Results:
        """The list is a copy, as a blocking handler may refill its own."""
        with EXCLUSION.shared(self._function.is_nested), self._function.host.scope(calls):
            results = invoke(self._function.handler, calls)
        return list(self._one_each(results, len(calls)))

    async def _stream(self, calls: Sequence[Call]) -> Results | None:
        function, has_started = self._function, False

        async def relay() -> None:
            nonlocal has_started
            chunks = invoke(function.handler, calls)
            if threads := function.threads:
                chunks = EXCLUSION.each_shared(chunks, function.is_nested)
                chunks = threads.iterate(chunks, function.concurrency, function.extras.overlap)
            async with aclosing(chunks):
                async for results in chunks:
                    if isinstance(results, Mapping) and results.keys() == {*range(len(calls))}:
                        results = [results[index] for index in range(len(calls))]
                    fanout.send(self._one_each(results, len(calls)))
                    has_started = True
                    if self.closes_streams:
                        # A handler that never awaits must not keep us from seeing a disconnect.
                        await asyncio.sleep(0)

        async def pump() -> BaseException | None:
            try:
                await (relay() if function.threads else self._timed(relay()))
            except BaseException as error:
                # Returned, because a task that raises SystemExit stops its whole loop.
                return error
            return None

        # A task of its own, so that closing an abandoned stream leaves other retries running.
        task = asyncio.ensure_future(pump())
        on_error = function.stats.isolated_errors.add if self._isolation else None
        fanout = StreamFanout(calls, on_error, task.cancel if self.closes_streams else None)
        try:
            error = await task
        finally:
            fanout.disband()
        if fanout.deserted:
            return None
        if error and has_started:
            raise _PartlyStreamed from error
        if error:
            raise error
        fanout.end()
        return ()

    def _one_each(self, results: Any, count: int) -> Results:
        function = self._function
        if type(results) is not list and not function.as_stock and _is_a_likely_slip(results):
            raise function.host.bad_result(
                "A batched function must give a list with one result for each input, "
                f"but it gave a {type(results).__name__}."
            )
        if (length := len(results)) == count and type(results) is not list:
            # As Ray reads them: a stream's by index, and others by iterating.
            each = (results[index] for index in range(count)) if self.streams else results
            length = len(results := list(islice(each, count)))
        if length != count:
            raise function.host.bad_result(
                f"A batched function must preserve batch size, but it gave {length} "
                f"results for {count} inputs."
            )
        checked: list[Any] = results
        return checked

    # After a failure.

    async def _retry(self, calls: list[Call], untried: list[Sequence[Call]]) -> None:
        failures = 1
        while untried:
            await reading_time()
            if part := [call for call in untried.pop() if not call.future.done()]:
                self._function.stats.extra_runs.add()
                try:
                    results = await self._attempt(part)
                except BaseException as error:
                    failures += 1
                    untried = self._after_failure(error, part, untried, len(calls), failures)
                    continue
                failures = 0
                if self._isolation:
                    self._isolation.succeeded()
                if results:
                    self.answer(part, results)

    def _after_failure(
        self,
        error: BaseException,
        part: Sequence[Call],
        untried: list[Sequence[Call]],
        total: int,
        failures: int,
    ) -> list[Sequence[Call]]:
        """Fail the calls that cannot be retried, and return the parts still to run."""
        isolation, is_stopped = self._isolation, self._is_stopped()
        may_retry = not (isinstance(error, _PartlyStreamed) or is_stopped)
        error = error.__cause__ or error if isinstance(error, _PartlyStreamed) else error
        with _log.contained("learning from a failed batch"):
            if self._was_too_large(part, error) and may_retry:
                let_go_of_frames(error)
                # A model's tensors may refer to each other.
                gc.collect()
                return [*untried, part[len(part) // 2 :], part[: len(part) // 2]]
        if isolation and len(part) > 1 and may_retry:
            let_go_of_frames(error)
            return untried + isolation.split(part, total, failures)[::-1]
        withheld = RuntimeError(_WITHHELD.format(kind=type(error).__name__))
        for call in part:
            fail(call, withheld if isolation and len(part) > 1 else error)
        if isolation and len(part) == 1:
            isolation.failed_alone()
            self._function.stats.isolated_errors.add()
        if is_stopped or (isolation and isolation.gives_up(failures)):
            for call in (call for rest in untried for call in rest):
                fail(call, withheld)
            return []
        return untried

    def _was_too_large(self, calls: Sequence[Call], error: BaseException) -> bool:
        """Whether it ran out of memory only because we made it larger than stock would have."""
        # A call that fails alone says nothing about batches.
        inputs = [each for call in calls for each in call.arguments[1::2] if type(each) is str]
        if len(calls) == 1 or not is_out_of_memory(error, inputs):
            return False
        function, size = self._function, sum(call.size for call in calls)
        is_ours = function.tuner.is_beyond_stock(len({call.owner for call in calls} - {None}))
        if largest := function.tuner.ran_out_of_memory(size, is_ours, function.clock()):
            _log.warn(
                f"{function.name} raised {type(error).__name__} on a batch of size {size:g}, so "
                f"its batches now stop at {largest:g}. Lower max_batch_size to keep that from "
                "recurring."
            )
        return is_ours

    # Whether an `async def` handler keeps its event loop from doing anything else.

    async def _timed(self, work: Awaitable[Any]) -> Any:
        clock, long_steps = self._function.clock, []

        def note(began_at: float, ended_at: float) -> None:
            if ended_at - began_at >= _NOTICEABLE_S:
                long_steps.append(ended_at - began_at)

        began_at, result = clock(), await timed(work, clock, note)
        self._judge(long_steps, clock() - began_at)
        return result

    def _judge(self, long_steps: list[float], run_s: float) -> None:
        """Twice in a row, as a first run may load the model, and any run may meet the collector."""
        has_blocked, before = sum(long_steps) > run_s / 2, self._has_blocked
        self._has_blocked = has_blocked
        if has_blocked == before:
            self._function.stats.blocked_s = max(long_steps) if has_blocked else None
        if has_blocked and before and not self._has_told_of_blocking:
            self._has_told_of_blocking = True
            _log.warn(blocking_advice(self._function.name, 1000 * max(long_steps)))


def _is_a_likely_slip(results: Any) -> bool:
    """Whether iterating it gives something other than a result for each row, in order."""
    if isinstance(results, Mapping | str | bytes | bytearray | set | frozenset):
        return True
    # A table has a length in rows, but yields the names of its columns.
    is_table = hasattr(results, "columns") and not isinstance(results, Sequence)
    return is_table or not hasattr(results, "__len__")
