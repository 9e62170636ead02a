"""Requests that no replica has seen, and replicas that do not serve yet."""

from typing import Any

from serve_ext._doctor.facts import Deployment
from serve_ext._replica.traffic import SPAN_S


def in_routers(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A replica hears of a router's failures with its next request, and so far none has come."""
    waited_s = [each["longest_s"] for each in rows if each["longest_s"] is not None]
    return {
        "requests": sum(each["queued"] for each in rows),
        "longest_ms": round(1000 * max(waited_s), 1) if waited_s else None,
        "failed": sum(each["dropped"] for each in rows if each["dropped_age_s"] < SPAN_S),
    }


def pending_replicas(deployment: Deployment) -> dict[str, int]:
    pending = deployment.pending
    return {key: getattr(pending, key) for key in ("unschedulable", "starting", "updating")}


def why_pending(deployment: Deployment) -> tuple[str, str] | None:
    """The cause, and what to do about it."""
    pending, running = deployment.pending, len(deployment.replicas)
    if pending.unschedulable:
        needs = ", ".join(f"{amount:g} {name}" for name, amount in pending.lacking.items())
        return "unschedulable", (
            f"{pending.unschedulable} replica(s) have waited {pending.age_s:.0f} s for a node with "
            f"{needs} free, and {running} run. Add such a node, or lower ray_actor_options or the "
            "number of replicas."
        )
    if pending.updating:
        return "updating", (
            f"It is being updated, and {running} replica(s) serve meanwhile. Wait until `serve "
            "status` shows it healthy. To keep more of them serving, lower "
            "rolling_update_percentage or add replicas first."
        )
    if pending.starting:
        return "starting", (
            f"{pending.starting} replica(s) have been starting for {pending.age_s:.0f} s, and "
            f"{running} run. Wait for them, or read their log if __init__ should have ended. To "
            "have them ready before the load comes, raise min_replicas or num_replicas."
        )
    return None
