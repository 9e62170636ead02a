"""Step 1 of a call's way: it waits on the event loop that it was made on, until it is planned."""

import asyncio
import math
import weakref
from collections.abc import Hashable
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from serve_ext import _log
from serve_ext._batching import deadlock
from serve_ext._batching.call import Batch, Call, abort, current_batch, fail, has_given_up
from serve_ext._batching.exclusion import EXCLUSION
from serve_ext._batching.function import BatchedFunction, BatchSettings
from serve_ext._batching.planner import Planner
from serve_ext._batching.prefetch import Prefetch
from serve_ext._batching.runner import Runner, move
from serve_ext._core.request import NO_TERMS, OUT_OF_TIME, asked, current, terms_in_force
from serve_ext._core.timeline import BATCH_QUEUE, CODE, MODEL
from serve_ext._core.wait_queue import WaitQueue
from serve_ext._replica.served import Served

# Loops do not signal each other, so one that waits for another's batch looks again this often.
_OTHER_LOOP_S = 0.002
# Timers may fire a little early, and a shorter sleep would then be a busy loop.
_SHORTEST_SLEEP_S, _LONGEST_SLEEP_S = 0.001, 3600.0
# Concurrent batches need not wait for a slot, so each start waits these turns of the loop, as
# Ray's does. Callers depend on that to read results which the next batch would overwrite.
_TURNS_BETWEEN_STARTS = 3


class Batcher:
    """The way in to one batched function. It keeps a queue for each event loop that calls it."""

    def __init__(self, function: BatchedFunction) -> None:
        self.function = function
        self.queues: dict[asyncio.AbstractEventLoop, BatchQueue] = {}

    def queue_on(self, loop: asyncio.AbstractEventLoop) -> "BatchQueue":
        queue = self.queues.get(loop)
        if queue is None or queue.driver.done():
            for closed in [each for each in list(self.queues) if each.is_closed()]:
                self.queues.pop(closed, None)
            queue = self.queues[loop] = BatchQueue(self.function, self.queues, loop)
        return queue

    def configure(self, settings: BatchSettings) -> None:
        self.function.configure(settings)
        for queue in list(self.queues.values()):
            with suppress(RuntimeError):  # The loop has closed.
                queue.loop.call_soon_threadsafe(queue.wake)


class BatchQueue:
    """One event loop's waiting calls to one function, and the task that forms batches of them."""

    def __init__(
        self,
        function: BatchedFunction,
        siblings: dict[asyncio.AbstractEventLoop, "BatchQueue"],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self.function, self.loop, self._siblings = function, loop, siblings
        self.waiting: WaitQueue[Call] = WaitQueue(
            loop, function.clock, function.host.admission_report, self._refuse
        )
        self.waiting.price = function.usage.prices
        self.planner = Planner(function, self.waiting)
        self.runner = Runner(function, loop, self.waiting, self.wake, self.is_stopped)
        self.prefetch = Prefetch(self) if function.extras.overlap else None
        self.runner.prefetch = self.prefetch
        self.arrived_at = 0.0
        # The calls that have not entered `waiting` yet, and those that have only just done so.
        self._arrivals: list[Call] = []
        self._unwatched: list[Call] = []
        # The groups of the calls that have not entered it, and how the latest call was grouped.
        self._new_groups: dict[Hashable, Hashable] = {}
        self._last: tuple[Any, ...] = (None,) * 5
        # The settings in force. As on stock, a batch that has begun to fill keeps its own.
        self._largest, self._ceiling = function.max_batch_size, function.ceiling
        self._wait_s, self._is_filling = function.wait_s, False
        # Since when another loop's batches have kept this loop's from starting.
        self._blocked_since = math.inf
        self._woken: asyncio.Future[None] | None = None
        # An empty context, so that nothing of the first caller's reaches other callers' batches.
        self.driver = Context().run(loop.create_task, self._drive())
        self.driver.add_done_callback(self._stop, context=Context())
        # An idle queue may be collected along with its function, and that is no error.
        self.driver._log_destroy_pending = False  # type: ignore[attr-defined]

    # Coming.

    def submit(self, call: Call) -> None:
        """Queue a call. Whatever is wrong with it ends up in its own future."""
        function = self.function
        if not self._arrivals:
            self._note_arrival()
        if function.threads:
            EXCLUSION.before_a_call()
        call.context = copy_context()
        names, instance, model, layout, group = self._last
        if call.arguments[::2] == names and call.instance is instance and call.model == model:
            call.layout, call.group = layout, group
        elif not self._group(call):
            return
        request = current.get()
        if type(request) is Served:
            request.working_since = None
            if request.admitted:
                call.admitted = request.admitted
                function.host.weigh(call)
            if request.timeline:
                call.timeline = request.timeline
                move([call], BATCH_QUEUE, function.clock())
        if asked.get() or (request and request.terms is not NO_TERMS):
            self._apply_terms(call)
        self._arrivals.append(call)
        if parent := current_batch.get():
            function.is_nested = True
            deadlock.watch(parent, call, self)

    def submit_all(self, calls: list[Call]) -> None:
        """Queue the items of one list, which bring their own terms. `withdraw` cancels one."""
        function, context, grouped = self.function, copy_context(), []
        self._take_in_arrivals()
        self._note_arrival()
        if function.threads:
            EXCLUSION.before_a_call()
        for call in calls:
            call.context = context
            names, instance, model, layout, group = self._last
            if call.arguments[::2] == names and call.instance is instance and call.model == model:
                call.layout, call.group = layout, group
            elif not self._group(call):
                continue
            if call.terms is not NO_TERMS:
                function.has_met_terms = True
            grouped.append(call)
        move(grouped, BATCH_QUEUE, self.arrived_at)
        self._take_in(grouped)

    def _take_in_arrivals(self) -> None:
        """The calls of one turn of the loop enter the queue together, which costs much less."""
        if arrivals := self._arrivals:
            self._arrivals = []
            self._take_in(arrivals)
            self._unwatched += arrivals

    def _take_in(self, calls: list[Call]) -> None:
        function, now, cost = self.function, self.arrived_at, self.function.tuner.cost
        function.calls += len(calls)
        for call in calls:
            call.since, call.cost = now, cost
        if linger := function.tuner.linger:
            linger.closed_loop.arrived(len(calls), now)
        self.waiting.add_all(calls)
        self.planner.joined(calls)
        self._new_groups.clear()

    def _note_arrival(self) -> None:
        """Calls that are made in one turn of the loop share one reading of the clock."""
        self.arrived_at = now = self.function.clock()
        if linger := self.function.tuner.linger:
            is_accompanied = bool(self.waiting.size or self.runner.running)
            linger.arrived(now, is_accompanied, self.function.wait_s)
        self.wake()

    def _group(self, call: Call) -> bool:
        """Calls may share a batch if they have the same instance, parameters and key.

        False if the call has failed, as a user's function or key may make it.
        """
        given, function, model = call.arguments, self.function, call.model
        largest = max(self._largest if self._is_filling else 0, function.max_batch_size)
        # Otherwise model ids share a batch, whose parts run side by side.
        if model and not (function.threads or function.tuner.knows_lengths):
            function.tuner.has_models, model = True, ""
        try:
            key = function.binder.prepare(call, largest)
            call.group = id(call.instance), model, call.layout, key
            # The user's key is compared here, where an error is still this call's alone.
            self.waiting.groups.get(call.group)
            call.group = self._new_groups.setdefault(call.group, call.group)
        except BaseException as error:
            fail(call, error)
            return False
        if call.arguments is given and not function.binder.inspects:
            self._last = given[::2], call.instance, call.model, call.layout, call.group
        return True

    def _apply_terms(self, call: Call) -> None:
        if block := asked.get():
            call.flow = block.flow
        if self.function.host.admission_report and (terms := terms_in_force()) != NO_TERMS:
            call.terms, self.function.has_met_terms = terms, True
            if terms.cutoff < math.inf:
                left_s = terms.cutoff - self.arrived_at
                timer = self.loop.call_later(left_s, fail, call, TimeoutError(OUT_OF_TIME))
                call.future.add_done_callback(lambda _: timer.cancel())

    # Going.

    def withdraw(self, call: Call, _: object = None) -> None:
        """Remove a call that was cancelled, timed out or failed while it waited."""
        call.on_leaving = None
        if call.line is not None:
            self.planner.left([call])
            self.waiting.leave(call, has_given_up(call))
            move([call], CODE, self.function.clock())
            self.wake()

    def _refuse(self, call: Call) -> None:
        self.planner.left([call])
        move([call], CODE, self.function.clock())
        fail(call, self.function.host.refusal(self.waiting.size + 1))
        self.wake()

    def take(self, batch: Batch, now: float) -> None:
        """Remove a batch's calls from the queue, unless they have left it already."""
        self.planner.left([call for call in batch.calls if call.line is not None])
        for call in batch.calls:
            if call.on_leaving:
                # Otherwise each answer would cost the loop one more callback.
                call.future.remove_done_callback(call.on_leaving)
                call.on_leaving = None
        self.waiting.serve(batch.calls, now)
        move(batch.calls, MODEL, now)
        if self.runner.executor.streams:
            for call in batch.calls:
                if type(request := call.context.get(current)) is Served:
                    request.working_since = now
        self._is_filling = False

    def _drop_the_gone(self, batch: Batch) -> bool:
        """True if some of its callers have gone, so that it must be planned again."""
        if self.runner.executor.closes_streams:
            for call in batch.calls:
                self._cancel_if_dropped_unread(call)
        gone = [call for call in batch.calls if call.future.done()]
        for call in gone:
            self.withdraw(call)
        return bool(gone)

    def _cancel_if_dropped_unread(self, call: Call) -> None:
        """If a queued stream's consumer is gone, its future dies once we let go of it."""
        reference = weakref.ref(call.future)
        del call.future
        call.future = reference() or _cancelled(self.loop)

    # Forming batches.

    def wake(self) -> None:
        woken, self._woken = self._woken, None
        if woken and not woken.done():
            woken.set_result(None)

    def is_stopped(self) -> bool:
        return self.driver.done() or self.loop.is_closed()

    async def _drive(self) -> None:
        function = self.function
        while True:
            if function.concurrency > 1 and not self.prefetch:
                delay_s = await self._start_batches_apart()
            else:
                delay_s = self.start_batches()
            self._watch_arrivals()
            function.stats.waiting.set(self.waiting.size)
            woken = self._woken = self.loop.create_future()
            if delay_s is None:
                await woken
            else:
                timer = self.loop.call_later(min(delay_s, _LONGEST_SLEEP_S), self.wake)
                try:
                    await woken
                finally:
                    timer.cancel()

    async def _start_batches_apart(self) -> float | None:
        self._take_in_arrivals()
        while self.waiting.size:
            for _ in range(_TURNS_BETWEEN_STARTS):
                await asyncio.sleep(0)
            running = len(self.runner.holders)
            delay_s = self.start_batches(most=running + 1)
            if len(self.runner.holders) == running:
                return delay_s
        return self.start_batches()

    def start_batches(self, only_full: bool = False, most: float = math.inf) -> float | None:
        """Start all that may start. Return how long until it is worth looking again unprompted."""
        function, prefetch, cleared = self.function, self.prefetch, math.inf
        self._take_in_arrivals()
        with function.lock:
            if prefetch:
                prefetch.catch_up()
            while self.waiting.size and len(self.runner.holders) < most:
                self._take_up_settings()
                has_slot = self._has_a_slot(now := function.clock())
                look_again_s = None if self._blocked_since == math.inf else _OTHER_LOOP_S
                if not (has_slot or (prefetch and prefetch.may_offer(len(self._siblings)))):
                    return look_again_s
                limits, running = function.host.limits(self.loop), self.runner.holders
                batch = self.planner.plan(
                    self._ceiling, self._wait_s, limits, running, now, cleared
                )
                if not isinstance(batch, Batch):
                    self._is_filling = has_slot
                    return look_again_s or max(_SHORTEST_SLEEP_S, batch - now)
                if (only_full or not has_slot) and batch.reason not in ("full", "length"):
                    return None
                if self._drop_the_gone(batch):
                    continue
                if cleared == math.inf and (cleared := self._cleared(batch, has_slot)) < math.inf:
                    if not has_slot:
                        return None
                    continue
                if prefetch and not has_slot:
                    prefetch.offer(batch)
                    return None
                self.take(batch, now)
                self.runner.start(batch, now)
                cleared = math.inf
        if not self.waiting.size:
            self._is_filling, self._blocked_since = False, math.inf
        return None

    def _cleared(self, batch: Batch, may_try: bool) -> float:
        """The size at which the batch must be planned again, or infinity if it may start."""
        tuner = self.function.tuner
        size = tuner.padded(batch.size)
        if size <= tuner.sizes.stock or not tuner.is_beyond_stock(batch.requests):
            return math.inf
        cleared = self.function.host.clear(size, may_try)
        return math.inf if cleared >= size else max(cleared, tuner.sizes.stock)

    def _watch_arrivals(self) -> None:
        """Listen for their cancellation. Calls that have gone at once skip this."""
        self._take_in_arrivals()
        for call in self._unwatched if self.waiting.size else ():
            if call.line is not None:
                call.on_leaving = partial(self.withdraw, call)
                call.future.add_done_callback(call.on_leaving)
        self._unwatched.clear()
        self._last = (None,) * 5

    def _take_up_settings(self) -> None:
        function = self.function
        if not self._is_filling:
            if function.measure and function.max_batch_size != self._largest:
                for call in self.waiting:
                    if call.size > function.max_batch_size:
                        fail(call, function.binder.too_large(call, function.max_batch_size))
            self._largest, self._ceiling = function.max_batch_size, function.ceiling
            self._wait_s = function.wait_s

    def _stop(self, driver: asyncio.Task[None]) -> None:
        if not driver.cancelled() and (error := driver.exception()):
            _log.fault("forming a batch", error)
        if self._siblings.get(self.loop) is self:
            self._siblings.pop(self.loop, None)
        if self.prefetch:
            self.prefetch.withdraw()
        self._take_in_arrivals()
        abort(calls := list(self.waiting))
        for call in calls:
            self.waiting.leave(call, has_given_up=False)
        self._unwatched.clear()

    # `max_concurrent_batches` holds across all the loops.

    def _has_a_slot(self, now: float) -> bool:
        """Of several loops that want a slot, the one that has waited longest gets it."""
        concurrency, waited_since = self.function.concurrency, min(self._blocked_since, now)
        self._blocked_since = math.inf
        if len(self.runner.holders) >= concurrency:
            return False
        if len(self._siblings) > 1:
            queues = self._live_queues()
            ahead = sum(each._blocked_since < waited_since for each in queues)
            if ahead + sum(len(each.runner.holders) for each in queues) >= concurrency:
                self._blocked_since = waited_since
        return self._blocked_since == math.inf

    def blockers(self, call: Call) -> list[Batch]:
        """One of these must end before the call can, unless there are none."""
        batches = [batch for each in self._live_queues() for batch in each.runner.holders[:]]
        if own := [batch for batch in batches if call in batch.calls]:
            return own
        return [] if len(batches) < self.function.concurrency else batches

    def _live_queues(self) -> list["BatchQueue"]:
        """A loop that has stopped must not hold the others up."""
        return [queue for queue in list(self._siblings.values()) if queue.loop.is_running()]


def _cancelled(loop: asyncio.AbstractEventLoop) -> asyncio.Future[Hashable]:
    (future := loop.create_future()).cancel()
    return future
