"""The soak: mixed load on two nodes, while things break.

Fails if a request gets a wrong answer or none, if a stock app on the same proxies misses an
update, if a slow model loses a request to a redeploy or a scale-down, or if memory or tasks grow
from the first round to the last.
"""

import asyncio
import itertools
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import aiohttp
import ray
import requests
from ray import serve
from ray.serve.exceptions import RayServeException
from starlette.responses import StreamingResponse

import serve_ext
from testkit import faults, vitals
from testkit.actors import controller, inside, proxies, replicas
from testkit.apps import QUICK_EXIT, batched, payload
from testkit.cluster import Cluster, plugin_active, wait_until

HANG_S = 120
MOST_GROWTH = {"MiB": 30, "tasks": 10, "our objects": 100}
_BAD_ITEM = "a bad item"


def model(num_replicas: int = 2, max_s: float = 1, **options):
    @serve_ext.options(deadline={"max_s": max_s})
    @serve.deployment(num_replicas=num_replicas, **QUICK_EXIT, **options)
    class Model:
        @serve_ext.batch(max_batch_size=2, isolate_errors=True, length_fn=lambda n: n % 7)
        async def double(self, numbers):
            await asyncio.sleep(0.1)
            if os.environ.get("FAULT") or any(number % 17 == 0 for number in numbers):
                raise ValueError(_BAD_ITEM)
            return [2 * number for number in numbers]

        @serve.batch(max_batch_size=2)
        async def repeat(self, numbers):
            for _ in range(3):
                yield [f"{number}," for number in numbers]
                await asyncio.sleep(0.03)

        async def __call__(self, request):
            kind, number = await payload(request)
            if kind == "stream":
                return StreamingResponse(self.repeat(number))
            return await self.double(number)

    return Model.bind()


def bystander(version: int):
    return serve.deployment(name="Bystander", **QUICK_EXIT)(lambda request: version).bind()


class Load:
    """Clients on a thread of their own, which can be paused so that idle processes are measured."""

    def __init__(self, urls: list[str]) -> None:
        self.outcomes: Counter[str] = Counter()
        self.latest_fault = "none"
        self._urls = urls
        self._handle = serve.get_app_handle("victim")
        self._numbers = itertools.count(1)

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=asyncio.run, args=(self._clients(stop),))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    async def _clients(self, stop: threading.Event) -> None:
        async def client(chance: random.Random) -> None:
            while not stop.is_set():
                kind = chance.choice(["unary", "stream", "handle", "disconnect"])
                url = chance.choice(self._urls) + chance.choice(["/victim", "/steady"])
                request = self._request(session, kind, url, next(self._numbers))
                patience_s = chance.uniform(0, 0.1) if kind == "disconnect" else HANG_S
                task = asyncio.ensure_future(request)
                sent = f'{kind} request for {url}, sent after "{self.latest_fault}"'
                await asyncio.wait([task], timeout=patience_s)
                if task.done():
                    self.outcomes["explicit error" if task.cancelled() else task.result()] += 1
                elif kind == "disconnect":
                    self.outcomes["disconnected"] += 1
                else:
                    self.outcomes["HUNG"] += 1
                    print(f"HUNG: {sent}", await asyncio.to_thread(vitals.all_stacks), sep="\n")
                task.cancel()
                await asyncio.sleep(0.1)

        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(client(random.Random(seed)) for seed in range(10)))

    async def _request(
        self, session: aiohttp.ClientSession, kind: str, url: str, number: int
    ) -> str:
        streams = kind == "stream" or (kind == "disconnect" and number % 2)
        try:
            if kind == "handle":
                answer = str(await self._handle.remote(["unary", number]))
            else:
                body = ["stream" if streams else "unary", number]
                async with session.post(url, json=body, raise_for_status=True) as response:
                    answer = await response.text()
        except (aiohttp.ClientError, ray.exceptions.RayError, RayServeException):
            return "explicit error"
        except Exception as error:
            # Over gRPC, a handle raises the handler's own exception.
            return "explicit error" if str(error) == _BAD_ITEM else f"UNEXPECTED {error!r}"
        expected = f"{number}," * 3 if streams else str(2 * number)
        return "right" if answer == expected else f"WRONG {answer!r} for {expected!r}"


def _replica(app: str):
    return replicas("Model", app)[0]


def _proxy(on_head: bool):
    head = ray.get_runtime_context().get_node_id()
    (node,) = [
        each["NodeID"]
        for each in ray.nodes()
        if each["Alive"] and (each["NodeID"] == head) == on_head
    ]

    # A controller that has just restarted lists none at first.
    return wait_until(lambda: proxies().get(node))


def _deploy(app, name: str) -> None:
    serve.run(app, name=name, route_prefix=f"/{name}")


def _faults(number: int) -> dict[str, Callable[[], object]]:
    def freeze():
        with faults.frozen(inside(_replica("victim"), os.getpid)):
            time.sleep(3)

    def break_a_replica():
        faults.break_replica(replica := _replica("victim"), "fails")
        time.sleep(8)
        faults.break_replica(replica, "")

    def remove_plugin():
        with plugin_active(False):
            _deploy(model(num_replicas=1), "victim")

    return {
        "break a replica": break_a_replica,
        "freeze a replica": freeze,
        "kill a replica": lambda: ray.kill(_replica("victim")),
        "restart the controller": lambda: ray.kill(controller(), no_restart=False),
        "restart a proxy": lambda: ray.kill(_proxy(on_head=True)),
        "scale down and remove the plugin": remove_plugin,
        "scale up with new options": lambda: _deploy(model(max_s=2 + number), "victim"),
    }


def _footprints() -> dict[str, dict[str, int]]:
    """Of the processes that live through the whole run."""
    time.sleep(3)
    actors = {"proxy": _proxy(on_head=False), "replica": _replica("steady")}
    remote = {name: inside(actor, vitals.footprint) for name, actor in actors.items()}
    return {**remote, "driver": vitals.footprint()}


def _serves(url: str, version: int) -> bool:
    with suppress(requests.RequestException):
        return requests.get(f"{url}/bystander", timeout=10).text == str(version)
    return False


def _slow_model(num_replicas: int, item_s: float):
    options = {"num_replicas": num_replicas, "graceful_shutdown_timeout_s": 4}
    # With a version, Serve keeps the replicas when only their number changes.
    app = batched(lambda items: item_s * len(items), **options)
    app._bound_deployment._version = str(item_s)
    return app


def _lost_by_a_slow_model(url: str) -> int:
    """Each replica would need 13 s to drain the limit that we size, and Serve gives it 4."""
    stop, failures = threading.Event(), []

    def client() -> None:
        while not stop.is_set():
            if not requests.post(f"{url}/slow", json=0, timeout=HANG_S).ok:
                failures.append(1)

    _deploy(_slow_model(2, 0.2), "slow")
    with ThreadPoolExecutor(64) as threads:
        clients = [threads.submit(client) for _ in range(64)]
        try:
            # A cold replica admits a full batch, as it cannot know how long that takes.
            time.sleep(14)
            for change in ((1, 0.2), (1, 0.01)):
                _deploy(_slow_model(*change), "slow")
        finally:
            stop.set()
    for each in clients:
        each.result()
    serve.delete("slow")
    return len(failures)


def soak(cluster: Cluster, rounds: int) -> list[str]:
    """Returns what went wrong."""
    footprints = []
    with cluster.second_node() as second_url:
        urls = [cluster.url, second_url]
        _deploy(
            model(1, max_ongoing_requests=2, ray_actor_options={"resources": {"second": 1}}),
            "steady",
        )
        _deploy(model(), "victim")
        load, versions = Load(urls), itertools.count()
        for number in range(rounds):
            with load.running():
                for index, (name, fault) in enumerate(_faults(number).items()):
                    print(f"round {number + 1}: {name}", flush=True)
                    load.latest_fault = name
                    fault()
                    time.sleep(2)
                    if index % 2:
                        with plugin_active(False):
                            _deploy(bystander(version := next(versions)), "bystander")
                        wait_until(lambda v=version: all(_serves(url, v) for url in urls), HANG_S)
            footprints.append(_footprints())
            print(dict(load.outcomes), footprints[-1], sep="\n", flush=True)
        for name in ("steady", "victim", "bystander"):
            serve.delete(name)

    print("redeploy and scale down a slow model", flush=True)
    load.outcomes += Counter({"lost by a slow model": _lost_by_a_slow_model(cluster.url)})
    fine = ("right", "explicit error", "disconnected")
    problems = [f"{count} x {what}" for what, count in load.outcomes.items() if what not in fine]
    if load.outcomes["right"] < 2 * load.outcomes["explicit error"]:
        problems.append("over a third of the requests failed")
    for process, first in footprints[0].items():
        for unit, most in MOST_GROWTH.items():
            if footprints[-1][process][unit] > first[unit] + most:
                problems.append(
                    f"{process} grew from {first[unit]} to {footprints[-1][process][unit]} {unit}"
                )
    return problems
