"""Fair sharing of one replica among several routers. Runs in the replica.

A freed slot is promised to the waiting router that was served longest ago. Other routers of ours
are refused that slot, which is how they learn to join the waitlist.
"""

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

# Stands for every router without the plugin. Those cannot join the waitlist; they only probe.
STOCK = ""

# The longest that a router on the waitlist goes without an answer.
HOLD_S = 2.0
_PROMISE_S = 0.25
# Long enough for a stock router to wake from its longest default sleep.
_STOCK_PROMISE_S = 0.6
# This many probes of a full replica within the span mean that a stock router is waiting.
_STOCK_PROBES = 3
_STOCK_SPAN_S = 1.5
_FORGET_S = 60.0


class LoadReport(NamedTuple):
    """A replica's answer: its load, the slots given to this router, and whether others wait."""

    ongoing: int
    granted: int = 0
    contended: bool = False


@dataclass
class _Router:
    """What a replica remembers of one router."""

    wants: int = 0
    promised: int = 0
    promised_until: float = -math.inf
    served_at: float = -math.inf
    waitlisted_at: float = -math.inf


class FairShare:
    """Shares one replica's free slots among the routers that wait for them."""

    def __init__(self) -> None:
        self._routers: dict[str, _Router] = {}
        self._stock_probes: deque[float] = deque(maxlen=_STOCK_PROBES)

    def __bool__(self) -> bool:
        return bool(self._routers)

    def join(self, router: str, wants: int, now: float) -> None:
        entry = self._routers.setdefault(router, _Router())
        entry.wants, entry.waitlisted_at = wants, now

    def leave(self, router: str) -> None:
        if entry := self._routers.get(router):
            entry.wants = 0

    def give_back(self, router: str, slots: int) -> None:
        if entry := self._routers.get(router):
            entry.promised = max(0, entry.promised - slots)

    def probed_while_full(self, now: float) -> None:
        self._stock_probes.append(now)
        if len(self._stock_probes) == _STOCK_PROBES and now - self._stock_probes[0] < _STOCK_SPAN_S:
            self.join(STOCK, 1, now)

    def admits(self, router: str, free: int, now: float) -> bool:
        """Whether a request may have one of the `free` slots."""
        entry = self._routers.get(router)
        # A lapsed promise still counts, or routers on a slow network would lock each other out.
        has_promise = entry is not None and entry.promised > 0
        if not (has_promise or router == STOCK or free > self._promised(now)):
            return False
        if entry:
            entry.promised = max(0, entry.promised - 1)
            entry.served_at = now
        return True

    def grant(self, free: int, now: float) -> dict[str, int]:
        """Promise the free slots to waiting routers, which thereby leave the waitlist."""
        self._expire(now)
        free -= self._promised(now)
        waiting = [item for item in self._routers.items() if item[1].wants]
        waiting.sort(key=lambda item: item[1].served_at)
        grants = {}
        for place, (router, entry) in enumerate(waiting):
            if free <= 0:
                break
            slots = min(entry.wants, math.ceil(free / (len(waiting) - place)))
            entry.promised = slots + (entry.promised if now < entry.promised_until else 0)
            entry.promised_until = now + (_STOCK_PROMISE_S if router == STOCK else _PROMISE_S)
            entry.wants, entry.waitlisted_at = 0, now
            grants[router] = slots
            free -= slots
        return grants

    def answer(self, router: str, ongoing: int, free: int, granted: int, now: float) -> LoadReport:
        rivals = any(
            name != router and (entry.wants or now - entry.waitlisted_at <= HOLD_S)
            for name, entry in self._routers.items()
        )
        return LoadReport(ongoing, granted, contended=rivals and free <= self._promised(now))

    def next_lapse(self, now: float) -> float | None:
        ends = (entry.promised_until for entry in self._routers.values() if entry.promised)
        return min((end for end in ends if end > now), default=None)

    def _promised(self, now: float) -> int:
        return sum(entry.promised for entry in self._routers.values() if now < entry.promised_until)

    def _expire(self, now: float) -> None:
        for router, entry in list(self._routers.items()):
            if now - entry.waitlisted_at > _FORGET_S:
                del self._routers[router]
            elif router == STOCK and now - entry.waitlisted_at > _STOCK_SPAN_S:
                entry.wants = 0
