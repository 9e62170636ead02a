"""Adds up the replicas' samples over one common span.

Each replica's own mean would not do. After a change of count, the old replicas' means still have
the load that has since moved to the new ones, and the replicas that have gone are missing.
"""

from collections.abc import Collection, Hashable
from typing import NamedTuple

from serve_ext._replica.load import Sample, total

# A replica is silent once it has missed this many reports. Ray allows handles this long too.
_MISSED_REPORTS, _LEAST_SILENCE_S = 3, 10.0


class Report(NamedTuple):
    """One replica's sample, and its span."""

    start: float
    end: float
    sample: Sample


class History:
    """One deployment's recent reports."""

    def __init__(self, look_back_s: float, interval_s: float) -> None:
        self._look_back_s = max(look_back_s, interval_s)
        self._silence_s = max(_MISSED_REPORTS * interval_s, _LEAST_SILENCE_S)
        self._reports: list[Report] = []
        self._reported_until: dict[Hashable, float] = {}
        self._running_since: dict[Hashable, float] = {}

    def is_news(self, replica: Hashable, end: float) -> bool:
        return end > self._reported_until.get(replica, 0)

    def add(self, replica: Hashable, report: Report) -> None:
        self._reported_until[replica] = report.end
        self._reports.append(report)

    def recent(self, running: Collection[Hashable], now: float) -> tuple[Sample, float] | None:
        """The sum and its seconds. None without fresh reports from half of the replicas."""
        until = self._reported_until = {
            each: self._reported_until[each] for each in running if each in self._reported_until
        }
        self._running_since = {each: self._running_since.get(each, now) for each in running}
        fresh_after = now - self._silence_s
        self._reports = [r for r in self._reports if r.end > fresh_after - self._look_back_s]
        fresh = [end for end in until.values() if end > fresh_after]
        silent = sum(until.get(each, at) <= fresh_after for each, at in self._running_since.items())
        if not fresh or silent > len(fresh):
            return None
        end = min(fresh)
        start = max(end - self._look_back_s, min(report.start for report in self._reports))
        if end <= start:
            return None
        shares = (
            (report.sample, (min(end, report.end) - max(start, report.start)) / span_s)
            for report in self._reports
            if (span_s := report.end - report.start) > 0
        )
        summed = total(sample.times(share) for sample, share in shares if share > 0)
        # A silent replica is taken to be as loaded as the others.
        return summed.times(1 + silent / len(fresh)), end - start
