"""What a batched function's queues share: its settings, its handler and what has been learned."""

import time
from asyncio import get_running_loop
from collections.abc import Callable, Sequence
from typing import Any

from serve_ext._admission.policy.service_time import ServiceTime
from serve_ext._batching.arguments import Binder, Layout
from serve_ext._batching.call import Call, fail
from serve_ext._batching.executor import Executor
from serve_ext._batching.host import Host, Settings
from serve_ext._batching.policy.measure import Measure, amount
from serve_ext._batching.policy.memory import is_out_of_memory
from serve_ext._batching.policy.settings import Extras
from serve_ext._batching.policy.tuner import Tuner


class BatchedFunction:
    """One function under `@serve.batch`, apart from the calls that wait for it."""

    def __init__(
        self,
        handler: Callable[..., Any],
        settings: Settings,
        host: Host,
        size_fn: Callable[[list[Any]], Any] | None = None,
        extras: Extras = Extras(),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.host = host
        self.clock = clock
        self.overlaps = extras.overlap
        self.executor = Executor(handler, host, extras.isolate_errors, self._failed)
        self.measure = Measure(size_fn) if size_fn else None
        self.tuner = Tuner(self.measure, knows_lengths=extras.length_fn is not None)
        # Whether a function of the user's has to see each call's first argument.
        self.inspects = bool(size_fn or extras.length_fn)
        # Whether some batch handler has ever called this function.
        self.is_nested = False
        # Whether some call has ever had a budget or a priority.
        self.has_met_terms = False
        self.service = ServiceTime()
        self._binder = Binder(handler)
        self._length_fn = extras.length_fn
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.ceiling = int(settings.max_batch_size)
        self.wait_s = max(0.0, float(settings.batch_wait_timeout_s))
        self.concurrency = int(settings.max_concurrent_batches)

    def share_what_is_known(self) -> None:
        """Let the replica size its window by it, and learn the largest batch that fits in that."""
        self.tuner.largest = self.host.fit_window(self.tuner.sizes, self.concurrency)

    def _failed(self, calls: Sequence[Call], error: BaseException) -> None:
        # A call that fails alone says nothing about batches.
        if len(calls) > 1 and is_out_of_memory(error) and self.host.adaptive(get_running_loop()):
            size, now = sum(getattr(call, "size", 1) for call in calls), self.clock()
            if self.tuner.memory.failed(size, now):
                self.host.ran_out_of_memory(error, size, self.tuner.memory.largest(now))

    def prepare(self, call: Call, ceiling: int) -> Layout | None:
        """Bind and measure a call. None if that has failed it."""
        try:
            layout = self._binder.bind(call)
            if self.inspects:
                call.subject = call.flattened_args[1]
            if self.measure:
                call.size = self.measure.alone(call.subject)
                self.refuse_if_oversized(call, ceiling)
            if self._length_fn:
                call.length = amount(self._length_fn(call.subject), "length_fn")
        except BaseException as error:
            fail(call.future, error)
        return None if call.future.done() else layout

    def refuse_if_oversized(self, call: Call, ceiling: int) -> None:
        if call.size > ceiling:
            message = (
                f"Size of item is greater than max_batch_size: batch_size_fn gave {call.size:g}, "
                f"and the most is {ceiling}. Send a smaller item, or raise max_batch_size."
            )
            fail(call.future, RuntimeError(message))
