"""Scales on measured capacity: utilization over its target, as in Kubernetes' HPA."""

import math
from collections.abc import Callable
from typing import Any

from serve_ext._autoscaling.history import History, Report
from serve_ext._log import contained
from serve_ext._replica.load import METRIC, SPAN, Load, Sample, load_of

Decision = tuple[float, dict[str, Any]]

# What the doctor assumes where none is set.
USUAL_TARGET = 0.7
# Replicas are added for a backlog that the spare capacity would not clear in this time.
_DRAIN_S = 30.0
# Nothing changes while the need is within this share of the count, or within its own noise.
_TOLERANCE, _MOST_TOLERANCE = 0.05, 0.5
_STANDARD_ERRORS = 3


def needed(load: Load, target: float) -> float:
    draining = min(load.offered + load.backlog_s / _DRAIN_S, load.requests)
    return max(load.offered / target, draining)


def desired(load: Load, target: float, current: int) -> int:
    """An ejected replica serves nothing, so another is kept in its place."""
    ejected = min(load.ejected, current // 2)
    return _working(load, target, current - ejected) + ejected


def _working(load: Load, target: float, current: int) -> int:
    need = needed(load, target)
    # Random arrivals are a Poisson count.
    noise = _STANDARD_ERRORS / math.sqrt(max(1, load.evidence))
    tolerance = min(max(_TOLERANCE, noise), _MOST_TOLERANCE)
    # Doubt may use up half of the spare capacity, and no more.
    if need > current * (1 + min(tolerance, (1 / target - 1) / 2)):
        return math.ceil(need)
    return min(current, math.ceil(need * (1 + tolerance)))


class CapacityPolicy:
    """A policy as Ray defines it. Ray applies the bounds, the factors and the delays around it."""

    def __init__(self, target: float, rays_policy: Callable[[Any], Decision]) -> None:
        self._target = target
        self._rays_policy = rays_policy
        self._history: History | None = None
        self._load: Load | None = None
        self._read_at = -math.inf

    def __call__(self, context: Any) -> Decision:
        with contained("autoscaling on capacity"):
            # Ray asks ten times a second, and replicas report far less often.
            if abs(context.current_time - self._read_at) >= context.config.metrics_interval_s / 2:
                self._read_at, self._load = context.current_time, None
                self._load = self._read(context)
            if self._load and context.current_num_replicas:
                count = desired(self._load, self._target, context.target_num_replicas)
                # Reports lag, and the last replica must not go while Ray sees a request.
                return count or int(context.total_num_requests > 0), {}
        return self._rays_policy(context)

    def _read(self, context: Any) -> Load | None:
        config, metrics = context.config, context.raw_metrics or {}
        history = self._history = self._history or History(
            config.look_back_period_s, config.metrics_interval_s
        )
        for replica, spans in metrics.get(SPAN, {}).items():
            for index, span in enumerate(spans):
                if history.is_news(replica, end := span.timestamp):
                    series = (metrics[METRIC + name][replica] for name in Sample._fields)
                    sample = Sample(*(points[index].value for points in series))
                    history.add(replica, Report(end - span.value, end, sample))
        recent = history.recent(context.running_replicas, context.current_time)
        if recent is None:
            return None
        load = load_of(*recent, queued=context.total_queued_requests or 0)
        # Requests wait, but none has been served lately, so their cost is unknown.
        return None if load.requests and not recent[0].work_s else load
