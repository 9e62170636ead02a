"""Packs one value in Ray's two layers, so that it arrives as it would on Ray's path.

Ray's own format can be read only from memory that Ray owns. So this takes the same steps: msgpack
for plain data, and cloudpickle, with read-only buffers, for whatever that cannot hold.
"""

import pickle
from typing import Any

import ray
from ray import cloudpickle
from ray._raylet import MessagePackSerializer  # type: ignore[attr-defined]
from ray.exceptions import RayError, RayTaskError

from serve_ext._transport import wire

# Ray gives these back as they were. Anything else travels as (msgpack, pickle, buffers).
_PLAIN = (type(None), bool, float)


def pack(value: Any) -> tuple[Any, int] | None:
    """The packed value and its size. None if it is large, or needs Ray's own care."""
    if type(value) in _PLAIN or (type(value) is int and value.bit_length() < 64):
        return value, 8
    if type(value) is bytes or (type(value) is str and value.isascii()):
        return (value, len(value)) if len(value) <= wire.LARGEST_PAYLOAD else None
    if isinstance(value, bytes | RayError):
        return None
    objects: list[Any] = []

    def set_aside(each: Any) -> int:
        objects.append(each)
        return len(objects) - 1

    plain = MessagePackSerializer.dumps(value, set_aside)
    buffers: list[pickle.PickleBuffer] = []
    pickled = _pickled(objects, buffers) if objects else b""
    if pickled is None:
        return None
    size = len(plain) + len(pickled) + sum(each.raw().nbytes for each in buffers)
    if size > wire.LARGEST_PAYLOAD:
        return None
    return (plain, pickled, [each.raw().tobytes() for each in buffers]), size


def unpack(packed: Any) -> Any:
    if type(packed) is not tuple:
        return packed
    plain, pickled, buffers = packed
    objects = pickle.loads(pickled, buffers=buffers) if pickled else []
    return MessagePackSerializer.loads(plain, objects.__getitem__)


def raisable(error: BaseException) -> BaseException:
    return error.as_instanceof_cause() if isinstance(error, RayTaskError) else error


def _pickled(objects: list[Any], buffers: list[pickle.PickleBuffer]) -> bytes | None:
    """None if they hold references, which Ray can count only in its own messages."""
    context = ray._private.worker.global_worker.get_serialization_context()
    # Out of band, Ray would pin each reference for ever.
    context.set_in_band_serialization()
    try:
        pickled: bytes = cloudpickle.dumps(objects, protocol=5, buffer_callback=buffers.append)
    finally:
        context.set_out_of_band_serialization()
        references = context.get_and_clear_contained_object_refs()
    return None if references else pickled
