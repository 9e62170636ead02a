"""A request's error, in the form that Ray gives it on its own path."""

import traceback
from typing import Any

import ray
from ray.exceptions import (
    RayError,
    RayTaskError,
    TaskCancelledError,
)
from ray.serve import context

from serve_ext.extension import is_marked


class Unopened(RayTaskError):  # type: ignore[misc]
    """An error that Ray stores as these bytes. This process may lack its cause's class."""

    cause = None

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def to_bytes(self) -> bytes:
        return self._packed


def keep_encodable(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    """Text that UTF-8 cannot hold, which any JSON body can bring, would make Ray end the actor."""
    config = getattr(context._get_internal_replica_context(), "_deployment_config", None)
    if len(args) > 1 and isinstance(args[1], str) and is_marked(config, "transport"):
        args = (args[0], args[1].encode(errors="backslashreplace").decode(), *args[2:])
    wrapped(*args, **kwargs)


def unpack(packed: bytes) -> BaseException:
    try:
        error: BaseException = RayError.from_bytes(packed)
    except Exception as unreadable:
        return unreadable
    return error


def is_cancellation(error: Any) -> bool:
    return isinstance(error.cause if isinstance(error, RayTaskError) else error, TaskCancelledError)


def raisable(error: BaseException) -> BaseException:
    return error.as_instanceof_cause() if isinstance(error, RayTaskError) else error


def pack(error: BaseException) -> bytes:
    cause = error.cause if isinstance(error, RayTaskError) else error
    trace = "".join(traceback.format_exception(error))
    worker = ray._private.worker.global_worker
    actor = {"actor_repr": repr(worker.actors[worker.actor_id]), "actor_id": worker.actor_id.hex()}
    packed: bytes = RayTaskError("handle_request_with_rejection", trace, cause, **actor).to_bytes()
    return packed
