"""Measures a replica's load, for the autoscaler and the doctor."""

import asyncio
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextvars import Context
from typing import Any, NamedTuple

from serve_ext import _clock
from serve_ext._core.stats import STATS
from serve_ext._log import contained
from serve_ext._replica.load import METRIC, SPAN, Sample, load_of, total
from serve_ext._replica.served import Served
from serve_ext._replica.traffic import Heartbeat, Traffic

_TICK_S = 1.0
_TICKS_FOR_THE_DOCTOR = 10
_NO_NEWS = 0, 0.0, 0, 0


class Work(NamedTuple):
    """One batched function's load since it was first called."""

    function: Hashable
    # With the unsent items of its lists.
    calls: int
    # The calls that wait now.
    waiting: int
    # How long its calls have spent in it, in all.
    inside_s: float
    # A call's share of the replica's time at the best batch size. None until that is known.
    call_s: float | None


class Meter:
    """Counts one replica's requests, and how long it holds them."""

    def __init__(self, limit: int, now: float) -> None:
        self.limit = limit
        self.ongoing = 0
        self.last_busy_at: float | None = None
        self.sampled_at = self._counted_at = now
        self._offered = self._begun = self._held_s = self._full_s = self._unsent_s = 0.0
        self._ejected = 0.0
        self._seen: dict[Hashable, tuple[int, int, float]] = {}

    def offer(self, requests: float, unsent_s: float, ejected: int = 0) -> None:
        self._offered += requests
        self._ejected += ejected * requests
        self._unsent_s += unsent_s

    def begin(self, now: float) -> None:
        self._advance(now)
        self.ongoing += 1
        self._begun += 1

    def passed(self, seconds: float, now: float) -> None:
        """A request has ended that was not seen to begin."""
        self._begun += 1
        self._held_s += seconds
        self.last_busy_at = now

    def count_more(self, requests: int) -> None:
        """The request that has begun is a list, and counts as so many more."""
        self._begun += requests

    def hold_more(self, slots: int, now: float) -> None:
        self._advance(now)
        self.ongoing = max(0, self.ongoing + slots)

    def end(self, now: float) -> None:
        self._advance(now)
        self.ongoing = max(0, self.ongoing - 1)

    def sample(self, functions: Iterable[Work], now: float) -> Sample:
        """Returns all that has been measured since the last sample."""
        self._advance(now)
        seen, parts = {}, []
        for work in functions:
            seen[work.function] = work.calls, work.calls - work.waiting, work.inside_s
            if work.call_s is None:
                # It has never succeeded. Its calls count as any other time that requests are held.
                continue
            pairs = zip(seen[work.function], self._seen.get(work.function, (0, 0, 0)), strict=True)
            items, served, inside_s = (count - before for count, before in pairs)
            part = Sample(
                items=items,
                served=served,
                batches_s=items * work.call_s,
                served_s=served * work.call_s,
                # The sum is below 0 for a list's many calls, which then says nothing.
                slots_s=-inside_s / self.limit,
                backlog_s2=work.waiting * work.call_s * (now - self.sampled_at),
            )
            parts.append(part)
        own = Sample(
            offered=self._offered,
            begun=self._begun,
            held_s=self._held_s,
            slots_s=self._held_s / self.limit,
            full_s=self._full_s,
            unsent_s=self._unsent_s,
            ejected=self._ejected,
        )
        self._seen, self.sampled_at, self._ejected = seen, now, 0.0
        self._offered = self._begun = self._held_s = self._full_s = self._unsent_s = 0.0
        return total([own, *parts])

    def _advance(self, now: float) -> None:
        if self.ongoing:
            self.last_busy_at = now
            self._held_s += self.ongoing * (now - self._counted_at)
            self._full_s += (self.ongoing >= self.limit) * (now - self._counted_at)
        self._counted_at = now


class LoadGauge:
    """Samples a meter every second."""

    def __init__(
        self,
        limit: Callable[[], int],
        held: Callable[[], int],
        work: Callable[[float], Iterable[Work]],
        users_loop: asyncio.AbstractEventLoop,
    ) -> None:
        """`work` is told how many calls of batched functions a request makes."""
        self.meter = Meter(limit(), _clock.now())
        self.traffic = Traffic(Heartbeat(users_loop, self._is_busy))
        self.is_reported = False
        self._limit, self._held, self._work = limit, held, work
        self._recent: deque[tuple[float, Sample]] = deque(maxlen=_TICKS_FOR_THE_DOCTOR)
        self._unreported_s, self._unreported = 0.0, Sample()
        self._capacity: float | None = None
        self._calls_of_a_request = 1.0
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_TICK_S, self._tick, context=Context())
        self._watch = STATS.watch("load", self._describe)
        self._used = STATS.series("serve_ext_capacity_used")
        self._can_serve = STATS.series("serve_ext_capacity")

    def close(self) -> None:
        self._timer.cancel()
        self._watch.read = self.traffic.watch.read = None

    def hear(self, request: Served) -> None:
        """Count what its router has told of, once. One without the plugin tells nothing."""
        if (told := request.offered or (1, 0.0, 0, 0)) is not _NO_NEWS:
            self.meter.offer(*told[:3])
            self.traffic.dropped += told[3]
            request.offered = _NO_NEWS

    def passed(self, seconds: float, is_news: bool) -> None:
        """Count a request that has taken Ray's own path. It `is_news` unless a router has told."""
        self.traffic.ended += 1
        self.meter.passed(seconds, _clock.now())
        if is_news:
            self.meter.offer(1, 0.0)

    def report(self) -> dict[str, float]:
        """All that has been measured since the last report."""
        self._sample()
        seconds, sample = self._unreported_s, self._unreported
        self._unreported_s, self._unreported = 0.0, Sample()
        fields = {METRIC + name: value for name, value in sample._asdict().items()}
        return {**fields, SPAN: seconds} if seconds else {}

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_S, self._tick)
        with contained("measuring a replica's load"):
            self.traffic.tick()
            self._sample()
            seconds, summed = self._lately()
            self._used.set(round(load_of(summed, seconds).offered, 2))
            if self._capacity:
                self._can_serve.set(round(self._capacity, 1))

    def _is_busy(self) -> bool:
        meter = self.meter
        return bool(meter.ongoing) or _clock.now() - (meter.last_busy_at or 0) < _TICK_S

    def _sample(self) -> None:
        meter, now = self.meter, _clock.now()
        seconds = now - meter.sampled_at
        functions = self._work(self._calls_of_a_request)
        self._recent.append((seconds, sample := meter.sample(functions, now)))
        if self.is_reported:
            self._unreported_s += seconds
            self._unreported = total([self._unreported, sample])
        if sample.begun:
            seconds, summed = self._lately()
            self._calls_of_a_request = max(1.0, summed.items / summed.begun)
            self._capacity = load_of(summed, seconds).capacity or self._capacity
        meter.limit = self._limit()

    def _lately(self) -> tuple[float, Sample]:
        recent = list(self._recent)
        return sum(seconds for seconds, _ in recent), total(sample for _, sample in recent)

    def _describe(self) -> dict[str, Any]:
        (seconds, sample), meter = self._lately(), self.meter
        now, busy_at = _clock.now(), meter.last_busy_at
        return {
            "seconds": seconds,
            "sample": sample._asdict(),
            "age_s": now - meter.sampled_at,
            "capacity": self._capacity,
            "idle_s": 0.0 if self._held() else None if busy_at is None else now - busy_at,
        }
