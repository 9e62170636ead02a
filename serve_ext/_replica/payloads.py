"""Estimates the memory of a request's arguments, quickly and without running any of its code."""

from collections.abc import Collection
from itertools import islice
from typing import Any

# A longer container is judged by so many of its members.
_SAMPLED, _DEEPEST = 8, 4
_POINTER_BYTES = 8
# Pillow keeps a pixel of several bands, or of a 32-bit mode, in four bytes.
_ONE_BYTE_MODES = ("1", "L", "P")


def bytes_of(value: Any, depth: int = _DEEPEST) -> float:
    kind = type(value)
    if kind in (bytes, bytearray, str):
        return len(value)
    if kind in (int, float, bool) or value is None:
        return _POINTER_BYTES
    if kind in (list, tuple, dict):
        return _of_members(value.values() if kind is dict else value, depth)
    # Names are looked up on the type, so that no `__getattr__` of the user's runs.
    if hasattr(kind, "nbytes") and isinstance(size := value.nbytes, int):
        return size
    if hasattr(kind, "SerializeToString"):
        return int(value.ByteSize())
    if hasattr(kind, "getbands"):
        return int(value.width * value.height * (1 if value.mode in _ONE_BYTE_MODES else 4))
    if hasattr(kind, "memory_usage"):
        return int(value.size * _POINTER_BYTES)
    return _of_members(_fields_of(value), depth) or _POINTER_BYTES


def _of_members(members: Collection[Any], depth: int) -> float:
    if not (members and depth):
        return _POINTER_BYTES * len(members)
    sample = list(islice(members, _SAMPLED))
    if type(sample[0]) is type(sample[-1]) in (int, float) and len(members) > _SAMPLED:
        return _POINTER_BYTES * len(members)
    return sum(bytes_of(each, depth - 1) for each in sample) / len(sample) * len(members)


def _fields_of(value: Any) -> Collection[Any]:
    """Those of a named tuple, a dataclass, a pydantic model or a tokenizer's output."""
    if issubclass(type(value), tuple):
        return tuple(tuple.__iter__(value))
    if issubclass(type(value), dict):
        return list(dict.values(value))
    # Starlette's request leads to the whole app. Its body is weighed as it is read.
    if type(value).__module__.startswith("starlette."):
        return ()
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return ()
