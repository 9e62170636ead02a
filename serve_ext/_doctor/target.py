"""Judges an app against the p99 that its operator wants."""

from typing import Any

from serve_ext._replica.traffic import SPAN_S

_ALLOWED = 0.01


def judge(ingress: dict[str, Any], p99_ms: float) -> dict[str, Any]:
    """A request that has failed is late, as is one that has waited for too long already."""
    seen, waiting = ingress["requests"], ingress["waiting"]
    if seen and seen["age_s"] >= SPAN_S:
        seen = None
    is_overdue = (waiting["longest_ms"] or 0) > p99_ms
    measured_ms = seen["p99_ms"] if seen else None
    if is_overdue:
        met, why = False, f"A request has waited {waiting['longest_ms']:.0f} ms for a replica."
    elif seen and seen["error_rate"] > _ALLOWED:
        met, why = False, f"{seen['error_rate']:.0%} of requests fail or are given up."
    elif seen:
        met, why = seen["p99_ms"] <= p99_ms, f"Its p99 is {measured_ms:.0f} ms."
        if met and seen["unseen_share"] > 0.5:
            why += " Any wait before the replica, as in HAProxy, is not in that."
    elif waiting["failed"]:
        met, why = False, f"{waiting['failed']} request(s) have failed before reaching a replica."
    else:
        met, why = None, f"No request has been timed in the last {SPAN_S:g} s."
    return {"p99_ms": p99_ms, "measured_ms": measured_ms, "met": met, "why": why}
