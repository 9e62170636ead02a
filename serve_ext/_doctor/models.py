"""A deployment's multiplexed models, from what its replicas hold."""

from collections import Counter
from typing import Any

from serve_ext._doctor.facts import Deployment

_SHOWN = 5
# Fewer requests than this share wait for a load where the models fit, and slots are short above
# the second.
_FEW_WAIT, _CROWDED = 0.02, 0.8
HELPS = {
    "places": "More places would help: raise max_num_models_per_replica, or else add replicas.",
    "replicas": "More replicas would help, as the slots are what is short.",
    None: "Neither more places nor more replicas would help.",
}


def describe(deployment: Deployment) -> dict[str, Any] | None:
    """The report's `models`."""
    if not (rows := deployment.rows("models")):
        return None
    requests = sum(row["requests"] for row in rows)
    waited = sum(row["waited_share"] * row["requests"] for row in rows) / (requests or 1)
    copies = Counter(model for row in rows for model in row["loaded"])
    rates = {model: sum(row["loaded"].get(model, 0) for row in rows) for model in copies}
    loads = [row["load_s"] for row in rows if row["load_s"]]
    is_full = any(row["free_places"] == 0 for row in rows)
    busy = sum(row["busy"] for row in rows) / (deployment.limit * len(deployment.replicas))
    would_help = "places" if waited >= _FEW_WAIT and is_full else None
    return {
        "waited_share": round(waited, 3),
        "load_ms": round(1000 * sum(loads) / (len(loads) or 1), 1),
        "loaded": sum(row["count"] for row in rows),
        "places": rows[0]["places"] and rows[0]["places"] * len(deployment.replicas),
        "top": [
            {"id": model, "copies": copies[model], "per_s": round(rates[model], 1)}
            for model in sorted(rates, key=rates.__getitem__, reverse=True)[:_SHOWN]
        ],
        "would_help": "replicas" if busy >= _CROWDED else would_help,
    }
