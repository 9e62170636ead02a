"""Routing over both of Ray's transports, and by reservation as well as by plain calls."""

import asyncio
import os
import uuid
from collections import Counter

import grpc
import pytest
import ray
from ray import serve
from ray.serve.exceptions import BackPressureError
from ray.serve.generated import serve_pb2, serve_pb2_grpc
from ray.serve.handle import DeploymentHandle

from serve_ext._routing.replay import KEPT_BYTES
from testkit import faults
from testkit.actors import inside, replicas
from testkit.apps import QUICK_EXIT
from testkit.cluster import plugin_active, wait_until
from tests.cluster.helpers import needs_proxy_router, proxies
from tests.cluster.test_routing import lose_the_next_acceptance


@serve.deployment(num_replicas=2, **QUICK_EXIT)
class Callee:
    async def __call__(self, seconds=0.0):
        await asyncio.sleep(seconds)
        return os.getpid()

    async def until(self, file):
        while not file.exists():
            await asyncio.sleep(0.02)

    async def stream(self):
        for number in range(3):
            yield number

    async def meet(self, folder):
        """Returns once ten such calls, which is every slot there is, are running at once."""
        (folder / uuid.uuid4().hex).touch()
        while len(list(folder.iterdir())) < 10:
            await asyncio.sleep(0.02)


@serve.deployment(**QUICK_EXIT)
class Caller:
    def __init__(self, callee):
        # As in throughput mode. With a router thread, Ray itself would read streams to their end.
        callee._init(_run_router_in_separate_loop=False)
        self.callee = callee

    async def _send(self, way, method, *args):
        by_actor_call, reserves = way
        handle = self.callee.options(method_name=method, _by_reference=by_actor_call)
        if not reserves:
            return await handle.remote(*args)
        async with handle.choose_replica(*args) as selection:
            return await handle.dispatch(selection, *args)

    async def __call__(self, way, folder):
        file = folder.with_suffix(".done")
        folder.mkdir()

        def many(count, *call):
            return asyncio.gather(*(self._send(way, *call) for _ in range(count)))

        await many(40, "__call__", 0.05)
        splits = [Counter([await self._send(way, "__call__") for _ in range(100)])]

        long_call = asyncio.ensure_future(self._send(way, "until", file))
        await asyncio.sleep(0.5)
        splits.append(Counter([pid for _ in range(20) for pid in await many(4, "__call__", 0.02)]))
        file.touch()
        await long_call

        streaming = self.callee.options(stream=True, _by_reference=way[0]).stream
        left_early = [streaming.remote() for _ in range(8)]
        for stream in left_early:
            await anext(stream)
        await asyncio.wait_for(many(10, "meet", folder), 30)
        return splits


@pytest.mark.smoke
@pytest.mark.slow
def test_both_transports_and_both_paths_use_every_slot_of_every_replica(cluster, tmp_path):
    handle = serve.run(Caller.bind(Callee.bind()), name="transports")
    for way in [
        (by_actor_call, reserves) for by_actor_call in (True, False) for reserves in (0, 1)
    ]:
        for split in handle.remote(way, tmp_path / str(way)).result(timeout_s=120):
            assert len(split) == 2, way
            assert min(split.values()) >= 10, way


@pytest.mark.parametrize(("plugin", "most_queued"), [(False, 6), (True, 2)])
@pytest.mark.slow
def test_retries_do_not_pile_up_past_max_queued_requests(cluster, tmp_path, plugin, most_queued):
    released = tmp_path / "released"

    @serve.deployment(max_ongoing_requests=4, max_queued_requests=2, **QUICK_EXIT)
    async def gate(number):
        while number == "blocker" and not released.exists():
            await asyncio.sleep(0.02)
        return number

    with plugin_active(plugin):
        ours = serve.run(gate.bind(), name=f"bound{plugin}").options(_by_reference=True)
    (replica,) = replicas("gate", f"bound{plugin}")
    pid, other = inside(replica, os.getpid), DeploymentHandle("gate", f"bound{plugin}")
    ours.remote(0).result(timeout_s=60)
    counts, blockers = ours._router._asyncio_router._metrics_manager, []
    # Another router fills the replica, unknown to ours.
    for count in range(1, 5):
        blockers.append(other.remote("blocker"))
        wait_until(lambda n=count: ray.get(replica.get_num_ongoing_requests.remote()) == n)

    def placed():
        return sum(counts.num_requests_sent_to_replicas.values()), counts.num_queued_requests

    responses = []
    with faults.frozen(pid):
        for number in range(6):
            responses.append(ours.remote(number))
            wait_until(lambda n=number: sum(placed()) == n + 1)
    wait_until(lambda: placed() == (0, most_queued))
    released.touch()
    assert [each.result(timeout_s=60) for each in responses[:most_queued]] == [*range(most_queued)]
    for refused in responses[most_queued:]:
        with pytest.raises(BackPressureError):
            refused.result(timeout_s=60)


@needs_proxy_router
@pytest.mark.slow
def test_a_grpc_client_stream_is_whole_though_a_lost_replica_took_its_start(cluster, tmp_path):
    taken = tmp_path / "taken"

    @serve.deployment(graceful_shutdown_timeout_s=0.1, **QUICK_EXIT)
    class Joiner:
        async def ClientStreaming(self, messages):
            names = []
            async for message in messages:
                names.append(message.name)
                if not taken.exists():
                    taken.touch()
                    await asyncio.sleep(3600)
            return serve_pb2.UserDefinedResponse(greeting="".join(names))

    def send(*names):
        taken.unlink(missing_ok=True)
        inside(proxies()[0], lambda: lose_the_next_acceptance(taken))
        with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
            messages = (serve_pb2.UserDefinedMessage(name=name) for name in names)
            call = serve_pb2_grpc.UserDefinedServiceStub(channel).ClientStreaming
            return call(messages, metadata=[("application", "default")], timeout=30).greeting

    serve.run(Joiner.bind())
    assert send("a", "b", "c") == "abc"
    with pytest.raises(grpc.RpcError, match="Send the request again"):
        send("a" * KEPT_BYTES, "b")
