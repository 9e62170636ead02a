"""A batched function's metrics: Ray's six under their own names and tags, and ours."""

import time
from collections import Counter
from typing import Any, get_args

from ray.serve import metrics
from ray.serve._private import constants

from serve_ext._batching.policy.plan import Reason
from serve_ext._batching.policy.tuner import BatchSample
from serve_ext._recent import Recent
from serve_ext.extension import contained

_DOING = "recording a batch metric"


class BatchMetrics:
    """One batched function's metrics, and its recent means for the doctor."""

    def __init__(self, function_name: str) -> None:
        self.reasons: Counter[str] = Counter()
        self.sizes, self.queued_s, self.run_s = Recent(), Recent(), Recent()
        self.size_in_use = self.isolated_errors = self.extra_runs = 0
        self.started_at = time.monotonic()
        self.blocked_s: float | None = None
        self._length = -1
        with contained(_DOING):
            self._create(function_name)

    def _create(self, function_name: str) -> None:
        def make(kind: Any, name: str, description: str, *buckets: Any, **tags: str) -> Any:
            tags["function_name"] = function_name
            metric = kind(name, description, *buckets, tag_keys=tuple(tags))
            metric.set_default_tags(tags)
            return metric

        histogram, gauge, counter = metrics.Histogram, metrics.Gauge, metrics.Counter
        waits = constants.BATCH_WAIT_TIME_BUCKETS_MS
        percents = constants.BATCH_UTILIZATION_BUCKETS_PERCENT
        self._filling = make(histogram, "serve_batch_wait_time_ms", "Time to fill a batch.", waits)
        self._running = make(
            histogram,
            "serve_batch_execution_time_ms",
            "Time in the handler.",
            constants.BATCH_EXECUTION_TIME_BUCKETS_MS,
        )
        self._waiting = make(gauge, "serve_batch_queue_length", "Calls in the queue.")
        self._use = make(
            histogram, "serve_batch_utilization_percent", "Size against max_batch_size.", percents
        )
        self._size = make(
            histogram, "serve_actual_batch_size", "Size of a batch.", constants.BATCH_SIZE_BUCKETS
        )
        self._count = make(counter, "serve_batches_processed", "Batches run.")
        self._why = {
            reason: make(counter, "serve_ext_batches", "Batches, by why they went.", reason=reason)
            for reason in get_args(Reason)
        }
        self._errors = make(counter, "serve_ext_isolated_errors", "Calls that failed alone.")
        self._reruns = make(counter, "serve_ext_extra_runs", "Runs of parts of a failed batch.")
        self._in_use = make(gauge, "serve_ext_batch_size_in_use", "The size that counts as full.")
        self._queued = make(
            histogram,
            "serve_ext_batch_queue_time_ms",
            "Whole wait of a batch's oldest call.",
            waits,
        )
        self._padding = make(
            histogram, "serve_ext_batch_padding_percent", "Padding in a batch.", percents
        )

    def queue_length(self, calls: int) -> None:
        if calls != self._length:
            self._length = calls
            with contained(_DOING):
                self._waiting.set(calls)

    def started(
        self,
        sample: BatchSample,
        reason: Reason,
        size_in_use: int,
        ceiling: int,
        filling_s: float,
        queued_s: float,
    ) -> None:
        self.started_at = time.monotonic()
        self.reasons[reason] += 1
        for size in sample.parts:
            self.sizes.add(size)
        self.queued_s.add(queued_s)
        changed, self.size_in_use = size_in_use != self.size_in_use, size_in_use
        with contained(_DOING):
            self._filling.observe(filling_s * 1000)
            for size in sample.parts:
                self._use.observe(size / ceiling * 100)
                self._size.observe(size)
                self._count.inc()
            self._why[reason].inc()
            if changed:
                self._in_use.set(size_in_use)
            self._queued.observe(queued_s * 1000)
            if sample.padded:
                self._padding.observe(100 - sample.useful / sample.padded * 100)

    def isolated(self, errors: int = 0, extra_runs: int = 0) -> None:
        self.isolated_errors += errors
        self.extra_runs += extra_runs
        with contained(_DOING):
            for counter, count in (self._errors, errors), (self._reruns, extra_runs):
                if count:
                    counter.inc(count)

    def ended(self, seconds: float) -> None:
        self.run_s.add(seconds)
        with contained(_DOING):
            self._running.observe(seconds * 1000)
