"""Groups items of similar length, weighing padding against the fixed cost of one more batch."""

import math
from collections.abc import Sequence

# A smaller batch is preferred if it is within this share of the best one's efficiency.
_TOLERANCE = 0.03


def similar_to_oldest(
    lengths: Sequence[float], most: int, overhead: float, may_halve: bool = False
) -> list[int]:
    """Indices of the most efficient batch around item 0, nearest in length first.

    Efficiency is useful length over `overhead` plus padded length. With `may_halve`, the batch is
    halved while that loses next to nothing, so that long items do not hold everyone else up.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    below = order.index(0) - 1
    above = below + 2
    group, useful, longest = [0], lengths[0], lengths[0]
    best_count, best, efficiencies = 1, 0.0, []
    while True:
        efficiency = useful / ((overhead + len(group) * longest) or 1)
        efficiencies.append(efficiency)
        if efficiency >= best:
            best_count, best = len(group), efficiency
        if len(group) >= min(most, len(order)):
            good_enough = (1 - _TOLERANCE) * best if may_halve and best else math.inf
            while best_count > 1 and efficiencies[(best_count - 1) // 2] >= good_enough:
                best_count = (best_count + 1) // 2
            return group[:best_count]
        pad_shorter = longest - lengths[order[below]] if below >= 0 else math.inf
        pad_all = (lengths[order[above]] - longest) * len(group) if above < len(order) else math.inf
        if pad_all <= pad_shorter:
            index, above = order[above], above + 1
        else:
            index, below = order[below], below - 1
        group.append(index)
        useful, longest = useful + lengths[index], max(longest, lengths[index])
