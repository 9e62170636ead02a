"""Keeps a router's requests away from broken replicas, and says so.

One that serves nothing looks full meanwhile. One that serves some requests is the last choice.
"""

import asyncio
import math
from collections import deque
from collections.abc import Hashable, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any, Literal, NamedTuple

from serve_ext import _log
from serve_ext._core.stats import STATS, Tally
from serve_ext._routing.outliers import Health, OutlierDetector, Watched
from serve_ext._routing.pool import Replica, ReplicaPool


class Outcome(NamedTuple):
    """How an attempt ended. An excused one failed for a reason that is not the replica's."""

    kind: Literal["served", "failed", "excused", "cancelled", "lost"]
    error: str | None = None


SERVED, EXCUSED, CANCELLED = Outcome("served"), Outcome("excused"), Outcome("cancelled")
HAS_FAILED = {"served": False, "failed": True, "excused": None}
_DOUBT_S = 5.0


class EjectionLog:
    """Whether one deployment's replicas may be ejected, and the log lines and metrics of that."""

    def __init__(self, callee: str, **tags: str) -> None:
        # Whether replicas are compared at all, and whether a broken one may be ejected.
        self.is_watching = self.is_on = False
        self._callee, self._is_automatic = callee, False
        self._why_not: str | None = None
        self._gauge = STATS.series("serve_ext_ejected_replicas", **tags)
        self._ejections = STATS.series("serve_ext_ejections", **tags)

    def configure(self, eject: bool | str, other_class: str | None) -> None:
        """Apply `routing.eject`.

        `other_class` names the router's class, unless it is Ray's default.
        """
        if other_class:
            self._why_not = f"{other_class} may be sending requests to where their state is"
        self.is_watching, self._is_automatic = eject is not False, eject == "auto"
        self.is_on = self.is_watching and not (self._is_automatic and self._why_not)

    def meet_a_session(self) -> bool:
        """Returns True if that is news."""
        if is_news := not self._why_not:
            self._why_not = "requests have session ids, and a replica may hold their state"
            self.is_on &= not self._is_automatic
        return is_news

    def count(self, ejected: int) -> None:
        if ejected or self._gauge.last:
            self._gauge.set(ejected)

    def ejected(self, health: Health, in_all: int) -> None:
        self._ejections.add()
        self.count(in_all)
        overflow = "the requests that would otherwise wait, and " * health.serves_some
        _log.warn(
            f"replica {_name(health)} of {self._callee} is ejected: {_account(health)} It gets "
            f"{overflow}single requests from time to time, and is taken back when they succeed."
        )

    def kept(self, health: Health) -> None:
        if self.is_on:
            _log.warn_once(
                f"{self._callee} has more broken replicas than can be ejected, as half of them "
                "must stay in use. Replace them, or add replicas."
            )
        elif self.is_watching:
            _log.warn_once(
                f"replica {_name(health)} of {self._callee} fails or hangs unlike its peers. It is "
                f"not ejected, as {self._why_not}. If any replica can serve any request, set "
                '@serve_ext.options(routing={"eject": True}).'
            )

    def returned(self, health: Health, in_all: int) -> None:
        self.count(in_all)
        _log.info(f"replica {_name(health)} of {self._callee} is back in use.")

    @staticmethod
    def describe(ejected: Iterable[Health]) -> list[dict[str, Any]]:
        return [
            {"replica": _name(each), "why": each.why, "latest_error": each.latest_error}
            for each in list(ejected)
        ]


class Ejector:
    """Ejects one router's broken replicas. It runs on that loop, but any thread may `hear`."""

    def __init__(self, pool: ReplicaPool, callee: str, tally: Tally, **tags: str) -> None:
        self.detector, self._log = OutlierDetector(self), EjectionLog(callee, **tags)
        self._pool, self._loop, self._tally = pool, pool.loop, tally
        self._heard: deque[tuple[Watched, Outcome, float]] = deque()
        self._in_doubt_until = -math.inf
        self._timers: dict[Hashable, asyncio.TimerHandle] = {}

    @property
    def is_on(self) -> bool:
        return self._log.is_on

    def configure(self, eject: bool | str, other_class: str | None) -> None:
        self._log.configure(eject, other_class)
        self.resize()

    def meet_a_session(self) -> None:
        if self._log.meet_a_session():
            self.resize()

    def resize(self) -> None:
        self.detector.resize(len(self._pool.replicas) if self._log.is_watching else 0, self.is_on)
        self._count()

    def forget(self, replica: Replica) -> None:
        self.detector.forget(replica.health)
        self.changed(replica.health)
        self._count()

    def watch(
        self, replica: Replica, request_id: str, kind: Hashable, tie: Hashable, now: float
    ) -> Watched | None:
        """A request is being sent there."""
        if self._heard:
            self.catch_up()
        if not self.detector.wants_to_watch(replica.health, now):
            return None
        self.detector.watch(watched := Watched(replica.health, request_id, kind, tie, now))
        return watched

    def hear(self, watched: Watched, outcome: Outcome) -> None:
        """Good news of a sound replica waits for the next request, which saves waking the loop."""
        if outcome.kind in HAS_FAILED:
            self._heard.append((watched, outcome, self._loop.time()))
            if outcome.error or watched.health.state != "in":
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self.catch_up, context=Context())

    def catch_up(self) -> None:
        with _log.contained("judging a replica"):
            while self._heard:
                watched, outcome, at = self._heard.popleft()
                if outcome.error:
                    self._in_doubt_until = at + _DOUBT_S
                watched.health.latest_error = outcome.error or watched.health.latest_error
                self.detector.answered(watched, HAS_FAILED[outcome.kind], at)

    def has_doubts(self) -> bool:
        """Whether any replica has lately failed a request, or is ejected."""
        return bool(self.detector.ejected) or self._loop.time() < self._in_doubt_until

    def out(self) -> set[Hashable]:
        now, ejected = self._loop.time(), self.detector.ejected
        return {key for key, health in ejected.items() if health.is_shut_out(now)}

    def last_choices(self) -> set[Hashable]:
        """The replicas that get a request only if it would otherwise wait."""
        now, ejected = self._loop.time(), self.detector.ejected
        return {key for key, each in ejected.items() if now < each.out_until and each.serves_some}

    def describe(self) -> list[dict[str, Any]]:
        return self._log.describe(self.detector.ejected.values())

    # What the detector decides.

    def ejected(self, health: Health) -> None:
        self._log.ejected(health, self._count())

    def kept(self, health: Health) -> None:
        self._log.kept(health)

    def returned(self, health: Health) -> None:
        self._log.returned(health, self._count())

    def changed(self, health: Health) -> None:
        if timer := self._timers.pop(health.key, None):
            timer.cancel()
        if health.state == "out" and health.out_until > -math.inf:
            self._timers[health.key] = self._loop.call_at(
                health.out_until, self.detector.pardon, health, context=Context()
            )
        if replica := self._pool.replicas.get(health.key):
            self._pool.reindex(replica)

    def _count(self) -> int:
        count = self._tally.ejected = len(self.detector.ejected)
        self._log.count(count)
        return count


def _name(health: Health) -> str:
    return str(getattr(health.key, "unique_id", health.key))


def _account(health: Health) -> str:
    error = f" Its latest error was {health.latest_error}." if health.latest_error else ""
    return f"{health.why}.{error}"
