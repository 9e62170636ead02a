"""Budgets and priorities, from each source to each queue."""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import ray
import requests
from fastapi import FastAPI, Request
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import BackPressureError
from ray.serve.generated import serve_pb2, serve_pb2_grpc
from ray.serve.request_router import RequestRouter
from starlette.responses import StreamingResponse

import serve_ext
from testkit.actors import inside, replicas
from testkit.apps import QUICK_EXIT, payload
from testkit.cluster import metrics, plugin_active, wait_until
from tests.cluster.helpers import BEFORE_A_RELEASE, HAPROXY, doctor, proxies

both_ways = pytest.mark.parametrize(
    "bundle", [False] if HAPROXY else [True, pytest.param(False, marks=BEFORE_A_RELEASE)]
)
TIMEOUT, PRIORITY = "x-request-timeout-seconds", "x-request-priority"


def deployment(definition, bundle=False, admission=None, **options):
    configure = serve_ext.options(transport={"bundle": bundle}, admission=admission)
    return configure(serve.deployment(**QUICK_EXIT, **options)(definition))


def got(response):
    return response.result(timeout_s=60)


def terms_here():

    from serve_ext._core.request import PRIORITIES, terms_in_force

    return [serve_ext.time_left(), PRIORITIES[terms_in_force().priority]]


class Stage:
    """Answers with the terms that it and each later stage see."""

    def __init__(self, callee=None):
        self.callee = callee

    async def __call__(self, request=None):
        seen = [terms_here()]
        await asyncio.sleep(0.2)
        seen += await (self.callee.remote() if self.callee else self.model(None))
        is_grpc = isinstance(request, serve_pb2.UserDefinedMessage)
        return serve_pb2.UserDefinedResponse(greeting=json.dumps(seen)) if is_grpc else seen

    @serve.batch
    async def model(self, items):
        return [[terms_here()]] * len(items)


def carried(call):
    """The budget at the first stage and the priority, if they reached the batch handler whole."""
    start, seen = time.monotonic(), call()
    took_s = time.monotonic() - start
    left, priorities = zip(*seen, strict=True)
    assert len(seen) == 4
    assert len(set(priorities)) == 1
    if left[0] is None:
        assert set(left) == {None}
        return None, priorities[0]
    # It has lost the three stages' 0.2 s each, to the millisecond, and no more than the call took.
    assert 0.597 <= left[0] - left[-1] <= took_s
    return round(left[0], -2), priorities[0]


@pytest.mark.smoke
@both_ways
def test_each_source_of_a_budget_and_a_priority_reaches_the_last_of_three_stages(cluster, bundle):
    last = deployment(Stage, bundle, name="Last").bind()
    middle = deployment(Stage, bundle, name="Middle").bind(last)
    handle = serve.run(deployment(Stage, bundle, name="First").bind(middle))

    def by_http(**headers):
        return carried(lambda: requests.get(cluster.url, headers=headers, timeout=60).json())

    assert carried(lambda: got(handle.remote())) == by_http() == (None, "normal")
    with serve_ext.request(priority="high", timeout_s=300):
        assert carried(lambda: got(handle.remote())) == (300, "high")
    assert by_http(**{TIMEOUT: "200", PRIORITY: "Low"}) == (200, "low")
    assert by_http(**{TIMEOUT: "soon", PRIORITY: "high"}) == (None, "normal")
    with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
        call = serve_pb2_grpc.UserDefinedServiceStub(channel).__call__
        message, how = (
            serve_pb2.UserDefinedMessage(),
            {"timeout": 400, "metadata": [(PRIORITY, "low")]},
        )
        assert carried(lambda: json.loads(call(message, **how).greeting)) == (400, "low")


@pytest.mark.slow
def test_the_least_budget_counts(ray_cluster):
    serve.shutdown()
    serve.start(
        http_options={"host": "127.0.0.1", "port": ray_cluster.port, "request_timeout_s": 300}
    )
    try:

        async def report(_=None):
            left_s, priority = terms_here()
            return [round(left_s, -2), priority]

        options = {"timeout_s": 400, "priority_header": "any"}
        handle = serve.run(deployment(report, admission=options).bind())

        def by_http(**headers):
            return requests.get(ray_cluster.url, headers=headers, timeout=60).json()

        assert by_http(**{PRIORITY: "high"}) == [300, "high"]
        assert by_http(**{TIMEOUT: "100"}) == [100, "normal"]
        assert got(handle.remote()) == [400, "normal"]
        for asked, least in ((200, 200), (900, 400)):
            with serve_ext.request(timeout_s=asked):
                assert got(handle.remote()) == [least, "normal"]
    finally:
        serve.shutdown()


class Gated:
    """Each call runs until a file of its name exists, and leaves a trace in a log."""

    def __init__(self, folder):
        self.folder = folder

    async def __call__(self, request):
        name = await payload(request)
        self._note(name)
        try:
            while not ((self.folder / name).exists() or (self.folder / "all").exists()):
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self._note(f"cancelled-{name}")
            raise
        return name

    async def stream(self, name):
        yield "first"
        yield await self(name)

    async def detach(self, name):
        """Work that outlives its request."""

        async def later():
            await self(name)
            self._note(f"left-{serve_ext.time_left()}")

        self.task = asyncio.ensure_future(later())

    def _note(self, word):
        with (self.folder / "log").open("a") as log:
            log.write(f"{word}\n")


class Gates:
    def __init__(self, folder):
        self.folder = folder
        self.reset()

    def reset(self):
        for path in self.folder.iterdir():
            path.unlink()
        (self.folder / "log").touch()

    def open(self, name="all"):
        (self.folder / name).touch()

    def log(self):
        return (self.folder / "log").read_text().split()

    def wait_for(self, word):
        wait_until(lambda: word in self.log())


@pytest.fixture
def gates(tmp_path):
    yield (made := Gates(tmp_path))
    made.open()


def waiting_in_routers():
    rows = sys.modules["serve_ext._core.stats"].STATS.snapshot()
    return sum(row["queued"] for row in rows if row["name"] == "router")


def queue_up(handle, names):
    """Sends each with the priority that its name begins with."""
    responses = []
    for name in names:
        with serve_ext.request(priority=name.rstrip("0123456789")):
            responses.append(handle.remote(name))
    wait_until(lambda: waiting_in_routers() == len(names))
    return responses


@both_ways
def test_a_routers_queue_serves_and_drops_by_priority(cluster, gates, bundle):
    options = {"max_ongoing_requests": 1, "max_queued_requests": 5}
    handle = serve.run(deployment(Gated, bundle, **options).bind(gates.folder))
    handle.remote("first")
    gates.wait_for("first")
    queued = queue_up(handle, ["low1", "low2", "normal1", "low3", "normal2"])
    with serve_ext.request(priority="high"):
        urgent = [handle.remote("high1"), handle.remote("high2")]
    with serve_ext.request(priority="low"):
        dropped = [queued.pop(3), queued.pop(1), handle.remote("low4")]
    for response in dropped:
        with pytest.raises(BackPressureError):
            got(response)
    gates.open()
    assert all(map(got, queued + urgent))
    assert gates.log() == ["first", "high1", "high2", "normal1", "normal2", "low1"]


class AnyReplica(RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request=None):
        return [candidate_replicas]

    def initialize_state(self, **kwargs):
        pass


@pytest.mark.parametrize("kind", ["model id"] if HAPROXY else ["model id", "own router"])
@pytest.mark.slow
def test_requests_that_need_a_replica_of_their_own_are_ordered_too(cluster, gates, kind):
    options = {"request_router_config": RequestRouterConfig(request_router_class=AnyReplica)}
    options = options if kind == "own router" else {}
    handle = serve.run(deployment(Gated, max_ongoing_requests=1, **options).bind(gates.folder))
    handle = handle.options(multiplexed_model_id="m") if kind == "model id" else handle
    handle.remote("first")
    gates.wait_for("first")
    queued = queue_up(handle, [*(f"low{n}" for n in range(8)), "high"])
    gates.open()
    assert all(map(got, queued))
    # A search for a model's replica serves its own request. Two such were under way, and each of
    # them races with the search that follows it.
    first, *order = gates.log()
    assert (first, sorted(order)) == ("first", ["high", *(f"low{n}" for n in range(8))])
    if kind == "own router":
        assert order == sorted(order)
    else:
        assert order[0] in ("low0", "low1")
        assert order.index("high") < order.index("low3")


@pytest.mark.smoke
@pytest.mark.core
def test_a_header_orders_requests_in_the_proxy_or_under_haproxy_in_the_replica(cluster, gates):
    serve.run(deployment(Gated, max_ongoing_requests=1).bind(gates.folder))

    def waiting():
        if not HAPROXY:
            return inside(proxies()[0], waiting_in_routers)
        count = replicas("Gated")[0].__ray_call__.remote(
            lambda actor: actor._replica_impl._num_queued_requests
        )
        return ray.get(count)

    def post(name):
        return requests.post(cluster.url, json=name, headers={PRIORITY: name}, timeout=60).text

    with ThreadPoolExecutor(3) as pool:
        pool.submit(post, "first")
        gates.wait_for("first")
        for count, name in enumerate(["low", "normal"], 1):
            pool.submit(post, name)
            wait_until(lambda count=count: waiting() == count)
        gates.open()
    assert gates.log() == ["first", "normal", "low"]


@both_ways
@pytest.mark.slow
def test_a_budget_that_runs_out_is_a_timeout_and_cancels_the_work(cluster, gates, bundle):
    app = deployment(Gated, bundle, {"timeout_s": 3}, max_ongoing_requests=1)
    handle = serve.run(app.bind(gates.folder))
    gates.open("quick")
    in_time = handle.remote("quick")
    gates.wait_for("quick")
    running = handle.remote("runs")
    gates.wait_for("runs")
    with serve_ext.request(timeout_s=0.2), pytest.raises(TimeoutError):
        handle.remote("waits").result()
    with pytest.raises(TimeoutError, match=r"budget|resolving"):
        running.result()
    gates.wait_for("cancelled-runs")
    assert "waits" not in gates.log()
    assert in_time.result() == "quick"

    async def stream():
        with serve_ext.request(timeout_s=2):
            chunks = handle.options(stream=True).stream.remote("streams")
        assert await anext(chunks) == "first"
        await anext(chunks)

    with pytest.raises(TimeoutError):
        asyncio.run(stream())
    gates.wait_for("cancelled-streams")
    assert requests.post(cluster.url, json="http", timeout=60).status_code == 408
    gates.wait_for("cancelled-http")

    got(handle.detach.remote("background"))
    gates.open("background")
    gates.wait_for("left-None")
    with plugin_active(False), pytest.raises(TimeoutError, match="budget"):
        handle.remote("stock caller").result()


@both_ways
@pytest.mark.slow
def test_a_request_that_is_shed_gets_rays_backpressure_and_is_counted(cluster, bundle):
    api = FastAPI()

    @serve.ingress(api)
    class Model:
        @serve.batch(max_batch_size=1)
        async def predict(self, seconds):
            await asyncio.sleep(seconds[0])
            return seconds

        @api.post("/")
        async def run(self, seconds: float):
            return await self.predict(seconds)

    options = {"max_ongoing_requests": 2, "backpressure_config": {"status_code": 429}}
    name = f"shed-{bundle}"
    handle = serve.run(deployment(Model, bundle, {"shed": True}, **options).bind(), name=name)
    for _ in range(3):
        got(handle.run.remote(1))

    def ongoing(count):
        look = lambda actor: actor._replica_impl._semaphore._value  # noqa: E731
        return ray.get(replicas("Model", name)[0].__ray_call__.remote(look)) == count

    held = [handle.run.remote(60)]
    wait_until(lambda: ongoing(1))
    headers = {TIMEOUT: "5", PRIORITY: "low"}
    answer = requests.post(cluster.url, params={"seconds": 1}, headers=headers, timeout=60)
    assert answer.status_code == 429
    held.append(handle.run.remote(60))
    wait_until(lambda: ongoing(2))
    with serve_ext.request(timeout_s=2), pytest.raises(BackPressureError) as caught:
        got(handle.run.remote(1))
    assert caught.value.status_code == 429
    for said in answer.text, caught.value.message:
        assert "admission.shed is on" in said
        assert "max_queued_requests" not in said
    for response in held:
        response.cancel()

    if bundle:
        report = json.loads(doctor("--format=json", RAY_ADDRESS=cluster.address).stdout)
        row = {"queue": "batch", "priority": "low", "passed_over": 0, "refused": 1, "late": 0}
        assert report["deployments"][0]["admission"] == [row]
        wanted = (f'"{name}"', 'outcome="refused"', 'priority="low"', "serve_ext_admission")
        wait_until(lambda: any(all(w in line for w in wanted) for line in metrics().splitlines()))


@pytest.mark.slow
def test_once_callers_keep_hanging_up_the_newest_is_served_first(cluster, gates):
    handle = serve.run(deployment(Gated, max_ongoing_requests=1).bind(gates.folder))
    handle.remote("normal0")
    gates.wait_for("normal0")
    queued = queue_up(handle, [f"normal{n}" for n in range(1, 10)])
    time.sleep(4)
    for step in range(3):
        waiting = waiting_in_routers()
        queued.pop().cancel()
        wait_until(lambda waiting=waiting: waiting_in_routers() == waiting - 1)
        if step < 2:
            gates.open(f"normal{step}")
            gates.wait_for(f"normal{step + 1}")
    queued.append(handle.remote("newest"))
    wait_until(lambda: waiting_in_routers() == 5)
    gates.open()
    assert all(map(got, queued))
    assert gates.log()[3] == "newest"


@pytest.mark.parametrize("way", ["dispatch", "broadcast"])
def test_dispatch_and_broadcast_keep_the_budget_and_count_once(cluster, gates, way):
    class Both(Gated):
        async def terms(self, _):
            return terms_here()

    async def call(method, argument):
        if way == "broadcast":
            return (await handle.broadcast(method, argument).results_async())[0]
        chosen = handle.options(method_name=method)
        async with chosen.choose_replica(argument) as selection:
            return await chosen.dispatch(selection, argument)

    def counted():
        rows = sys.modules["serve_ext._core.stats"].STATS.snapshot()
        (sample,) = (row["sample"] for row in rows if row["name"] == "load")
        return sample["offered"], sample["begun"]

    handle = serve.run(deployment(Both).bind(gates.folder))
    with serve_ext.request(timeout_s=50, priority="low"):
        left_s, priority = asyncio.run(call("terms", None))
    assert (30 < left_s < 50, priority) == (True, "low")
    wait_until(lambda: inside(replicas("Both")[0], counted)[1])
    assert inside(replicas("Both")[0], counted) == (1, 1)
    with serve_ext.request(timeout_s=1), pytest.raises(TimeoutError):
        asyncio.run(call("__call__", "slow"))
    gates.wait_for("cancelled-slow")


def test_a_budget_that_runs_out_in_a_route_gives_408_and_the_apps_own_timeout_500(cluster):
    api = FastAPI()

    class Waits:
        @serve.batch(max_batch_size=1)
        async def predict(self, _):
            await asyncio.sleep(5)

        async def wait(self, is_own):
            if is_own:
                raise TimeoutError("the database")
            with serve_ext.request(timeout_s=0.1):
                await self.predict(0)

    @serve.ingress(api)
    class Routed(Waits):
        @api.post("/")
        async def route(self, request: Request):
            await self.wait(await request.json())

    class Plain(Waits):
        async def __call__(self, request):
            await self.wait(await request.json())

    for kind in Routed, Plain:
        serve.run(serve.deployment(kind, **QUICK_EXIT).bind())
        late, own = (requests.post(cluster.url, json=each, timeout=60) for each in (False, True))
        assert (late.status_code, own.status_code) == (408, 500)
        assert "budget ran out" in late.text


def test_an_apps_middleware_sees_a_timeout_in_a_stream(cluster):
    class Noting:
        def __init__(self, app):
            self.app = app

        async def __call__(self, scope, receive, send):
            try:
                await self.app(scope, receive, send)
            except TimeoutError as error:
                await send({"type": "http.response.body", "body": f", then {error}".encode()})

    api = FastAPI()
    api.add_middleware(Noting)

    @serve.ingress(api)
    class Streams:
        @api.get("/")
        async def route(self):
            async def chunks():
                yield "a chunk"
                raise TimeoutError("the database")

            return StreamingResponse(chunks())

    serve.run(deployment(Streams).bind())
    assert requests.get(cluster.url, timeout=60).text == "a chunk, then the database"
