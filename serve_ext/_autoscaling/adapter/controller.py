"""Our autoscaling policy, in the place of Ray's default one.

It is put there by a hook, and not named in the config. So Serve's checkpoint holds none of our
code, and a controller without the plugin simply runs Ray's policy.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from serve_ext._autoscaling.adapter.config import METRIC, SPAN, target_of
from serve_ext._autoscaling.policy import replicas
from serve_ext._autoscaling.policy.history import History, Report
from serve_ext._autoscaling.policy.sample import Load, Sample, load_of
from serve_ext.extension import contained

Decision = tuple[float, dict[str, Any]]
# Of the deployment that the controller is registering.
_target: ContextVar[float | None] = ContextVar("serve_ext_target_utilization", default=None)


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
                count = replicas.desired(self._load, self._target, context.target_num_replicas)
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


def register(wrapped: Any, state: Any, args: Any, kwargs: Any) -> Any:
    target = None
    with contained("reading a deployment's target utilization"):
        config = (args[0] if args else kwargs["info"]).deployment_config
        target = target_of(state._deployment_id.name, config)
    token = _target.set(target)
    try:
        return wrapped(*args, **kwargs)
    finally:
        _target.reset(token)


def choose_policy(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (target := _target.get()) and args:
        return wrapped(CapacityPolicy(target, args[0]), *args[1:], **kwargs)
    return wrapped(*args, **kwargs)
