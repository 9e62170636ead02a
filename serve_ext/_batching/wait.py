"""How long a batch that is not full lingers for more calls.

It goes before its wait is over once arrivals have gone quiet. It stays past its wait for callers in
a closed loop: those who send again as soon as they are answered. Once split into two groups, they
would take turns at the model for good, so the first group is given time to rejoin the second.
"""

import math

from serve_ext._core.averages import Recent

# Arrivals are quiet after this many times the longest recent gap.
_MARGIN = 3.0
# Evidence is counted in batches. A slow model needs more: going too early costs a whole run.
_LEAST_EVIDENCE, _MOST_EVIDENCE, _EVIDENCE_PER_COST = 8, 128, 10
# One full wait is tried again after this many waits' worth of time.
_RETRY_EVERY = 30
# Calls are held for this share of a run, and for this long at the most, so that others can rejoin.
_HOLD_SHARE, _LONGEST_HOLD_S = 0.25, 0.25
_CLOSED_LOOP_BATCHES = 8


class ClosedLoop:
    """Sees whether callers send again as soon as they are answered.

    Unrelated arrivals are spread over a run, so only a quarter of them fall in its first quarter.
    """

    def __init__(self) -> None:
        self.within_s = 0.0
        self._until = -math.inf
        self._answered = self._came = 0.0
        self._share, self._away_s = Recent(_CLOSED_LOOP_BATCHES), Recent(_CLOSED_LOOP_BATCHES)

    def answered(self, calls: int, run_s: float, now: float) -> None:
        if now <= self._until and not self.are_all_back():
            # Batches that end together count as one, as their callers come back together.
            self._answered += calls
            return
        if self._answered:
            self._share.add(min(1.0, self._came / self._answered))
        self.within_s = min(_HOLD_SHARE * run_s, _LONGEST_HOLD_S)
        self._answered, self._came, self._until = calls, 0, now + self.within_s

    def arrived(self, calls: int, now: float) -> None:
        if now <= self._until and not self.are_all_back():
            self._came = min(self._came + calls, self._answered)
            if self.are_all_back():
                self._away_s.add(now - (self._until - self.within_s))

    def think_time_s(self) -> float:
        """How long it takes until they are all back."""
        return self._away_s.mean if self._away_s.count else self.within_s

    def are_all_back(self) -> bool:
        return self._came >= self._answered

    def is_seen(self) -> bool:
        return self._share.count >= _CLOSED_LOOP_BATCHES and self._share.mean > 0.5


class Linger:
    """What has been learned of one function's arrivals."""

    def __init__(self) -> None:
        self.closed_loop = ClosedLoop()
        self._arrived_at = self._waited_in_full_at = -math.inf
        # Between arrivals that could have shared a batch: in this span of batches, and the last.
        self._longest_gap, self._longest_gap_before = 0.0, math.inf
        self._last_gap = math.inf
        self._batches = 0
        # Calls that came before the first time are held until the second.
        self._hold = -math.inf, -math.inf

    def due_at(self, oldest: float, wait_s: float, may_go_early: bool, now: float) -> float:
        """When a batch goes whose oldest call came at that time."""
        due_at = oldest + wait_s
        # Calls that follow closely but never overlap may be one client's. Only a wait tells.
        is_in_doubt = (
            self._last_gap < wait_s and now - self._waited_in_full_at > _RETRY_EVERY * wait_s
        )
        if may_go_early and not is_in_doubt:
            quiet_s = _MARGIN * max(self._longest_gap, self._longest_gap_before)
            due_at = min(due_at, self._arrived_at + quiet_s)
        if oldest < self._hold[0] and not self.closed_loop.are_all_back():
            return max(due_at, self._hold[1])
        return due_at

    def hold(self, now: float) -> None:
        """Keep the calls that wait now until the last batch's callers are back."""
        self._hold = now, now + self.closed_loop.within_s

    def arrived(self, now: float, is_accompanied: bool, wait_s: float) -> None:
        """Note a call.

        It `is_accompanied` if another is queued or running, and so has another client.
        """
        self._last_gap = gap = now - self._arrived_at
        self._arrived_at = now
        if is_accompanied and self._longest_gap < gap < wait_s:
            self._longest_gap = gap

    def went(self, now: float, is_early: bool) -> None:
        if not is_early:
            self._waited_in_full_at = now

    def answered(self, calls: int, run_s: float, now: float) -> None:
        if self.closed_loop.are_all_back():
            self._hold = -math.inf, -math.inf
        self.closed_loop.answered(calls, run_s, now)

    def ran(self, seconds: float, wait_s: float) -> None:
        self._batches += 1
        extra = _EVIDENCE_PER_COST * seconds / wait_s if wait_s else 0
        if self._batches >= min(_LEAST_EVIDENCE + extra, _MOST_EVIDENCE):
            self._longest_gap_before, self._longest_gap, self._batches = self._longest_gap, 0.0, 0
