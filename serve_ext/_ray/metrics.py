"""Exports the series of `Stats` as Ray's metrics."""

import asyncio
from functools import partial

from ray.serve import metrics as serve_metrics
from ray.util import metrics

from serve_ext._core.stats import METRICS, Record
from serve_ext._ray.backlog import Backlog, Summed
from serve_ext._ray.names import constants
from serve_ext._ray.repeater import Repeater

_RECORDED_BY = {"counter": "inc", "gauge": "set", "histogram": "observe"}
_INTERVAL_S = getattr(constants, "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS", 0) / 1000
_backlog = Backlog(_INTERVAL_S, asyncio._get_running_loop)


def exporter(name: str, tags: dict[str, str]) -> Record:
    kind, description, buckets, is_of_a_replica = METRICS[name]
    make = getattr(serve_metrics if is_of_a_replica else metrics, kind.capitalize())
    bounds = getattr(constants, buckets) if isinstance(buckets, str) else buckets
    metric = make(name, description, *[list(bounds)] * bool(bounds), tag_keys=tuple(tags))
    if tags:
        metric.set_default_tags(dict(tags))
    record: Record = getattr(metric, _RECORDED_BY[kind])
    if kind == "gauge":
        # It is set only when it changes, and must not be left on an older reading.
        return Repeater(record, asyncio._get_running_loop)
    return partial(_backlog.add, Summed(record) if kind == "counter" else record)
