"""Shares a replica fairly among routers, by holding each one's question until a slot is free.

A freed slot is promised to the waiting router that was served longest ago. Other routers of ours
are refused that slot, which is how they learn to join the waitlist. Routers without the plugin
cannot join it, so their probes stand for them.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from serve_ext._core.protocol import HOLD_S, STOCK, LoadReport
from serve_ext._log import contained

_PROMISE_S = 0.25
# Long enough for a stock router to wake from its longest default sleep.
_STOCK_PROMISE_S = 0.6
# This many probes of a full replica within the span mean that a stock router is waiting.
_STOCK_PROBES = 3
_STOCK_SPAN_S = 1.5
_FORGET_S = 60.0


class Waitlist:
    """The routers that wait for a slot of one replica."""

    def __init__(self, ongoing: Callable[[], int], limit: Callable[[], int]) -> None:
        self._ongoing = ongoing
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._shares = FairShare()
        self._waiting: dict[str, asyncio.Future[int]] = {}
        self._timer: asyncio.Handle | None = None

    async def ask(self, router: str, wants: int, unused: int) -> LoadReport:
        """Answer at once if the router wants nothing, or else when it is given slots."""
        self._shares.give_back(router, unused)
        granted = 0
        if wants:
            granted = await self._wait(router, wants)
        else:
            self._serve()
        return self._shares.answer(
            router, self._ongoing(), self._free(), granted, self._loop.time()
        )

    def is_in_use(self) -> bool:
        return bool(self._shares)

    def admits(self, router: str, slots: int = 1) -> bool:
        if not self._shares:
            return True
        self._serve()
        return self._shares.admits(router, self._free(), self._loop.time(), slots)

    def probed(self) -> None:
        if self._free() <= 0:
            self._shares.probed_while_full(self._loop.time())

    def slot_freed(self) -> None:
        if self._shares:
            # Deferred, so that the slots of one finished batch are shared out together.
            self._set_timer(self._loop.call_soon(self._serve))

    async def _wait(self, router: str, wants: int) -> int:
        called = self._waiting[router] = self._loop.create_future()
        self._shares.join(router, wants, self._loop.time())
        try:
            self._serve()
            if not called.done():
                await asyncio.wait([called], timeout=HOLD_S)
        finally:
            if self._waiting.get(router) is called:
                del self._waiting[router]
                self._shares.leave(router)
        return called.result() if called.done() else 0

    def _free(self) -> int:
        return self._limit() - self._ongoing()

    def _serve(self) -> None:
        with contained("sharing a replica between routers"):
            now = self._loop.time()
            for router, slots in self._shares.grant(self._free(), now).items():
                if called := self._waiting.pop(router, None):
                    called.set_result(slots)
            lapse = self._shares.next_lapse(now)
            # Just after the lapse, as timers may fire a little early.
            self._set_timer(self._loop.call_at(lapse + 0.001, self._serve) if lapse else None)

    def _set_timer(self, timer: asyncio.Handle | None) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = timer


@dataclass
class _Promise:
    """Slots that are kept for a router until a certain time."""

    slots: int
    until: float


@dataclass
class _Router:
    """What a replica remembers of one router."""

    wants: int = 0
    # The oldest comes first.
    promises: list[_Promise] = field(default_factory=list)
    served_at: float = -math.inf
    waitlisted_at: float = -math.inf

    def spend(self, slots: int) -> None:
        """The newest promise goes first, so that slots which the router has lost track of lapse."""
        while self.promises and self.promises[-1].slots <= slots:
            slots -= self.promises.pop().slots
        if self.promises:
            self.promises[-1].slots -= slots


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
            entry.spend(slots)

    def probed_while_full(self, now: float) -> None:
        self._stock_probes.append(now)
        if len(self._stock_probes) == _STOCK_PROBES and now - self._stock_probes[0] < _STOCK_SPAN_S:
            self.join(STOCK, 1, now)

    def admits(self, router: str, free: int, now: float, slots: int = 1) -> bool:
        """Whether a request may have so many of the `free` slots."""
        entry = self._routers.get(router)
        # A lapsed promise still counts, or routers on a slow network would lock each other out.
        has_promise = bool(entry and entry.promises)
        if not (has_promise or router == STOCK or free - slots >= self._promised(now)):
            return False
        if entry:
            entry.spend(slots)
            entry.served_at = now
        return True

    def grant(self, free: int, now: float) -> dict[str, int]:
        """Promise the free slots to waiting routers, which thereby leave the waitlist."""
        self._expire(now)
        free -= self._promised(now)
        waiting = [item for item in self._routers.items() if item[1].wants]
        waiting.sort(key=lambda item: item[1].served_at)
        grants = {}
        for position, (router, entry) in enumerate(waiting):
            if free <= 0:
                break
            slots = min(entry.wants, math.ceil(free / (len(waiting) - position)))
            until = now + (_STOCK_PROMISE_S if router == STOCK else _PROMISE_S)
            entry.promises = [each for each in entry.promises if now < each.until]
            entry.promises.append(_Promise(slots, until))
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
        return min((each.until for each in self._in_force(now)), default=None)

    def _promised(self, now: float) -> int:
        return sum(each.slots for each in self._in_force(now))

    def _in_force(self, now: float) -> list[_Promise]:
        routers = self._routers.values()
        return [each for entry in routers for each in entry.promises if now < each.until]

    def _expire(self, now: float) -> None:
        for router, entry in list(self._routers.items()):
            if now - entry.waitlisted_at > _FORGET_S:
                del self._routers[router]
            elif router == STOCK and now - entry.waitlisted_at > _STOCK_SPAN_S:
                entry.wants = 0
