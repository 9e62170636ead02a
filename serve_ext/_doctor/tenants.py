"""A deployment's heaviest tenants, from what its replicas and routers have counted."""

from collections import Counter, defaultdict
from typing import Any

_SHOWN = 5


def describe(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The report's `tenants`: those that take the most time, and those that are refused most."""
    sums: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for tenant, used in row["tenants"].items():
            sums[tenant].update(used)
    total_s = sum(row["work_s"] for row in rows) or 1
    heaviest = sorted(sums, key=lambda each: sums[each]["work_s"], reverse=True)
    most_refused = max(sums, key=lambda each: sums[each]["refused"], default="")
    return [
        {
            "tenant": tenant,
            "share_of_time": round(used["work_s"] / total_s, 3),
            "wait_ms": round(1000 * used["wait_s"] / (used["requests"] or 1), 1),
            "refused_share": round(used["refused"] / (used["refused"] + used["requests"] or 1), 3),
        }
        for rank, tenant in enumerate(heaviest)
        for used in [sums[tenant]]
        if rank < _SHOWN or (tenant == most_refused and used["refused"])
    ]
