"""A broken replica behind a real HAProxy."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import requests
from ray import serve
from ray.serve.generated import serve_pb2, serve_pb2_grpc

import serve_ext
from testkit import actors, apps, faults
from testkit.cluster import metrics, wait_until
from tests.cluster.helpers import HAPROXY, doctor

pytestmark = [pytest.mark.smoke, pytest.mark.skipif(not HAPROXY, reason="It needs HAProxy")]


def by_http(url):
    response = requests.post(url, json=0, timeout=30)
    return response.json()[0] if response.ok else None


def by_grpc(channel):
    try:
        stub = serve_pb2_grpc.UserDefinedServiceStub(channel)
        return stub.Method1(serve_pb2.UserDefinedMessage(), 30, [("application", "default")]).num_x2
    except grpc.RpcError:
        return None


def until_in_a_row(count, is_wanted, *ways):
    """Sends requests, four at a time, until that many in a row have had the wanted outcome."""
    deadline, in_a_row = time.monotonic() + 60, 0
    with ThreadPoolExecutor(4) as pool:
        while in_a_row < count:
            assert time.monotonic() < deadline
            for pid in pool.map(lambda way: way(), ways * (4 // len(ways))):
                in_a_row = in_a_row + 1 if is_wanted(pid) else 0


@pytest.mark.parametrize(
    "protocol",
    [pytest.param("http", marks=pytest.mark.core), pytest.param("grpc", marks=pytest.mark.slow)],
)
def test_a_broken_replica_is_taken_out_and_comes_back(cluster, protocol):
    serve.run(apps.breakable(0.02, num_replicas=3).bind())
    broken = actors.replicas("Model")[0]
    pid = actors.inside(broken, os.getpid)
    with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:

        def send():
            return by_http(cluster.url) if protocol == "http" else by_grpc(channel)

        until_in_a_row(1, lambda found: found == pid, send)
        faults.break_replica(broken, "fails")
        until_in_a_row(60, bool, send)
        assert len(wait_until(lambda: cluster.said("is ejected"))) == 1
        if protocol == "http":
            (found,) = json.loads(doctor("--format", "json").stdout)["deployments"]
            assert len(found["ejected"]) == 1 and "Mend or restart replica" in found["advice"]
            wait_until(lambda: re.search(r"serve_ext_ejected_replicas\{.*\} 1", metrics()))
        # The controller's own check has gone on passing.
        assert serve.status().applications["default"].status == "RUNNING"
        faults.break_replica(broken, "")
        until_in_a_row(1, lambda _: cluster.said("back in use"), send)
        until_in_a_row(1, lambda found: found == pid, send)


@pytest.mark.slow
def test_it_stays_out_on_two_nodes_and_across_a_reload_until_the_plugin_is_switched_off(cluster):
    with cluster.second_node() as other_url:
        serve.run(apps.breakable(0.02, num_replicas=4, max_replicas_per_node=2).bind())
        wait_until(lambda: len(actors.proxies()) == 2)
        ways = (lambda: by_http(cluster.url)), (lambda: by_http(other_url))
        broken = actors.replicas("Model")[0]
        faults.break_replica(broken, "fails")
        until_in_a_row(60, bool, *ways)
        serve.run(apps.worker(0, 0), name="reloads", route_prefix="/reloads")
        until_in_a_row(60, bool, *ways)
        actors.inside(broken, serve_ext.deactivate)
        until_in_a_row(1, lambda pid: pid is None, *ways)
        serve.delete("default")
