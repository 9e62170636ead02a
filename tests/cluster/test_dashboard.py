"""Every query and rule of `serve-ext dashboard`, in a real Prometheus that scrapes the cluster."""

import asyncio
import json
import math
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import pytest
import requests
import yaml
from ray import serve

import serve_ext
from serve_ext._cli import main
from testkit import apps, faults
from testkit.actors import replicas
from testkit.cluster import free_port, metrics_address, wait_until

pytestmark = pytest.mark.slow

FIRING = {
    "ServeNearCapacity": "busy",
    "ServeRequestsMostlyWait": "busy",
    "ServeBatchesCutShort": "busy",
    "ServeRefusesRequests": "busy",
    "ServeTenantRefused": "busy",
    "ServeReplicaEjected": "broken",
    "ServeModelsKeepLoading": "models",
    "ServeModelLoadsFail": "models",
}


@contextmanager
def prometheus(folder):
    program, address = shutil.which("prometheus"), f"127.0.0.1:{free_port()}"
    assert program, "Put prometheus on the PATH, or run this by `make test-slow`."
    scraping = {"job_name": "ray", "static_configs": [{"targets": [metrics_address()]}]}
    scraping["authorization"] = {"credentials": os.environ["RAY_AUTH_TOKEN"]}
    config = {
        # The interval also bounds a scrape, which is slow once other tests have left many series.
        "global": {"scrape_interval": "5s", "evaluation_interval": "1s"},
        "rule_files": ["serve-ext-alerts.yaml"],
        "scrape_configs": [scraping],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))

    def ask(path, **query):
        with suppress(requests.ConnectionError):
            answer = requests.get(f"http://{address}/api/v1/{path}", query, timeout=30)
            if answer.status_code != 503:
                assert answer.ok, answer.text
                return answer.json()["data"]
        return None

    command = [program, f"--web.listen-address={address}", "--log.level=error"]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            wait_until(lambda: ask("rules"))
            yield ask
        finally:
            process.terminate()


def deploy_the_apps():
    @serve.deployment(max_ongoing_requests=2, max_queued_requests=8, **apps.QUICK_EXIT)
    class Busy:
        @serve.batch(max_batch_size=8, batch_wait_timeout_s=1)
        async def __call__(self, items):
            return await asyncio.sleep(0.3, items)

    @serve.deployment(**apps.QUICK_EXIT)
    class Models:
        @serve.multiplexed(max_num_models_per_replica=1)
        async def load(self, name):
            return 1 / int(name)

        async def __call__(self, _):
            return await self.load(serve.get_multiplexed_model_id())

    built = {
        "busy": serve_ext.options(admission={"tenant_weights": {"gold": 2}})(Busy).bind(),
        "broken": apps.breakable(0.01, num_replicas=2).bind(),
        "models": Models.bind(),
        "calm": apps.batched(lambda items: 0.05),
    }

    @serve.deployment(max_ongoing_requests=100, **apps.QUICK_EXIT)
    class Caller:
        async def __call__(self, app, number):
            handle = self._handles[app]
            if app == "models":
                handle = handle.options(multiplexed_model_id=str(number % 3))
            with serve_ext.request(tenant="gold" if app == "busy" else None):
                await (handle.predict if app == "broken" else handle).remote(0)

        def __init__(self):
            self._handles = {name: serve.get_app_handle(name) for name in FIRING.values()}
            self._handles["calm"] = serve.get_app_handle("calm")

    serve.run_many([serve.RunTarget(app, name, None) for name, app in built.items()])
    faults.break_replica(replicas("Model", "broken")[0], "fails")
    return serve.run(Caller.bind(), name="caller", route_prefix=None)


@contextmanager
def under_load(caller):
    def client(app):
        for number in count():
            if over.wait(0.5 if app == "calm" else 0.1) or number > 3000:
                return
            with suppress(Exception):
                caller.remote(app, number).result(timeout_s=30)

    over, clients = threading.Event(), ["busy"] * 12 + ["broken"] * 3 + ["models", "calm"]
    with ThreadPoolExecutor(len(clients)) as pool:
        try:
            pool.map(client, clients)
            yield
        finally:
            over.set()


def test_every_query_has_data_and_every_rule_holds_where_it_should(cluster, tmp_path):
    assert main(["dashboard", str(tmp_path)]) == 0
    dashboard = json.loads((tmp_path / "serve-ext-dashboard.json").read_text())
    panels = {each["title"]: [t["expr"] for t in each["targets"]] for each in dashboard["panels"]}

    def values(query, app=".*"):
        for name, value in ("application", app), ("deployment", ".*"), ("__rate_interval", "20s"):
            query = query.replace(f"${name}", value)
        found = (float(each["value"][1]) for each in ask("query", query=query)["result"])
        return [each for each in found if 0 < each < math.inf]

    def holding():
        alerts = ask("alerts")["alerts"]
        assert not any("<error" in json.dumps(each) for each in alerts)
        return {(each["labels"]["alertname"], each["labels"]["application"]) for each in alerts}

    def missing():
        empty = [query for each in panels.values() for query in each if not values(query)]
        return [*empty, *(FIRING.items() - holding())]

    with prometheus(tmp_path) as ask, under_load(deploy_the_apps()):
        wait_until(lambda: values("up"))
        with suppress(TimeoutError):
            wait_until(lambda: not missing(), 45)
        assert missing() == []
        (group,) = ask("rules")["groups"]
        assert {r["name"]: r["health"] for r in group["rules"]} == dict.fromkeys(FIRING, "ok")
        assert [name for name, app in holding() if app == "calm"] == []
        # It is 1 of 32. Ray exports a histogram's values as the middles of their buckets.
        assert wait_until(lambda: values(panels["Batch fill"][0], "calm")) == pytest.approx([2.5])
        assert values(panels["Tenants' shares"][0], "busy") == pytest.approx([1])
        assert sum(values(panels["Time by stage"][0], "busy")) > 0.3
        for choice in dashboard["templating"]["list"][1:]:
            metric, label = choice["query"].removeprefix("label_values(").strip(")").split(", ")
            assert {"busy", "Busy"} & {*ask(f"label/{label}/values", **{"match[]": metric})}
