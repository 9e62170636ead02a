"""Puts our queue behind `@serve.batch`, in the shape that Ray's wrapper expects."""

import asyncio
import dataclasses
from typing import Any

from serve_ext import _log
from serve_ext._batching.function import BatchedFunction
from serve_ext._policy import batch_settings
from serve_ext._ray import stored_extras
from serve_ext._ray.batch_host import ServeHost
from serve_ext._ray.discovery import shape_of
from serve_ext._ray.replica import replica

# On Ray's settings holder. Under the name of the property that we wrap, it is found without a call.
_QUEUE = "queue"


class ServeQueue:
    """Our queue, as Ray's wrapper sees it."""

    def __init__(self, holder: Any) -> None:
        host = ServeHost(holder)
        self.report = host.report
        self.function = BatchedFunction(
            holder.handle_batch_func,
            holder,
            host,
            size_fn=holder.batch_size_fn,
            extras=stored_extras.load(holder, shape_of(holder).name),
        )
        self.put = self.function.submit

    # Read by Ray's debugging accessors.

    @property
    def curr_iteration_start_times(self) -> dict[Any, float]:
        active = [list(queue.runs.active.items()) for queue in self.function.live_queues()]
        return {run.task: start for runs in active for run, start in runs}

    @property
    def _handle_batch_task(self) -> asyncio.Task[None]:
        return self.function.queue_on(asyncio.get_running_loop()).driver


def queue(wrapped: Any, holder: Any, args: Any, kwargs: Any) -> Any:
    ours = holder.__dict__.get(_QUEUE)
    if ours is None:
        with _log.contained("making a batch queue"):
            if replica.wants_us():
                ours = holder.__dict__[_QUEUE] = ServeQueue(holder)
                replica.check(holder)
    return ours or wrapped(*args, **kwargs)


def pickle_holder(wrapped: Any, holder: Any, args: Any, kwargs: Any) -> Any:
    """A function that was tried out locally can still be deployed. It starts afresh."""
    reduced = wrapped(*args, **kwargs)
    if _QUEUE not in vars(holder):
        return reduced
    state = {name: value for name, value in reduced[2].items() if name != _QUEUE}
    return (*reduced[:2], state, *reduced[3:])


def remove_queues() -> None:
    for holder in list(replica.holders):
        vars(holder).pop(_QUEUE, None)


def change_setting(wrapped: Any, holder: Any, args: Any, kwargs: Any) -> None:
    name, value = args
    # The first assignment is the constructor's, which Ray has checked.
    changed = name in batch_settings.SETTINGS and name in vars(holder) and replica.wants_us()
    if changed:
        batch_settings.check(name, value)
    wrapped(*args, **kwargs)
    with _log.contained("applying a batch setting"):
        if changed and (ours := vars(holder).get(_QUEUE)):
            ours.function.configure(holder)
        if changed:
            replica.check(holder)
        elif name == "handle_batch_func":
            replica.holders.add(holder)


def snapshot() -> list[dict[str, Any]]:
    """For the doctor."""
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
                "reasons": dict(report.reasons),
            }
        result.append(entry)
    return result
