"""Server CPU for each request and each streamed chunk, when the model costs almost nothing.

Both copies of an app have their limits set by hand and Serve's default logging. The CPU is that of
every process of the cluster, less what they use when idle, and for a handle the caller's too.
"""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

import psutil
from ray import serve
from ray.serve._private import constants
from starlette.responses import StreamingResponse

from benchmarks.report import Row
from testkit import apps
from testkit.cluster import Cluster, plugin_active

CLIENTS, CHUNKS, STEP_S = 128, 50, 0.002
_TURNS, _WARM_UP_S, _TURN_S = 3, 1.5, 3.0
# Stock's cost over ours: in Ray's default mode, and in throughput mode.
_TARGETS = {
    ("request", "by HTTP"): (12, 1.8),
    ("request", "through an ingress"): (8, 2.2),
    ("request", "by handle"): (5, 2.2),
    ("chunk", "by HTTP"): (2.5, 1),
    ("chunk", "through an ingress"): (10, 1.8),
    ("chunk", "by handle"): (8, 2.5),
}
# It makes requests until it is told to stop, and reports each answer or chunk.
Client = Callable[[Callable[[int], bool]], Awaitable[None]]


def _app(has_ingress: bool) -> Any:
    deployment = serve.deployment(max_ongoing_requests=CLIENTS, **apps.QUICK_EXIT)

    class Model:
        @serve.batch(max_batch_size=64)
        async def run(self, items):
            await asyncio.sleep(STEP_S)
            return ["answer"] * len(items)

        @serve.batch(max_batch_size=64)
        async def steps(self, items):
            for _ in range(CHUNKS):
                await asyncio.sleep(STEP_S)
                yield ["token "] * len(items)

        async def tokens(self, item):
            async for token in self.steps(item):
                yield token

        async def __call__(self, request):
            body = await request.body()
            return StreamingResponse(self.steps(body)) if body == b"chunk" else await self.run(body)

    class Ingress:
        def __init__(self, model):
            self.model, self.streams = model, model.options(stream=True)

        async def relay(self, body):
            async for chunk in self.streams.tokens.remote(body):
                yield chunk

        async def __call__(self, request):
            if (body := await request.body()) == b"chunk":
                return StreamingResponse(self.relay(body))
            return await self.model.run.remote(body)

    model = deployment(Model).bind()
    return deployment(Ingress).bind(model) if has_ingress else model


def _over_http(port: int, name: str, unit: str) -> Client:
    """On a bare socket, so that it takes little of the machine from the server."""
    request = f"POST /{name} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(unit)}\r\n\r\n{unit}"

    async def client(goes_on: Callable[[int], bool]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        answers = 0
        while goes_on(answers):
            writer.write(request.encode())
            reply = await reader.readuntil(b"\r\n0\r\n\r\n")
            assert reply.startswith(b"HTTP/1.1 200"), reply
            answers = reply.count(b"token ") or 1
        writer.close()

    return client


def _by_handle(name: str, unit: str) -> Client:
    # Not one of Serve's cached handles, as in throughput mode it ends with this event loop.
    handle = serve.handle.DeploymentHandle("Model", name)
    handle._init(_run_router_in_separate_loop=constants.RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP)

    async def client(goes_on: Callable[[int], bool]) -> None:
        answers = 0
        while goes_on(answers):
            if unit == "chunk":
                answers = len([_ async for _ in handle.options(stream=True).tokens.remote(0)])
            else:
                answers = await handle.run.remote(0) == "answer"

    return client


def _cpu_s(with_caller: bool) -> float:
    total = 0.0
    for process in [*psutil.Process().children(recursive=True), *[psutil.Process()] * with_caller]:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


async def _turn(client: Client, seconds: float, with_caller: bool, idle: float) -> float:
    """Microseconds for each. It runs from rest to rest, so no work is half counted."""
    # One request first, as a router that has been without our hooks must greet its replica again.
    await client(lambda answers: not answers)
    before, start, done = _cpu_s(with_caller), time.monotonic(), 0

    def goes_on(answers: int) -> bool:
        nonlocal done
        done += answers
        return time.monotonic() < start + seconds

    await asyncio.wait_for(asyncio.gather(*(client(goes_on) for _ in range(CLIENTS))), 120)
    # Logs and metrics are written a little later.
    await asyncio.sleep(0.3)
    return 1e6 * (_cpu_s(with_caller) - before - idle * (time.monotonic() - start)) / done


async def _compare(port: int, unit: str, way: str) -> Row:
    names, with_caller = {False: "stock", True: "ours"}, way == "by handle"
    costs, clients = {False: [], True: []}, {}
    for plugin, name in names.items():
        with plugin_active(plugin):
            clients[plugin] = (
                _by_handle(name, unit) if with_caller else _over_http(port, name, unit)
            )
            await _turn(clients[plugin], _WARM_UP_S, with_caller, 0)
    before = _cpu_s(with_caller)
    await asyncio.sleep(2)
    idle = (_cpu_s(with_caller) - before) / 2
    for order in islice(cycle([(False, True), (True, False)]), _TURNS):
        for plugin in order:
            # Stock runs with our hooks taken out of this process.
            with plugin_active(plugin):
                costs[plugin].append(await _turn(clients[plugin], _TURN_S, with_caller, idle))
    target = _TARGETS[unit, way][constants.RAY_SERVE_THROUGHPUT_OPTIMIZED]
    figures = (statistics.median(costs[plugin]) for plugin in names)
    return Row(f"{unit} {way}", "CPU microseconds", *figures, target, is_a_cost=True)


def costs(cluster: Cluster) -> Iterator[Row]:
    for ways in ("by HTTP", "by handle"), ("through an ingress",):
        cluster.start_serve()
        for plugin, name in (False, "stock"), (True, "ours"):
            with plugin_active(plugin):
                serve.run(_app(len(ways) == 1), name=name, route_prefix=f"/{name}")
        for way in ways:
            for unit in "request", "chunk":
                yield asyncio.run(_compare(cluster.port, unit, way))
        serve.shutdown()
