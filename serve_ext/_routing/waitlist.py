"""Runs in the replica, and holds each router's question until a slot is free for it."""

import asyncio
from collections.abc import Callable

from serve_ext._log import contained
from serve_ext._routing.policy.fair_share import HOLD_S, FairShare, LoadReport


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

    def admits(self, router: str) -> bool:
        if not self._shares:
            return True
        self._serve()
        return self._shares.admits(router, self._free(), self._loop.time())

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
