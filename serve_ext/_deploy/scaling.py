"""Autoscaling settings that Ray accepts, but that conflict or work badly together."""

from collections.abc import Iterator, Mapping
from typing import Any

from serve_ext._core.finding import Finding
from serve_ext._core.settings import KEY


def doubts(autoscaling: Mapping[str, Any], limit: Any) -> Iterator[Finding]:
    """Values that are unknown, or not numbers, are skipped."""
    target, look_back, interval = map(
        autoscaling.get, ("target_ongoing_requests", "look_back_period_s", "metrics_interval_s")
    )
    if isinstance(target, int | float) and isinstance(limit, int) and target >= limit > 0:
        message = (
            f"target_ongoing_requests ({target}) is at or above max_ongoing_requests ({limit}). "
            "Ray still scales, but only once replicas are full and requests queue. "
            "Lower the target or raise the limit."
        )
        yield Finding("target-above-limit", message, ("target_ongoing_requests",))
    are_numbers = isinstance(look_back, int | float) and isinstance(interval, int | float)
    if are_numbers and 0 < look_back <= interval:  # type: ignore[operator]
        message = (
            f"look_back_period_s ({look_back}) is no longer than metrics_interval_s ({interval}). "
            "Ray averages over one report at most, so scaling is erratic. Raise look_back_period_s."
        )
        yield Finding("short-look-back", message, ("look_back_period_s",))


def ignored_replicas(count: Any) -> Finding:
    """The finding for a `num_replicas` in YAML that Ray ignores, as the code autoscales."""
    return Finding(
        "ignored-replicas",
        f"num_replicas is {count}, but the code makes this deployment autoscale, and Ray keeps "
        f"that. So the {count} is not in force. Add autoscaling_config: null beside it.",
    )


def conflict(autoscales: bool, has_own_policy: bool) -> str | None:
    """What is wrong with setting `target_utilization` on such a deployment."""
    option = f"{KEY}.autoscaling.target_utilization"
    if not autoscales:
        return (
            f"{option} is set, but the deployment does not autoscale. Give it an "
            'autoscaling_config or num_replicas="auto", or remove the option.'
        )
    if has_own_policy:
        return f"{option} is set together with an autoscaling policy of your own. Remove one."
    return None
