"""What is done about a batch that fails: it may have been too large, or have had a bad item."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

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
# After this many items in a row have failed alone, the model is at fault, not the items.
_OUTAGE = 64
_TRIED_IN_AN_OUTAGE = 2


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or any(
        kind.__name__ in _NAMES for kind in type(error).__mro__
    ):
        return True
    # Not `str(error)`, which may run the user's code. A `ValueError` may be quoting an input.
    texts = [each.lower() for each in error.args if isinstance(each, str)]
    is_about_input = isinstance(error, ValueError | LookupError | TypeError)
    return not is_about_input and any(known in text for text in texts for known in _MESSAGES)


class Isolation:
    """Splits a failed batch for retries, so that only its bad items fail.

    It takes no more than 2n - 1 runs for n items, and about n + log n when all of them are bad.
    """

    def __init__(self) -> None:
        self._lone_failures = 0

    def succeeded(self) -> None:
        self._lone_failures = 0

    def failed_alone(self) -> None:
        self._lone_failures += 1

    def gives_up(self, failures_in_a_row: int) -> bool:
        return self._lone_failures >= _OUTAGE and failures_in_a_row > _TRIED_IN_AN_OUTAGE

    def split(self, group: Sequence[T], total: int, failures_in_a_row: int) -> list[Sequence[T]]:
        # One bad item explains a failure at each halving, and no more. Past that, halving is waste.
        if self._lone_failures >= _OUTAGE or failures_in_a_row > total.bit_length():
            return [[item] for item in group]
        middle = len(group) // 2
        return [group[:middle], group[middle:]]
