"""How long a batch that is not full should wait for more calls."""

import math
from typing import NamedTuple

from serve_ext._recent import Recent

_MARGIN = 3.0
# Evidence is counted in batches. A slow model needs more: going too early costs a whole run.
_LEAST_EVIDENCE = 8
_MOST_EVIDENCE = 128
_EVIDENCE_PER_COST = 10
# One full wait is tried again after this many waits' worth of time.
_RETRY_EVERY = 30
# Calls are held for this share of a run, and for this long at the most, so that others can rejoin.
_REGROUP_SHARE, _LONGEST_REGROUP_S = 0.25, 0.25
_COMEBACK_BATCHES = 8
_BRIEF_SHARE = 0.05


def brief_wait_s(wait_s: float, run_s: float | None) -> float:
    """For calls that stock would have run by now. `run_s` is None before the first run."""
    return wait_s if run_s is None else min(wait_s, _BRIEF_SHARE * run_s)


class Regroup(NamedTuple):
    """Holds back the calls that waited behind a batch, unless their own batch is full.

    Clients that wait for their answers come back together. Once split into two groups, they take
    turns at the model for good, so the first group is given time to rejoin the second.
    """

    queued_before: float
    until: float

    def held_until(self, queued_at: float) -> float:
        return self.until if queued_at < self.queued_before else -math.inf


NO_REGROUP = Regroup(-math.inf, -math.inf)


class Comebacks:
    """Sees whether callers send again as soon as they are answered: a closed loop.

    Unrelated arrivals are spread over a run, so only a quarter of them fall in its first quarter.
    """

    def __init__(self) -> None:
        self.within_s = 0.0
        self._until = -math.inf
        self._answered = self._came = 0.0
        self._share, self._away_s = Recent(_COMEBACK_BATCHES), Recent(_COMEBACK_BATCHES)

    def answered(self, calls: int, run_s: float, now: float) -> None:
        if now <= self._until and not self.are_all_back():
            # Batches that end together count as one, as their callers come back together.
            self._answered += calls
            return
        if self._answered:
            self._share.add(min(1.0, self._came / self._answered))
        self.within_s = min(_REGROUP_SHARE * run_s, _LONGEST_REGROUP_S)
        self._answered, self._came, self._until = calls, 0, now + self.within_s

    def arrived(self, calls: int, now: float) -> None:
        if now <= self._until and not self.are_all_back():
            self._came += calls
            if self.are_all_back():
                self._away_s.add(now - (self._until - self.within_s))

    def usual_s(self) -> float:
        """How long it takes until they are all back."""
        return self._away_s.mean if self._away_s.count else self.within_s

    def are_all_back(self) -> bool:
        return self._came >= self._answered

    def are_usual(self) -> bool:
        return self._share.count >= _COMEBACK_BATCHES and self._share.mean > 0.5


class WaitLearner:
    """Remembers the longest recent gap between arrivals that could have shared a batch."""

    def __init__(self) -> None:
        self._arrived_at = -math.inf
        self._last_gap = math.inf
        self._longest_gap = 0.0
        self._longest_gap_before = math.inf
        self._batches = 0
        self._waited_in_full_at = -math.inf

    def arrived(self, now: float, accompanied: bool, wait_s: float) -> None:
        """`accompanied`: another call is queued or running, so this is not one client's next."""
        self._last_gap = gap = now - self._arrived_at
        self._arrived_at = now
        if accompanied and self._longest_gap < gap < wait_s:
            self._longest_gap = gap

    def quiet_at(self, now: float, wait_s: float) -> float:
        # Calls that follow closely but never overlap may be one client's. Only a wait tells.
        if self._last_gap < wait_s and now - self._waited_in_full_at > _RETRY_EVERY * wait_s:
            return math.inf
        return self._arrived_at + _MARGIN * max(self._longest_gap, self._longest_gap_before)

    def went(self, now: float, early: bool) -> None:
        if not early:
            self._waited_in_full_at = now

    def ran(self, seconds: float, wait_s: float) -> None:
        self._batches += 1
        extra = _EVIDENCE_PER_COST * seconds / wait_s if wait_s else 0
        if self._batches >= min(_LEAST_EVIDENCE + extra, _MOST_EVIDENCE):
            self._longest_gap_before, self._longest_gap, self._batches = self._longest_gap, 0.0, 0
