"""Predicts one replica's latency from its measured costs, and picks its best batch settings.

The method is a discrete-event simulation under Poisson arrivals. A request passes stations in
turn: the deployment's own work, and each of its batched functions. Real trials then correct it.
"""

import heapq
import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

# A simulation has this many requests, or fewer if each makes many calls.
_MOST_REQUESTS, _LEAST_REQUESTS, _MOST_CALLS = 3000, 300, 20_000
# The waits that are tried, as shares of the time that a request may take.
_WAITS = (0, 0.03, 0.1, 0.3)
# A larger size or a longer wait must serve this much more.
_WORTH_IT = 1.02
_HALVINGS = 9


class Station(NamedTuple):
    """Servers that each take a batch of calls."""

    # How long a batch takes, at each size that was measured.
    costs_s: Mapping[int, float]
    servers: int = 1
    # For each request of the app.
    calls: float = 1
    size: int = 1
    wait_s: float = 0

    def seconds(self, count: int) -> float:
        sizes = sorted(self.costs_s)
        at = min(bisect_left(sizes, count), len(sizes) - 1)
        low, high = sizes[max(0, at - 1)], sizes[at]
        share = (count - low) / (high - low) if high > low else 0
        return self.costs_s[low] + share * (self.costs_s[high] - self.costs_s[low])

    @property
    def capacity(self) -> float:
        """How many of the app's requests this stage can serve in a second."""
        return self.servers * self.size / self.seconds(self.size) / self.calls

    def latencies_s(self, rate: float, requests: int) -> list[float]:
        owners, times = _calls(self.calls, requests)
        times, latencies = [each / rate for each in times], [0.0] * requests
        costs_s = [self.seconds(count) for count in range(self.size + 1)]
        free_at, first = [0.0] * min(self.servers, len(times)), 0
        while first < len(times):
            full_at = times[last] if (last := first + self.size - 1) < len(times) else math.inf
            start = max(free_at[0], min(times[first] + self.wait_s, full_at))
            count = min(self.size, bisect_right(times, start) - first)
            heapq.heapreplace(free_at, end := start + costs_s[count])
            for call in range(first, first + count):
                latencies[owners[call]] = end - times[call]
            first += count
        return latencies


@cache
def _calls(each: float, requests: int) -> tuple[list[int], list[float]]:
    """Whose each call is, and when it comes if there is one request a second."""
    chance = random.Random(0)
    arrivals = list(accumulate(chance.expovariate(1) for _ in range(requests)))
    owners = [number for number in range(requests) for _ in range(int(each + chance.random()))]
    return owners, [arrivals[number] for number in owners]


def p99_s(stations: Sequence[Station], rate: float) -> float:
    fit = int(_MOST_CALLS / max(each.calls for each in stations))
    requests = max(_LEAST_REQUESTS, min(_MOST_REQUESTS, fit))
    totals = map(sum, zip(*(each.latencies_s(rate, requests) for each in stations), strict=True))
    return float(sorted(totals)[requests * 99 // 100])


def highest_rate(stations: Sequence[Station], within_s: float) -> float:
    low, high = 0.0, min(each.capacity for each in stations)
    for _ in range(_HALVINGS):
        rate = (low + high) / 2
        low, high = (rate, high) if p99_s(stations, rate) <= within_s else (low, rate)
    return low


def best_settings(
    own: Station, functions: Mapping[str, Station], within_s: float
) -> tuple[dict[str, Station], float]:
    """The functions at their best sizes and waits, and the rate that the replica then serves.

    Each is tuned in turn, with the others held: coordinate descent.
    """

    def most_efficient(function: Station) -> Station:
        return max((function._replace(size=n) for n in function.costs_s), key=lambda s: s.capacity)

    chosen = {name: most_efficient(each) for name, each in functions.items()}
    best = highest_rate([own, *chosen.values()], within_s)
    for name, function in functions.items():
        others, best = [own, *(each for key, each in chosen.items() if key != name)], -1.0
        for share in _WAITS:
            for size in sorted(function.costs_s):
                trial = function._replace(size=size, wait_s=round(share * within_s, 3))
                if trial.capacity > best * _WORTH_IT and (size > 1 or not share):
                    rate = highest_rate([trial, *others], within_s)
                    if rate > best * _WORTH_IT:
                        chosen[name], best = trial, rate
    return chosen, best
