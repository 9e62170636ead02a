"""A quick estimate of how much memory a request's arguments take."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

_SAMPLED, _DEEPEST = 4, 3
_POINTER_BYTES = 8


def bytes_of(value: Any, depth: int = _DEEPEST) -> float:
    """Counts text, buffers and arrays. A container is judged by its first few members."""
    kind = type(value)
    if kind in (bytes, bytearray, str):
        return len(value)
    if kind in (list, tuple, dict):
        members = list(islice(value.values() if isinstance(value, Mapping) else value, _SAMPLED))
        if not (members and depth):
            return _POINTER_BYTES * len(value)
        return sum(bytes_of(each, depth - 1) for each in members) / len(members) * len(value)
    # Looked up on the type, so that no `__getattr__` of the user's runs.
    if hasattr(kind, "nbytes") and isinstance(size := value.nbytes, int):
        return size
    return value.ByteSize() if hasattr(kind, "SerializeToString") else _POINTER_BYTES
