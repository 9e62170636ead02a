"""What is done about a batch that fails: it may have been too large, or have had a bad item."""

from collections.abc import Iterable, Iterator, Sequence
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
    # cuBLAS, cuDNN and their kin.
    "alloc_failed",
    "allocation_failed",
    # ONNX Runtime's arena.
    "failed to allocate memory for requested buffer",
    "is smaller than requested bytes of",
    # TensorFlow, where its own error has been wrapped in another.
    "oom when allocating tensor",
    "std::bad_alloc",
)
# JAX may raise a `ValueError` whose text begins with XLA's status.
_XLA_STATUS = "RESOURCE_EXHAUSTED"
# After this many items in a row have failed alone, the model is at fault, not the items.
_OUTAGE = 64
_TRIED_IN_AN_OUTAGE = 2


def is_out_of_memory(error: BaseException, inputs: Iterable[str] = ()) -> bool:
    """Whether it, or an error that led to it, says so, and is not quoting one of the `inputs`."""
    misleading = [text for text in inputs if _names_memory(text) or _XLA_STATUS in text]
    return any(_says_so(each, misleading) for each in _with_its_causes(error))


def let_go_of_frames(error: BaseException) -> None:
    """A traceback keeps the locals of the run that failed, and so its tensors."""
    for each in _with_its_causes(error):
        each.__traceback__ = None


def _with_its_causes(error: BaseException) -> Iterator[BaseException]:
    seen, pending = set(), [error]
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            yield each
            is_a_group = "BaseExceptionGroup" in _class_names(each)
            others = each.__cause__, each.__context__, *(each.args[1] if is_a_group else ())
            pending += [other for other in others if other is not None]


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _says_so(error: BaseException, misleading: list[str]) -> bool:
    if isinstance(error, MemoryError) or _class_names(error).intersection(_NAMES):
        return True
    # Not `str(error)`, which may run the user's code.
    texts = [each for each in error.args if isinstance(each, str)]
    texts = [text for text in texts if not any(each in text for each in misleading)]
    # Such an error is usually about an input, which it may quote in any form.
    if isinstance(error, ValueError | LookupError | TypeError):
        return any(text.startswith(_XLA_STATUS) for text in texts)
    return any(_names_memory(text) or text.startswith(_XLA_STATUS) for text in texts)


def _names_memory(text: str) -> bool:
    lowered = text.lower()
    return any(known in lowered for known in _MESSAGES)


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
