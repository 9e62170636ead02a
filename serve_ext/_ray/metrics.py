"""Exports the series of `Stats` as Ray's metrics."""

from collections.abc import Callable

from ray.serve import metrics as serve_metrics
from ray.serve._private import constants
from ray.util import metrics

from serve_ext._core.stats import METRICS

_RECORDED_BY = {"counter": "inc", "gauge": "set", "histogram": "observe"}


def exporter(name: str, tags: dict[str, str]) -> Callable[[float], object]:
    kind, description, buckets, is_of_a_replica = METRICS[name]
    make = getattr(serve_metrics if is_of_a_replica else metrics, kind.capitalize())
    bounds = getattr(constants, buckets) if isinstance(buckets, str) else buckets
    metric = make(name, description, *[list(bounds)] * bool(bounds), tag_keys=tuple(tags))
    if tags:
        metric.set_default_tags(dict(tags))
    record: Callable[[float], object] = getattr(metric, _RECORDED_BY[kind])
    return record
