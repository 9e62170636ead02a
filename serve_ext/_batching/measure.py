"""Sizes batches with the user's `batch_size_fn`, calling it as little as possible.

The function need not be additive. We assume only that a batch never shrinks when an item joins.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, islice, takewhile
from numbers import Real
from typing import Any

from serve_ext._batching.call import Call

# Groups up to this long are always measured: guessing would save nothing.
_SHORT = 16


def amount(value: Any, source: str) -> float:
    """Check what a user's function gave as a size or a length."""
    if not isinstance(value, Real) and hasattr(value, "item"):
        value = value.item()  # A tensor of one element.
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise TypeError(f"{source} must return a number of 0 or more, but returned {value!r}.")
    return float(value)


class Measure:
    """A user's `batch_size_fn`, with what has been seen of how it adds up."""

    def __init__(self, size_fn: Callable[[list[Any]], Any]) -> None:
        self._size_fn = size_fn
        self._longest_seen = 0
        self._seen_unequal = False
        self._within_sum = True
        self._within_padded = True

    def alone(self, item: Call) -> float:
        return self._size_of([item])

    def backlog(self, group: Collection[Call], enough: float) -> float:
        total = 0.0
        for item in group:
            total += item.size
            if total >= enough:
                break
        return total

    def fills(self, group: Collection[Call], cap: float) -> bool:
        if self.backlog(group, cap) >= cap:
            items, size = self.longest_fit(group, cap)
            return size >= cap or len(items) < len(group)
        items = list(group)
        return self._upper_bound(items) >= cap and self._together(items) >= cap

    def longest_fit(self, group: Collection[Call], cap: float) -> tuple[list[Call], float]:
        """The longest prefix within `cap`, and its size. The first item is always taken."""
        best = list(islice(group, 1))
        size, too_many = best[0].size, len(group) + 1
        # For an additive function, the answer is where the items' own sizes pass the cap.
        totals = accumulate(item.size for item in group)
        guess = sum(1 for _ in takewhile(lambda total: total <= cap, totals))
        while len(best) + 1 < too_many:
            if len(best) <= guess < too_many - 1:
                count = max(guess, len(best) + 1)
            elif too_many > len(group):
                count = min(max(guess, 2 * len(best)), len(group))
            else:
                count = (len(best) + too_many) // 2
            items = list(islice(group, count))
            measured = self._together(items)
            if measured <= cap:
                best, size = items, measured
            else:
                too_many = count
        return best, size

    def _upper_bound(self, items: Sequence[Call]) -> float:
        """A bound that the function has always kept to, so that each arrival need not call it."""
        if len(items) <= _SHORT or len(items) >= 2 * self._longest_seen:
            return math.inf
        sizes = [item.size for item in items]
        if self._within_sum and self._seen_unequal:
            return sum(sizes)
        return max(sizes) * len(sizes) if self._within_padded else math.inf

    def _size_of(self, items: Sequence[Call]) -> float:
        size = items[0].context.run(self._size_fn, [item.subject for item in items])
        return amount(size, "batch_size_fn")

    def _together(self, items: Sequence[Call]) -> float:
        try:
            size = self._size_of(items)
        except BaseException:
            # Each item was fine alone, so these merely cannot share a batch.
            return math.inf
        sizes = [item.size for item in items]
        self._longest_seen = max(self._longest_seen, len(items))
        self._seen_unequal |= min(sizes) != max(sizes)
        self._within_sum &= size <= sum(sizes)
        self._within_padded &= size <= max(sizes) * len(sizes)
        return size
