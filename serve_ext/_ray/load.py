"""How routers, lists and batched functions tell autoscaling and the doctor of their load.

FROZEN: a doctor of any release finds `snapshot` here, through `sys.modules`. Other releases read
`OFFERED`, and the pair that a tally is sent as.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

# On a request's metadata.
OFFERED = "_serve_ext_offered"


class Tally:
    """What this process has for one callee, and has not yet told it of.

    It rides on each request, and is emptied when one is pickled to be sent. So a replica hears of
    the requests that were refused or still wait, with no message of their own.
    """

    def __init__(self) -> None:
        self.requests = 0
        # Items of lists for which no call has been made yet.
        self.unsent = 0
        self._unsent_s = 0.0
        self._since = time.monotonic()

    def add_unsent(self, items: int) -> None:
        now = time.monotonic()
        self._unsent_s += self.unsent * (now - self._since)
        self.unsent, self._since = self.unsent + items, now

    def __reduce__(self) -> tuple[Any, ...]:
        self.add_unsent(0)
        told, self.requests, self._unsent_s = (self.requests, self._unsent_s), 0, 0.0
        return tuple, (told,)


class Work(NamedTuple):
    """One batched function's load since it was first called."""

    function: Hashable
    # With the unsent items of its lists.
    calls: int
    # The calls that wait now.
    waiting: int
    # How long its calls have spent in it, in all.
    inside_s: float
    # A call's share of the replica's time at the best batch size. None until that is known.
    call_s: float | None


# By a deployment's id, or by the id() of a batched function's settings.
tallies: defaultdict[Hashable, Tally] = defaultdict(Tally)
# Each is given the most calls that can be in the replica at once.
work_sources: list[Callable[[float], Iterable[Work]]] = []
sources: list[Callable[[], dict[str, Any] | None]] = []


def snapshot() -> dict[str, Any] | None:
    return next((source() for source in sources), None)
