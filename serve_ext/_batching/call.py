"""One call of a batched function, and the batch that serves it."""

import asyncio
from collections.abc import Callable, Hashable
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

from serve_ext._core.timeline import CODE, Timeline
from serve_ext._core.waiter import Waiter
from serve_ext._replica.served import Admitted

Reason = Literal["full", "length", "limit", "timeout", "quiet", "budget"]
_STOPPED = "The batch queue stopped before this call ended. The next call starts a new one."


@dataclass(eq=False, repr=False)
class Call(Waiter):
    """A request in a batch queue."""

    future: asyncio.Future[Any]
    instance: Any
    # Names and values in turn. A positional argument's name is not a string.
    arguments: list[Any]
    model: str = ""
    # Tells the calls of one admitted request from those of another. None outside a request.
    owner: Hashable = None
    # Serve's contexts, which only the host reads.
    request_context: Any = None
    trace_context: Any = None

    context: Context = field(init=False)
    # Which parameters it supplies: how many by position, and which by name.
    layout: tuple[int, tuple[str, ...]] = field(init=False)
    # Its first argument, and what the user's functions have made of that.
    subject: Any = field(init=False)
    size: float = field(init=False, default=1)
    length: float = field(init=False, default=0)
    # The queue's callback on its future, while it waits.
    on_leaving: Callable[[Any], None] | None = field(init=False, default=None)
    # These two are copied from the request that made the call.
    admitted: Admitted | None = field(init=False, default=None)
    timeline: Timeline | None = field(init=False, default=None)
    # Whether its trace shows its wait already, as it may run again in a part of its batch.
    has_span_of_wait: bool = field(init=False, default=False)
    # Where it is on its request's timeline, if that has one.
    part: int = field(init=False, default=CODE)


@dataclass(eq=False, repr=False)
class Batch:
    """Calls that run together, from the plan until what is learned from them."""

    # Oldest first. Emptied when it ends, as the handler's tasks may keep the batch.
    calls: list[Call]
    size: float
    reason: Reason
    # The size that counted as full.
    size_in_use: int
    # For a trial: the size that would have run otherwise.
    instead_of: float | None = None
    # None unless the two ways of mixing model ids would have chosen differently.
    was_grouped: bool | None = None

    # From its start.
    count: int = 0
    # How many requests its calls came from, and the size of each model id's part.
    requests: int = 0
    parts: tuple[float, ...] = ()
    # Where lengths are known: the longest, and the padded sum of them all.
    longest: float = 0
    padded: float = 0
    started_at: float = 0
    # If it was timed on its thread, as the loop may hear of its end much later.
    run_s: float | None = None
    task: asyncio.Task[None] | None = None
    # Tells the host whether it has worked, if the host wants to know.
    report: Callable[[bool], None] | None = None
    # The handler's unfinished calls to batched functions, each with the queue that it is in.
    calls_made: dict[Call, Any] = field(default_factory=dict)


current_batch: ContextVar[Batch | None] = ContextVar("serve_ext_current_batch", default=None)


def fail(call: Call, error: BaseException) -> None:
    """End a call with an error that it cannot mistake for cancellation or the end of a stream."""
    if call.future.done():
        return
    if not isinstance(error, Exception) or isinstance(error, StopIteration | StopAsyncIteration):
        cause, error = error, RuntimeError(f"The batched call ended with {type(error).__name__}.")
        error.__cause__ = cause
    if call.admitted:
        call.admitted.has_failed_elsewhere = True
    call.future.set_exception(error)
    # If the caller has left, asyncio need not log the error as unseen.
    call.future.exception()


def abort(calls: list[Call]) -> None:
    for call in calls:
        fail(call, RuntimeError(_STOPPED))


def has_given_up(call: Call) -> bool:
    future = call.future
    return future.done() and (future.cancelled() or isinstance(future.exception(), TimeoutError))
