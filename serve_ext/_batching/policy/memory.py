"""Keeps batches well below a size that ran out of memory."""

import math

# PyTorch, CuPy and Ray use the first name, and TensorFlow the second.
_NAMES = ("OutOfMemoryError", "ResourceExhaustedError")
# These raise a plain error, so only its text tells. In lower case.
_MESSAGES = (
    # PyTorch's CUDA and MPS allocators, and XLA under JAX.
    "out of memory",
    # PyTorch on a CPU.
    "defaultcpuallocator: can't allocate memory",
    "cublas_status_alloc_failed",
    # ONNX Runtime's arena.
    "failed to allocate memory for requested buffer",
    "is smaller than requested bytes of",
    # TensorFlow, where its own error has been wrapped in another.
    "oom when allocating tensor",
    "std::bad_alloc",
)
# One huge item, or a neighbour on the GPU, may have been the cause. So the bound does not last.
_DOUBLES_EVERY_S = 3600.0


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or any(
        kind.__name__ in _NAMES for kind in type(error).__mro__
    ):
        return True
    # Not `str(error)`, which may run the user's code. A `ValueError` may be quoting an input.
    texts = [each.lower() for each in error.args if isinstance(each, str)]
    is_about_input = isinstance(error, ValueError | LookupError | TypeError)
    return not is_about_input and any(known in text for text in texts for known in _MESSAGES)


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
