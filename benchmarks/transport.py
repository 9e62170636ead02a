"""What the plugin costs where it cannot help, against stock with its limit set by hand.

The two sides take short turns, as the machine's speed drifts, and each has two copies of the app,
as two copies of one app can differ by their memory's layout. A figure is the mean of the rounds'
ratios, with its 95% interval. CPU is that of the caller, the proxies and the side's replica.
"""

import asyncio
import math
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
from ray import serve
from ray.serve._private.constants import RAY_SERVE_USE_GRPC_BY_DEFAULT
from starlette.responses import StreamingResponse

from benchmarks.report import Row
from testkit import actors, apps, load
from testkit.cluster import Cluster, plugin_active

_TURN_S, _COPIES = 0.2, 2
_ROUNDS = int(os.environ.get("ROUNDS", 12))


class _App(NamedTuple):
    has_plugin: bool
    handle: Any
    url: str
    pids: list[int]


class _Unbatched:
    async def predict(self, item):
        return await asyncio.sleep(0.002, 1)

    async def digits(self, _item=None):
        for _ in range(20):
            yield "1"
            await asyncio.sleep(0.001)

    async def __call__(self, request):
        item = await apps.payload(request)
        return StreamingResponse(self.digits()) if item == "stream" else await self.predict(item)

    async def length(self, item):
        return len(item)

    async def make(self, size):
        return b"x" * size


def _batched():
    class Batched(_Unbatched):
        # With no wait to save, nothing that the plugin does to batches hides its own cost.
        @serve.batch(max_batch_size=64, batch_wait_timeout_s=0)
        async def predict(self, items):
            return await asyncio.sleep(0.002, [len(items)] * len(items))

    return Batched


def _by_handle(method: str, argument: Any):
    return lambda app, _: getattr(app.handle, method).remote(argument)


def _by_http(body: Any):
    async def send(app, client):
        async with client.post(app.url, json=body) as response:
            await response.read()

    return send


async def _stream(app, _):
    async for _ in app.handle.options(stream=True).digits.remote():
        pass


def _cases(is_batched: bool) -> dict[str, tuple[int, Any]]:
    """For each case: its clients, and what each of them does again and again."""
    cases = {
        f"{name}, {way}": (clients, send)
        for name, clients in (("one client", 1), ("four clients", 4))
        for way, send in (("handle", _by_handle("__call__", 0)), ("HTTP", _by_http(0)))
    }
    if is_batched:
        cases |= {"one stream, handle": (1, _stream), "one stream, HTTP": (1, _by_http("stream"))}
        cases["results of 1 MB"] = 4, _by_handle("make", 10**6)
        # Ray's gRPC transport carries 4 MB at most.
        for size in (1,) if RAY_SERVE_USE_GRPC_BY_DEFAULT else (1, 20):
            cases[f"arguments of {size} MB"] = 4, _by_handle("length", b"x" * size * 10**6)
    return {name: case for name, case in cases.items() if os.environ.get("CASE", "") in name}


def _cpu_s(pids: list[int]) -> float:
    """By the scheduler's clock, as that of psutil ticks only 100 times a second."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


async def _turn(app: _App, clients: int, send: Any) -> tuple[float, float]:
    """Requests a second, and the microseconds of CPU for each."""

    async def client(session, until: float) -> int:
        count = 0
        while not count or time.monotonic() < until:
            await send(app, session)
            count += 1
        return count

    async with load.session() as session:
        await asyncio.gather(*(client(session, time.monotonic() + 0.03) for _ in range(clients)))
        began, before = time.monotonic(), _cpu_s(app.pids)
        count = sum(
            await asyncio.gather(*(client(session, began + _TURN_S) for _ in range(clients)))
        )
        return count / (time.monotonic() - began), 1e6 * (_cpu_s(app.pids) - before) / count


def _deployed(cluster: Cluster, kind: Any) -> list[_App]:
    cluster.start_serve()
    served = []
    for number in range(2 * _COPIES):
        name, has_plugin = f"app{number}", bool(number % 2)
        with plugin_active(has_plugin):
            model = serve.deployment(
                kind(), name="Model", max_ongoing_requests=128, **apps.QUICK_EXIT
            )
            handle = serve.run(model.bind(), name=name, route_prefix=f"/{name}")
        others = *actors.proxies().values(), *actors.replicas("Model", name)
        pids = [os.getpid(), *(actors.inside(each, os.getpid) for each in others)]
        pids += [child.pid for child in psutil.Process(pids[1]).children()]
        served.append(_App(has_plugin, handle, f"{cluster.url}/{name}", pids))
    return served


def _row(case: str, unit: str, stock: list[float], ours: list[float], is_a_cost: bool) -> Row:
    logs = [math.log(b / a) * (-1 if is_a_cost else 1) for a, b in zip(stock, ours, strict=True)]
    mean, error = statistics.mean(logs), 2.2 * statistics.stdev(logs) / math.sqrt(len(logs))
    unit += f" ({math.exp(mean - error):.2f} to {math.exp(mean + error):.2f})"
    means = map(statistics.geometric_mean, (stock, ours))
    return Row(case, unit, *means, at_least=0.97, is_a_cost=is_a_cost)


def lone_costs(cluster: Cluster) -> Iterator[Row]:
    """ROUNDS sets their number, and CASE runs only the cases whose names contain it."""
    for title, kind in ("", _batched), (", not batched", lambda: _Unbatched):
        served, cases = _deployed(cluster, kind), _cases(is_batched=not title)
        rounds = {(name, side): [] for name in cases for side in (False, True)}
        for number in range(_ROUNDS + 1):
            for has_plugin in (False, True)[:: -1 if number % 2 else 1]:
                # Stock runs with our hooks taken out of this process.
                with plugin_active(has_plugin):
                    for name, case in cases.items():
                        own = (app for app in served if app.has_plugin == has_plugin)
                        turns = [asyncio.run(_turn(app, *case)) for app in own]
                        rounds[name, has_plugin].append(
                            list(map(statistics.mean, zip(*turns, strict=True)))
                        )
        for name in cases:
            stock, ours = (
                list(zip(*rounds[name, side][1:], strict=True)) for side in (False, True)
            )
            yield _row(name + title, "req/s", stock[0], ours[0], is_a_cost=False)
            yield _row(name + title, "microseconds of CPU", stock[1], ours[1], is_a_cost=True)
        serve.shutdown()
