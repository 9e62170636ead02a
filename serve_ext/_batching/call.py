"""One caller's request, the lane it waits in, and the run that serves it."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from serve_ext._batching.arguments import Layout


class Call:
    __slots__ = ("context", "future", "length", "queued_at", "size", "trace", "values")
    queued_at: float
    size: float
    length: float

    def __init__(
        self, future: asyncio.Future[Any], values: Sequence[Any], context: Any, trace: Any
    ) -> None:
        self.future = future
        self.values = values
        self.context = context
        self.trace = trace

    @property
    def subject(self) -> Any:
        return self.values[0]


class Lane:
    """Waiting calls that may share a batch, oldest first."""

    def __init__(
        self, key: Hashable, instance: Any, layout: Layout, on_leave: Callable[["Lane"], None]
    ) -> None:
        self.key = key
        self.instance = instance
        self.layout = layout
        # By the future's id, so that a call's own field is our only hold on its future.
        self.calls: OrderedDict[int, Call] = OrderedDict()
        self._on_leave = on_leave

    def leave(self, future: asyncio.Future[Any]) -> None:
        if self.calls.pop(id(future), None):
            self._on_leave(self)


class Run:
    """A batch in progress."""

    def __init__(self, lane: Lane, calls: list[Call]) -> None:
        self.lane = lane
        self.calls = calls
        self.task: asyncio.Task[None] | None = None
        # Unfinished calls that this run's handler has made to batched functions, by their queue.
        self.awaits: dict[Call, Any] = {}


current_run: ContextVar[Run | None] = ContextVar("serve_ext_current_run", default=None)


def fail(future: asyncio.Future[Any], error: BaseException) -> None:
    """End a call with an error that it cannot mistake for cancellation or the end of a stream."""
    if future.done():
        return
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        cause, error = error, RuntimeError(f"The batched call ended with {type(error).__name__}.")
        error.__cause__ = cause
    future.set_exception(error)
    # If the caller has left, asyncio need not log the error as unseen.
    future.exception()
