"""A replica's latest requests, for the doctor: how many, how many failed, and their times."""

import asyncio
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any, NamedTuple

from serve_ext import _clock
from serve_ext._core.averages import percentiles
from serve_ext._core.stats import STATS, Family
from serve_ext._core.timeline import CODE, PARTS, REPLICA, Timeline
from serve_ext._replica.served import Served, being_served

SPAN_S = 10.0
# About this many requests are timed each second, however many there are.
# Fewer are where the timing is all that a request would pay for.
_TIMED_PER_TICK, _FEWER_TIMED_PER_TICK = 100, 10
_BEAT_S = 0.02
# How far two machines' clocks may drift apart in a second.
_DRIFT = 1e-4
_MOST_ROUTERS = 1000


@contextmanager
def spending(part: int) -> Iterator[None]:
    """The current request spends this block's time on that part."""
    if timeline := (request := being_served()) and request.timeline:
        timeline.move(CODE, part, _clock.now())
    try:
        yield
    finally:
        if timeline:
            timeline.move(part, CODE, _clock.now())


class Heartbeat:
    """Measures how long the user's event loop is blocked, by how late its timer fires."""

    def __init__(self, loop: asyncio.AbstractEventLoop, is_needed: Callable[[], bool]) -> None:
        self._loop, self._is_needed = loop, is_needed
        self._blocked_s, self._due = 0.0, math.inf

    def start(self, now: float) -> None:
        """Start beating, unless it beats already. Any thread may call this."""
        if self._due == math.inf:
            self._due = now
            self._loop.call_soon_threadsafe(self._beat, context=Context())

    def blocked_s(self, now: float) -> float:
        """How long the loop has been blocked in all.

        On average, a stall has begun half a beat before the timer was due.
        """
        late_s = now - self._due
        return self._blocked_s + (late_s + _BEAT_S / 2 if late_s > _BEAT_S else 0.0)

    def _beat(self) -> None:
        now, goes_on = _clock.now(), self._is_needed()
        self._blocked_s, self._due = self.blocked_s(now), now + _BEAT_S if goes_on else math.inf
        if goes_on:
            self._loop.call_later(_BEAT_S, self._beat)


class Counts(NamedTuple):
    """A replica's running totals at one moment."""

    ended: int
    failed: int
    # Those that failed in routers, and so never came.
    dropped: int
    # Those whose callers left before an answer had begun.
    abandoned: int
    blocked_s: float


class Timed(NamedTuple):
    """One request of the sample."""

    timeline: Timeline
    # How many requests it stands for.
    weight: float
    # None if it did not come through a router of ours.
    router_s: float | None
    before: Counts


class Traffic:
    """It describes the last `SPAN_S` seconds in which there were requests."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.ended = self.failed = self.dropped = self.abandoned = 0
        self.latest_error: str | None = None
        self._heartbeat, self._chance = heartbeat, random.Random().random
        self._begun = self._begun_before = 0
        # How many requests the latest one would stand for.
        self._weight = 1.0
        # Each with the totals at its end.
        self._timed: deque[tuple[Timed, Counts]] = deque(maxlen=int(2 * SPAN_S * _TIMED_PER_TICK))
        # By router: the least that its messages have seemed to take, and when that was.
        self._base_delays: dict[str, tuple[float, float]] = {}
        self.watch = STATS.watch("traffic", self.describe)
        self._unexported: list[Timed] = []
        self._stages = Family("serve_ext_stage_seconds", "stage")
        self._timed_requests = STATS.series("serve_ext_timed_requests")
        self._dropped_requests = STATS.series("serve_ext_dropped_requests")

    def tick(self) -> None:
        self._begun_before, self._begun = self._begun, 0
        timed, self._unexported = self._unexported, []
        if timed:
            self._timed_requests.add(sum(each.weight for each in timed))
            times = ((each.weight, (each.router_s or 0, *each.timeline.seconds)) for each in timed)
            sums = map(sum, zip(*([weight * s for s in its] for weight, its in times), strict=True))
            for stage, seconds in zip(("router", *PARTS), sums, strict=True):
                if seconds > 0:
                    self._stages[stage,].add(seconds)
        if dropped := self.dropped - self._dropped_requests.total:
            self._dropped_requests.add(dropped)

    def forget(self) -> None:
        self._timed.clear()

    def draws(self, has_no_other_steps: bool) -> bool:
        """Count a request, and say whether it is to be timed. If so, `begin` and `end` follow."""
        self._begun += 1
        most = _FEWER_TIMED_PER_TICK if has_no_other_steps else _TIMED_PER_TICK
        self._weight = max(self._begun, self._begun_before, most) / most
        return self._chance() * self._weight < 1

    def begin(self, request: Served, now: float) -> Timed:
        self._heartbeat.start(now)
        timeline = request.timeline = Timeline(now)
        router_s, sent_at = request.sent or (None, 0.0)
        if request.sent:
            timeline.seconds[REPLICA] = self._delay_s(request.router, now - sent_at, now)
        return Timed(timeline, self._weight * request.items, router_s, self._counts(now))

    def end(self, timed: Timed, now: float) -> None:
        timed.timeline.end(now)
        self._timed.append((timed, self._counts(now)))
        self._unexported.append(timed)

    def _counts(self, now: float) -> Counts:
        blocked_s = self._heartbeat.blocked_s(now)
        return Counts(self.ended, self.failed, self.dropped, self.abandoned, blocked_s)

    def _delay_s(self, router: str, apparent_s: float, now: float) -> float:
        """How long it waited to be read. As in LEDBAT (RFC 6817), the clocks need not agree."""
        if len(self._base_delays) >= _MOST_ROUTERS:
            self._base_delays.clear()
        base_s, since = self._base_delays.get(router, (math.inf, now))
        base_s = min(apparent_s, base_s + _DRIFT * (now - since))
        self._base_delays[router] = base_s, now
        return apparent_s - base_s

    def describe(self) -> dict[str, Any] | None:
        """The times are means for one request."""
        if not (every := list(self._timed)):
            return None
        last, at_last = every[-1]
        until = last.timeline.counted_at
        recent = [pair for pair in every if pair[0].timeline.counted_at >= until - SPAN_S]
        first, at_first = recent[0]
        if len(recent) == len(every):
            # All is recent, so the span begins when the first request did.
            first = min((timed for timed, _ in recent), key=lambda each: each.timeline.began_at)
            since, at_first = first.timeline.began_at, first.before
        else:
            first, at_first = every[-len(recent) - 1]
            since = max(first.timeline.counted_at, until - 2 * SPAN_S)
        now, weight = _clock.now(), sum(timed.weight for timed, _ in recent)
        requests = max(1, self.ended - at_first.ended)

        def mean(value: Callable[[Timed, Counts], float]) -> float:
            return sum(timed.weight * value(timed, after) for timed, after in recent) / weight

        def part(at: int) -> float:
            return mean(lambda timed, _: timed.timeline.seconds[at])

        totals = ((sum(t.timeline.seconds) + (t.router_s or 0), t.weight) for t, _ in recent)
        return {
            "seconds": until - since,
            "age_s": now - until,
            "requests": requests,
            "failed": self.failed - at_first.failed,
            "dropped": self.dropped - at_first.dropped,
            "abandoned": self.abandoned - at_first.abandoned,
            "latest_error": self.latest_error,
            "percentiles_s": percentiles(totals),
            "parts_s": {
                "router": mean(lambda timed, _: timed.router_s or 0),
                **{name: part(at) for at, name in enumerate(PARTS)},
            },
            "unseen_share": mean(lambda timed, _: timed.router_s is None),
            # For how much of its time the loop was blocked, and for how long it blocked it itself.
            "stalled_s": mean(lambda timed, after: after.blocked_s - timed.before.blocked_s),
            "blocking_s": (at_last.blocked_s - at_first.blocked_s) / requests,
        }
