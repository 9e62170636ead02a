"""Routing between real processes.

Ray's own sleep is set to an hour here, so a request that had to sleep would never end.
"""

import asyncio
import os
import time

import pytest
import ray
import requests
from ray import serve
from ray.exceptions import ActorUnavailableError
from ray.serve._private.replica_result import ActorReplicaResult
from ray.serve._private.request_router import PowerOfTwoChoicesRequestRouter
from ray.serve.exceptions import BackPressureError

import serve_ext
from serve_ext._hooks import wrap
from serve_ext._routing.replay import KEPT_BYTES
from testkit import apps, faults, load
from testkit.actors import inside, replicas
from testkit.cluster import metrics, wait_until
from tests.cluster.helpers import HAPROXY, bundled_requests, needs_proxy_router, post, proxies

NO_SLEEP = {"request_router_config": {"initial_backoff_s": 3600, "max_backoff_s": 3600}}


def run(app, name):
    """Under a name of its own: a handle that outlives its app would carry its router over."""
    return serve.run(app, name=name)


async def backlog(send, count):
    return await asyncio.wait_for(asyncio.gather(*map(send, range(count))), 120)


def shares(*senders, each=40):
    """Each router's share of the first half of all starts, when all have a backlog."""

    async def race():
        await asyncio.gather(*(backlog(send, 1) for send in senders))
        return await asyncio.gather(*(backlog(send, each) for send in senders))

    starts = sorted((start, n) for n, got in enumerate(asyncio.run(race())) for _, start, _ in got)
    first = [n for _, n in starts[: len(starts) // 2]]
    return [first.count(n) / len(first) for n in range(len(senders))]


def by_url(url):
    async def send(number):
        async with load.http(url) as once:
            return await once(number)

    return send


@pytest.mark.smoke
@pytest.mark.core
def test_a_backlog_goes_in_order_without_sleeps_or_storms(cluster):
    with faults.watched_routers() as counts:
        handle = run(apps.worker(0.01, 0.03, max_ongoing_requests=1, **NO_SLEEP), "backlog")
        # Ray keeps no order among requests that meet a router still starting.
        handle.remote(0).result(timeout_s=60)
        responses = [handle.remote(n) for n in range(64)]
        starts = [response.result(timeout_s=60)[1] for response in responses]
    assert starts == sorted(starts)
    assert counts["accepted"] == 65
    assert counts["rejected"] + counts["probes"] < 8


@pytest.mark.smoke
@needs_proxy_router
@pytest.mark.slow
def test_a_proxy_and_a_handle_take_turns(cluster):
    handle = run(apps.worker(0.05, 0.05, max_ongoing_requests=1, **NO_SLEEP), "turns")
    assert min(shares(load.by_handle(handle), by_url(cluster.url))) > 0.25


@pytest.mark.slow
@pytest.mark.release
def test_routers_on_two_nodes_take_turns(cluster):
    @ray.remote(resources={"second": 1}, num_cpus=0)
    class Caller:
        async def send(self, handle, number):
            self.handle = getattr(self, "handle", handle)
            return await self.handle.remote(number)

    with cluster.second_node() as second_url:
        options = {"ray_actor_options": {"resources": {"second": 1}}, **NO_SLEEP}
        handle = run(apps.worker(0.05, 0.05, max_ongoing_requests=1, **options), "nodes")
        caller = Caller.remote()
        senders = [load.by_handle(handle), lambda number: caller.send.remote(handle, number)]
        if not HAPROXY:
            wait_until(lambda: [*serve.status().proxies.values()] == ["HEALTHY"] * 2)
            senders += [by_url(cluster.url), by_url(second_url)]
        assert min(shares(*senders, each=30)) > 0.5 / len(senders)
        serve.delete("nodes")
        ray.kill(caller)
    wait_until(lambda: len(proxies()) == 1)


@pytest.mark.slow
def test_probes_later_than_max_s_are_used_explained_and_counted(cluster, said):
    with faults.watched_routers(probe_delay_s=1.5) as counts:
        handle = run(apps.worker(0.01, 0.01, max_ongoing_requests=2, **NO_SLEEP), "late")
        asyncio.run(backlog(load.by_handle(handle), 30))
    assert counts["probes"] <= 2
    assert sum("probes are slow" in line for line in said) == 1
    names = ("probe_timeouts", "probe_latency_ms", "probe_deadline_s")

    def exported():
        lines = [line for line in metrics().splitlines() if 'application="late"' in line]
        return all(any(f"serve_ext_{name}" in line for line in lines) for name in names)

    wait_until(exported)


@pytest.mark.slow
def test_a_frozen_replica_is_passed_over_and_comes_back(cluster):
    app = apps.worker(0.02, 0.02, max_ongoing_requests=2, num_replicas=3, **NO_SLEEP)
    send = load.by_handle(run(app, "frozen"))
    pid = inside(replicas("Worker", "frozen")[0], os.getpid)

    async def while_frozen():
        await backlog(send, 30)
        with faults.frozen(pid):
            calls = [asyncio.ensure_future(send(n)) for n in range(60)]
            # No more are stuck than the replica has slots.
            for _, call in zip(range(58), asyncio.as_completed(calls, timeout=25), strict=False):
                assert (await call)[0] != pid
        await asyncio.gather(*calls)
        return await backlog(send, 30)

    assert pid in {answer[0] for answer in asyncio.run(while_frozen())}


def lose_the_next_acceptance(once_there_is):
    """Runs in the proxy. The real race needs a replica to die within a millisecond or so."""

    async def lost(wrapped, _, args, kwargs):
        undo()
        await wrapped(*args, **kwargs)
        await asyncio.to_thread(wait_until, once_there_is.exists)
        raise ActorUnavailableError("the connection broke", None)

    undo = wrap(ActorReplicaResult, "get_rejection_response", lost)


@pytest.mark.smoke
@needs_proxy_router
def test_a_request_ends_though_a_lost_replica_took_its_body(cluster, tmp_path):
    taken = tmp_path / "taken"

    @serve.deployment(graceful_shutdown_timeout_s=0.1, **apps.QUICK_EXIT)
    async def echo(request):
        body = await request.body()
        if not taken.exists():
            taken.touch()
            await asyncio.sleep(3600)
        return body

    def send(body):
        taken.unlink(missing_ok=True)
        inside(proxies()[0], lambda: lose_the_next_acceptance(taken))
        return requests.post(cluster.url, data=body, timeout=30)

    serve.run(echo.bind())
    for body in (b"", b"small", bytes(range(256)) * 800):
        assert send(body).content == body
    assert send(bytes(2 * KEPT_BYTES)).status_code == 500


def test_queue_limits_cancellation_and_the_message_for_full_replicas(cluster, said):
    @serve.deployment(max_ongoing_requests=1, max_queued_requests=2, **apps.QUICK_EXIT)
    class Gate:
        def __init__(self):
            self.seen = []

        async def __call__(self, name):
            self.seen.append(name)
            await asyncio.sleep(3600 if name == "blocker" else 0)
            return self.seen

    handle = run(Gate.bind(), "gate")
    blocker = handle.remote("blocker")
    (replica,) = replicas("Gate", "gate")
    wait_until(lambda: ray.get(replica.get_num_ongoing_requests.remote()))
    cancelled, kept = handle.remote("cancelled"), handle.remote("kept")
    with pytest.raises(BackPressureError):
        handle.remote("one too many").result(timeout_s=60)
    wait_until(lambda: any("replicas are full" in line for line in said))
    cancelled.cancel()
    wait_until(lambda: handle._router._asyncio_router._metrics_manager.num_queued_requests == 1)
    blocker.cancel()
    assert kept.result(timeout_s=60) == ["blocker", "kept"]


@pytest.mark.slow
@pytest.mark.release
def test_a_stalled_loop_is_named(cluster, said):
    with faults.watched_routers(probe_delay_s=2) as counts:
        handle = run(apps.worker(0, 0), "stall")
        response = handle.remote(0)
        wait_until(lambda: counts["probes"])
        handle._router._asyncio_loop.call_soon_threadsafe(time.sleep, 1.5)
        response.result(timeout_s=60)
    assert any("event loop stalled" in line for line in said)


def test_requests_follow_their_model(cluster):
    @serve.deployment(num_replicas=2, **apps.QUICK_EXIT)
    class Models:
        @serve.multiplexed()
        async def load(self, model_id):
            return os.getpid()

        async def __call__(self):
            # Far longer than a load, so that a second copy would be cheap.
            return await asyncio.sleep(0.02, await self.load(serve.get_multiplexed_model_id()))

    handle = run(Models.bind(), "models").options(multiplexed_model_id="m")
    pid = handle.remote().result(timeout_s=60)
    router = handle._router._asyncio_router.request_router
    wait_until(lambda: router._multiplexed_model_id_to_replica_ids.get("m"))
    assert {handle.remote().result(timeout_s=60) for _ in range(40)} == {pid}


def test_reserving_a_replica_still_works(cluster):
    handle = run(apps.worker(0.01, 0.01, max_ongoing_requests=1), "reserve")

    async def send(number):
        async with handle.choose_replica(number) as selection:
            return await handle.dispatch(selection, number)

    assert len(asyncio.run(backlog(send, 10))) == 10


@needs_proxy_router
def test_a_replica_with_the_plugin_switched_off_is_still_served(cluster):
    options = {"ray_actor_options": {"runtime_env": {"env_vars": {"SERVE_EXT_DISABLE": "1"}}}}
    handle = run(apps.worker(0.02, 0.02, max_ongoing_requests=1, **options), "off")
    assert len(shares(load.by_handle(handle), by_url(cluster.url), each=15)) == 2
    assert post(cluster)


class Listening(PowerOfTwoChoicesRequestRouter):
    def on_request_routed(self, pending_request, replica_id, result):
        with open(pending_request.args[0], "a") as file:
            file.write("routed ")


def test_a_subclass_of_rays_router_hears_of_every_request_though_they_are_bundled(
    cluster, tmp_path
):
    @serve_ext.options(transport={"bundle": True})
    @serve.deployment(
        max_ongoing_requests=50,
        request_router_config={"request_router_class": Listening},
        **apps.QUICK_EXIT,
    )
    async def listened(path):
        return path

    handle, path = serve.run(listened.bind()), str(tmp_path / "heard")
    made = []

    def burst():
        made.extend(asyncio.run(backlog(load.by_handle(handle, lambda _: path), 40)))
        return bundled_requests("listened") >= 80

    wait_until(burst)
    wait_until(lambda: len((tmp_path / "heard").read_text().split()) == len(made))
