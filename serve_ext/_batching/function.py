"""One batched function: what its queues, one for each event loop that calls it, have in common."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from serve_ext._batching import deadlock
from serve_ext._batching.arguments import Binder
from serve_ext._batching.call import Call, Run, current_run, fail
from serve_ext._batching.host import Host, Settings
from serve_ext._batching.queue import BatchQueue
from serve_ext._batching.runner import Runner
from serve_ext._policy.batch_measure import Measure, amount
from serve_ext._policy.batch_tuner import Tuner


class BatchedFunction:
    def __init__(
        self,
        handler: Callable[..., Any],
        settings: Settings,
        host: Host,
        size_fn: Callable[[list[Any]], Any] | None = None,
        length_fn: Callable[[Any], Any] | None = None,
        isolate_errors: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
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
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.ceiling = int(settings.max_batch_size)
        self.wait_s = max(0.0, float(settings.batch_wait_timeout_s))
        self.concurrency = int(settings.max_concurrent_batches)
        for queue in list(self.queues.values()):
            queue.wake_from_any_thread()

    def submit(
        self, call: Call, instance: Any, names: Sequence[object], model: Hashable = None
    ) -> None:
        """Queue a call. Whatever is wrong with it ends up in its own future."""
        try:
            if instance is None and self._binder.is_method and names:
                # Ray misses the instance under another decorator, or behind `super()`.
                instance, call.values, names = call.values[0], call.values[1:], names[1:]
            layout, order = self._binder.arrange(instance is not None, *names)
            if order:
                call.values = [call.values[index] for index in order]
            if self.measure:
                call.size = self.measure.alone(call.subject)
                if self.refuse_if_oversized(call):
                    return
            if self._length_fn:
                call.length = amount(self._length_fn(call.subject), "length_fn")
        except BaseException as error:
            fail(call.future, error)
            return
        queue = self.queue_on(call.future.get_loop())
        queue.put(call, (id(instance), model, layout), instance, layout)
        if parent := current_run.get():
            deadlock.watch(parent, call, queue)

    def refuse_if_oversized(self, call: Call) -> bool:
        if call.size > self.ceiling:
            message = (
                f"Size of item is greater than max_batch_size: batch_size_fn gave {call.size:g}, "
                f"and the most is {self.ceiling}. Send a smaller item, or raise max_batch_size."
            )
            fail(call.future, RuntimeError(message))
        return call.future.done()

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

    def runs(self) -> list[Run]:
        return [run for queue in self.live_queues() for run in list(queue.runs)]
