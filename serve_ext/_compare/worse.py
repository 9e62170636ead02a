"""Whether the plugin has done worse than stock Ray, by more than runs differ anyway."""

import math
from collections.abc import Sequence
from typing import Any

from serve_ext._compare.runs import Run, figures

# Against stock's worst run: the share of its rate, the factor on its p99 and the time on top of
# that, and the share of requests that may fail beyond its own.
_RATE, _P99, _P99_MS, _FAILURES = 0.9, 1.25, 10.0, 0.01


def ways(stock: Sequence[Run], ours: Sequence[Run]) -> list[str]:
    """A way counts only if each of our runs is worse in it than each of stock's."""
    theirs, mine = [figures([run]) for run in stock], [figures([run]) for run in ours]
    found = []
    least, best = min(each["rps"] for each in theirs), max(each["rps"] for each in mine)
    if best < _RATE * least:
        found += [f"It serves {best:g} requests a second at best, and stock {least:g} at worst."]
    longest, shortest = max(map(_p99_ms, theirs)), min(map(_p99_ms, mine))
    if shortest > _P99 * longest + _P99_MS:
        found += [f"Its p99 is {shortest:.0f} ms at best, and stock's {longest:.0f} ms at worst."]
    most, fewest = max(map(_failed_share, theirs)), min(map(_failed_share, mine))
    if fewest > most + _FAILURES + 2 * _error(most, min(each["requests"] for each in mine)):
        found += [f"{fewest:.1%} of its requests fail at best, and {most:.1%} of stock's at worst."]
    return found


def _p99_ms(side: dict[str, Any]) -> float:
    return math.inf if side["p99_ms"] is None else float(side["p99_ms"])


def _failed_share(side: dict[str, Any]) -> float:
    return float(side["failed"] / max(1, side["requests"]))


def _error(share: float, requests: int) -> float:
    """The standard error of a share among so many."""
    return math.sqrt(share * (1 - share) / max(1, requests))
