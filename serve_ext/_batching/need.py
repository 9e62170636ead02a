"""How many requests a batched function needs its replica to admit, so that its batches fill."""

import math
from bisect import bisect_right
from collections.abc import Mapping

from serve_ext._batching.tuner import Tuner
from serve_ext._deploy.limits import MOST_SIZED
from serve_ext._replica.window_policy import REFILL_S, Bound, Need, time_allowed


def need_of(
    tuner: Tuner, concurrency: int, stock_limit: int, timeouts: Mapping[str, float]
) -> Need:
    """`timeouts` are Serve's settings that bound how long admitted work may take, by name."""
    # What a request adds to a batch's size. From here on, sizes are in requests.
    sizes, ceiling, unit = tuner.sizes, tuner.sizes.ceiling, tuner.size_of_a_request()
    unit = max(unit, ceiling / MOST_SIZED) if unit != 1 else 1

    def count(size: float) -> int:
        return max(1, round(size / unit))

    def cost(requests: float) -> float:
        return tuner.cost.seconds(requests * unit)

    most = count(ceiling)
    # A stock replica holds `stock_limit` requests: one batch that runs, and one that waits.
    stock_s = cost(1) + cost(min(most, max(1, stock_limit - 1)))
    allowed_s, setting = time_allowed(timeouts, stock_s)
    largest = most
    if 2 * cost(most) > allowed_s:
        largest = max(1, bisect_right(range(1, most + 1), allowed_s / 2, key=cost))
    # In slow start, the step after the next gathers while that one runs.
    size, following = (min(count(sizes.next_size(ahead)), largest) for ahead in (1, 2))
    rate = concurrency * size / cost(size)
    in_hand = rate * min(REFILL_S, allowed_s - cost(size))
    requests = concurrency * size + max(following, math.ceil(in_hand))
    if sizes.is_growing and sizes.next_size() > tuner.proven and not tuner.knows_lengths:
        # If the trial is fatal, every request in the replica is lost with it.
        requests = (concurrency + 1) * size
    if sizes.next_size() == sizes.stock < ceiling and not tuner.knows_lengths:
        # Nothing has been earned.
        requests = max(stock_limit, concurrency + 1)
    bound = Bound(requests, setting if size == largest < most else "batch size")
    largest_batch = math.inf if largest == most else max(largest, stock_limit) * unit
    return Need(bound, largest_batch, 1 / rate, stock_s, sizes.is_growing and size < largest)
