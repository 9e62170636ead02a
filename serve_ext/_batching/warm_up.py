"""Runs one example at every size that a batched function may use, and teaches its tuner."""

import asyncio
import inspect
from collections.abc import Sequence
from contextlib import aclosing
from itertools import takewhile
from typing import Any

from serve_ext._batching import shapes, wrappers
from serve_ext._batching.call import Batch
from serve_ext._batching.exclusion import EXCLUSION
from serve_ext._batching.function import BatchSettings
from serve_ext._batching.measure import amount
from serve_ext._batching.queue import BatchQueue
from serve_ext._core.cost import ENOUGH_BATCHES
from serve_ext._deploy.limits import MOST_SIZED


class WarmUp:
    """Runs one example call of a batched function at each batch size."""

    def __init__(
        self, settings: BatchSettings, receiver: Sequence[Any], args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._settings, self._stored = settings, wrappers.stored(settings) or {}
        handler: Any = settings.handle_batch_func
        # One example has one key, and that wrapper would turn errors into results.
        self._handler = handler.__wrapped__ if self._stored.get("key_fn") else handler
        self._name, self._receiver = handler.__name__, receiver
        try:
            self._example = inspect.signature(handler).bind(*receiver, *args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"serve_ext.warm_up needs the arguments of one call of {self._name}: {error}."
            ) from None
        self._args = self._example.args[len(receiver) :]
        self._subject = [*self._args, *self._example.kwargs.values()][0]

    async def run(self, queue: BatchQueue | None) -> None:
        """There is no `queue` where the plugin is switched off, and so nothing to teach."""
        if not queue:
            for count in self._counts():
                await self._compile(count)
            return
        EXCLUSION.before_a_call()
        async with queue.runner.alone():
            function = queue.function
            limits = function.host.limits(queue.loop)
            function.tuner.prepare(function.ceiling, function.wait_s, limits, function.clock())
            for count in self._counts():
                await self._compile(count)
                function.host.has_warmed_up(self._size(count))
                function.tuner.cost.has_compiled(count)
                for _ in range(ENOUGH_BATCHES * self._is_on_the_ladder(count, queue)):
                    start = function.clock()
                    await self._once(count)
                    seconds, batch = function.clock() - start, self._as_batch(count)
                    function.tuner.cost.ran(seconds)
                    queue.runner.learn(batch, seconds, had_backlog=True)

    def _counts(self) -> list[int]:
        settings = self._settings
        if sizes := self._stored.get("sizes"):
            largest = shapes.holding(sizes, settings.max_batch_size)
            return [size for size in sizes if size <= largest]
        most = MOST_SIZED if settings.batch_size_fn else int(settings.max_batch_size)
        every = range(1, most + 1)
        if not (counts := [*takewhile(lambda n: self._size(n) <= settings.max_batch_size, every)]):
            raise ValueError(
                f"The example for {self._name} is larger than max_batch_size. Use a smaller one."
            )
        return counts

    def _size(self, count: int) -> float:
        size_fn = self._settings.batch_size_fn
        return amount(size_fn([self._subject] * count), "batch_size_fn") if size_fn else count

    def _is_on_the_ladder(self, count: int, queue: BatchQueue) -> bool:
        """Whether it is the largest batch within one of the sizes that the tuner compares."""
        rung = queue.function.tuner.sizes.rung_size(self._size(count))
        return self._size(count + 1) > rung

    def _as_batch(self, count: int) -> Batch:
        size = self._size(count)
        batch = Batch([], size, "full", int(size), count=count, requests=count, parts=(size,))
        if length_fn := self._stored.get("length_fn"):
            batch.longest = amount(length_fn(self._subject), "length_fn")
            batch.padded = batch.longest * count
        return batch

    async def _compile(self, count: int) -> None:
        """On each of a blocking handler's threads, as GPU libraries keep state on each."""
        threads = self._settings.max_concurrent_batches if self._stored.get("blocks") else 1
        runs = (self._once(count) for _ in range(threads))
        for error in filter(None, await asyncio.gather(*runs, return_exceptions=True)):
            raise error

    async def _once(self, count: int) -> None:
        args = [shapes.copies(each, count) for each in self._args]
        kwargs = {name: shapes.copies(each, count) for name, each in self._example.kwargs.items()}
        try:
            outcome = self._handler(*self._receiver, *args, **kwargs)
            if inspect.isasyncgen(outcome):
                async with aclosing(outcome):
                    async for chunk in outcome:
                        self._check(chunk, count)
            else:
                self._check(await outcome, count)
        except Exception as error:
            raise RuntimeError(
                f"Warming up {self._name} failed at batch size {count}, with "
                f"{type(error).__name__}: {error}. Mend the example, or leave that size out."
            ) from error

    def _check(self, results: Any, count: int) -> None:
        if len(results) != count:
            raise ValueError(f"it gave {len(results)} results")
        for each in results if self._stored.get("isolate_errors") else ():
            if isinstance(each, Exception):
                raise each
