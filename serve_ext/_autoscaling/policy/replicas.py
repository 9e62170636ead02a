"""How many replicas a load calls for: utilization over its target, as in Kubernetes' HPA."""

import math

from serve_ext._autoscaling.policy.sample import Load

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
    need = needed(load, target)
    # Random arrivals are a Poisson count.
    noise = _STANDARD_ERRORS / math.sqrt(max(1, load.evidence))
    tolerance = min(max(_TOLERANCE, noise), _MOST_TOLERANCE)
    # Doubt may use up half of the spare capacity, and no more.
    if need > current * (1 + min(tolerance, (1 / target - 1) / 2)):
        return math.ceil(need)
    return min(current, math.ceil(need * (1 + tolerance)))
