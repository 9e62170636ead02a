"""Puts our queue behind `@serve.batch`, in the shape that Ray's wrapper expects."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

from serve_ext._batching import stored_extras
from serve_ext._batching.adapter.host import ServeHost
from serve_ext._batching.batcher import Batcher
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.policy import settings
from serve_ext._batching.policy.plan import LOOKAHEAD
from serve_ext._batching.policy.tuner import Tuner
from serve_ext._ray import batch_queue as doctors_view
from serve_ext._ray import load
from serve_ext._sizing.adapter.discovery import shape_of
from serve_ext._sizing.adapter.replica import replica
from serve_ext._sizing.policy.limits import MOST_SIZED
from serve_ext.extension import contained

# Where our queue is kept on Ray's settings holder. It bears the name of the property that we wrap,
# so that later lookups find it in the instance and skip the hook.
_QUEUE = "queue"


class ServeQueue:
    """Our queue, as Ray's wrapper sees it."""

    def __init__(self, holder: Any) -> None:
        host = ServeHost(holder)
        self.report = host.report
        function = BatchedFunction(
            holder.handle_batch_func,
            holder,
            host,
            size_fn=holder.batch_size_fn,
            extras=stored_extras.load(holder, shape_of(holder).name),
        )
        self.batcher = Batcher(function)
        self.put = self.batcher.submit

    # Read by Ray's debugging accessors.

    @property
    def curr_iteration_start_times(self) -> dict[Any, float]:
        queues = [queue for queue in list(self.batcher.queues.values()) if queue.loop.is_running()]
        running = [each for queue in queues for each in list(queue.in_flight.batches.items())]
        return {batch.task: start for batch, start in running}

    @property
    def _handle_batch_task(self) -> asyncio.Task[None]:
        return self.batcher.queue_on(asyncio.get_running_loop()).driver


def queue(wrapped: Any, holder: Any, args: Any, kwargs: Any) -> Any:
    ours = holder.__dict__.get(_QUEUE)
    if ours is None:
        with contained("making a batch queue"):
            if replica.wants_us():
                ours = holder.__dict__[_QUEUE] = ServeQueue(holder)
                replica.check(holder)
    return ours or wrapped(*args, **kwargs)


def calls_to_keep_busy(holder: Any) -> int:
    """The running batches, and as many waiting calls as the next is chosen from."""
    shape = shape_of(holder)
    if not (ours := vars(holder).get(_QUEUE)):
        return shape.requests * (shape.concurrent + 1)
    tuner, calls = ours.batcher.function.tuner, shape.requests
    if not shape.counts_requests and tuner.last_run_s is not None:
        calls = math.ceil(shape.size / max(tuner.size_of_a_call(), shape.size / MOST_SIZED))
    return calls * (shape.concurrent + (LOOKAHEAD if tuner.knows_lengths else 1))


def pickle_holder(wrapped: Any, holder: Any, args: Any, kwargs: Any) -> Any:
    """A function that was tried out locally can still be deployed. It starts afresh."""
    reduced = wrapped(*args, **kwargs)
    if _QUEUE not in vars(holder):
        return reduced
    state = {name: value for name, value in reduced[2].items() if name != _QUEUE}
    return (*reduced[:2], state, *reduced[3:])


def let_go() -> None:
    replica.close_gate()
    for holder in list(replica.holders):
        vars(holder).pop(_QUEUE, None)


def change_setting(wrapped: Any, holder: Any, args: Any, kwargs: Any) -> None:
    name, value = args
    # The first assignment is the constructor's, which Ray has checked.
    changed = name in settings.SETTINGS and name in vars(holder) and replica.wants_us()
    if changed:
        settings.check(name, value, stored_extras.is_stock(holder))
    wrapped(*args, **kwargs)
    with contained("applying a batch setting"):
        if changed and (ours := vars(holder).get(_QUEUE)):
            ours.batcher.configure(holder)
        if changed:
            replica.check(holder)
        elif name == "handle_batch_func":
            replica.holders.add(holder)


def _snapshot() -> list[dict[str, Any]]:
    result = []
    for holder in list(replica.holders):
        entry = dataclasses.asdict(shape_of(holder))
        if (ours := vars(holder).get(_QUEUE)) and (report := ours.report).sizes.count:
            entry["measured"] = {
                "batches": report.sizes.count,
                "mean_size": report.sizes.mean,
                "size_in_use": report.size_in_use,
                "queue_s": report.queued_s.mean,
                "model_s": report.run_s.mean,
                "blocked_s": report.blocked_s,
                "age_s": time.monotonic() - report.started_at,
                "isolated_errors": report.isolated_errors,
                "extra_runs": report.extra_runs,
                "reasons": dict(report.reasons),
                **_what_tuning_would_gain(ours.batcher.function.tuner),
            }
        result.append(entry)
    return result


def _what_tuning_would_gain(tuner: Tuner) -> dict[str, Any]:
    leeway = tuner.situation.leeway
    return {
        "quicker_size": None if leeway.size else tuner.sizes.quicker_size(),
        "keeps_its_wait": not leeway.shorter_wait,
    }


def _work(most_calls: float) -> Iterator[load.Work]:
    for holder in list(replica.holders):
        if ours := vars(holder).get(_QUEUE):
            function, unsent = ours.batcher.function, load.tallies[id(holder)].unsent
            waiting = sum(queue.length() for queue in list(ours.batcher.queues.values()))
            batch_s = function.tuner.best_call_s(most_calls / function.concurrency)
            call_s = batch_s and batch_s / function.concurrency
            if function.calls:
                calls = function.calls + unsent
                yield load.Work(id(holder), calls, waiting + unsent, function.inside_s, call_s)


doctors_view.sources.append(_snapshot)
load.work_sources.append(_work)
