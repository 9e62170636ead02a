"""One caller's request, and the batch that serves it."""

import asyncio
from contextvars import Context, ContextVar
from typing import Any, Protocol

from serve_ext._admission.policy.terms import Terms
from serve_ext._batching.policy.fairness import Flow
from serve_ext._context import of_a_request

_STOPPED = "The batch queue stopped before this call ended. The next call starts a new one."


class Call(Protocol):
    """The record that Ray's wrapper makes for a call. Copying it would cost as much as our queue.

    It is unhashable and compares by its payload, so always go by its identity.
    """

    future: asyncio.Future[Any]
    self_arg: Any
    # Names and values in turn. A positional argument's name is not a string.
    flattened_args: list[Any]
    request_context: Any
    trace_context: Any

    # We add these fields, each only when something needs it.
    context: Context
    queued_at: float
    watched: bool
    subject: Any
    size: float
    length: float
    terms: Terms
    flow: Flow


def model_of(call: Call) -> str:
    model: str = call.request_context.multiplexed_model_id
    return model


class RunningBatch:
    """A batch in progress."""

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
        self.task: asyncio.Task[None] | None = None
        # The handler's unfinished calls to batched functions, each with its queue.
        self.calls_made: dict[int, tuple[Call, Any]] = {}


current_batch: ContextVar[RunningBatch | None] = ContextVar("serve_ext_current_batch", default=None)
current_flow: ContextVar[Flow | None] = of_a_request(ContextVar("serve_ext_flow", default=None))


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


def abort(calls: list[Call]) -> None:
    for call in calls:
        if not call.future.done():
            fail(call.future, RuntimeError(_STOPPED))
