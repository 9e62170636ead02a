"""A deployment's requests, and where their time goes, from what its replicas have sampled."""

from typing import Any

from serve_ext._core.averages import percentiles
from serve_ext._doctor.facts import Deployment
from serve_ext._replica.traffic import SPAN_S

# In a request's order, with the words for each.
PARTS = {
    "router": "waiting in routers",
    "replica": "waiting in the replica",
    "code": "in the app's own code",
    "downstream": "in downstream calls",
    "load": "waiting for a model to load",
    "batch_queue": "in batch queues",
    "model": "in the model",
}


def describe(deployment: Deployment, batches_block: bool, untold: int) -> dict[str, Any]:
    """The report's `requests`, `time_ms` and `blocks_loop_ms`.

    `untold` requests have failed in routers, and no replica has heard of them yet.
    """
    if not (rows := deployment.rows("traffic")):
        return {"requests": None, "time_ms": None, "blocks_loop_ms": None}
    age_s = min(row["age_s"] for row in rows)
    rows = [row for row in rows if row["age_s"] <= age_s + SPAN_S]
    over_s = max(1.0, *(row["age_s"] - age_s + row["seconds"] for row in rows))
    served, failed, dropped, abandoned = (
        sum(r[key] for r in rows) for key in ("requests", "failed", "dropped", "abandoned")
    )
    dropped += untold

    def mean(values: list[float]) -> float:
        pairs = zip(values, rows, strict=True)
        return float(sum(value * row["requests"] for value, row in pairs) / served)

    parts = {name: mean([row["parts_s"][name] for row in rows]) for name in PARTS}
    stalled_s, blocking_s = (mean([r[key] for r in rows]) for key in ("stalled_s", "blocking_s"))
    inside_s = sum(parts.values()) - parts["router"]
    is_blocked = stalled_s > inside_s / 2
    if is_blocked:
        _move_stalls(parts, stalled_s, blocking_s, "model" if batches_block else "code")
    latencies = percentiles((s, row["requests"]) for row in rows for s in row["percentiles_s"])
    return {
        "requests": {
            "per_s": round((served + dropped) / over_s, 1),
            "error_rate": round(min(1, (failed + dropped + abandoned) / (served + dropped)), 4),
            "dropped_rate": round(dropped / (served + dropped), 4),
            "abandoned_rate": round(min(1, abandoned / (served + dropped)), 4),
            "latest_error": next((row["latest_error"] for row in rows if row["failed"]), None),
            "mean_ms": _ms(sum(parts.values())),
            "p50_ms": _ms(latencies[49]),
            "p99_ms": _ms(latencies[98]),
            "unseen_share": round(mean([row["unseen_share"] for row in rows]), 2),
            "over_s": round(over_s, 1),
            "age_s": round(age_s, 1),
        },
        "time_ms": {name: _ms(seconds) for name, seconds in parts.items()},
        "blocks_loop_ms": _ms(blocking_s) if is_blocked else None,
    }


def _move_stalls(parts: dict[str, float], stalled_s: float, own_s: float, blocker: str) -> None:
    """While others block the loop, a request only waits, whichever part it seems to be in."""
    inside = [name for name in parts if name != "router" and (name, blocker) != ("model",) * 2]
    total_s = sum(parts[name] for name in inside)
    moved_s = min(total_s, stalled_s - (parts["model"] if blocker == "model" else 0))
    if moved_s > 0:
        for name in inside:
            parts[name] *= 1 - moved_s / total_s
        own_s = min(own_s, moved_s) if blocker == "code" else 0
        parts["code"] += own_s
        parts["replica"] += moved_s - own_s


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 1)
