"""The batch queue's own cost for each item, and with many keys."""

import asyncio
import inspect
import statistics
import time
from collections.abc import Iterator

from ray import serve
from ray._common import signature

import serve_ext
from benchmarks.report import Row
from serve_ext._batching.call import Call
from serve_ext._batching.feed import Feed
from serve_ext._deploy.discovery import holder_of
from serve_ext._ray.batching import queue_here
from testkit import apps
from testkit.cluster import Cluster


async def _echo(items):
    return items


def _unhooked(function):
    holder = holder_of(function)
    kind = type(holder)
    holder.__class__ = type("Unhooked", (kind,), {"queue": kind.queue.__wrapped__})


async def _in_turns(size, stock, ours):
    """The two take turns of a few milliseconds, so that drift in the machine hits both."""
    hooked = signature.validate_args
    rounds, costs = max(1, 100 // size), {stock: [], ours: []}
    for _ in range(400):
        for run, times in costs.items():
            signature.validate_args = inspect.unwrap(hooked) if run is stock else hooked
            start = time.perf_counter()
            for _ in range(rounds):
                await run()
            times.append((time.perf_counter() - start) / rounds / size * 1e6)
    baseline = statistics.median(costs[stock])
    ratio = statistics.median(b / a for a, b in zip(costs[stock], costs[ours], strict=True))
    return baseline, baseline * ratio


@serve.deployment(max_ongoing_requests=1000, **apps.QUICK_EXIT)
class Timer:
    async def __call__(self, size):
        stock, ours = (serve.batch(max_batch_size=size)(_echo) for _ in range(2))
        _unhooked(stock)
        return await _in_turns(
            size,
            lambda: asyncio.gather(*map(stock, range(size))),
            lambda: asyncio.gather(*map(ours, range(size))),
        )


@serve.deployment(max_ongoing_requests=1000, **apps.QUICK_EXIT)
class ListTimer:
    async def __call__(self, size):
        """The only way into Ray's queue is a call for each item."""
        stock, ours = (serve.batch(max_batch_size=size)(_echo) for _ in range(2))
        _unhooked(stock)
        queue, served = queue_here(holder_of(ours)), serve.context._get_serve_request_context()

        async def through_ours():
            feed = Feed(queue, size, lambda result: result)
            futures = map(feed.future_for, range(size))
            feed.submit(
                {k: Call(f, None, [None, k], "", id(f), served) for k, f in enumerate(futures)}
            )
            return await feed.next_answers()

        return await _in_turns(size, lambda: asyncio.gather(*map(stock, range(size))), through_ours)


def queue_cost(cluster: Cluster) -> Iterator[Row]:
    for name, timer, sizes in ("calls", Timer, (1, 32, 256)), ("a list", ListTimer, (32, 256)):
        with cluster.serving(timer.bind, plugin=True) as handle:
            for size in sizes:
                costs, case = handle.remote(size).result(), f"queue cost of {name}, size {size}"
                yield Row(case, "microseconds an item", *costs, at_most=1)


@serve.deployment(max_ongoing_requests=1000, **apps.QUICK_EXIT)
class TokenTimer:
    async def __call__(self, sequences):
        """The loop over a batched step, less the same loop with nothing to wait for."""
        step = serve_ext.batch(max_batch_size=sequences, batch_wait_timeout_s=0)(_echo)

        async def seconds(function):
            async def generate():
                for _ in range(100):
                    await function(0)

            start = time.perf_counter()
            await asyncio.gather(*(generate() for _ in range(sequences)))
            return (time.perf_counter() - start) / 100 / sequences

        return statistics.median([await seconds(step) - await seconds(_echo) for _ in range(20)])


def token_cost(cluster: Cluster) -> Iterator[Row]:
    with cluster.serving(TokenTimer.bind, plugin=True) as handle:
        for sequences in (16, 64):
            cost = 1e6 * handle.remote(sequences).result()
            case = f"queue cost with {sequences} sequences"
            yield Row(case, "microseconds a token", 0, cost, at_most=30, absolute=True)


async def _cpu_s(keys: int, budget_s: float | None) -> float:
    @serve_ext.batch(max_batch_size=32, key_fn=lambda number: number % keys)
    async def echo(numbers):
        return numbers

    start = time.process_time()
    with serve_ext.request(timeout_s=budget_s):
        await asyncio.gather(*map(echo, range(5000)))
    return time.process_time() - start


def many_keys(_cluster: object) -> Iterator[Row]:
    """Batches are of 5 with 1,000 keys, and of 32 with one."""
    for name, budget_s in ("no budget", None), ("a budget", 600):
        turns = [[asyncio.run(_cpu_s(keys, budget_s)) for keys in (1, 1000)] for _ in range(9)]
        one, many = (1000 * statistics.median(each) for each in zip(*turns, strict=True))
        yield Row(
            f"5,000 calls over 1,000 keys against one, {name}", "CPU ms", one, many, at_most=2
        )
