"""Keeps batches well below a size that ran out of memory."""

import math

# PyTorch, CuPy and Ray use the first name, and TensorFlow the second.
_NAMES = ("OutOfMemoryError", "ResourceExhaustedError")
# One huge item, or a neighbour on the GPU, may have been the cause. So the bound does not last.
_DOUBLES_EVERY_S = 3600.0


def is_out_of_memory(error: BaseException) -> bool:
    kinds = type(error).__mro__
    return isinstance(error, MemoryError) or any(kind.__name__ in _NAMES for kind in kinds)


class MemoryBound:
    """Multiplicative decrease: half of the last size that failed."""

    def __init__(self) -> None:
        self._largest = math.inf
        self._failed_at = 0.0

    def largest(self, now: float) -> float:
        return float(self._largest * 2 ** min((now - self._failed_at) // _DOUBLES_EVERY_S, 32))

    def failed(self, size: float, now: float) -> bool:
        """True if that has lowered the bound."""
        half = max(1, size // 2)
        if is_lower := half < self.largest(now):
            self._largest, self._failed_at = half, now
        return is_lower
