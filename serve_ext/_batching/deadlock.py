"""Fails a call that a batch handler makes if it could only run after that handler has ended."""

import asyncio
from collections.abc import Collection
from typing import Protocol

from serve_ext._batching.call import Call, RunningBatch, fail

# A task that the handler started may or may not be awaited by it. Give the handler time to end.
_GRACE_S = 1.0
_MESSAGE = (
    "A batched function was called from its own handler, directly or through another batched "
    "function, and no batch can start until that handler returns. Call the unbatched code "
    "instead, or raise max_concurrent_batches."
)


class Queue(Protocol):
    """What the check needs to know of the queue that a call waits in."""

    loop: asyncio.AbstractEventLoop

    def blockers(self, call: Call) -> Collection[Collection[RunningBatch]]:
        """Groups of batches. One group must end before the call can, unless there are none."""


def watch(parent: RunningBatch, call: Call, queue: Queue) -> None:
    future = call.future
    timer: asyncio.TimerHandle | None = None

    def check() -> None:
        nonlocal timer
        if _stuck(call, queue, frozenset()):
            fail(future, RuntimeError(_MESSAGE))
        else:
            timer = queue.loop.call_later(_GRACE_S, check)

    def forget(_: object) -> None:
        parent.awaits.pop(id(call), None)
        if timer:
            timer.cancel()

    parent.awaits[id(call)] = (call, queue)
    future.add_done_callback(forget)
    if asyncio.current_task() is parent.task:
        check()
    else:
        timer = queue.loop.call_later(_GRACE_S, check)


def _stuck(call: Call, queue: Queue, path: frozenset[RunningBatch]) -> bool:
    if call.future.done():
        return False
    blockers = queue.blockers(call)
    return bool(blockers) and all(
        any(_cannot_end(run, path) for run in group) for group in blockers
    )


def _cannot_end(run: RunningBatch, path: frozenset[RunningBatch]) -> bool:
    return run in path or any(_stuck(*each, path | {run}) for each in list(run.awaits.values()))
