"""From facts to a report."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from serve_ext._autoscaling import capacity
from serve_ext._core.protocol import TOKEN
from serve_ext._deploy import limits
from serve_ext._doctor import models, tenants, times, waiting
from serve_ext._doctor.advice import Adviser, own_failures
from serve_ext._doctor.changes import changes
from serve_ext._doctor.facts import Cluster, Deployment, Process
from serve_ext._replica.load import Sample, load_of, total

_NOTHING_MISSED = {"passed_over": 0, "refused": 0, "late": 0}


def diagnose(cluster: Cluster, p99_ms: float | None = None) -> dict[str, Any]:
    """The report, as `--format json` prints it. Keys may be added, but never changed.

    `deployments` stays first, as a doctor finds the report in a job's log by that.
    """
    reports = [_describe(cluster, each) for each in cluster.deployments]
    advisers = {
        name: Adviser(cluster, name, reports, p99_ms)
        for name in {each["application"] for each in reports}
    }
    for deployment, report in zip(cluster.deployments, reports, strict=True):
        report["changes"] = list(changes(deployment, report))
        report["advice"] = advisers[deployment.application].advice(deployment.name).text
    return {
        "deployments": sorted(reports, key=lambda each: (each["application"], each["name"])),
        "release": TOKEN,
        "problems": [
            f"{each.name} {each.problem}." for each in cluster.processes() if each.problem
        ],
        "applications": [
            {
                "name": each.name,
                "status": each.status,
                "message": each.message,
                "bottleneck": advisers[each.name].bottleneck() if each.name in advisers else None,
                "target": advisers[each.name].target if each.name in advisers else None,
            }
            for each in sorted(cluster.applications, key=lambda each: each.name)
        ],
    }


def _describe(cluster: Cluster, deployment: Deployment) -> dict[str, Any]:
    routers = _about(deployment, cluster, "router")
    ejectors = routers + deployment.rows("self ejection")
    # HAProxy has no router, so the plugin has nothing to do there.
    proxies = [p for p in cluster.proxies if deployment.has_route and not p.seen.get("is_haproxy")]
    places: dict[str, list[str]] = {"active": [], "inactive": [], "unknown": []}
    off: dict[str, dict[str, Any]] = {}
    callers = _callers(cluster, deployment)
    for process in (cluster.controller, *proxies, *callers, *deployment.replicas):
        is_active = deployment.imported and process.seen.get("extensions")
        state = "unknown" if process.problem else "active" if is_active else "inactive"
        places[state].append(process.name)
        for part, cause, cost in process.seen.get("off", ()) if deployment.imported else ():
            entry = off.setdefault(part, {"part": part, "cause": cause, "cost": cost, "in": []})
            entry["in"].append(process.name)
    batches = [_batch(deployment, shape) for shape in deployment.shapes()]
    unsent = waiting.in_routers(_about(deployment, cluster, "waiting"))
    timed = times.describe(deployment, any(b["blocked_ms"] for b in batches), unsent["failed"])
    load = _load(deployment, sum(each["queued"] for each in routers))
    if load and (seen := timed["requests"]) and own_failures(seen) > 0.5:
        # Failures say nothing of what the work would take.
        load |= {"capacity_items_per_s": None, "replicas_needed": None}
    return {
        "application": deployment.application,
        "name": deployment.name,
        "plugin": {"imported": deployment.imported, **places, "off": list(off.values())},
        "max_ongoing_requests": {"value": deployment.limit, "set_by": deployment.limit_set_by},
        "limit_kept": deployment.why_kept,
        "window": _window(deployment),
        "mean_bundle_size": _mean(
            (each["mean"], each["count"]) for each in deployment.rows("serve_ext_bundle_size")
        ),
        "replicas": len(deployment.replicas),
        "pending_replicas": waiting.pending_replicas(deployment),
        "waiting": unsent,
        "ongoing_requests": sum(replica.seen.get("ongoing", 0) for replica in deployment.replicas),
        "router_wait_ms": _mean((each["wait_s"] * 1000, each["requests"]) for each in routers),
        "router_wait_age_s": _least(each["age_s"] for each in routers if each["requests"]),
        **timed,
        "load": load,
        "batches": batches,
        "models": models.describe(deployment),
        "tenants": tenants.describe(
            deployment.rows("tenants") + _about(deployment, cluster, "refused tenants")
        ),
        "admission": _admission(cluster, deployment),
        "ejects": any(each["ejects"] for each in ejectors),
        "ejected": list({e["replica"]: e for each in ejectors for e in each["ejected"]}.values()),
    }


def _about(deployment: Deployment, cluster: Cluster, name: str) -> list[dict[str, Any]]:
    """What any process has recorded about the deployment."""
    return [
        entry
        for process in cluster.processes()
        for entry in process.rows(name)
        if (entry["application"], entry["deployment"]) == (deployment.application, deployment.name)
    ]


def _admission(cluster: Cluster, deployment: Deployment) -> list[dict[str, Any]]:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for entry in _about(deployment, cluster, "serve_ext_admission_requests"):
        empty = {"queue": entry["queue"], "priority": entry["priority"], **_NOTHING_MISSED}
        row = rows.setdefault((entry["queue"], entry["priority"]), empty)
        row[entry["outcome"]] += entry["count"]
    return [rows[key] for key in sorted(rows)]


def _load(deployment: Deployment, queued: int) -> dict[str, Any] | None:
    if not (seen := deployment.rows("load")):
        return None
    seconds = max(each["seconds"] for each in seen)
    summed = total(Sample(**each["sample"]) for each in seen)
    load = load_of(summed, seconds or 1, queued)
    target = deployment.target_utilization or capacity.USUAL_TARGET
    capacities = ((each["capacity"], 1) for each in seen if each["capacity"])
    return {
        "items_per_s": round(load.items_per_s, 1),
        "capacity_items_per_s": _mean([(load.capacity, 1)] if load.capacity else capacities),
        "utilization": round(load.offered / len(seen), 2),
        "target_utilization": target,
        "replicas_needed": math.ceil(capacity.needed(load, target)) + load.ejected,
        "autoscaled_on_it": deployment.target_utilization is not None,
        "over_s": round(seconds, 1),
        "age_s": _least(each["age_s"] for each in seen),
        "idle_s": _least(each["idle_s"] for each in seen),
    }


def _least(values: Iterable[float | None]) -> float | None:
    return min((round(value, 1) for value in values if value is not None), default=None)


def _window(deployment: Deployment) -> dict[str, Any] | None:
    if not (windows := deployment.rows("window")):
        return None
    return {
        "value": _mean((each["value"], 1) for each in windows),
        "bounded_by": Counter(each["bounded_by"] for each in windows).most_common(1)[0][0],
    }


def _callers(cluster: Cluster, callee: Deployment) -> list[Process]:
    return [
        replace(replica, name=f"caller {each.name} ({replica.name})")
        for each in cluster.deployments
        if each.application == callee.application
        for replica in each.replicas
        if callee.name in replica.seen.get("calls", ())
    ]


def _batch(deployment: Deployment, shape: limits.BatchShape) -> dict[str, Any]:
    entries = [entry for entry in deployment.batches() if entry["name"] == shape.name]
    measured = [entry["measured"] for entry in entries if "measured" in entry]

    def mean(key: str, scale: float = 1) -> float | None:
        return _mean((each[key] * scale, each["batches"]) for each in measured)

    return {
        "function": shape.name,
        "max_batch_size": shape.size,
        "size_in_use": mean("size_in_use"),
        "quicker_size": _least(each["quicker_size"] for each in measured),
        "keeps_its_wait": any(each["keeps_its_wait"] for each in measured),
        "mean_size": mean("mean_size"),
        "queue_ms": mean("queue_s", 1000),
        "model_ms": mean("model_s", 1000),
        "blocked_ms": _mean((1000 * s, 1) for each in measured if (s := each["blocked_s"])),
        "age_s": _least(each["age_s"] for each in measured),
        "isolated_errors": sum(each["isolated_errors"] for each in measured),
        "extra_runs": sum(each["extra_runs"] for each in measured),
        "reasons": dict(sum((Counter(each["reasons"]) for each in measured), Counter())),
    }


def _mean(weighted: Iterable[tuple[float, float]]) -> float | None:
    pairs = list(weighted)
    total = sum(weight for _, weight in pairs)
    return round(sum(value * weight for value, weight in pairs) / total, 1) if total else None
