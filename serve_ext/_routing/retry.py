"""Bounds the extra load that retries make, as Finagle's retry budget does. Time is passed in."""

import math

_SHARE = 0.2
# Savings last about this long, but for a few that a quiet deployment may keep.
_SAVED_FOR_S, _KEPT = 10.0, 10.0


class RetryBudget:
    """Each request pays in a share of a retry."""

    def __init__(self) -> None:
        self._balance, self._at = 0.0, -math.inf

    def deposit(self, now: float) -> None:
        if self._balance > _KEPT:
            fading = math.exp((self._at - now) / _SAVED_FOR_S)
            self._balance = _KEPT + (self._balance - _KEPT) * fading
        self._balance, self._at = self._balance + _SHARE, now

    def withdraw(self) -> bool:
        if has_enough := self._balance > 1:
            self._balance -= 1
        return has_enough
