"""One batched function: what its queues, one for each event loop that calls it, have in common."""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import Any

from serve_ext._batching import deadlock
from serve_ext._batching.arguments import Binder, Layout
from serve_ext._batching.call import Call, Round, current_run, fail
from serve_ext._batching.host import Host, Settings
from serve_ext._batching.queue import BatchQueue
from serve_ext._batching.runner import Runner
from serve_ext._policy.batch_measure import Measure, amount
from serve_ext._policy.batch_settings import Extras
from serve_ext._policy.batch_tuner import Tuner


class BatchedFunction:
    def __init__(
        self,
        handler: Callable[..., Any],
        settings: Settings,
        host: Host,
        size_fn: Callable[[list[Any]], Any] | None = None,
        extras: Extras = Extras(),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        length_fn, isolate_errors, self.overlaps = extras
        self.host = host
        self.clock = clock
        self.runner = Runner(handler, host, isolate_errors)
        self.measure = Measure(size_fn) if size_fn else None
        self.tuner = Tuner(self.measure, knows_lengths=length_fn is not None)
        self.queues: dict[asyncio.AbstractEventLoop, BatchQueue] = {}
        # Held while a batch starts, so that loops on several threads keep to one concurrency.
        self.starting = threading.RLock()
        self._binder = Binder(handler)
        self._length_fn = length_fn
        self.inspects = bool(size_fn or length_fn)
        # Some handler has called this function.
        self.is_nested = False
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.ceiling = int(settings.max_batch_size)
        self.wait_s = max(0.0, float(settings.batch_wait_timeout_s))
        self.concurrency = int(settings.max_concurrent_batches)
        for queue in list(self.queues.values()):
            queue.wake_from_any_thread()

    def submit(self, call: Call) -> None:
        """Queue a call. Whatever is wrong with it ends up in its own future."""
        queue = self.queues.get(call.future.get_loop())
        if queue is None or not queue.arrivals:
            queue = self.queue_on(call.future.get_loop())
            queue.expect_arrivals()
        if parent := current_run.get():
            self.is_nested = True
            self.host.inherit_model(call)
            deadlock.watch(parent, call, queue)
        queue.arrivals.append(call)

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

    def queue_on(self, loop: asyncio.AbstractEventLoop) -> BatchQueue:
        queue = self.queues.get(loop)
        if queue is None or queue.driver.done():
            for other in list(self.queues):
                if other.is_closed():
                    self.queues.pop(other, None)
            queue = self.queues[loop] = BatchQueue(self, loop)
        return queue

    def live_queues(self) -> list[BatchQueue]:
        """A loop that has stopped must not hold the others up."""
        return [queue for queue in list(self.queues.values()) if queue.loop.is_running()]

    def rounds(self) -> list[Round]:
        return [each for queue in self.live_queues() for each in list(queue.runs.rounds)]
