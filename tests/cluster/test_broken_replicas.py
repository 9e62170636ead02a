"""Ejection and retries, by each way to a replica."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest
import ray
import requests
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.generated import serve_pb2, serve_pb2_grpc
from ray.serve.request_router import RequestRouter

import serve_ext
from serve_ext._ray.router import Router
from testkit import actors, apps, faults
from testkit.actors import replicas
from testkit.cluster import metrics, wait_until
from testkit.faults import break_replica
from tests.cluster.helpers import HAPROXY, doctor, post, with_a_capacity_queue


@pytest.fixture
def channel(cluster):
    with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as opened:
        yield opened


def ways(cluster, handle, channel):
    """Each makes one request, and gives the process id in its answer."""

    def by_http():
        pid, echo = post(cluster, "a body")
        assert echo == "a body"
        return pid

    def by_handle(**how):
        return lambda: handle.options(**how).predict.remote().result(timeout_s=60)

    def streamed(**how):
        return lambda: max(handle.options(stream=True, **how).stream.remote())

    stub, message = serve_pb2_grpc.UserDefinedServiceStub(channel), serve_pb2.UserDefinedMessage()
    by_proxy = {
        "HTTP": by_http,
        "gRPC": lambda: stub.Method1(message, 60, [("application", "default")]).num_x2,
    }
    return {
        "actor call": by_handle(_by_reference=True),
        "reference": lambda: ray.get(
            handle.options(_by_reference=True).predict.remote()._to_object_ref_sync()
        ),
        "gRPC call": by_handle(_by_reference=False),
        "actor stream": streamed(_by_reference=True),
        "gRPC stream": streamed(_by_reference=False),
        **({} if HAPROXY else by_proxy),
    }


def answers(send, count=30):
    def answer(_):
        with suppress(RuntimeError, requests.HTTPError, grpc.RpcError):
            return send()

    with ThreadPoolExecutor(3) as threads:
        return list(threads.map(answer, range(count)))


@pytest.mark.smoke
def test_a_failing_replica_is_ejected_by_every_way_and_taken_back(cluster, channel):
    handle = serve.run(apps.breakable(0.005, num_replicas=2).bind())
    victim = replicas("Model")[0]
    for send in ways(cluster, handle, channel).values():
        answers(send, 100)
        pid = break_replica(victim, "fails")
        wait_until(lambda send=send: None not in answers(send))
        break_replica(victim, "")
        wait_until(lambda send=send, pid=pid: answers(send).count(pid) > 10)
    if not HAPROXY:
        said = cluster.said("is ejected: it failed", "proxy")
        assert len(said) == 2
        assert "HTTP 500: 'CUDA error" in said[0]
        assert "gRPC INTERNAL" in said[1]
    assert "ray_serve_ext_ejections_total{" in metrics()


@pytest.mark.slow
def test_a_hung_replica_is_ejected_behind_an_ingress_and_the_doctor_names_it(cluster):
    robin = "ray.serve.experimental.round_robin_router:RoundRobinRouter"
    model = apps.breakable(
        0.005, num_replicas=2, request_router_config=RequestRouterConfig(request_router_class=robin)
    )
    model = serve_ext.options(routing={"eject": True})(model)
    handle = serve.run(apps.behind_ingress(model.bind(), max_ongoing_requests=100))

    def pids():
        responses = [time.sleep(0.02) or handle.remote(0) for _ in range(30)]
        time.sleep(0.5)
        found = []
        for response in responses:
            with suppress(TimeoutError):
                found.append(response.result(timeout_s=0.01)[0])
        return found

    for _ in range(100):
        handle.remote(0).result(timeout_s=60)
    pid = break_replica(victim := replicas("Model")[0], "hangs")
    wait_until(lambda: pids() and cluster.said("has answered none"))
    printed = doctor("--address", cluster.address).stdout
    (line,) = cluster.said("is ejected")
    assert f"ejected  replica {line.split('replica ')[1].split()[0]}: it holds" in printed
    break_replica(victim, "")
    wait_until(lambda: pids().count(pid) > 10)


class BySession(RequestRouter):
    async def choose_replicas(self, candidate_replicas, pending_request=None):
        ordered = sorted(candidate_replicas, key=lambda each: each.replica_id.unique_id)
        return [[ordered[pending_request.args[0] % len(ordered)]]]


@pytest.mark.slow
def test_sessions_that_a_users_router_pins_stay_with_their_state_beside_a_broken_one(cluster):
    pinning = RequestRouterConfig(request_router_class=BySession)

    @serve.deployment(num_replicas=2, request_router_config=pinning, **apps.QUICK_EXIT)
    class Turns:
        def __init__(self):
            self.turns = Counter()

        async def __call__(self, session):
            if not session:
                raise KeyError("This session's state is corrupt.")
            self.turns[session] += 1
            return self.turns[session]

    handle = serve.run(apps.behind_ingress(Turns.bind()))
    for turn in range(1, 4):
        for _ in range(60):
            handle.remote(1).result(timeout_s=60)
            with pytest.raises(KeyError):
                handle.remote(0).result(timeout_s=60)
        assert handle.remote(2).result(timeout_s=60) == turn
    assert not cluster.said("is ejected")


@pytest.mark.smoke
@pytest.mark.parametrize("bundle", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_with_two_attempts_a_killed_replica_loses_no_request(cluster, channel, bundle):
    options = serve_ext.options(retry={"attempts": 2}, transport={"bundle": bundle})
    handle = serve.run(options(apps.breakable(0, num_replicas=2, max_ongoing_requests=50)).bind())
    sends = [*ways(cluster, handle, channel).values()]
    for send in sends:
        answers(send, 10)
    victim, survivor = replicas("Model")
    pid, other = (break_replica(each, "hangs") for each in (victim, survivor))

    def held(actor):
        count = actor.get_num_ongoing_requests.remote()
        return ray.get(count, timeout=60)

    with ThreadPoolExecutor(6 * len(sends)) as threads:
        futures = [threads.submit(send) for send in sends for _ in range(6)]
        wait_until(lambda: held(victim) + held(survivor) == len(futures))
        os.kill(pid, 9)
        break_replica(survivor, "")
        assert pid not in (pids := [each.result() for each in futures])
    assert other in pids


@pytest.mark.slow
def test_with_two_attempts_a_failing_replica_fails_no_request_once_it_is_known(cluster, channel):
    options = serve_ext.options(retry={"attempts": 2})
    handle = serve.run(options(apps.breakable(0.005, num_replicas=2)).bind())
    sends = ways(cluster, handle, channel).values()
    for send in sends:
        answers(send, 100)
    break_replica(replicas("Model")[0], "fails")
    for send in sends:
        wait_until(lambda send=send: None not in answers(send))
    # These include the trials of the ejected replica.
    for _ in range(4):
        time.sleep(1)
        assert None not in [each for send in sends for each in answers(send, 10)]


@serve_ext.options(retry={"attempts": 2})
@serve.deployment(num_replicas=3, ray_actor_options={"num_cpus": 0}, **apps.QUICK_EXIT)
class Mortal:
    def __init__(self, callee=None):
        self.callee = callee

    async def __call__(self, path, what):
        if self.callee:
            return await self.callee.remote(path, what)
        with path.open("a") as file:
            file.write("ran ")
        if what == "kills":
            os._exit(1)
        raise KeyError(what)

    async def stream(self, path):
        with path.open("a") as file:
            file.write("ran ")
        yield os.getpid()
        time.sleep(60)


@pytest.mark.slow
@pytest.mark.parametrize("by_reference", [True, False], ids=["actor", "gRPC"])
def test_what_is_not_retried(cluster, tmp_path, by_reference):
    front = Mortal.options(name="Front", num_replicas=2)
    handle = serve.run(front.bind(Mortal.options(num_replicas=4).bind()))
    handle, paths = handle.options(_by_reference=by_reference), [tmp_path / n for n in "abc"]
    for _ in range(50):
        with pytest.raises(KeyError):
            handle.remote(paths[0], "is bad").result(timeout_s=60)
    with pytest.raises(Exception, match=r"actor|replicas were lost|Actor"):
        handle.remote(paths[1], "kills").result(timeout_s=60)
    stream = handle.options(stream=True).stream.remote(paths[2])
    os.kill(next(stream), 9)
    with pytest.raises(ray.exceptions.RayActorError):
        next(stream)
    assert [len(path.read_text().split()) for path in paths] == [50, 2, 1]


@pytest.mark.slow
@pytest.mark.skipif(HAPROXY or ray.__version__ < "2.61", reason="Needs Ray's capacity queue")
def test_a_router_with_a_queue_of_its_own_keeps_away_from_a_failing_replica(cluster):
    model = apps.breakable(0.005, num_replicas=2, **with_a_capacity_queue())
    handle = serve.run(serve_ext.options(routing={"eject": True})(model).bind())

    def send():
        return handle.predict.remote().result(timeout_s=60)

    answers(send, 100)
    pid = break_replica(victim := replicas("Model")[0], "fails")
    wait_until(lambda: None not in answers(send, 60))
    break_replica(victim, "")
    wait_until(lambda: answers(send).count(pid) > 10)


@pytest.mark.smoke
def test_a_quiet_router_rests_and_a_budget_a_crowd_or_a_failure_wakes_it(cluster):
    # By actor calls in either mode, as a router with several replicas does not rest over gRPC.
    handle = serve.run(apps.breakable(0, num_replicas=2).bind()).predict.options(_by_reference=True)
    replicas = actors.replicas("Model")

    def resting_after_quiet_calls():
        for _ in range(80):
            handle.remote().result(timeout_s=30)
        found = Router.of(handle._router._asyncio_router._metrics_manager).hooks.rest
        return found.is_on and found

    def rest():
        # A replica that is slow to be counted, or whose completions lag, starts the quiet anew.
        return wait_until(resting_after_quiet_calls, 20)

    with serve_ext.request(timeout_s=30):
        handle.remote().result()
    resting = rest()
    with serve_ext.request(timeout_s=30):
        handle.remote().result()
    assert not resting.is_on
    rest()
    assert len({each.result(timeout_s=30) for each in [handle.remote() for _ in range(60)]}) == 2
    rest()
    counted = [row for each in replicas for row in actors.stats(each, "traffic")]
    assert sum(row["requests"] for row in counted) > 250
    assert not any(row["unseen_share"] for row in counted)

    def is_ejected():
        for _ in range(20):
            with suppress(RuntimeError):
                handle.remote().result(timeout_s=30)
        return Router.of(handle._router._asyncio_router._metrics_manager).hooks.news.ejector.out()

    faults.break_replica(replicas[0], "fails")
    assert len(wait_until(is_ejected)) == 1
