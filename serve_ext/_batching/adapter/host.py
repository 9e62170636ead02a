"""Serve, as the host of one batched function's queue."""

import dataclasses
import math
from collections.abc import Awaitable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any

from ray import serve
from ray._raylet import async_task_id  # type: ignore[attr-defined]
from ray.serve import context
from ray.serve._private.tracing_utils import BatchTraceContextManager
from ray.serve.exceptions import RayServeException

from serve_ext import _log, _permits
from serve_ext._admission.adapter.batch_queue import report_if_on
from serve_ext._admission.adapter.config import backpressure
from serve_ext._batching.adapter.metrics import BatchMetrics
from serve_ext._batching.call import Call
from serve_ext._batching.policy.advice import blocking_advice
from serve_ext._batching.policy.plan import Reason
from serve_ext._batching.policy.size import SizeLearner
from serve_ext._batching.policy.tuner import BatchSample
from serve_ext._sizing.adapter.discovery import shape_of
from serve_ext._sizing.adapter.replica import replica


class ServeHost:
    """Gives a batch queue Serve's request context, limit and metrics."""

    bad_result: type[Exception] = RayServeException

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self._name = shape_of(holder).name
        self._has_told_of_blocking = False
        self.report = BatchMetrics(self._name)
        self.queue_length = self.report.queue_length
        self.batch_ended = self.report.ended
        self.isolated = self.report.isolated
        self.limit = replica.limit
        self.adaptive = replica.adaptive
        self.stock_limit = replica.stock_limit
        self.has_default_limit = replica.has_default_limit
        self.admission_report = report_if_on(replica.config())

    def refusal(self, waiting: int) -> Exception:
        return backpressure(replica.config(), waiting)

    def is_full(self) -> bool:
        return bool(replica.gate and replica.gate.is_full())

    def fit_window(self, sizes: SizeLearner, concurrency: int, size_of_a_request: float) -> float:
        if not (gate := replica.gate):
            return math.inf
        return gate.learned(id(self._holder), self._name, sizes, concurrency, size_of_a_request)

    def will_run(self, size: int) -> None:
        if gate := replica.gate:
            gate.black_box.will_run(self._name, size)

    def has_run(self, size: int) -> None:
        if gate := replica.gate:
            gate.black_box.has_run(self._name, size)

    def are_callers_on_their_way(self) -> bool:
        return bool((gate := replica.gate) and gate.permits and gate.permits.waking)

    def late_callers(self, callers: Sequence[Context]) -> Awaitable[object] | None:
        return _permits.late(callers) if replica.gate else None

    def blocked_its_loop(self, seconds: float | None) -> None:
        self.report.blocked_s = seconds
        if seconds and not self._has_told_of_blocking:
            self._has_told_of_blocking = True
            _log.warn(blocking_advice(self._name, 1000 * seconds))

    def ran_out_of_memory(self, error: BaseException, size: float, largest: float) -> None:
        _log.warn(
            f"{self._name} raised {type(error).__name__} on a batch of size {size:g}, so its "
            f"batches now stop at {largest:g}. Lower max_batch_size to keep that from recurring."
        )

    def request_of(self, call: Call) -> Hashable | None:
        # Not the id itself, which all the handle calls made for one upstream request share.
        return id(call.request_context) if call.request_context._internal_request_id else None

    def inherit_model(self, call: Call) -> None:
        own = call.request_context
        if not own.multiplexed_model_id:
            model = serve.get_multiplexed_model_id()
            call.request_context = dataclasses.replace(own, multiplexed_model_id=model)

    def leave_request(self) -> None:
        context._unset_request_context()
        # Ray would cancel the handler's own calls together with this one request.
        async_task_id.set(None)

    def scope(self, calls: Sequence[Call]) -> AbstractContextManager[object]:
        context._set_batch_request_context([call.request_context for call in calls])
        scope: AbstractContextManager[object] = BatchTraceContextManager(calls[0].trace_context)
        return scope

    def batch_started(
        self,
        sample: BatchSample,
        reason: Reason,
        size_in_use: int,
        filling_s: float,
        queued_s: float,
    ) -> None:
        ceiling = shape_of(self._holder).size
        self.report.started(sample, reason, size_in_use, ceiling, filling_s, queued_s)
        if reason == "limit" and self._holder.batch_size_fn:
            replica.short_batch(self._name, sample.size, ceiling)
