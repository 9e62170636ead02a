"""Fair shares on a real cluster. Each test fills a queue behind a gate, and reads the order."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
import ray
import requests
from ray import serve
from ray.serve.generated import serve_pb2, serve_pb2_grpc

import serve_ext
from testkit import actors, apps
from testkit.cluster import metrics, wait_until
from tests.cluster.helpers import HAPROXY, doctor, proxies, routers_in
from tests.unit.helpers import first_quick


def model(admission=None, **options):
    @serve.deployment(**apps.QUICK_EXIT, **options)
    class Model:
        def __init__(self):
            self.order = []

        async def work(self, names):
            while os.environ.get("GATE") == "shut":
                await asyncio.sleep(0.01)
            self.order += await asyncio.sleep(0.02, names)

        async def __call__(self, request):
            await self.work([request.query_params["name"]])

        async def Method1(self, message):
            await self.work([message.name])
            return serve_pb2.UserDefinedResponse()

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=0)
        async def batched(self, names):
            await self.work(names)
            return names

    return serve_ext.options(admission=admission or {})(Model).bind()


def gate(state):
    actors.inside(actors.replicas("Model")[0], lambda: os.environ.update(GATE=state))


def order():
    (replica,) = actors.replicas("Model")
    return actors.inside(replica, lambda: serve.get_replica_context().servable_object.order)


def ongoing(replica):
    return ray.get(replica.get_num_ongoing_requests.remote())


def queued():
    def in_the_replica():
        from serve_ext._ray.this_replica import here

        return here.ray_replica._num_queued_requests

    if HAPROXY:
        return actors.inside(actors.replicas("Model")[0], in_the_replica)
    return sum(each["queued"] for each in routers_in(proxies()[0]))


@pytest.mark.smoke
@pytest.mark.parametrize(
    "protocol",
    [pytest.param("http", marks=pytest.mark.core), pytest.param("grpc", marks=pytest.mark.slow)],
)
def test_a_small_tenant_passes_a_flood_and_the_flood_is_refused(cluster, protocol):
    admission = {"tenant_header": "X-Tenant", "tenant_weights": {"small": 1}}
    serve.run(model(admission, max_ongoing_requests=1, max_queued_requests=6))
    channel = grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}")

    def is_served(name):
        if protocol == "http":
            tenant = {"x-tenant": name.encode() + b"\xff" * (name == "flood")}
            status = requests.get(cluster.url, {"name": name}, headers=tenant, timeout=60)
            return {200: True, 503: False}[status.status_code]
        method = serve_pb2_grpc.UserDefinedServiceStub(channel).Method1
        try:
            method(serve_pb2.UserDefinedMessage(name=name), 60, metadata=[("x-tenant", name)])
        except grpc.RpcError as error:
            return {grpc.StatusCode.RESOURCE_EXHAUSTED: False}[error.code()]
        return True

    assert is_served("flood")
    gate("shut")
    with ThreadPoolExecutor(12) as pool, channel:
        flood = [pool.submit(is_served, "flood")]
        wait_until(lambda: ongoing(actors.replicas("Model")[0]))
        for count in range(1, 7):
            flood.append(pool.submit(is_served, "flood"))
            wait_until(lambda: queued() == count)  # noqa: B023
        assert not is_served("flood")
        small = [pool.submit(is_served, "small") for _ in range(2)]
        assert [each.result(60) for each in flood[-2:]] == [False, False]
        gate("open")
        assert all(each.result(60) for each in (*flood[:-2], *small))
    assert order()[2:6].count("small") == 2 and order()[2] == "small"

    if protocol == "http":
        (found,) = json.loads(doctor("--format", "json").stdout)["deployments"]
        heaviest, other = found["tenants"]
        assert (heaviest["tenant"], other["tenant"]) == ("flood\\xff", "small")
        assert heaviest["share_of_time"] > 0.5 and heaviest["refused_share"] > 0.2
        assert other["wait_ms"] > 0 and not other["refused_share"]
        wait_until(lambda: 'tenant="small"' in metrics() and 'tenant="other"' in metrics())
        assert 'tenant="flood' not in metrics()


@pytest.mark.parametrize(("limit", "how"), first_quick([(2, "call"), (100, "call"), (100, "map")]))
def test_the_tenant_and_its_weight_follow_a_request_downstream(cluster, limit, how):
    """Under the low limit the calls wait in the router, and under the high one for their batch."""

    @serve_ext.options(admission={"tenant_weights": {"a": 3}})
    @serve.deployment(**apps.QUICK_EXIT)
    class Ingress:
        def __init__(self, model):
            self.model, self.sent = model.batched, 0

        async def __call__(self, name, count):
            if how == "map":
                return await serve_ext.map(self.model, [name] * count)
            return await asyncio.gather(*(self.model.remote(name) for _ in range(count)))

    handle = serve.run(Ingress.bind(model(max_ongoing_requests=limit)))
    handle.remote("", 4).result(timeout_s=60)
    (ingress,), (replica,) = actors.replicas("Ingress"), actors.replicas("Model")
    gate("shut")
    # The time behind the gate is charged to nobody who is compared.
    responses = [handle.remote("", 2)]
    wait_until(lambda: ongoing(replica) == 2)
    for name in "ba":
        with serve_ext.request(tenant=name):
            responses.append(handle.remote(name, 24))
    wait_until(
        lambda: ongoing(replica) + routers_in(ingress)[0]["queued"] >= (36 if how == "map" else 50)
    )
    gate("open")
    assert [len(each.result(timeout_s=60)) for each in responses] == [2, 24, 24]
    # In order of arrival, all would be b's. The prices are measured, so the share is not exact.
    assert 14 <= [name for name in order() if name][:24].count("a") <= 22


def test_waiting_for_a_batch_is_not_charged_as_work(cluster):
    @serve.deployment(**apps.QUICK_EXIT)
    class Model:
        @serve.batch(max_batch_size=2, batch_wait_timeout_s=1000)
        async def unary(self, items):
            return items

        @serve.batch(max_batch_size=2, batch_wait_timeout_s=1000)
        async def stream(self, items):
            yield items

        async def gives_up(self, method):
            call = anext(self.stream(0)) if method == "stream" else self.unary(0)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(call, 0.05)

        async def streams(self):
            await asyncio.gather(*(anext(self.stream(each)) for each in "ab"))

    def priced():
        from serve_ext._ray.this_replica import here

        return {name: bool(price) for name, price in here.tenants.prices()[0].items()}

    handle = serve.run(serve_ext.options(batching={"adaptive": False})(Model).bind())
    for name in "unary", "stream", "served":
        with serve_ext.request(tenant=name):
            call = handle.streams.remote() if name == "served" else handle.gives_up.remote(name)
        call.result(timeout_s=60)
    (replica,) = actors.replicas("Model")
    wait_until(lambda: len(actors.inside(replica, priced)) == 3)
    assert actors.inside(replica, priced) == {"unary": False, "stream": False, "served": True}
