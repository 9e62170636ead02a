"""One queue under the real admission policy, in front of simulated slots, on a virtual clock."""

import asyncio
import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, count, takewhile

from serve_ext._core import request as core
from serve_ext._core.cost import CostModel
from serve_ext._core.request import NORMAL, Terms
from serve_ext._core.wait_queue import WaitQueue
from serve_ext._core.waiter import Waiter
from testkit.simulation import now


@dataclass
class Request:
    at: float
    run_s: float
    budget_s: float = math.inf
    # When its caller cancels it. A budget alone is one that nobody enforces.
    patience_s: float = math.inf
    priority: int = NORMAL
    shed: bool = False

    outcome: str | None = None
    started_at: float = math.inf
    ended_at: float = math.inf


class Refused(Exception):
    pass


def poisson(rate: float, seconds: float, chance: random.Random, start: float = 0) -> list[float]:
    moments = accumulate(chance.expovariate(rate) for _ in count())
    return [start + at for at in takewhile(lambda at: at < seconds, moments)]


class Server:
    """As a router and its replica: cancelled work frees its slot at once."""

    def __init__(self, slots: int = 1, report: Callable[[str, int], None] = lambda *_: None):
        self.waiting = WaitQueue(asyncio.get_running_loop(), now, report, self._refuse)
        self._free = slots
        self._cost = CostModel()

    async def run(self, requests: Iterable[Request]) -> None:
        async def later(request: Request) -> None:
            await asyncio.sleep(request.at - now())
            await self.call(request)

        await asyncio.gather(*map(later, requests))

    async def call(self, request: Request) -> None:
        try:
            patience_s = None if request.patience_s == math.inf else request.patience_s
            await asyncio.wait_for(self._serve(request), patience_s)
            request.outcome = "answered"
        except asyncio.TimeoutError:
            request.outcome = "cancelled"
        except Refused:
            request.outcome = "refused"
        request.ended_at = now()

    async def _serve(self, request: Request) -> None:
        own = Waiter()
        own.terms = Terms(now() + request.budget_s, request.priority, request.shed)
        turn = own.future = asyncio.get_running_loop().create_future()
        own.since, own.cost = now(), self._cost
        self.waiting.add(own)
        self._dispatch()
        completed = False
        try:
            request.started_at = await turn
            await asyncio.sleep(request.run_s)
            completed = True
        finally:
            self.waiting.leave(own, turn.cancelled())
            if not (turn.cancelled() or turn.exception()):
                self._cost.ran(now() - own.started_at, completed)
                self.waiting.ended(own, now(), not completed)
                self._free += 1
                self._dispatch()

    def _dispatch(self) -> None:
        while self._free and (first := self.waiting.next()):
            if first.future.done():
                self.waiting.leave(first, has_given_up=True)
            else:
                self._free -= 1
                self.waiting.serve([first], now())
                first.future.set_result(now())

    def _refuse(self, request: core.Request) -> None:
        if not request.future.done():
            request.future.set_exception(Refused())
