"""Fails a call that a batch handler waits for, if it could only run after that handler."""

import asyncio
from typing import Any, Protocol

from serve_ext import _log
from serve_ext._batching.call import Batch, Call, fail

_CHECK_EVERY_S = 1.0
_CHECKS_BEFORE_A_WARNING = 30
_MESSAGE = (
    "A batched function was called from its own handler, directly or through another batched "
    "function, and no batch can start until that handler returns. Call the unbatched code "
    "instead, or raise max_concurrent_batches."
)


class Queue(Protocol):
    """What the check needs to know of the queue that a call waits in."""

    loop: asyncio.AbstractEventLoop

    def blockers(self, call: Call) -> list[Batch]:
        """One of these must end before the call can, unless there are none."""


def watch(parent: Batch, call: Call, queue: Queue) -> None:
    timer: asyncio.Handle

    def check(count: int) -> None:
        nonlocal timer
        if _stuck(call, queue, frozenset()):
            fail(call, RuntimeError(_MESSAGE))
            return
        if count == _CHECKS_BEFORE_A_WARNING and queue.blockers(call) == [parent]:
            _log.warn_once(f"if a handler hangs, this may be why. {_MESSAGE}")
        timer = queue.loop.call_later(_CHECK_EVERY_S, check, count + 1)

    def forget(_: object) -> None:
        parent.calls_made.pop(call, None)
        timer.cancel()

    parent.calls_made[call] = queue
    timer = queue.loop.call_soon(check, 0)
    call.future.add_done_callback(forget)


def _stuck(call: Call, queue: Queue, path: frozenset[Batch]) -> bool:
    if call.future.done():
        return False
    blockers = queue.blockers(call)
    return bool(blockers) and all(_cannot_end(batch, path) for batch in blockers)


def _cannot_end(batch: Batch, path: frozenset[Batch]) -> bool:
    if batch in path:
        return True
    awaited = _awaited_by(batch.task)
    return any(
        call.future in awaited and _stuck(call, queue, path | {batch})
        for call, queue in list(batch.calls_made.items())
    )


def _awaited_by(task: Any) -> set[Any]:
    """The futures that a task surely waits for: through other tasks, and through `gather`.

    Any other wait may have a timeout, or end for another reason.
    """
    found, unseen = set(), [task]
    while unseen:
        if (future := unseen.pop()) is not None and future not in found:
            found.add(future)
            unseen += [getattr(future, "_fut_waiter", None), *getattr(future, "_children", ())]
    return found
