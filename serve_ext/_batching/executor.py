"""Step 4 of a call's way: the handler is called, and every caller gets its own outcome."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from itertools import islice
from typing import Any

from serve_ext._batching import turns
from serve_ext._batching.bucket import Bucket
from serve_ext._batching.call import Call, fail
from serve_ext._batching.fanout import StreamFanout
from serve_ext._batching.host import Host
from serve_ext._batching.policy.isolation import Isolation
from serve_ext._batching.stopwatch import LoopStopwatch
from serve_ext._log import contained

Results = Sequence[Any]

_WITHHELD = (
    "The batched function failed with {kind}, and this call could not be retried alone. "
    "The message is withheld, as it may quote another caller's input."
)


class _PartlyStreamed(Exception):
    """A stream failed after its first chunk, so a retry would repeat what callers have seen."""


class Executor:
    """Calls a batch handler, and retries parts of a batch that was too large or has a bad item."""

    def __init__(
        self,
        handler: Callable[..., Any],
        host: Host,
        as_stock: bool,
        isolate_errors: bool,
        is_too_large: Callable[[Sequence[Call], BaseException], bool],
        stopwatch: LoopStopwatch | None,
    ) -> None:
        self._timed = stopwatch.timed if stopwatch else lambda work: work
        self._is_too_large = is_too_large
        self.streams = inspect.isasyncgenfunction(handler)
        self._as_stock = as_stock
        # On stock, a stream runs to its end whether or not it is read.
        self.closes_streams = self.streams and not as_stock
        self._handler = handler
        self._host = host
        self._isolation = Isolation() if isolate_errors else None

    async def run(
        self,
        bucket: Bucket,
        calls: list[Call],
        stopped: Callable[[], bool],
        first_try: Callable[[], Awaitable[Results]] | None = None,
    ) -> Results | None:
        """If the handler gets through the batch at the first try, return what is left to `answer`.

        Otherwise settle every call. `first_try` waits for one that is already under way.
        """
        groups: list[Sequence[Call]] = [calls]
        results: Results | None
        failures = 0
        while groups:
            group = groups.pop()
            if group is not calls:
                await turns.reading(self.late_callers_of(calls))
                group = [call for call in group if not call.future.done()]
            if not group:
                continue
            if group is not calls:
                self._host.isolated(extra_runs=1)
            try:
                if first_try and group is calls:
                    results = await first_try()
                else:
                    with self._host.scope(group):
                        attempt = self._stream if self.streams else self._call
                        results = await attempt(bucket, group)
            except BaseException as error:
                failures += 1
                groups = self._after_failure(error, group, groups, len(calls), failures, stopped())
            else:
                failures = 0
                if self._isolation:
                    self._isolation.succeeded()
                if group is calls:
                    return results
                if results:
                    self.answer(group, results)
        return None

    def late_callers_of(self, calls: Sequence[Call]) -> turns.LateCallers:
        """It does not keep their payloads."""
        return partial(self._host.late_callers, [call.context for call in calls])

    def call_here(self, bucket: Bucket, calls: Sequence[Call]) -> Results:
        """Call a blocking handler on this thread. The list is a copy, as it may refill its own."""
        with self._host.scope(calls):
            results = _invoke(self._handler.__wrapped__, bucket, calls)  # type: ignore[attr-defined]
        return list(self._one_each(results, len(calls)))

    def answer(self, calls: Sequence[Call], results: Results) -> None:
        if self._isolation:
            for call, result in zip(calls, results, strict=True):
                if isinstance(result, BaseException):
                    fail(call.future, result)
                    self._host.isolated(errors=1)
        for call, result in zip(calls, results, strict=True):
            if not (future := call.future).done():
                future.set_result(result)

    def _after_failure(
        self,
        error: BaseException,
        group: Sequence[Call],
        untried: list[Sequence[Call]],
        total: int,
        failures: int,
        stopped: bool,
    ) -> list[Sequence[Call]]:
        """Fail the calls that cannot be retried, and return the groups still to run."""
        retriable = not isinstance(error, _PartlyStreamed)
        error = error if retriable else error.__cause__ or error
        with contained("learning from a failed batch"):
            if self._is_too_large(group, error) and retriable and not stopped:
                return [*untried, group[len(group) // 2 :], group[: len(group) // 2]]
        isolation = self._isolation
        withheld = RuntimeError(_WITHHELD.format(kind=type(error).__name__))
        if isolation and len(group) > 1 and retriable and not stopped:
            return untried + isolation.split(group, total, failures)[::-1]
        for call in group:
            fail(call.future, withheld if isolation and len(group) > 1 else error)
        if isolation and len(group) == 1:
            isolation.failed_alone()
            self._host.isolated(errors=1)
        if stopped or (isolation and isolation.gives_up(failures)):
            for call in (call for rest in untried for call in rest):
                fail(call.future, withheld)
            return []
        return untried

    def _one_each(self, results: Any, count: int) -> Results:
        if type(results) is not list and not self._as_stock and _is_a_likely_slip(results):
            raise self._host.bad_result(
                "A batched function must give a list with one result for each input, "
                f"but it gave a {type(results).__name__}."
            )
        if (length := len(results)) == count and type(results) is not list:
            # As Ray reads them: a stream's by index, and others by iterating.
            each = (results[index] for index in range(count)) if self.streams else results
            length = len(results := list(islice(each, count)))
        if length != count:
            raise self._host.bad_result(
                f"A batched function must preserve batch size, but it gave {length} "
                f"results for {count} inputs."
            )
        checked: list[Any] = results
        return checked

    async def _call(self, bucket: Bucket, calls: Sequence[Call]) -> Results:
        return self._one_each(await self._timed(_invoke(self._handler, bucket, calls)), len(calls))

    async def _stream(self, bucket: Bucket, calls: Sequence[Call]) -> Results | None:
        started, late_callers = False, self.late_callers_of(calls)

        async def relay() -> None:
            nonlocal started
            async with aclosing(_invoke(self._handler, bucket, calls)) as chunks:
                async for results in chunks:
                    if isinstance(results, Mapping) and results.keys() == {*range(len(calls))}:
                        results = [results[index] for index in range(len(calls))]
                    fanout.send(self._one_each(results, len(calls)))
                    started = True
                    if self.closes_streams:
                        # A handler that never awaits must not keep us from seeing a disconnect.
                        await asyncio.sleep(0)

        async def pump() -> BaseException | None:
            try:
                await turns.behind(late_callers, self._timed(relay()))
            except BaseException as error:
                # Returned, because a task that raises SystemExit stops its whole loop.
                return error
            return None

        # A task of its own, so that closing an abandoned stream leaves other retries running.
        task = asyncio.ensure_future(pump())
        on_error = partial(self._host.isolated, errors=1) if self._isolation else None
        fanout = StreamFanout(calls, on_error, task.cancel if self.closes_streams else None)
        try:
            error = await task
        finally:
            fanout.disband()
        if fanout.deserted:
            return None
        if error and started:
            raise _PartlyStreamed from error
        if error:
            raise error
        fanout.end()
        return ()


def _is_a_likely_slip(results: Any) -> bool:
    """Whether iterating it gives something other than a result for each row, in order."""
    if isinstance(results, Mapping | str | bytes | bytearray | set | frozenset):
        return True
    # A table has a length in rows, but yields the names of its columns.
    is_table = hasattr(results, "columns") and not isinstance(results, Sequence)
    return is_table or not hasattr(results, "__len__")


def _invoke(handler: Callable[..., Any], bucket: Bucket, calls: Sequence[Call]) -> Any:
    args, kwargs = bucket.layout.columns([call.flattened_args for call in calls])
    if bucket.instance is None:
        return handler(*args, **kwargs)
    return handler(bucket.instance, *args, **kwargs)
