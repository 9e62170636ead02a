"""Sees from the requests that a queue loses whether it is overloaded, and who is then too late."""

import math
from collections import deque
from typing import NamedTuple

from serve_ext._core.waiter import Waiter

# This share of a budget is left for what no queue sees, such as the answer's way back.
_MARGIN = 0.2
# A request that still waits this long after its deadline has outlived the caller who set it.
_LAPSE_S = 1.0
# Requests "keep" being lost after this many occasions, each with some service since the last.
# One caller who cancels many calls at once is one occasion.
_OCCASIONS, _REMEMBERED_OCCASIONS = 3, 8
_LEAST_SHARE = 0.1
_REMEMBERED_WAITS = 32
# A loss is evidence for this many times as long as its caller was willing to wait.
_MEMORY = 2


def budget_s(request: Waiter) -> float:
    return max(0.0, request.terms.deadline - request.since)


def is_near_its_deadline(request: Waiter, now: float) -> bool:
    return now - request.since >= (1 - _MARGIN) * budget_s(request)


def start_by(request: Waiter, run_s: float = 0.0) -> float:
    """The last moment at which it can safely start. With no history, it waits half its time."""
    if not request.cost.is_known:
        return request.since + budget_s(request) / 2
    return request.since + (1 - _MARGIN) * budget_s(request) - max(run_s, request.cost.most_s)


class Patience(NamedTuple):
    """How long callers wait before they hang up."""

    # Three in four wait at least this long.
    usual_s: float = math.inf
    # One who has waited this long is evidently not of that kind.
    outlasted_s: float = math.inf


class Outlook(NamedTuple):
    """A queue's state at one moment.

    A request has the benefit of the doubt until requests keep being lost. From then on, those that
    would only just make it would all fail together, so each must have time to spare.
    """

    now: float
    is_overloaded: bool = False
    patience: Patience = Patience()

    def is_late(self, request: Waiter) -> bool:
        if self.last_chance(request) < self.now < request.terms.deadline + _LAPSE_S:
            return True
        waited_s, (usual_s, outlasted_s) = self.now - request.since, self.patience
        return (1 - _MARGIN) * usual_s - request.cost.most_s < waited_s < outlasted_s

    def last_chance(self, request: Waiter) -> float:
        if request.terms.deadline == math.inf:
            return math.inf
        if self.is_overloaded and request.cost.is_known:
            return start_by(request)
        return request.terms.deadline - request.cost.least_s

    def is_hopeless(self, request: Waiter) -> bool:
        return self.now > request.terms.deadline - request.cost.least_s


class _Occasion(NamedTuple):
    """When it is forgotten, and the counts as they stood before it."""

    until: float
    served: int
    lost: int


class Losses:
    """The requests that left one queue unserved, since it was last empty."""

    def __init__(self) -> None:
        self.occasions: deque[_Occasion] = deque(maxlen=_REMEMBERED_OCCASIONS)
        self._lost = 0
        self._waits: deque[float] = deque(maxlen=_REMEMBERED_WAITS)
        self._patience: Patience | None = None

    def lost(self, willing_s: float, hung_up: bool, served: int, now: float) -> None:
        """Note a request that was lost after its caller had waited `willing_s`.

        It `hung_up` if no budget had announced that. `served` is all that the queue has ever
        served.
        """
        self._expire(now)
        occasion = _Occasion(now + _MEMORY * willing_s, served, self._lost)
        if self.occasions and self.occasions[-1].served == served:
            earlier = self.occasions.pop()
            occasion = earlier._replace(until=max(earlier.until, occasion.until))
        self.occasions.append(occasion)
        self._lost += 1
        if hung_up:
            self._waits.append(willing_s)
            self._patience = None

    def forget(self) -> None:
        self.occasions.clear()
        self._waits.clear()
        self._patience = None

    def outlook(self, served: int, now: float) -> Outlook:
        self._expire(now)
        if len(self.occasions) < _OCCASIONS:
            return Outlook(now)
        first = self.occasions[0]
        lost = self._lost - first.lost
        if lost < _LEAST_SHARE * (lost + served - first.served):
            return Outlook(now)
        if self._patience is None:
            waits = sorted(self._waits)
            self._patience = (
                Patience(waits[len(waits) // 4], _MEMORY * waits[-1]) if waits else Patience()
            )
        return Outlook(now, True, self._patience)

    def _expire(self, now: float) -> None:
        while self.occasions and self.occasions[0].until < now:
            self.occasions.popleft()
            if not self.occasions:
                self.forget()
