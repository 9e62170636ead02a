"""Which model ids share a batch. Its parts, one for each model id, run side by side.

Stock Ray takes the oldest calls, whatever their model ids. That is best if the parts really run in
parallel. If they take turns on one device, few large parts are better. Only a trial can tell.
"""

from collections import defaultdict
from collections.abc import Iterable

from serve_ext._batching.call import Call
from serve_ext._core.averages import Recent

_MEMORY = 4
_SHORTEST_REST, _LONGEST_REST = 8, 128


def by_model(calls: Iterable[Call]) -> list[list[Call]]:
    """The part with the oldest call comes first."""
    parts: dict[str, list[Call]] = {}
    for call in calls:
        parts.setdefault(call.model, []).append(call)
    return list(parts.values())


class Mixing:
    """Keeps to the quicker way, and tries the other at exponentially growing intervals."""

    def __init__(self) -> None:
        # By the size in use, and by whether the batch was made of few large parts.
        self._item_s: defaultdict[tuple[int, bool], Recent] = defaultdict(lambda: Recent(_MEMORY))
        self._groups = True
        self._rest = self._rest_left = _SHORTEST_REST

    def groups_next(self) -> bool:
        return self._groups != (self._rest_left <= 0)

    def ran(self, size: int, was_grouped: bool, item_s: float) -> None:
        """A batch for which the two ways would have chosen differently."""
        self._item_s[size, was_grouped].add(item_s)
        if was_grouped == self._groups:
            self._rest_left -= 1
            return
        grouped, mixed = self._item_s[size, True], self._item_s[size, False]
        if grouped.count and mixed.count:
            self._groups = grouped.mean <= mixed.mean
        has_won = self._groups == was_grouped
        self._rest = _SHORTEST_REST if has_won else min(4 * self._rest, _LONGEST_REST)
        self._rest_left = self._rest
