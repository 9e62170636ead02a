"""What all the queues of one batched function share, and what they need of the server."""

import asyncio
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from serve_ext import _clock
from serve_ext._batching import threads
from serve_ext._batching.arguments import Binder
from serve_ext._batching.call import Call
from serve_ext._batching.measure import Measure
from serve_ext._batching.tuner import Limits, Tuner
from serve_ext._batching.wrappers import Extras
from serve_ext._core.stats import STATS, Family
from serve_ext._core.tenants import Usage
from serve_ext._core.wait_queue import Report
from serve_ext._deploy.limits import ceiling_of


class BatchSettings(Protocol):
    """Ray's holder of a batched function's settings. Setters can change the first three."""

    max_batch_size: int
    batch_wait_timeout_s: float
    max_concurrent_batches: int
    batch_size_fn: Callable[[list[Any]], Any] | None
    handle_batch_func: Any


class Host:
    """The server around a batched function. This one has no limit, and knows of no requests."""

    bad_result: type[Exception] = ValueError
    # None where budgets and priorities are switched off.
    admission_report: Report | None = None

    def limits(self, loop: asyncio.AbstractEventLoop) -> Limits:
        return Limits()

    def is_full(self) -> bool:
        """Whether the replica holds as many requests as it admits."""
        return False

    def fit_window(self, tuner: Tuner, concurrency: int) -> float:
        """Take in what has been learned. Return the largest batch that is safe and in time."""
        return math.inf

    def weigh(self, call: Call) -> None:
        """A request that the window has admitted has made this call."""

    def charge(self, call: Call, seconds: float, wait_s: float) -> None:
        """Where there are tenants: this was the call's part of its batch's time, and its wait."""

    def clear(self, size: float, may_try: bool) -> float:
        """A batch beyond stock's is ready. Returns its size if it may start, or one that may."""
        return size

    def start(self, size: float) -> Callable[[bool], None] | None:
        """A batch starts. What is returned is told whether it has worked."""
        return None

    def has_warmed_up(self, size: float) -> None:
        """A batch of examples has run."""

    def went_short(self, size: float, ceiling: int) -> None:
        """A batch that a `batch_size_fn` measures went early, as the limit was reached."""

    def refusal(self, waiting: int) -> Exception:
        """The error for a call that is shed."""
        raise NotImplementedError

    def leave_request(self) -> None:
        """Drop what ties the current context to one request of the server's."""

    def scope(self, calls: Sequence[Call]) -> AbstractContextManager[object]:
        """Sets up the request and trace context that the handler sees."""
        return nullcontext()


class BatchedFunction:
    """One function under `@serve.batch`, apart from the calls that wait for it."""

    def __init__(self, settings: BatchSettings, host: Host, extras: Extras | None = None) -> None:
        """There are no `extras` under `@serve.batch`, which must mean what it does on stock."""
        self.as_stock, self.extras = extras is None, (extras := extras or Extras())
        self.host, self.clock = host, _clock.now
        self.handler = settings.handle_batch_func
        self.name: str = getattr(self.handler, "__name__", "unknown")
        # Those wrappers do for Ray's queue what ours does itself.
        for _ in range(bool(extras.key_fn) + extras.blocks):
            self.handler = self.handler.__wrapped__
        self.threads = threads.of(settings) if extras.blocks else None
        self.measure = Measure(settings.batch_size_fn) if settings.batch_size_fn else None
        self.tuner = Tuner(extras.length_fn is not None, extras.sizes)
        self.binder = Binder(self.handler, self.as_stock, extras, self.measure)
        self.stats = _Stats(self.name)
        # Held while a batch starts, as the event loops that call it run on different threads.
        self.lock = threading.RLock()
        # Whether a batch handler has ever called it, and whether a call has ever had terms.
        self.is_nested = self.has_met_terms = False
        # The calls that it has had, and how long they have spent in it.
        self.calls, self.inside_s = 0, 0.0
        # What the calls of each tenant cost.
        self.usage = Usage()
        self.configure(settings)

    def configure(self, settings: BatchSettings) -> None:
        self.max_batch_size = settings.max_batch_size
        self.ceiling = ceiling_of(settings.max_batch_size, counts_requests=not self.measure)
        if self.extras.sizes:
            self.ceiling = min(self.ceiling, self.extras.sizes[-1])
        self.wait_s = max(0.0, float(settings.batch_wait_timeout_s))
        self.concurrency = int(settings.max_concurrent_batches)


class _Stats:
    """The series that are counted for one batched function."""

    def __init__(self, function_name: str) -> None:
        def series(name: str) -> Any:
            return STATS.series(name, function_name=function_name)

        self.waiting = series("serve_batch_queue_length")
        self.filling_ms = series("serve_batch_wait_time_ms")
        self.queued_ms = series("serve_ext_batch_queue_time_ms")
        self.run_ms = series("serve_batch_execution_time_ms")
        self.batches = series("serve_batches_processed")
        self.size = series("serve_actual_batch_size")
        self.size_in_use = series("serve_ext_batch_size_in_use")
        self.utilization = series("serve_batch_utilization_percent")
        self.padding = series("serve_ext_batch_padding_percent")
        self.isolated_errors = series("serve_ext_isolated_errors")
        self.extra_runs = series("serve_ext_extra_runs")
        self.reasons = Family("serve_ext_batches", "reason", function_name=function_name)
        self.last_started_at: float | None = None
        # How long the handler blocks its event loop at a time, if it does.
        self.blocked_s: float | None = None
