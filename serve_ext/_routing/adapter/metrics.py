"""What a router's probing tells the world: metrics, a reason for delay, and news for Ray."""

import math
from collections.abc import Callable, Hashable
from typing import Any

from ray.exceptions import ActorDiedError
from ray.util import metrics

from serve_ext import _log
from serve_ext.extension import contained

_REPEAT_S = 60.0
_LATENCY_BUCKETS_MS = [1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000]


class RouterMetrics:
    """One router's metrics and log lines about probing."""

    def __init__(self, router: Any, actor_id: str, clock: Callable[[], float]) -> None:
        self._router = router
        self._clock = clock
        self._said_at: dict[str, float] = {}
        # Bound now, before we wrap it, so that our own news does not come back to us.
        self._update_cache = router.on_new_queue_len_info
        tags = {
            "application": router._deployment_id.app_name,
            "deployment": router._deployment_id.name,
            "actor_id": actor_id or "",
        }
        self._deadline = metrics.Gauge(
            "serve_ext_probe_deadline_s", "The deadline of the latest probe.", tuple(tags)
        ).set_default_tags(tags)
        self._latency = metrics.Histogram(
            "serve_ext_probe_latency_ms",
            "Round trip of probes, late ones included.",
            _LATENCY_BUCKETS_MS,
            tuple(tags),
        ).set_default_tags(tags)
        self._timeouts = metrics.Counter(
            "serve_ext_probe_timeouts", "Probes that missed their deadline.", tuple(tags)
        ).set_default_tags(tags)

    def probe_sent(self, deadline_s: float) -> None:
        with contained("recording a router metric"):
            self._deadline.set(deadline_s)

    def probe_answered(self, latency_s: float) -> None:
        with contained("recording a router metric"):
            self._latency.observe(latency_s * 1000)

    def probe_missed(self, key: Hashable, deadline_s: float) -> None:
        with contained("recording a router metric"):
            self._timeouts.inc()
        self._say(
            "probes are slow",
            f"{key} did not answer within {deadline_s:.2g} s. Its answer will still be used. "
            "Look for blocking code on the replica's event loop, or a slow network. To wait "
            "longer for a preferred replica, raise the deadline's initial_s and max_s.",
        )

    def loop_stalled(self, seconds: float) -> None:
        self._say(
            "this process's event loop stalled",
            f"it stood still for {seconds:.2g} s, through no fault of the replicas. "
            "Move blocking code off the loop, or give this process more CPU.",
        )

    def replicas_full(self, waited_s: float) -> None:
        self._say(
            "its replicas are full",
            f"a request has waited {waited_s:.1f} s for a slot. "
            "Add replicas, or raise max_ongoing_requests if they have capacity to spare.",
        )

    def counted(self, key: Hashable, ongoing: int) -> None:
        # Users' routers read Ray's cache, so it must stay current.
        self._update_cache(key, ongoing)

    def failed(self, key: Hashable, error: BaseException) -> None:
        if isinstance(error, ActorDiedError):
            self._router.on_replica_actor_died(key)
        else:
            self._router.on_replica_actor_unavailable(key)
            self._say("a replica is unreachable", f"asking {key} gave {type(error).__name__}.")

    def _say(self, cause: str, detail: str) -> None:
        now = self._clock()
        if now - self._said_at.get(cause, -math.inf) >= _REPEAT_S:
            self._said_at[cause] = now
            _log.warn(f"routing to {self._router._deployment_id} waits because {cause}: {detail}")
