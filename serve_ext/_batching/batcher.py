"""Step 1 of a call's way: it is handed to the queue of the event loop that it was made on."""

import asyncio
from contextvars import copy_context

from serve_ext import _permits
from serve_ext._admission import scope
from serve_ext._batching import deadlock
from serve_ext._batching.call import Call, current_batch, current_flow
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.host import Settings
from serve_ext._batching.queue import BatchQueue
from serve_ext._batching.slots import SharedSlots


class Batcher:
    """The way in to one batched function. It keeps a queue for each event loop that calls it."""

    def __init__(self, function: BatchedFunction) -> None:
        self.function = function
        self.queues: dict[asyncio.AbstractEventLoop, BatchQueue] = {}
        self._slots = SharedSlots()

    def submit(self, call: Call) -> None:
        """Queue a call. Whatever is wrong with it ends up in its own future."""
        queue = self.queues.get(call.future.get_loop())
        if queue is None or not queue.arrivals:
            queue = self.queue_on(call.future.get_loop())
            queue.expect_arrivals()
        if parent := current_batch.get():
            self.function.is_nested = True
            self.function.host.inherit_model(call)
            deadlock.watch(parent, call, queue.slots)
        if (caller := scope.current.get()) and queue.ordering:
            call.terms = caller.terms()
            queue.ordering.is_needed = self.function.has_met_terms = True
        if flow := current_flow.get():
            call.flow, queue.planner.has_lists = flow, True
        call.context = copy_context()
        _permits.parking(call.future)
        queue.arrivals.append(call)

    def configure(self, settings: Settings) -> None:
        self.function.configure(settings)
        for queue in list(self.queues.values()):
            queue.wake_from_any_thread()

    def queue_on(self, loop: asyncio.AbstractEventLoop) -> BatchQueue:
        queue = self.queues.get(loop)
        if queue is None or queue.driver.done():
            for other in list(self.queues.values()):
                if other.loop.is_closed():
                    self._forget(other)
            queue = self.queues[loop] = BatchQueue(self.function, self._slots, loop, self._forget)
        return queue

    def _forget(self, queue: BatchQueue) -> None:
        if self.queues.get(queue.loop) is queue:
            self.queues.pop(queue.loop, None)
            self._slots.by_loop.pop(queue.loop, None)
