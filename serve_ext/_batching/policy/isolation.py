"""How a failed batch is split for retries, so that only its bad items fail."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")

# After this many items in a row have failed alone, the model is at fault, not the items.
_OUTAGE = 64
_TRIED_IN_AN_OUTAGE = 2


class Isolation:
    """Never more than 2n - 1 runs for n items, and about n + log n when all of them are bad."""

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
