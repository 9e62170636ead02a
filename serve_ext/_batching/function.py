"""What a batched function's queues share: its settings, its handler and what has been learned."""

import time
from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

from serve_ext._admission import scope
from serve_ext._admission.policy.service_time import ServiceTime
from serve_ext._admission.policy.terms import NO_TERMS, loosest
from serve_ext._batching.arguments import Binder, Layout, as_passed
from serve_ext._batching.call import Call, RunningBatch, current_batch, fail
from serve_ext._batching.executor import Executor
from serve_ext._batching.host import Host, Settings
from serve_ext._batching.keys import key_of
from serve_ext._batching.policy.measure import Measure, amount
from serve_ext._batching.policy.memory import is_out_of_memory
from serve_ext._batching.policy.settings import Extras, Leeway, leeway
from serve_ext._batching.policy.tuner import Tuner
from serve_ext._batching.stopwatch import LoopStopwatch
from serve_ext._batching.threads import threads_of
from serve_ext._context import leave_request
from serve_ext._sizing.policy.limits import ceiling_of


class BatchedFunction:
    """One function under `@serve.batch`, apart from the calls that wait for it."""

    def __init__(
        self,
        handler: Callable[..., Any],
        settings: Settings,
        host: Host,
        size_fn: Callable[[list[Any]], Any] | None = None,
        extras: Extras | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """There are no `extras` under `@serve.batch`, which must mean what it does on stock."""
        as_stock, extras = extras is None, extras or Extras()
        self.host = host
        self.clock = clock
        self.overlaps = extras.overlap
        self.blocks = extras.blocks
        # Otherwise model ids share a batch, whose parts run side by side.
        self.models_take_turns = extras.blocks or extras.length_fn is not None
        if extras.key_fn:
            # Our buckets keep keys apart, so the wrapper that does it for Ray's queue is skipped.
            handler = handler.__wrapped__  # type: ignore[attr-defined]
        watch = None if self.blocks else LoopStopwatch(clock, host.blocked_its_loop)
        self.executor = Executor(
            handler, host, as_stock, extras.isolate_errors, self._is_too_large, watch
        )
        # A stream reaches its threads through its wrapper alone.
        self.threads = threads_of(settings) if self.blocks and not self.executor.streams else None
        self.measure = Measure(size_fn) if size_fn else None
        self.tuner = Tuner(self.measure, knows_lengths=extras.length_fn is not None)
        # Whether a function of the user's has to see each call's arguments.
        self.inspects = bool(size_fn or extras.length_fn or extras.key_fn)
        # Whether some batch handler has ever called this function.
        self.is_nested = False
        # Whether some call has ever had a budget or a priority.
        self.has_met_terms = False
        self.service = ServiceTime()
        # The calls that it has had, and how long they have spent in it.
        self.calls, self.inside_s = 0, 0.0
        self._binder = Binder(handler, as_stock)
        self._length_fn = extras.length_fn
        self._key_fn = extras.key_fn
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.max_batch_size = settings.max_batch_size
        self.ceiling = ceiling_of(settings.max_batch_size, counts_requests=not self.measure)
        self.wait_s = max(0.0, float(settings.batch_wait_timeout_s))
        self.concurrency = int(settings.max_concurrent_batches)

    def enter(self, batch: RunningBatch) -> None:
        """Turn a copy of the oldest call's context into that of the batch's handler."""
        leave_request()
        self.host.leave_request()
        current_batch.set(batch)
        if self.has_met_terms:
            terms = loosest(getattr(call, "terms", NO_TERMS) for call in batch.calls)
            scope.current.set(scope.Scope(terms))

    def leeway(self, loop: AbstractEventLoop) -> Leeway:
        host, has_lengths = self.host, self.tuner.knows_lengths
        return leeway(host.adaptive(loop), host.has_default_limit(), self.wait_s, has_lengths)

    def requests_in(self, calls: Iterable[Call]) -> int:
        return len(set(map(self.host.request_of, calls)) - {None})

    def are_within(self, limit: float, calls: Collection[Call]) -> bool:
        """Whether the calls come from no more than so many requests."""
        seen: set[Hashable] = set()
        for call in calls if len(calls) > limit else ():
            seen.add(self.host.request_of(call))
            if len(seen) - (None in seen) > limit:
                return False
        return True

    def share_what_is_known(self) -> None:
        """Let the replica size its window by it, and learn the largest batch that fits in that."""
        tuner = self.tuner
        if tuner.sizes.observations:
            unit = tuner.size_of_a_request()
            tuner.largest = self.host.fit_window(tuner.sizes, self.concurrency, unit)

    def _is_too_large(self, calls: Sequence[Call], error: BaseException) -> bool:
        """Whether it ran out of memory only because we made it larger than stock would have."""
        # A call that fails alone says nothing about batches.
        if len(calls) == 1 or not is_out_of_memory(error):
            return False
        tuner, leeway = self.tuner, self.tuner.situation.leeway
        is_ours = tuner.is_beyond_stock(self.requests_in(calls))
        size, now = sum(getattr(call, "size", 1) for call in calls), self.clock()
        if ((leeway.size and is_ours) or leeway.any_gain) and tuner.memory.failed(size, now):
            self.host.ran_out_of_memory(error, size, tuner.memory.largest(now))
        return is_ours

    def prepare(self, call: Call, largest: float) -> tuple[Layout, Hashable]:
        """Bind and measure a call, and find its key."""
        self._binder.find_instance(call)
        key = call.context.run(key_of, self._key_fn, *as_passed(call)) if self._key_fn else None
        layout = self._binder.bind(call)
        if self.measure or self._length_fn:
            call.subject = call.flattened_args[1]
        if self.measure:
            call.size = self.measure.alone(call)
            self.refuse_if_oversized(call, largest)
        if self._length_fn:
            call.length = amount(call.context.run(self._length_fn, call.subject), "length_fn")
        return layout, key

    def refuse_if_oversized(self, call: Call, largest: float) -> None:
        if call.size > largest:
            message = (
                f"Size of item is greater than max_batch_size: batch_size_fn gave {call.size:g}, "
                f"and the most is {largest}. Send a smaller item, or raise max_batch_size."
            )
            fail(call.future, RuntimeError(message))
