"""Sorts the end of a request into its kind: served, failed, lost, cancelled or excused."""

import asyncio
import pickle
import reprlib
from typing import Any

import ray
from grpc import StatusCode
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import ClientDisconnect

from serve_ext import _clock
from serve_ext._ray.metadata import routed
from serve_ext._ray.names import get_local_object_locations, gRPCStatusError
from serve_ext._ray.timeouts import REFUSAL, is_out_of_time
from serve_ext._routing.ejection import CANCELLED, EXCUSED, SERVED, Outcome
from serve_ext._transport import wire

# Those that gRPC maps to HTTP's 500s, less the two that a replica's health does not decide.
_SERVER_CODES = (
    StatusCode.UNKNOWN,
    StatusCode.INTERNAL,
    StatusCode.UNAVAILABLE,
    StatusCode.DATA_LOSS,
)
_EXCUSES = (BackPressureError, DeploymentUnavailableError, ClientDisconnect)
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200


def is_cancellation(end: Any) -> bool:
    """`end` is an error, or what Ray gives a result's callbacks. Over gRPC, that is the call."""
    if isinstance(end, BaseException):
        return isinstance(_cause_of(end), asyncio.CancelledError | TaskCancelledError)
    return hasattr(end, "initial_metadata") and bool(end.cancelled())


def _cause_of(error: BaseException) -> Any:
    return error.cause if isinstance(error, RayTaskError) else error


def of_error(error: BaseException, meta: Any, actor_id: Any) -> Outcome:
    """The outcome of a request that has raised this error."""
    if is_cancellation(error):
        return CANCELLED
    cause = _cause_of(error)
    # The handler may have raised one about another actor.
    is_of_an_actor = isinstance(error, RayActorError) and cause is error
    if is_of_an_actor and cause.actor_id in (None, actor_id.hex()):
        return Outcome("lost")
    if isinstance(cause, gRPCStatusError):
        if cause.grpc_code not in _SERVER_CODES:
            return EXCUSED
        cause = cause.original_exception
    return EXCUSED if _is_an_excuse(cause) else _failure(meta, brief(cause))


def _is_an_excuse(cause: BaseException) -> bool:
    status = getattr(cause, "status_code", None)
    is_bad = type(status) is int and 400 <= status < 500
    return is_bad or isinstance(cause, _EXCUSES) or is_out_of_time(cause)


def of_status(status: str | None, error: BaseException | None) -> Outcome:
    """The outcome as the replica itself sees it. The status is HTTP's, or the name of gRPC's."""
    if error and is_cancellation(error):
        return CANCELLED
    cause = error.original_exception if isinstance(error, gRPCStatusError) else error
    if cause and _is_an_excuse(_cause_of(cause)):
        return EXCUSED
    if status and (status.startswith("5") or status in (code.name for code in _SERVER_CODES)):
        return Outcome("failed", brief(cause) if cause else f"status {status}")
    if status and status != "OK" and not status.startswith(("1", "2", "3")):
        return EXCUSED
    return Outcome("failed", brief(cause)) if cause else SERVED


def brief(error: BaseException) -> str:
    """The error in one short line, for a log or the doctor."""
    cause = _cause_of(error)
    text = cause.args[0] if len(cause.args) == 1 else cause.args
    return f"{type(cause).__name__}: {_brief.repr(text)}"


def of_value(value: Any, meta: Any) -> Outcome:
    """The outcome of a request that has given this result, or this first chunk."""
    if meta.is_grpc_request and (code := value[0].code()) not in (None, StatusCode.OK):
        said = f"gRPC {code.name}: {_brief.repr(value[0].details())}"
        return _failure(meta, said) if code in _SERVER_CODES else EXCUSED
    # No page of an error is that long, and opening it would copy it.
    if meta.is_http_request and type(value) is bytes and len(value) <= wire.LARGEST_PAYLOAD:
        messages = pickle.loads(value)
        if (status := messages[0].get("status", 0)) >= 400:
            body = b"".join(each.get("body", b"") for each in messages)
            if status < 500 or REFUSAL.encode() in body:
                return EXCUSED
            return _failure(meta, f"HTTP {status}: {_brief.repr(body.decode(errors='replace'))}")
    return SERVED


def _failure(meta: Any, error: str) -> Outcome:
    is_late = _clock.now() >= routed(meta).terms.deadline
    return EXCUSED if is_late else Outcome("failed", error)


def error_in(reference: Any) -> BaseException | None:
    """The error of a call that has ended, if it failed. A value is neither fetched nor opened."""
    worker = ray._private.worker.global_worker
    # An error is small enough to have come along, and so is on no node's store.
    if get_local_object_locations([reference]).get(reference, {}).get("node_ids"):
        return None
    try:
        ((_, kind, *_),) = stored = worker.core_worker.get_objects([reference], 0)
    except GetTimeoutError:
        return None
    # Ray marks an error with its type's number.
    is_an_error = kind and kind.split(b",")[0].isdigit()
    return worker.deserialize_objects(stored, [reference])[0] if is_an_error else None
