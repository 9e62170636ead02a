"""What the plugin costs where it cannot help, against stock with its limit set by hand.

The two sides take short turns, as the machine's speed drifts, and each has two copies of the app,
as two copies of one app can differ by their memory's layout. A figure is the mean of the rounds'
ratios, with its 95% interval. CPU is that of the caller, Serve's proxy and the side's replica.
"""

import asyncio
import math
import os
import statistics
import time
from collections.abc import Iterator
from contextvars import Context
from typing import Any, NamedTuple

import numpy as np
from ray import serve
from ray.serve._private.constants import RAY_SERVE_USE_GRPC_BY_DEFAULT
from starlette.responses import StreamingResponse

from benchmarks.report import Row
from testkit import actors, apps, load
from testkit.cluster import Cluster, plugin_active

_TURN_S, _COPIES, _WARM_UP_ROUNDS = 0.15, 2, 3
_ROUNDS = int(os.environ.get("ROUNDS", 16))


class _App(NamedTuple):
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

    async def make_array(self, size):
        return np.ones(size, np.uint8)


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
        # Unlike bytes, these could be overwritten, so the plugin copies them.
        cases["results that are arrays of 1 MB"] = 4, _by_handle("make_array", 10**6)
        cases["results that are arrays of 3 KB"] = 1, _by_handle("make_array", 3000)
        # Ray's gRPC transport carries 4 MB at most.
        for size in (1,) if RAY_SERVE_USE_GRPC_BY_DEFAULT else (1, 20):
            cases[f"arguments of {size} MB"] = 4, _by_handle("length", b"x" * size * 10**6)
    return cases


def _cpu_s(pids: list[int]) -> float:
    """By the clock that Linux keeps for each process, which is exact."""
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


class _Caller:
    """The clients of one side, in a process that has the plugin only if that side does."""

    def __init__(self, served: list[_App]) -> None:
        self._served = [each._replace(pids=[os.getpid(), *each.pids]) for each in served]

    async def __call__(self, is_batched: bool, case: str) -> list[float]:
        # A task of its own, as a background job would be, which works for no request.
        turns = [
            await Context().run(asyncio.ensure_future, _turn(app, *_cases(is_batched)[case]))
            for app in self._served
        ]
        return list(map(statistics.mean, zip(*turns, strict=True)))


def _side(cluster: Cluster, kind: Any, has_plugin: bool) -> Any:
    """Deploys one side's copies of the app, and returns the handle of their caller."""
    # Stock's replicas import this module, and with it the plugin.
    switch = {"SERVE_EXT_DISABLE": "" if has_plugin else "1"}
    options = {"ray_actor_options": {"runtime_env": {"env_vars": switch}}, **apps.QUICK_EXIT}
    served = []
    with plugin_active(has_plugin):
        for name in (f"{has_plugin}{number}" for number in range(_COPIES)):
            model = serve.deployment(kind(), name="Model", max_ongoing_requests=128, **options)
            handle = serve.run(model.bind(), name=name, route_prefix=f"/{name}")
            processes = *actors.proxies().values(), *actors.replicas("Model", name)
            pids = [actors.inside(each, os.getpid) for each in processes]
            served.append(_App(handle, f"{cluster.url}/{name}", pids))
        caller = serve.deployment(_Caller, **options).bind(served)
        return serve.run(caller, name=f"caller{has_plugin}", route_prefix=None)


def _row(case: str, unit: str, stock: list[float], ours: list[float], is_a_cost: bool) -> Row:
    logs = [math.log(b / a) * (-1 if is_a_cost else 1) for a, b in zip(stock, ours, strict=True)]
    mean, error = statistics.mean(logs), 2.13 * statistics.stdev(logs) / math.sqrt(len(logs))
    unit += f" ({math.exp(mean - error):.2f} to {math.exp(mean + error):.2f})"
    means = map(statistics.geometric_mean, (stock, ours))
    return Row(case, unit, *means, at_least=0.97, is_a_cost=is_a_cost)


def lone_costs(cluster: Cluster) -> Iterator[Row]:
    """ROUNDS sets their number, and CASE runs only the cases whose names contain it."""
    for title, kind in ("", _batched), (", not batched", lambda: _Unbatched):
        cluster.start_serve()
        callers = [_side(cluster, kind, has_plugin) for has_plugin in (False, True)]
        for name in (each for each in _cases(not title) if os.environ.get("CASE", "") in each):
            rounds = {0: [], 1: []}
            for number in range(_WARM_UP_ROUNDS + _ROUNDS):
                for side in (0, 1)[:: -1 if number % 2 else 1]:
                    rounds[side].append(callers[side].remote(not title, name).result())
            stock, ours = (
                list(zip(*rounds[side][_WARM_UP_ROUNDS:], strict=True)) for side in rounds
            )
            yield _row(name + title, "req/s", stock[0], ours[0], is_a_cost=False)
            yield _row(name + title, "microseconds of CPU", stock[1], ours[1], is_a_cost=True)
        serve.shutdown()
