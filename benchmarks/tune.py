"""`serve-ext tune`, against a search of every size and wait, and deployed as it says.

The search tries each setting at 4% above the best rate so far, until none can beat that.
"""

import json
import math
import subprocess
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, product
from pathlib import Path

import yaml
from ray import serve
from ray.serve.schema import ServeDeploySchema

from benchmarks.report import Row
from examples.minilm import mixed_text
from serve_ext._core.settings import FunctionSettings
from serve_ext._load.request import HttpRequest
from serve_ext._load.sender import Sender
from serve_ext._ray.commands.tuning_rig import TuningRig
from serve_ext._tune.bench import Bench, Choice
from serve_ext._tune.command import stop_if_rejected
from testkit import load
from testkit.cluster import Cluster, program, wait_until
from testkit.loopback import ROOT

_SIZES, _WAITS_S, _STEP = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64), (0, 0.02), 1.04


def _tune(cluster: Cluster, app: str, sample: Path, rate: int, p99_ms: int) -> tuple[dict, Row]:
    sample.write_text("\n".join(json.dumps(mixed_text(number)) for number in range(200)))
    command = [program("serve-ext"), "tune", f"testkit.tune_apps:{app}", f"--requests={sample}"]
    command += [f"--rate={rate}", f"--p99-ms={p99_ms}", f"--address={cluster.address}"]
    start = time.monotonic()
    process = subprocess.run([*command, "--format=json"], stdout=subprocess.PIPE, timeout=900)
    seconds = time.monotonic() - start
    return json.loads(process.stdout), Row(f"{app}", "s", 0, seconds, at_most=300, absolute=True)


def _best_rate(app: str, sample: Path, rate: float, within_s: float) -> float:
    rig, headers = TuningRig(is_local=False), (("content-type", "application/json"),)
    requests = [HttpRequest("", body, headers) for body in sample.read_bytes().splitlines()]
    with rig.built({"import_path": f"testkit.tune_apps:{app}"}, str(ROOT)):
        bench = Bench(rig, Sender(rig.url, lambda: cycle(enumerate(requests)), stop_if_rejected))
        ((name, written),) = rig.deployments.items()
        for size, wait_s in product(_SIZES, _WAITS_S):
            settings = FunctionSettings(max_batch_size=size, batch_wait_timeout_s=wait_s)
            plan = {name: Choice(1, 2 * max(_SIZES), dict.fromkeys(written.functions, settings))}
            seconds = max(8, min(600 / rate, 15))
            while bench.offer(plan, _STEP * rate, seconds, within_s).p99_s <= within_s:
                rate *= _STEP
        return rate


def tuned_rate(cluster: Cluster) -> Iterator[Row]:
    cluster.start_serve()
    with tempfile.TemporaryDirectory() as folder:
        sample = Path(folder, "bodies.jsonl")
        for app, p99_ms in ("flat", 300), ("steep", 300), ("cliff", 300), ("minilm", 500):
            answer, took = _tune(cluster, app, sample, 30, p99_ms)
            rate = answer["deployments"][0]["per_replica_rps"]
            yield took
            yield Row(f"{app}, against stock", "req/s in time", answer["stock"]["rps"], rate)
            best = _best_rate(app, sample, rate, p99_ms / 1000)
            yield Row(f"{app}, against every setting", "req/s in time", best, rate, at_least=0.9)
    serve.shutdown()


def tuned_fleet(cluster: Cluster) -> Iterator[Row]:
    rate, p99_ms = 90, 800
    cluster.start_serve()
    with tempfile.TemporaryDirectory() as folder:
        answer, took = _tune(cluster, "slower", Path(folder, "bodies.jsonl"), rate, p99_ms)
    yield took
    config = yaml.safe_load(answer["yaml"])
    (entry,) = config["applications"][0]["deployments"]
    advised = entry["num_replicas"]
    for count, bound in (advised, "at_most"), (math.floor(0.75 * advised), "at_least"):
        entry["num_replicas"] = count
        serve.context._get_global_client().deploy_apps(ServeDeploySchema(**config))
        wait_until(lambda count=count: _running() == {"RUNNING": count}, 120)
        result = load.over_http(
            cluster.url, load=load.fixed_rate, rate=rate, seconds=30, warm_up_s=3
        )
        case = f"{count} of the {advised} replicas advised, against the target"
        yield Row(case, "p99 ms", p99_ms, result.percentile_ms(99), **{bound: 1})
    serve.shutdown()


def _running() -> dict | None:
    app = serve.status().applications.get("default")
    return app and app.status == "RUNNING" and app.deployments["Model"].replica_states
