"""The same apps give the same outcomes with bundles and without."""

import asyncio
import json
import os
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import ray
import requests
from fastapi import FastAPI, Request, WebSocket
from ray import serve
from ray.exceptions import ActorDiedError, RayTaskError
from ray.serve.exceptions import RequestCancelledError
from ray.serve.generated import serve_pb2, serve_pb2_grpc
from starlette.responses import StreamingResponse

import serve_ext
from serve_ext._ray.bundles import sending
from testkit.actors import inside, replicas
from testkit.apps import QUICK_EXIT
from testkit.cluster import metrics, wait_until
from testkit.differential.journal import until
from tests.cluster.helpers import BEFORE_A_RELEASE, HAPROXY, bundle_sizes, doctor, in_bundles

pytestmark = pytest.mark.skipif(HAPROXY, reason="Throughput mode keeps Ray's gRPC transport")
both_ways = pytest.mark.parametrize(
    "bundle", [True, pytest.param(False, marks=BEFORE_A_RELEASE)], ids=["bundled", "alone"]
)


def deployment(bundle, **options):
    options = {"max_ongoing_requests": 50, **QUICK_EXIT, **options}
    return lambda definition: serve_ext.options(transport={"bundle": bundle})(
        serve.deployment(**options)(definition)
    )


def bundles_at(name, app="default"):
    return sum(row["count"] for row in bundle_sizes(name, app))


def warm(call, bundle, *names):
    """A router uses Ray's path until a replica has answered its greeting."""
    wait_until(lambda: [call(), all(map(bundles_at, names)) == bundle][1])


def got(response):
    return response.result(timeout_s=60)


class Worker:
    def __init__(self, callee=None):
        self.callee, self.events, self.gates = callee, [], {}

    def echo(self, value=None, **named):
        return named or value

    def seen(self):
        return self.events

    def context(self):
        request = serve.context._get_serve_request_context()
        return request.request_id, serve.get_multiplexed_model_id()

    def make(self, kind):
        if kind == "error":
            raise KeyError("no such thing")
        return {
            "lock": threading.Lock,
            "large": lambda: np.ones(10**6),
            "ref": lambda: [ray.put(7)],
        }[kind]()

    async def wait(self, name):
        self.events.append(f"began {name}")
        try:
            await self.gates.setdefault(name, asyncio.Event()).wait()
        except asyncio.CancelledError:
            self.events.append(f"cancelled {name}")
            raise
        return name

    async def open(self, name):
        self.gates.setdefault(name, asyncio.Event()).set()

    async def relay(self, name):
        return await self.callee.wait.remote(name)

    async def start(self, name, large):
        self.callee.wait.remote(name + "." * large)
        await self.wait(name)

    async def on_actor(self, actor, name):
        return await ray.get_actor(actor, "tests").wait.remote(name)

    def crash(self, path):
        with open(path, "a") as file:
            file.write("ran")
        os._exit(1)


def happened(handle, *events):
    wait_until(lambda: set(events) <= set(got(handle.seen.remote())))


@pytest.mark.smoke
@both_ways
def test_each_call_has_its_own_result_error_and_context(cluster, bundle):
    handle = serve.run(deployment(bundle)(Worker).bind())
    warm(lambda: got(handle.echo.remote()), bundle, "Worker")
    values = [None, 1, 2**80, "é", b"x", (1, [2]), {"a": {1.5}}, KeyError]
    with in_bundles(14 * bundle, "Worker"):
        slow = handle.wait.remote("slow")
        echoes = [handle.echo.remote(value) for value in values]
        error, lock = handle.make.remote("error"), handle.make.remote("lock")
        contexts = [handle.options(multiplexed_model_id=f"m{n}").context.remote() for n in range(3)]
    assert list(map(got, echoes)) == values
    assert list(map(got, contexts)) == [
        (each.request_id, f"m{n}") for n, each in enumerate(contexts)
    ]
    for response, kind in ((error, KeyError), (lock, TypeError)):
        with pytest.raises(kind) as caught:
            got(response)
        assert isinstance(caught.value, RayTaskError)
    with pytest.raises(TimeoutError):
        slow.result(timeout_s=0.01)
    assert got(handle.echo.remote(a=bytearray(b"x"))) == {"a": b"x"}
    assert not got(handle.echo.remote(np.ones(3))).flags.writeable
    large, ref = handle.make.remote("large"), handle.make.remote("ref")
    assert (got(large).sum(), ray.get(got(ref))) == (10**6, [7])
    assert (got(handle.echo.remote(ray.put(3))), got(handle.echo.remote("x" * 10**6))[0]) == (
        3,
        "x",
    )
    with pytest.raises(TypeError):
        got(handle.echo.remote(threading.Lock()))
    handle.open.remote("slow")
    assert got(slow) == got(slow) == "slow"


@both_ways
def test_responses_can_be_passed_on_and_made_references(cluster, bundle):
    handle = serve.run(deployment(bundle)(Worker).bind())
    warm(lambda: got(handle.echo.remote()), bundle, "Worker")
    with in_bundles(5 * bundle, "Worker"):
        pending, passed, dropped = (handle.wait.remote(name) for name in "abc")
        done, failed = handle.echo.remote(1), handle.make.remote("error")
    happened(handle, "began a", "began b", "began c")
    chained = handle.echo.remote(passed)
    assert ray.get(done._to_object_ref_sync()) == 1
    with pytest.raises(KeyError):
        ray.get(failed._to_object_ref_sync())
    if ray.__version__ >= "2.61":  # Before, asking for a reference waits for the result.
        reference = pending._to_object_ref_sync()
        assert ray.wait([reference], timeout=0)[0] == []
    dropped.cancel()
    for name in "ab":
        handle.open.remote(name)
    assert (ray.get(pending._to_object_ref_sync()), got(pending), got(chained)) == ("a", "a", "b")
    happened(handle, "cancelled c")


@both_ways
@pytest.mark.slow
def test_cancelling_a_call_cancels_its_own_children_and_no_others(cluster, bundle):
    callee = deployment(bundle, name="Callee")(Worker).bind()
    handle = serve.run(deployment(bundle)(Worker).bind(callee))
    callee = serve.get_deployment_handle("Callee", "default")
    actor = ray.remote(Worker).options(name=f"plain {bundle}", namespace="tests").remote()
    got(callee.open.remote("warm"))
    warm(lambda: got(handle.relay.remote("warm")), bundle, "Worker", "Callee")
    with in_bundles(4 * bundle, "Worker"), in_bundles(2 * bundle, "Callee"):
        relayed = [handle.relay.remote(name) for name in "ab"]
        direct = [handle.on_actor.remote(f"plain {bundle}", name) for name in "ab"]
    # A large argument takes Ray's path, and its child is bundled all the same.
    alone = handle.relay.remote(large := "c" * 10**5)
    happened(callee, "began a", "began b", f"began {large}")
    wait_until(lambda: len(ray.get(actor.seen.remote())) == 2)
    for response in (relayed[0], direct[0], alone):
        response.cancel()
        with pytest.raises(RequestCancelledError):
            got(response)
    happened(callee, "cancelled a", f"cancelled {large}")
    wait_until(lambda: "cancelled a" in ray.get(actor.seen.remote()))
    # Calls that nobody awaits, in a bundle and then on Ray's path.
    for name, padding in (("d", 0), ("e", 10**5)):
        parent = handle.start.remote(name, padding)
        happened(callee, f"began {name}" + "." * padding)
        parent.cancel()
        happened(callee, f"cancelled {name}" + "." * padding)
    callee.open.remote("b"), actor.open.remote("b")
    assert got(relayed[1]) == got(direct[1]) == "b"


@both_ways
@pytest.mark.slow
def test_a_replica_that_dies_runs_nothing_twice_and_one_that_drains_loses_nothing(
    cluster, bundle, tmp_path
):
    handle = serve.run(deployment(bundle)(Worker).bind())
    warm(lambda: got(handle.echo.remote()), bundle, "Worker")
    with in_bundles(bundle, "Worker"):
        bystander = handle.wait.remote("a")
    happened(handle, "began a")
    for response in (handle.crash.remote(str(tmp_path / "runs")), bystander):
        with pytest.raises(ActorDiedError):
            got(response)
    assert got(handle.echo.remote(1)) == 1
    assert (tmp_path / "runs").read_text() == "ran"

    async def calls(redeploy):
        count = 0
        while not redeploy.done():
            numbers = range(count, count := count + 20)
            assert await asyncio.gather(*map(handle.echo.remote, numbers)) == list(numbers)

    with ThreadPoolExecutor(1) as thread:
        asyncio.run(calls(thread.submit(serve.run, deployment(bundle)(Worker).bind())))


@pytest.mark.smoke
@both_ways
@pytest.mark.core
def test_http_requests(cluster, bundle):
    api = FastAPI()

    @deployment(bundle, max_ongoing_requests=4)
    @serve.ingress(api)
    class Api(Worker):
        @api.post("/echo")
        async def body(self, request: Request):
            return [(await request.body()).decode(), await request.is_disconnected()]

        @api.post("/wait")
        async def wait_for(self, request: Request):
            return await self.wait(await request.json())

        @api.post("/listen")
        async def listen(self, request: Request):
            await request.body()
            self.events.append("listening")
            self.events.append((await request.receive())["type"])

        @api.post("/stream")
        async def stream(self):
            async def chunks():
                yield "first,"
                yield await self.wait("second")

            return StreamingResponse(chunks())

        @api.post("/fail")
        async def fail(self):
            raise KeyError

        @api.websocket("/socket")
        async def talk(self, socket: WebSocket):
            await socket.accept()
            await socket.send_text(await socket.receive_text())

    def post(path, data="", **how):
        return requests.post(cluster.url + path, data=data, timeout=60, **how)

    def leave(path, body, once, header=""):
        with socket.create_connection(("127.0.0.1", cluster.port)) as client:
            head = f"POST {path} HTTP/1.1\r\nHost: a\r\n{header}Content-Length: {len(body)}"
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            happened(handle, once)

    async def talk():
        import aiohttp

        async with aiohttp.ClientSession() as session:
            connection = await session.ws_connect(cluster.url + "/socket")
            await connection.send_str("hello")
            return await connection.receive_str()

    handle = serve.run(Api.bind())
    warm(lambda: post("/echo"), bundle, "Api")
    bodies = [str(n) * n**3 for n in range(60)]
    with ThreadPoolExecutor(20) as threads:
        answers = threads.map(lambda body: post("/echo", body).json(), bodies)
        assert list(answers) == [[body, False] for body in bodies]
    assert post("/echo", iter([b"in ", b"chunks"])).json() == ["in chunks", False]
    assert post("/fail").status_code == 500
    assert asyncio.run(talk()) == "hello"
    with post("/stream", stream=True) as response:
        chunks = response.iter_content(None)
        assert next(chunks) == b"first,"
        handle.open.remote("second")
        assert list(chunks) == [b"second"]
    late = post("/wait", '"late"', headers={"x-request-timeout-seconds": "1"})
    assert late.status_code == 408
    leave("/wait", json.dumps("gone"), "began gone")
    leave("/listen", "x", "listening", "x-request-disconnect-disabled: ?1\r\n")
    happened(handle, "cancelled late", "cancelled gone", "http.disconnect")
    if bundle:
        wait_until(lambda: "serve_ext_bundle_size" in metrics())


@both_ways
def test_grpc_requests(cluster, bundle):
    @deployment(bundle)
    class Greeter:
        def __call__(self, message, grpc_context):
            if message.name == "bad":
                raise KeyError
            grpc_context.set_trailing_metadata([("seen", message.name)])
            return serve_pb2.UserDefinedResponse(greeting=message.name)

        def Streaming(self, message):
            for letter in message.name:
                yield serve_pb2.UserDefinedResponse(greeting=letter)

    serve.run(Greeter.bind())
    with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
        stub, message = serve_pb2_grpc.UserDefinedServiceStub(channel), serve_pb2.UserDefinedMessage
        warm(lambda: stub.__call__(message(name="a"), timeout=60), bundle, "Greeter")
        answer, call = stub.__call__.with_call(message(name="b"), timeout=60)
        assert (answer.greeting, dict(call.trailing_metadata())["seen"]) == ("b", "b")
        assert [each.greeting for each in stub.Streaming(message(name="abc"))] == list("abc")
        with pytest.raises(grpc.RpcError) as caught:
            stub.__call__(message(name="bad"), timeout=60)
        assert caught.value.code() == grpc.StatusCode.INTERNAL


def test_by_default_a_lone_call_takes_rays_path_and_a_lone_http_request_does_not(cluster):
    @serve.deployment(**QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=8)
        async def __call__(self, items):
            return ["done"] * len(items)

    def together():
        assert list(map(got, [handle.remote(number) for number in range(8)])) == ["done"] * 8
        return bundles_at("Model")

    handle = serve.run(Model.bind())
    before = wait_until(together)
    assert [got(handle.remote(number)) for number in range(10)] == ["done"] * 10
    assert bundles_at("Model") == before
    wait_until(lambda: requests.get(cluster.url, timeout=60).ok and bundles_at("Model") > before)


@pytest.mark.slow
def test_by_default_only_apps_that_batch_get_bundles_and_each_request_is_still_counted(cluster):
    @serve.deployment(**QUICK_EXIT)
    class Model:
        @serve.multiplexed(max_num_models_per_replica=3)
        async def load(self, model_id):
            return model_id

        @serve.batch(max_batch_size=16)
        async def __call__(self, numbers):
            model = await self.load(serve.get_multiplexed_model_id())
            return [(model, number) for number in numbers]

    @serve.deployment(**QUICK_EXIT)
    class Ingress:
        def __init__(self, model):
            self.model = model

        async def __call__(self, number):
            return await self.model.options(multiplexed_model_id=f"m{number % 3}").remote(number)

    handle = serve.run(Ingress.bind(Model.bind()), name="batches", route_prefix=None)
    plain = serve.run(serve.deployment(**QUICK_EXIT)(Worker).bind())
    sent = []

    def burst():
        responses = [handle.remote(number) for number in range(30)]
        assert list(map(got, responses)) == [(f"m{n % 3}", n) for n in range(30)]
        sent.extend(each.request_id for each in responses)
        got(plain.echo.remote())
        return bundles_at("Ingress", "batches") and bundles_at("Model", "batches")

    wait_until(burst)
    report = json.loads(doctor("--format=json", RAY_ADDRESS=cluster.address).stdout)
    sizes = {each["name"]: each["mean_bundle_size"] for each in report["deployments"]}
    assert sizes["Worker"] is None
    assert min(sizes["Ingress"], sizes["Model"]) >= 1

    def logged():
        files = (cluster.logs / "serve").glob("replica_batches_Model_*.log")
        lines = [line for path in files for line in path.read_text().splitlines()]
        return sorted(
            line.split(" -- ")[0].split()[-1] for line in lines if "CALL __call__" in line
        )

    def counted():
        pattern = r'^ray_serve_deployment_request_counter_total\{.*application="batches".*\} (.*)'
        return sum(map(float, re.findall(pattern, metrics(), re.MULTILINE)))

    wait_until(lambda: logged() == sorted(sent) and counted() == 2 * len(sent))


@pytest.mark.slow
def test_a_replica_that_stops_taking_bundles_gets_its_requests_by_rays_path(cluster):
    handle = serve.run(deployment(True)(Worker).bind())
    warm(lambda: got(handle.echo.remote()), True, "Worker")
    inside(replicas("Worker")[0], serve_ext.deactivate)
    assert list(map(got, [handle.echo.remote(n) for n in range(20)])) == list(range(20))


@both_ways
def test_an_error_that_cannot_be_encoded_fails_alone_and_spares_the_replica(cluster, bundle):
    class Picky(Worker):
        async def __call__(self, request):
            if (text := await request.json()) != "good":
                raise ValueError(f"unknown text {text}")
            return await self.wait(text)

        def refuse(self, text):
            raise ValueError(text)

    def post(text):
        return requests.post(cluster.url, json=text, timeout=60).status_code

    handle = serve.run(deployment(bundle)(Picky).bind())
    warm(lambda: [post("warm"), got(handle.echo.remote())], bundle, "Picky")
    with ThreadPoolExecutor(10) as threads:
        statuses = threads.map(post, ["good"] * 4 + ["\ud800"] + ["good"] * 4)
        wait_until(lambda: len(got(handle.seen.remote())) == 8)
        handle.open.remote("good")
        assert list(statuses) == [200] * 4 + [500] + [200] * 4
    with pytest.raises(UnicodeEncodeError):
        got(handle.refuse.remote("\ud800"))
    assert len(got(handle.seen.remote())) == 8


def test_a_fault_of_ours_while_sending_never_runs_a_request_twice(cluster, mocker, faults):
    handle = serve.run(deployment(True)(Worker).bind())
    got(handle.open.remote("once"))
    warm(lambda: got(handle.echo.remote()), True, "Worker")
    mocker.patch.object(sending, "BundledResult", side_effect=KeyError)
    assert got(handle.wait.remote("once")) == "once"
    mocker.stopall()
    assert got(handle.seen.remote()) == ["began once"]
    faults.remove("bundling a request")


def test_the_results_of_a_requests_finished_tasks_are_not_kept(cluster):
    class Maker(Worker):
        async def __call__(self):
            actor = ray.get_actor("maker", "tests")
            made = [actor.make.remote("large") for _ in range(3)]
            ids = {each.hex() for each in made}
            await asyncio.gather(*made)
            del made
            counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts
            return await until(lambda: not ids & counts().keys())

    actor = ray.remote(Worker).options(name="maker", namespace="tests").remote()
    handle = serve.run(deployment(True)(Maker).bind())
    warm(lambda: got(handle.echo.remote()), True, "Maker")
    assert got(handle.remote())
    ray.kill(actor)
