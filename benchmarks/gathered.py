"""What an item costs by handle: as a request, in a list that was written by hand, and gathered."""

import asyncio
import os
import statistics
import time
from collections.abc import Iterator

import psutil
from ray import serve

import serve_ext
from benchmarks.report import Row
from testkit import apps
from testkit.cluster import Cluster

CALLERS, BATCH, BATCH_S = 512, 256, 0.002


@serve.deployment(max_ongoing_requests=CALLERS, **apps.QUICK_EXIT)
class Model:
    @serve.batch(max_batch_size=BATCH, batch_wait_timeout_s=BATCH_S)
    async def __call__(self, numbers):
        return await self.whole(numbers)

    async def whole(self, numbers):
        return await asyncio.sleep(BATCH_S, [number + 1 for number in numbers])

    async def pid(self):
        return os.getpid()


async def _measure(handle, call, items_a_call: int = 1) -> tuple[float, float]:
    """Items a second, and the microseconds of the replica's CPU for each."""
    replica, done, end = psutil.Process(await handle.pid.remote()), 0, time.monotonic() + 6

    async def caller(number):
        nonlocal done
        item = number if items_a_call == 1 else [number] * items_a_call
        while time.monotonic() < end:
            await call(item)
            done += items_a_call

    crowd = asyncio.gather(*map(caller, range(CALLERS // items_a_call)))
    await asyncio.sleep(2)
    began, before, done = time.monotonic(), sum(replica.cpu_times()[:2]), 0
    await asyncio.sleep(4)
    used, items, seconds = sum(replica.cpu_times()[:2]) - before, done, time.monotonic() - began
    await crowd
    return items / seconds, 1e6 * used / items


def gathered(cluster: Cluster) -> Iterator[Row]:
    """By hand, two callers each send lists of a whole batch, and nothing has to be gathered."""
    with cluster.serving(Model.bind, plugin=False) as handle:
        baselines = {
            "stock": asyncio.run(_measure(handle, handle.remote)),
            "lists by hand": asyncio.run(_measure(handle, handle.whole.remote, BATCH)),
        }
    with cluster.serving(Model.bind, plugin=True) as handle:
        runs = [asyncio.run(_measure(handle, serve_ext.gathered(handle))) for _ in range(3)]
    rate, cost = map(statistics.median, zip(*runs, strict=True))
    for name, (its_rate, its_cost) in baselines.items():
        yield Row(f"against {name}", "items a second", its_rate, rate, 20_000, absolute=True)
        unit = "microseconds of the replica's CPU an item"
        yield Row(f"against {name}", unit, its_cost, cost, at_most=35, absolute=True)


async def _in_turns(callers: int, *calls) -> list[float]:
    """Calls a second of each, from turns so short that drift in the machine hits them all."""

    async def caller(call):
        for number in range(10):
            await call(number)

    seconds = [[] for _ in calls]
    for _ in range(40):
        for times, call in zip(seconds, calls, strict=True):
            began = time.perf_counter()
            await asyncio.gather(*(caller(call) for _ in range(callers)))
            times.append(time.perf_counter() - began)
    return [10 * callers / statistics.median(times) for times in seconds]


def lone_item(cluster: Cluster) -> Iterator[Row]:
    """Where there is little or nothing to gather."""
    with cluster.serving(Model.bind, plugin=True) as handle:
        for callers in 1, 4:
            rates = asyncio.run(_in_turns(callers, handle.remote, serve_ext.gathered(handle)))
            yield Row(f"{callers} at a time, against plain calls", "calls a second", *rates, 0.95)
