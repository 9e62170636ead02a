"""The one change that would help a deployment most."""

from collections import Counter
from typing import Any

from serve_ext._batching.executor import blocking_advice
from serve_ext._deploy import limits
from serve_ext._doctor.facts import Cluster, Deployment

# Waiting for less than this is not worth a change.
_NOTICEABLE_MS = 20.0
# After this long without a request, the measured times say nothing of the present.
_IDLE_S = 10.0
# Batches of this mean size mostly hold one call.
_ALONE = 1.5


def _verdict(cluster: Cluster, deployment: Deployment) -> limits.Verdict:
    nodes = [
        limits.Node(
            each.name,
            each.limit,
            batches=tuple(each.shapes()),
            calls=tuple(sorted({n for r in each.replicas for n in r.seen.get("calls", ())})),
            max_replicas=len(each.replicas) or 1,
            on_default_target=each.on_default_target,
        )
        for each in cluster.deployments
        if each.application == deployment.application
    ]
    return limits.plan(nodes, may_resize=False)[deployment.name]


def advice(cluster: Cluster, deployment: Deployment, report: dict[str, Any]) -> str:
    """The first that applies, in order of how much each usually costs."""
    for app in cluster.applications:
        if app.name == deployment.application and app.has_failed:
            return f"The app is {app.status}, so fix that first: {app.message}"
    if silent := [replica.name for replica in deployment.replicas if replica.problem]:
        return f"Look at {silent[0]}: it is frozen, overloaded or cut off."
    if ejected := report["ejected"]:
        return f"Mend or restart replica {ejected[0]['replica']}, which routers have ejected."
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

    load = report["load"]
    if load and load["idle_s"] is None:
        return "None: it has had no request yet."
    if load and load["idle_s"] >= _IDLE_S:
        return f"None: it has been idle for {load['idle_s']:.0f} s."
    gains = filter(None, map(_for_tuning, report["batches"]))
    return next(gains, None) or _for_waiting(deployment, report, remarks.get("hint"))


def _for_tuning(batch: dict[str, Any]) -> str | None:
    """Where the settings are being obeyed, and the figures show that they cost something."""
    remedy = 'Let the plugin choose: serve_ext.options(batching={"adaptive": True}).'
    if size := batch["quicker_size"]:
        return (
            f"{batch['function']} has served more items a second in batches of {size:g}. {remedy}"
        )
    times_out = batch["reasons"].get("timeout", 0) > sum(batch["reasons"].values()) / 2
    waits_in_vain = batch["keeps_its_wait"] and times_out and batch["mean_size"] < _ALONE
    if waits_in_vain and batch["queue_ms"] > max(_NOTICEABLE_MS, (batch["model_ms"] or 0) / 4):
        waits = f"waits {batch['queue_ms']:.0f} ms for calls that do not come"
        return f"{batch['function']} {waits}. {remedy}"
    return None


def _for_waiting(deployment: Deployment, report: dict[str, Any], hint: str | None) -> str:
    router_ms = report["router_wait_ms"] or 0
    busiest = max(report["batches"] or [{}], key=lambda batch: batch.get("model_ms") or 0)
    model_ms, queue_ms = busiest.get("model_ms") or 0, busiest.get("queue_ms") or 0
    if router_ms + queue_ms <= max(_NOTICEABLE_MS, model_ms):
        # Requests that are refused do not wait.
        if (load := report["load"]) and load["utilization"] > 1:
            return _for_load(deployment, load, router_ms) or (
                f"Add replicas: more is offered than they can serve. This load needs "
                f"{load['replicas_needed']}."
            )
        return "None: requests spend little time waiting."
    if not model_ms:
        return _for_load(deployment, report["load"], router_ms) or (
            f"Requests wait {router_ms:.0f} ms for a slot. Add replicas, or raise "
            "max_ongoing_requests if the replicas have capacity to spare."
        )
    reason = Counter(busiest["reasons"]).most_common(1)[0][0]
    window = report["window"]
    # Below the ceiling, it is the window that ends a batch, and a higher limit would not help.
    is_at_limit = reason == "limit" and (not window or window["bounded_by"] == "ceiling")
    if is_at_limit or (hint and router_ms > queue_ms):
        return hint or "Raise max_ongoing_requests: it is what ends most batches."
    if reason in ("timeout", "quiet") and queue_ms > max(router_ms, 1.5 * model_ms):
        return f"Lower batch_wait_timeout_s of {busiest['function']}: its batches rarely fill."
    load, wait_ms = report["load"], router_ms + queue_ms
    count = f" This load needs {load['replicas_needed']}." if load else ""
    return _for_load(deployment, load, wait_ms) or (
        f"Add replicas: the model is busy, and requests wait {wait_ms:.0f} ms for it.{count}"
    )


def _for_load(deployment: Deployment, load: dict[str, Any] | None, wait_ms: float) -> str | None:
    """What to say where adding replicas by hand would be wrong."""
    if not load:
        return None
    if load["replicas_needed"] <= len(deployment.replicas):
        return (
            f"None: the replicas are at {load['utilization']:.0%} of their capacity. Requests have "
            f"waited {wait_ms:.0f} ms in bursts, or before the load fell."
        )
    if load["autoscaled_on_it"]:
        return (
            f"This load needs {load['replicas_needed']} replicas. If they do not come after "
            "upscale_delay_s, raise max_replicas or add resources."
        )
    return None
