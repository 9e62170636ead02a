"""Each way of deploying brings the plugin to the app that imported it, and to no other."""

import os
import signal
import subprocess
import sys

import grpc
import pytest
import ray
import yaml
from ray import serve
from ray.serve.generated import serve_pb2, serve_pb2_grpc

import serve_ext
from testkit.actors import controller, inside, replicas
from testkit.cluster import plugin_active, program, wait_until
from tests.cluster import helpers
from tests.cluster.helpers import (
    HAPROXY,
    config,
    deploy,
    post,
    proxies,
    routers_in,
)
from tests.cluster.stock_app import build

OURS = {"limit": 16, "queue": "ServeQueue", "version": None}
STOCK = {"limit": 5, "queue": "_BatchQueue", "version": None}


def application(name="default", module="plugin_app", args=None, **model):
    return {
        "name": name,
        "route_prefix": "/" if name == "default" else f"/{name}",
        "import_path": f"tests.cluster.{module}:build",
        "args": args or {},
        "deployments": [{"name": "Model", **model}],
    }


def our_options(**options):
    return {"request_router_kwargs": {"serve_ext": options}}


def assert_routed_by_us(max_s=1.0):
    if not HAPROXY:
        wait_until(
            lambda: max_s in [each["deadline"]["max_s"] for each in routers_in(proxies()[0])]
        )


@pytest.mark.smoke
@pytest.mark.core
def test_serve_run_reaches_replicas_proxies_and_handles(fresh_cluster):
    app = build({"composed": True})
    serve.run(app, logging_config={"log_level": "INFO"})
    assert post(fresh_cluster) == OURS
    assert_routed_by_us()
    (handle,) = routers_in(replicas("Ingress")[0])
    assert (handle["deployment"], handle["requests"]) == ("Model", 1)

    with plugin_active(False):
        serve.run(build({"composed": True}), name="stock", route_prefix="/stock")
    assert post(fresh_cluster, path="/stock") == STOCK
    assert not routers_in(proxies()[0], "stock")
    assert not inside(replicas("Model", "stock")[0], lambda: "serve_ext" in sys.modules)


def test_the_grpc_proxy(cluster):
    serve.run(build({}))
    with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
        stub = serve_pb2_grpc.UserDefinedServiceStub(channel)
        message, metadata = serve_pb2.UserDefinedMessage(), [("application", "default")]
        assert stub.Method1(message, metadata=metadata, timeout=60).greeting == "ServeQueue"
    assert HAPROXY or any(each["requests"] for each in routers_in(proxies()[0]))


@pytest.mark.smoke
@pytest.mark.slow
def test_serve_deploy_onto_a_live_cluster_then_redeploys(fresh_cluster, tmp_path):
    cluster, stock = fresh_cluster, application("stock", "stock_app")
    deploy(cluster, tmp_path, config(cluster, stock))
    assert not inside(controller(), lambda: "serve_ext" in sys.modules)

    ours = application(request_router_config=our_options(deadline={"max_s": 5}, teleport={}))
    deploy(cluster, tmp_path, config(cluster, stock, ours))
    assert (post(cluster), post(cluster, path="/stock")) == (OURS, STOCK)
    assert_routed_by_us(max_s=5)
    assert HAPROXY or len(cluster.said("no key 'teleport'", "proxy")) == 1

    ours = application(
        request_router_config=our_options(deadline={"max_s": "soon"}),
        autoscaling_config={"max_ongoing_requests": 6},
    )
    stock = application("stock", "stock_app", {"version": 2}, autoscaling_config={"typo": 1})
    deploy(cluster, tmp_path, config(cluster, stock, ours))
    assert (post(cluster), post(cluster, path="/stock")) == (OURS, {**STOCK, "version": 2})
    assert_routed_by_us(max_s=5)
    assert HAPROXY or len(cluster.said("max_s is 'soon'", "proxy")) == 1
    assert len(cluster.said("so 6 is not in force", "controller")) == 1
    assert cluster.said("default target_ongoing_requests", "controller")
    assert not cluster.said("typo")


@pytest.mark.slow
def test_yaml_decides_the_limit(cluster, tmp_path):
    for limit in (3, 4):
        deploy(cluster, tmp_path, config(cluster, application(max_ongoing_requests=limit)))
        assert [post(cluster)["limit"] for _ in range(3)] == [limit] * 3
        assert len(cluster.said(f"max_ongoing_requests={limit} is below the 8", "replica")) == 1

    unsized = our_options(batching={"auto_limit": False})
    deploy(cluster, tmp_path, config(cluster, application(request_router_config=unsized)))
    assert post(cluster) == {**OURS, "limit": 5}

    strict = application(
        max_ongoing_requests=3, request_router_config=our_options(batching={"on_conflict": "error"})
    )
    apps = deploy(cluster, tmp_path, config(cluster, strict), "DEPLOY_FAILED")
    assert "Set max_ongoing_requests=16" in apps["default"].message


def test_options_in_yaml_are_merged_into_those_from_the_code(cluster, tmp_path):
    unrelated, shorter = {"max_backoff_s": 1}, our_options(admission={"timeout_s": 20})
    for router, budget in ((unrelated, 50), (shorter, 20)):
        app = application(module="options_app", request_router_config=router)
        deploy(cluster, tmp_path, config(cluster, app))
        wait_until(lambda: post(cluster) == {"limit": 5, "budget": budget})  # noqa: B023


@pytest.mark.slow
@pytest.mark.release
def test_serve_run_on_the_output_of_serve_build(fresh_cluster, tmp_path):
    path = tmp_path / "built.yaml"
    subprocess.run(
        [program("serve"), "build", "tests.cluster.plugin_app:app", "-o", path], check=True
    )
    (app,) = yaml.safe_load(path.read_text())["applications"]
    assert "max_ongoing_requests" not in app["deployments"][0]
    path.write_text(yaml.safe_dump(config(fresh_cluster, {**app, "name": "default"})))
    command = [program("serve"), "run", path, "--address", fresh_cluster.address, "--non-blocking"]
    with subprocess.Popen(command) as process:
        try:
            helpers.wait_for_apps(["default"])
            assert post(fresh_cluster) == OURS
            assert_routed_by_us()
        finally:
            process.send_signal(signal.SIGKILL)


@pytest.mark.slow
def test_options_change_on_live_routers_of_the_users_own_class(cluster):
    def run(max_s):
        app = build({"composed": HAPROXY})
        target = app._bound_deployment.init_args[0] if HAPROXY else app
        section = {
            "request_router_class": "tests.cluster.stock_app:Picky",
            "request_router_kwargs": {"mine": 1},
        }
        deployment = target._bound_deployment.options(request_router_config=section)
        target._bound_deployment = serve_ext.options(deadline={"max_s": max_s})(deployment)
        serve.run(app)
        assert post(cluster) == OURS

    for max_s in (3, 7):
        run(max_s)
        assert_routed_by_us(max_s)

    with plugin_active(False):
        serve.run(build({}))
    assert post(cluster) == STOCK
    wait_until(lambda: not routers_in(proxies()[0]))


@pytest.mark.slow
def test_the_checkpoint_carries_the_plugin_over_restarts(fresh_cluster):
    # A controller that recovers also brings back the apps of any YAML that it has been given.
    cluster = fresh_cluster
    serve.run(build({}))
    for actor in (controller(), proxies()[0]):
        pid = inside(actor, os.getpid)
        ray.kill(actor, no_restart=False)
        wait_until(lambda pid=pid: pid not in _pids())
    assert_routed_by_us()
    assert inside(controller(), lambda: "serve_ext" in sys.modules)
    assert wait_until(lambda: _try(lambda: post(cluster))) == OURS


def _pids():
    def look():
        actors = [controller(), proxies()[0]]
        return [inside(actor, os.getpid) for actor in actors]

    return wait_until(lambda: _try(look))


def _try(action):
    try:
        return action()
    except (OSError, IndexError, ray.exceptions.RayError):
        return None


@pytest.mark.parametrize("lacking", ["controller", "proxy"])
@pytest.mark.slow
def test_where_the_package_is_missing_everything_still_serves(fresh_cluster, lacking):
    def uninstall():
        class Missing:
            def find_spec(self, name, *args):
                if name == "serve_ext":
                    raise ModuleNotFoundError(name)

        sys.meta_path.insert(0, Missing())

    actor = controller() if lacking == "controller" else wait_until(proxies)[0]
    inside(actor, uninstall)
    try:
        model = build({})._bound_deployment
        serve.run(serve_ext.options(deadline={"max_s": 5})(model).bind())
        assert post(fresh_cluster) == OURS
        assert not inside(actor, lambda: "serve_ext" in sys.modules)
        with plugin_active(False):
            serve.run(build({"version": 2}), name="stock", route_prefix="/stock")
        assert post(fresh_cluster, path="/stock") == {**STOCK, "version": 2}
    finally:
        serve.shutdown()
