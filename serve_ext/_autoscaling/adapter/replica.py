"""Measures this replica's load, for the doctor and for Ray's channel of custom metrics."""

import asyncio
import time
from collections import deque
from contextvars import Context
from typing import Any

from serve_ext._autoscaling.adapter.config import METRIC, SPAN, target_of
from serve_ext._autoscaling.policy.meter import Meter
from serve_ext._autoscaling.policy.sample import Sample, load_of, total
from serve_ext._ray import load
from serve_ext.extension import contained, is_marked

_TICK_S = 1.0
_TICKS_FOR_THE_DOCTOR = 10
# On Ray's metrics manager, which every hook can reach.
_GAUGE = "_serve_ext_load"


class LoadGauge:
    """Samples one replica's meter every second."""

    def __init__(self, replica: Any) -> None:
        self.meter = Meter(replica._semaphore.get_max_value(), time.monotonic())
        self.is_reported = False
        self._replica = replica
        self._recent: deque[tuple[float, Sample]] = deque(maxlen=_TICKS_FOR_THE_DOCTOR)
        self._unreported_s, self._unreported = 0.0, Sample()
        self._capacity: float | None = None
        self._calls_of_a_request = 1.0
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_TICK_S, self._tick, context=Context())
        load.sources.append(self._snapshot)

    def close(self) -> None:
        self._timer.cancel()
        load.sources.remove(self._snapshot)

    def report(self) -> dict[str, float]:
        """All that has been measured since the last report."""
        self._sample()
        seconds, sample = self._unreported_s, self._unreported
        self._unreported_s, self._unreported = 0.0, Sample()
        fields = {METRIC + name: value for name, value in sample._asdict().items()}
        return {**fields, SPAN: seconds} if seconds else {}

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_S, self._tick)
        with contained("measuring a replica's load"):
            self._sample()

    def _sample(self) -> None:
        meter, now = self.meter, time.monotonic()
        most_calls = self._replica.max_ongoing_requests * self._calls_of_a_request
        seconds = now - meter.sampled_at
        functions = (work for source in load.work_sources for work in source(most_calls))
        self._recent.append((seconds, sample := meter.sample(functions, now)))
        if self.is_reported:
            self._unreported_s += seconds
            self._unreported = total([self._unreported, sample])
        if sample.begun:
            seconds, summed = self._lately()
            self._calls_of_a_request = max(1.0, summed.items / summed.begun)
            self._capacity = load_of(summed, seconds).capacity or self._capacity
        meter.limit = self._replica._semaphore.get_max_value()

    def _lately(self) -> tuple[float, Sample]:
        recent = list(self._recent)
        return sum(seconds for seconds, _ in recent), total(sample for _, sample in recent)

    def _snapshot(self) -> dict[str, Any]:
        (seconds, sample), meter = self._lately(), self.meter
        now, busy_at = time.monotonic(), meter.last_busy_at
        return {
            "seconds": seconds,
            "sample": sample._asdict(),
            "age_s": now - meter.sampled_at,
            "capacity": self._capacity,
            "idle_s": 0.0 if meter.ongoing else None if busy_at is None else now - busy_at,
        }


_managers: list[Any] = []


async def configure(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    """Follows the replica's start, and each change of its config."""
    result = await wrapped(*args, **kwargs)
    with contained("starting to measure a replica's load"):
        config, manager = replica._deployment_config, replica._metrics_manager
        if not is_marked(config, "autoscaling"):
            close()
            return result
        if _GAUGE not in vars(manager):
            vars(manager)[_GAUGE] = LoadGauge(replica)
            _managers.append(manager)
        gauge = vars(manager)[_GAUGE]
        gauge.is_reported = target_of(replica._deployment_id.name, config) is not None
        if gauge.is_reported:
            manager.start_metrics_pusher()
    return result


def close() -> None:
    while _managers:
        vars(_managers.pop()).pop(_GAUGE).close()


def hear(wrapped: Any, replica: Any, args: Any, kwargs: Any) -> Any:
    """What a router says counts even if its request is then turned away."""
    if gauge := vars(replica._metrics_manager).get(_GAUGE):
        with contained("counting offered requests"):
            metadata = args[0] if args else kwargs["request_metadata"]
            # A router without the plugin says nothing, and sends a refused request again.
            if load.OFFERED in vars(metadata) or metadata.is_direct_ingress:
                _count(gauge, metadata)
    return wrapped(*args, **kwargs)


def begin(wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    if gauge := vars(manager).get(_GAUGE):
        with contained("counting a request"):
            _count(gauge, args[0] if args else kwargs["request_metadata"])
            gauge.meter.begin(time.monotonic())
    return wrapped(*args, **kwargs)


def end(manager: Any) -> None:
    if gauge := vars(manager).get(_GAUGE):
        gauge.meter.end(time.monotonic())


def _count(gauge: LoadGauge, metadata: Any) -> None:
    requests, unsent_s, *_ = vars(metadata).get(load.OFFERED, (1, 0.0))
    vars(metadata)[load.OFFERED] = (0, 0.0)
    gauge.meter.offer(requests, unsent_s)


async def record(wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    """Beside the user's own `record_autoscaling_stats`, and off its event loop."""
    with contained("reporting a replica's load"):
        if (gauge := vars(manager).get(_GAUGE)) and (fields := gauge.report()):
            manager._metrics_store.add_metrics_point(fields, time.time())
    return await wrapped(*args, **kwargs)
