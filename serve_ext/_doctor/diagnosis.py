"""From facts to a report, with the one change that would help each deployment most."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from serve_ext._batching.policy.advice import blocking_advice
from serve_ext._doctor.facts import Cluster, Deployment, Process
from serve_ext._sizing.policy import limits

# Waiting for less than this is not worth a change.
_NOTICEABLE_MS = 20.0
_SHAPE_FIELDS = ("name", "size", "concurrent", "counts_requests")
_NOTHING_MISSED = {"passed_over": 0, "refused": 0, "late": 0}


def diagnose(cluster: Cluster) -> dict[str, Any]:
    """The report, as `--format json` prints it. Keys may be added, but never changed."""
    reports = [_describe(cluster, each) for each in cluster.deployments]
    for deployment, report in zip(cluster.deployments, reports, strict=True):
        report["advice"] = _advice(cluster, deployment, report)
    return {
        "deployments": sorted(reports, key=lambda each: (each["application"], each["name"])),
        "problems": [
            f"{each.name} {each.problem}." for each in cluster.processes() if each.problem
        ],
    }


def _describe(cluster: Cluster, deployment: Deployment) -> dict[str, Any]:
    routers = _about(deployment, cluster, "routers")
    proxies = cluster.proxies if deployment.is_ingress else []
    places: dict[str, list[str]] = {"active": [], "inactive": [], "unknown": []}
    for process in (
        cluster.controller,
        *proxies,
        *_callers(cluster, deployment),
        *deployment.replicas,
    ):
        is_active = deployment.imported and process.seen.get("extensions")
        state = "unknown" if process.problem else "active" if is_active else "inactive"
        places[state].append(process.name)
    return {
        "application": deployment.application,
        "name": deployment.name,
        "plugin": {"imported": deployment.imported, **places},
        "max_ongoing_requests": {"value": deployment.limit, "set_by": deployment.limit_set_by},
        "window": _window(deployment),
        "mean_bundle_size": _mean(
            (bundles["mean_size"], bundles["count"])
            for each in deployment.replicas
            if (bundles := each.seen.get("bundles"))
        ),
        "replicas": len(deployment.replicas),
        "ongoing_requests": sum(replica.seen.get("ongoing", 0) for replica in deployment.replicas),
        "router_wait_ms": _mean((each["wait_s"] * 1000, each["requests"]) for each in routers),
        "batches": [_batch(deployment, shape) for shape in _shapes(deployment)],
        "admission": _admission(cluster, deployment),
    }


def _about(deployment: Deployment, cluster: Cluster, kind: str) -> list[dict[str, Any]]:
    """What any process has recorded about the deployment."""
    return [
        entry
        for process in cluster.processes()
        for entry in process.seen.get(kind, ())
        if (entry["application"], entry["deployment"]) == (deployment.application, deployment.name)
    ]


def _admission(cluster: Cluster, deployment: Deployment) -> list[dict[str, Any]]:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for entry in _about(deployment, cluster, "admission"):
        empty = {"queue": entry["queue"], "priority": entry["priority"], **_NOTHING_MISSED}
        row = rows.setdefault((entry["queue"], entry["priority"]), empty)
        row[entry["outcome"]] = row.get(entry["outcome"], 0) + entry["count"]
    return [rows[key] for key in sorted(rows)]


def _window(deployment: Deployment) -> dict[str, Any] | None:
    windows = [window for each in deployment.replicas if (window := each.seen.get("window"))]
    if not windows:
        return None
    return {
        "value": _mean((each["value"], 1) for each in windows),
        "bounded_by": Counter(each["bounded_by"] for each in windows).most_common(1)[0][0],
    }


def _callers(cluster: Cluster, callee: Deployment) -> list[Process]:
    return [
        replica
        for each in cluster.deployments
        if each.application == callee.application
        for replica in each.replicas
        if callee.name in replica.seen.get("calls", ())
    ]


def _entries(deployment: Deployment) -> list[dict[str, Any]]:
    return [entry for replica in deployment.replicas for entry in replica.seen.get("batches", ())]


def _shapes(deployment: Deployment) -> list[limits.BatchShape]:
    by_name = {entry["name"]: entry for entry in _entries(deployment)}
    return [
        limits.BatchShape(*map(by_name[name].__getitem__, _SHAPE_FIELDS))
        for name in sorted(by_name)
    ]


def _batch(deployment: Deployment, shape: limits.BatchShape) -> dict[str, Any]:
    entries = [entry for entry in _entries(deployment) if entry["name"] == shape.name]
    measured = [entry["measured"] for entry in entries if "measured" in entry]

    def mean(key: str, scale: float = 1) -> float | None:
        return _mean((each[key] * scale, each["batches"]) for each in measured)

    return {
        "function": shape.name,
        "max_batch_size": shape.size,
        "size_in_use": mean("size_in_use"),
        "mean_size": mean("mean_size"),
        "queue_ms": mean("queue_s", 1000),
        "model_ms": mean("model_s", 1000),
        "blocked_ms": _mean((1000 * s, 1) for each in measured if (s := each.get("blocked_s"))),
        "reasons": dict(sum((Counter(each["reasons"]) for each in measured), Counter())),
    }


def _mean(weighted: Iterable[tuple[float, float]]) -> float | None:
    pairs = list(weighted)
    total = sum(weight for _, weight in pairs)
    return round(sum(value * weight for value, weight in pairs) / total, 1) if total else None


def _verdict(cluster: Cluster, deployment: Deployment) -> limits.Verdict:
    siblings = {d.name: d for d in cluster.deployments if d.application == deployment.application}
    nodes: dict[str, limits.Node] = {}

    def visit(each: Deployment) -> None:
        del siblings[each.name]
        calls = sorted(
            {name for replica in each.replicas for name in replica.seen.get("calls", ())}
        )
        for name in calls:
            if name in siblings:
                visit(siblings[name])
        nodes[each.name] = limits.Node(
            each.name,
            each.limit,
            batches=tuple(_shapes(each)),
            calls=tuple(calls),
            max_replicas=len(each.replicas) or 1,
            on_default_target=each.on_default_target,
        )

    visit(deployment)
    return limits.plan(list(nodes.values()), may_resize=False)[deployment.name]


def _advice(cluster: Cluster, deployment: Deployment, report: dict[str, Any]) -> str:
    """The first that applies, in order of how much each usually costs."""
    if silent := [replica.name for replica in deployment.replicas if replica.problem]:
        return f"Look at {silent[0]}: it is frozen, overloaded or cut off."
    if not deployment.replicas:
        return "No replica is running. If one should be, see `serve status`."
    if not deployment.is_python:
        return "None: it runs in Java, where the plugin does nothing and the doctor cannot look."

    remarks = {remark.kind: remark.message for remark in _verdict(cluster, deployment).remarks}
    if clash := remarks.get("conflict"):
        would_size = not deployment.imported and deployment.limit_set_by == "default"
        alternative = " Or add `import serve_ext`, which sizes it." if would_size else ""
        return clash.removeprefix(f"{deployment.name}: ") + alternative
    if not deployment.imported:
        fallback = "Its settings show no fault. Add `import serve_ext` to measure where time goes."
        return remarks.get("autoscaling") or remarks.get("hint") or fallback
    if missing := report["plugin"]["inactive"]:
        return f"Install serve_ext, or unset SERVE_EXT_DISABLE, where the {missing[0]} runs."
    if blocking := [batch for batch in report["batches"] if batch["blocked_ms"]]:
        return blocking_advice(blocking[0]["function"], blocking[0]["blocked_ms"])
    if "autoscaling" in remarks:
        return remarks["autoscaling"]

    router_ms = report["router_wait_ms"] or 0
    busiest = max(report["batches"] or [{}], key=lambda batch: batch.get("model_ms") or 0)
    model_ms, queue_ms = busiest.get("model_ms") or 0, busiest.get("queue_ms") or 0
    if router_ms + queue_ms <= max(_NOTICEABLE_MS, model_ms):
        return "None: requests spend little time waiting."
    if not model_ms:
        return (
            f"Requests wait {router_ms:.0f} ms for a slot. Add replicas, or raise "
            "max_ongoing_requests if the replicas have capacity to spare."
        )
    reason = Counter(busiest["reasons"]).most_common(1)[0][0]
    window = report["window"]
    # Below the ceiling, it is the window that ends a batch, and a higher limit would not help.
    is_at_limit = reason == "limit" and (not window or window["bounded_by"] == "ceiling")
    if is_at_limit or ("hint" in remarks and router_ms > queue_ms):
        return remarks.get("hint") or "Raise max_ongoing_requests: it is what ends most batches."
    if reason in ("timeout", "quiet") and queue_ms > max(router_ms, 1.5 * model_ms):
        return f"Lower batch_wait_timeout_s of {busiest['function']}: its batches rarely fill."
    return (
        f"Add replicas: the model is busy, and requests wait {router_ms + queue_ms:.0f} ms for it."
    )
