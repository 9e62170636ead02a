"""Turns what happens in one replica into samples."""

from collections.abc import Hashable, Iterable
from typing import Protocol

from serve_ext._autoscaling.policy.sample import Sample, total


class Work(Protocol):
    """One batched function's load since it was first called."""

    @property
    def function(self) -> Hashable: ...
    @property
    def calls(self) -> int: ...
    @property
    def waiting(self) -> int: ...
    @property
    def inside_s(self) -> float: ...
    @property
    def call_s(self) -> float | None: ...


class Meter:
    """Counts one replica's requests, and how long it holds them."""

    def __init__(self, limit: int, now: float) -> None:
        self.limit = limit
        self.ongoing = 0
        self.last_busy_at: float | None = None
        self.sampled_at = self._counted_at = now
        self._offered = self._begun = self._held_s = self._full_s = self._unsent_s = 0.0
        self._seen: dict[Hashable, tuple[int, int, float]] = {}

    def offer(self, requests: float, unsent_s: float) -> None:
        self._offered += requests
        self._unsent_s += unsent_s

    def begin(self, now: float) -> None:
        self._advance(now)
        self.ongoing += 1
        self._begun += 1

    def end(self, now: float) -> None:
        self._advance(now)
        self.ongoing = max(0, self.ongoing - 1)

    def sample(self, functions: Iterable[Work], now: float) -> Sample:
        """All since the last sample."""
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
        )
        self._seen, self.sampled_at = seen, now
        self._offered = self._begun = self._held_s = self._full_s = self._unsent_s = 0.0
        return total([own, *parts])

    def _advance(self, now: float) -> None:
        if self.ongoing:
            self.last_busy_at = now
            self._held_s += self.ongoing * (now - self._counted_at)
            self._full_s += (self.ongoing >= self.limit) * (now - self._counted_at)
        self._counted_at = now
