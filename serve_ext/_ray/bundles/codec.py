"""Serialises a value or an error as Ray would, so that it arrives as it would on Ray's path.

Ray's own format can be read only from memory that Ray owns. So this takes the same steps: msgpack
for plain data, and cloudpickle, with read-only buffers, for whatever that cannot hold.
"""

import operator
import pickle
import traceback
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RaySystemError, RayTaskError, TaskCancelledError
from ray.serve import context

from serve_ext._ray.marker import Call, is_marked
from serve_ext._ray.names import MessagePackSerializer
from serve_ext._transport import wire


class Sealed(NamedTuple):
    """A serialised value. Ray can carry it unopened, and its reader needs no plugin."""

    plain: bytes
    pickled: bytes
    buffers: Sequence[Any]
    # Ray counts an object reference only if it meets it while it pickles.
    references: Collection[Any] = ()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        plain, pickled, *buffers = map(pickle.PickleBuffer, (*self[:2], *self.buffers))
        objects: Any = Call(partial(pickle.loads, buffers=buffers), pickled) if self.pickled else []
        loads = operator.methodcaller("loads", plain, Call(getattr, objects, "__getitem__"))
        value = Call(loads, MessagePackSerializer)
        return operator.getitem, ((list(self.references), value), 1)

    def size(self) -> int:
        return len(self.plain) + len(self.pickled) + sum(map(len, self.buffers))

    def copied(self) -> "Sealed":
        return self._replace(buffers=[bytes(each) for each in self.buffers])


def seal(value: Any) -> Any:
    """What Ray delivers as this value, whatever becomes of the value itself from now on."""
    if type(value) is Sealed or size_if_plain(value) is not None:
        return value
    return bytes(value) if isinstance(value, bytes) else serialised(value).copied()


def pack(value: Any) -> tuple[Any, int] | None:
    """The value as a bundle carries it, and its size. None if it needs an actor call of its own."""
    if (size := size_if_plain(value)) is not None:
        return (value, size) if size <= wire.LARGEST_PAYLOAD else None
    if isinstance(value, bytes | RayError):
        return None
    sealed = value if type(value) is Sealed else serialised(value)
    if (size := sealed.size()) > wire.LARGEST_PAYLOAD or sealed.references:
        return None
    return sealed.copied()[:3], size


def unopened(packed: Any) -> Any:
    return Sealed(*packed) if type(packed) is tuple else packed


def unpack(packed: Any) -> Any:
    if type(packed) is not tuple:
        return packed
    plain, pickled, buffers = packed
    try:
        objects = pickle.loads(pickled, buffers=buffers) if pickled else []
        return MessagePackSerializer.loads(plain, objects.__getitem__)
    except Exception as error:
        raise RaySystemError(error, traceback.format_exc()) from None


def size_if_plain(value: Any) -> int | None:
    """The size of a value that cannot change and that Ray gives back as it was, or else None."""
    kind = type(value)
    if value is None or kind in (bool, float) or (kind is int and value.bit_length() < 64):
        return 8
    return len(value) if kind is bytes or (kind is str and value.isascii()) else None


def serialised(value: Any) -> Sealed:
    """Serialise a value without copying it, so the buffers are still views of the value's."""
    objects: list[Any] = []
    buffers: list[pickle.PickleBuffer] = []

    def set_aside(each: Any) -> int:
        objects.append(each)
        return len(objects) - 1

    plain = MessagePackSerializer.dumps(value, set_aside)
    if not objects:
        return Sealed(plain, b"", ())
    serialising = ray._private.worker.global_worker.get_serialization_context()
    # Out of band, Ray would pin each reference for ever.
    serialising.set_in_band_serialization()
    try:
        pickled = cloudpickle.dumps(objects, protocol=5, buffer_callback=buffers.append)
    finally:
        serialising.set_out_of_band_serialization()
        references = serialising.get_and_clear_contained_object_refs()
    return Sealed(plain, pickled, [each.raw() for each in buffers], references)


# Errors.


class UnopenedError(RayTaskError):  # type: ignore[misc]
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


def unpack_error(packed: bytes) -> BaseException:
    try:
        error: BaseException = RayError.from_bytes(packed)
    except Exception as unreadable:
        return unreadable
    return error


def is_cancellation(error: Any) -> bool:
    return isinstance(error.cause if isinstance(error, RayTaskError) else error, TaskCancelledError)


def raisable(error: BaseException) -> BaseException:
    return error.as_instanceof_cause() if isinstance(error, RayTaskError) else error


def pack_error(error: BaseException) -> bytes:
    cause = error.cause if isinstance(error, RayTaskError) else error
    trace = "".join(traceback.format_exception(error))
    worker = ray._private.worker.global_worker
    actor = {"actor_repr": repr(worker.actors[worker.actor_id]), "actor_id": worker.actor_id.hex()}
    packed: bytes = RayTaskError("handle_request_with_rejection", trace, cause, **actor).to_bytes()
    return packed
