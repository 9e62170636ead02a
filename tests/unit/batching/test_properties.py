"""The five rules of the queue, under seeded random sequences of calls, faults and cancellations."""

import asyncio
import gc
import weakref
from unittest import mock

import async_solipsism
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from ray import serve

import serve_ext
from serve_ext._batching.call import current_batch
from tests.unit.helpers import in_request, virtual


class Item:
    def __init__(self, number, size, flaw):
        self.number, self.size, self.flaw = number, size, flaw


def size_of(items):
    if any(item.flaw == "unsizable" for item in items):
        raise ArithmeticError
    return sum(item.size for item in items)


def length_of(item):
    return item.size if item.flaw != "unsizable" else None


class Queue(RuleBasedStateMachine):
    @initialize(
        sized=st.booleans(), grouped=st.booleans(), isolate=st.booleans(), streams=st.booleans()
    )
    def start(self, sized, grouped, isolate, streams):
        # So that a collection looks only at this example's objects.
        gc.freeze()
        self.loop = async_solipsism.EventLoop()
        self.clock = mock.patch("serve_ext._clock.now", self.loop.time)
        self.clock.start()
        self.refuses, self.sized, self.isolate, self.streams = (
            sized or grouped,
            sized,
            isolate,
            streams,
        )
        self.calls, self.cancelled, self.started, self.batches = [], set(), set(), []
        self.violations, self.alive = [], weakref.WeakSet()
        machine = self

        async def handle(instance, items, tags):
            numbers = [item.number for item in items]
            first_run = not machine.started.intersection(numbers)
            machine.batches.append((numbers, {item.flaw for item in items}))
            if machine.cancelled.intersection(numbers):
                machine.violations.append(f"a cancelled call took a place in {numbers}")
            if first_run:
                machine.check_order(numbers)
            machine.started.update(numbers)
            await asyncio.sleep(0.05)
            for flaw, error in (("raises", ValueError), ("cancels", asyncio.CancelledError)):
                if any(item.flaw == flaw for item in items):
                    raise error
            model = serve.get_multiplexed_model_id()
            return [(n, tag, id(instance), model) for n, tag in zip(numbers, tags, strict=True)]

        batch = serve_ext.batch(
            max_batch_size=4,
            batch_wait_timeout_s=0.02,
            batch_size_fn=size_of if sized else None,
            length_fn=length_of if grouped else None,
            isolate_errors=isolate,
        )

        class Model:
            @batch
            async def unary(self, items, tags):
                return await handle(self, items, tags)

            @batch
            async def stream(self, items, tags):
                yield await handle(self, items, tags)

        self.instances = [Model(), Model()]
        self.function = Model.stream if streams else Model.unary

    def check_order(self, numbers):
        """Rule 4: no call whose wait is over is passed by a batch of only newer calls."""
        for call in self.calls[: min(numbers)]:
            waiting = (
                call["number"] not in self.started | self.cancelled and not call["task"].done()
            )
            overdue = self.loop.time() > call["at"] + 1
            if waiting and overdue and call["flaw"] != "unsizable" and not self.isolate:
                self.violations.append(f"{numbers} passed {call['number']}")

    @rule(
        count=st.integers(1, 6),
        instance=st.integers(0, 1),
        model=st.sampled_from(["", "m1"]),
        size=st.sampled_from([1, 1, 2, 5]),
        flaw=st.sampled_from([None] * 5 + ["unsizable", "raises", "cancels"]),
        by_name=st.booleans(),
    )
    def call(self, count, instance, model, size, flaw, by_name):
        async def one(item):
            method = getattr(self.instances[instance], "stream" if self.streams else "unary")
            tag = -item.number
            result = method(item, tags=tag) if by_name else method(item, tag)
            return await anext(result) if self.streams else await result

        for _ in range(count):
            item = Item(number := len(self.calls), size, flaw)
            self.alive.add(item)
            self.calls.append(
                {
                    "number": number,
                    "at": self.loop.time(),
                    "flaw": flaw,
                    "size": size,
                    "expected": (number, -number, id(self.instances[instance]), model),
                    "task": self.loop.create_task(in_request(one, item, model=model)),
                }
            )

    @rule(index=st.integers(0, 50))
    def cancel(self, index):
        if self.calls and (call := self.calls[index % len(self.calls)])["task"].cancel():
            self.cancelled.add(call["number"])

    @rule(
        setter=st.sampled_from(
            ["max_batch_size", "batch_wait_timeout_s", "max_concurrent_batches"]
        ),
        value=st.sampled_from([0, 1, 2, 8, "2", None, -1, 0.03, float("nan")]),
    )
    def change(self, setter, value):
        if setter == "batch_wait_timeout_s" and value in (2, 8):
            return
        try:
            getattr(self.function, f"set_{setter}")(value)
        except (TypeError, ValueError) as error:
            assert setter in str(error)

    @rule(seconds=st.sampled_from([0.001, 0.03, 0.3]))
    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    @invariant()
    def no_violations(self):
        assert not self.violations

    def teardown(self):
        if not hasattr(self, "loop"):
            return
        try:
            self.wait(1000)
            self.no_violations()
            while self.calls:
                self.judge(self.calls.pop())
            if self.alive:
                gc.collect()
            assert not self.alive  # Rule 5.
        finally:
            for task in asyncio.all_tasks(self.loop):
                task.cancel()
            self.wait(1)
            self.loop.close()
            self.clock.stop()
            gc.unfreeze()

    def judge(self, call):
        task = call["task"]
        assert task.done()  # Rule 1.
        assert task.cancelled() == (call["number"] in self.cancelled)
        if task.cancelled():
            return
        if not task.exception():
            assert task.result() == call["expected"]  # Rule 2.
            return
        # Rule 3: a call fails only for its own flaw or, without isolation, its batch's.
        flaws = {call["flaw"]}
        if not self.isolate:
            flaws.update(*(seen for numbers, seen in self.batches if call["number"] in numbers))
        refused = (self.refuses and call["flaw"] == "unsizable") or (
            self.sized and call["size"] > 1
        )
        assert flaws & {"raises", "cancels"} or (refused and call["number"] not in self.started)


TestQueue = Queue.TestCase
TestQueue.settings = settings(max_examples=150, stateful_step_count=25)


@virtual
async def test_a_batch_is_freed_without_the_collector():
    @serve_ext.batch(max_batch_size=2)
    async def echo(items):
        alive.add(current_batch.get())
        return items

    alive = weakref.WeakSet()
    gc.disable()
    try:
        for number in range(9):
            assert await echo(number) == number
        await asyncio.sleep(1)
        # The queue may still know its latest.
        assert len(alive) <= 1
    finally:
        gc.enable()


@virtual
async def test_an_answered_calls_payload_is_freed_without_the_collector():
    @serve_ext.batch(max_batch_size=2, key_fn=lambda item: item.size)
    async def count(items):
        await asyncio.sleep(0.1)
        return [1] * len(items)

    alive = weakref.WeakSet(items := [Item(number, number % 2, None) for number in range(9)])
    gc.disable()
    try:
        with serve_ext.request(timeout_s=60):
            assert await asyncio.gather(*(count(items.pop()) for _ in range(9))) == [1] * 9
        await asyncio.sleep(1)
        assert not alive
    finally:
        gc.enable()
