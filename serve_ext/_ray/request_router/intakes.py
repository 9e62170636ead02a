"""Asks each replica whether a method takes lists. None is sent to one that has not said so."""

import asyncio
import math
from collections.abc import Callable, Hashable
from contextvars import Context
from weakref import WeakKeyDictionary

from serve_ext import _clock, _log
from serve_ext._core import protocol
from serve_ext._core.protocol import Intake
from serve_ext._routing.pool import NotUnderstood, Replica, ReplicaPool

# A replica's first list waits this long for its answer. Single items go there meanwhile.
_PATIENCE_S = 0.25
# A batch's size can change while a replica runs.
_ASKED_EVERY_S = 5.0


def say_why_not(callee: str, method: str, why: str) -> None:
    _log.warn_once(f"items for {callee}.{method} go as ordinary calls and not in lists, as {why}.")


class _Known:
    """What one replica has said about one method."""

    intake: Intake | None = None
    asked_at = -math.inf
    question: asyncio.Task[None] | None = None


class Intakes:
    """What one router knows of how its replicas take lists."""

    def __init__(self, pool: ReplicaPool, callee: str, refused: Callable[[str], None]) -> None:
        """`refused` is given each method that turns out to take no lists."""
        self._pool, self._callee, self._refused = pool, callee, refused
        self._known: WeakKeyDictionary[Replica, dict[str, _Known]] = WeakKeyDictionary()
        # By method: the latest answer, and the replica that gave it if it was a refusal.
        self.latest: dict[str, Intake] = {}
        self._refusers: dict[str, Hashable] = {}

    def is_refused(self, method: str) -> bool:
        """A refusal holds for as long as its replica is there. Any thread may ask."""
        return method in self._refusers and self._refusers.get(method) in self._pool.replicas

    async def learn(self, method: str) -> None:
        """Ask any replica, if there is one."""
        if replica := next(iter(self._pool.replicas.values()), None):
            await self.of(replica, method)

    async def of(self, replica: Replica, method: str) -> Intake | None:
        known = self._known.setdefault(replica, {}).setdefault(method, _Known())
        is_first, now = known.asked_at == -math.inf, _clock.now()
        if not known.question and now - known.asked_at > _ASKED_EVERY_S:
            known.asked_at = now
            known.question = Context().run(asyncio.ensure_future, self._ask(replica, method, known))
            if is_first:
                await asyncio.wait([known.question], timeout=_PATIENCE_S)
        return known.intake

    async def _ask(self, replica: Replica, method: str, known: _Known) -> None:
        try:
            answer = await replica.link.say(protocol.OFFER_LISTS, method)
        except NotUnderstood:
            answer = "a replica runs without serve_ext, or with another release of it"
        except Exception:
            return  # It cannot be reached, and the router has its own ways to learn of that.
        finally:
            known.question = None
        if not isinstance(answer, str):
            known.intake = self.latest[method] = Intake(*answer)
            return
        known.intake = None
        say_why_not(self._callee, method, answer)
        # In a rolling update, lists still go to the replicas that take them.
        others = (self._known.get(each, {}).get(method) for each in self._pool.replicas.values())
        if not any(each and each.intake for each in others):
            self._refusers[method] = replica.key
            self._refused(method)
