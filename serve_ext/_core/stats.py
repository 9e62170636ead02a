"""All that a process counts. The metrics are an export of it, and the doctor reads it whole."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

from serve_ext import _log
from serve_ext._core.averages import Recent
from serve_ext._core.request import PRIORITIES, Terms
from serve_ext._core.tenants import Usage
from serve_ext._core.wait_queue import Outcome


class Metric(NamedTuple):
    """How a series is exported."""

    kind: Literal["counter", "gauge", "histogram"]
    description: str
    # A histogram's bounds, or the name of the constant of Ray's that has them.
    buckets: tuple[float, ...] | str = ()
    # A router's are tagged by hand. All others get the tags of their replica.
    is_of_a_replica: bool = True


_WAITS, _PERCENTS = "BATCH_WAIT_TIME_BUCKETS_MS", "BATCH_UTILIZATION_BUCKETS_PERCENT"
METRICS = {
    # Ray's own six, which its queue would have recorded.
    "serve_batch_wait_time_ms": Metric("histogram", "Time to fill a batch.", _WAITS),
    "serve_batch_execution_time_ms": Metric(
        "histogram", "Time in the handler.", "BATCH_EXECUTION_TIME_BUCKETS_MS"
    ),
    "serve_batch_queue_length": Metric("gauge", "Calls in the queue."),
    "serve_batch_utilization_percent": Metric(
        "histogram", "Size against max_batch_size.", _PERCENTS
    ),
    "serve_actual_batch_size": Metric("histogram", "Size of a batch.", "BATCH_SIZE_BUCKETS"),
    "serve_batches_processed": Metric("counter", "Batches run."),
    "serve_ext_batches": Metric("counter", "Batches, by why they went."),
    "serve_ext_isolated_errors": Metric("counter", "Calls that failed alone."),
    "serve_ext_extra_runs": Metric("counter", "Runs of parts of a failed batch."),
    "serve_ext_batch_size_in_use": Metric("gauge", "The size that counts as full."),
    "serve_ext_batch_queue_time_ms": Metric(
        "histogram", "Whole wait of a batch's oldest call.", _WAITS
    ),
    "serve_ext_batch_padding_percent": Metric("histogram", "Padding in a batch.", _PERCENTS),
    "serve_ext_capacity_used": Metric("gauge", "The load on a replica, where 1 is all it can do."),
    "serve_ext_capacity": Metric("gauge", "The items a second that a replica can serve."),
    "serve_ext_stage_seconds": Metric("counter", "The time of requests, by where it went."),
    "serve_ext_timed_requests": Metric("counter", "The requests that those times stand for."),
    "serve_ext_dropped_requests": Metric("counter", "Requests that ended in a router."),
    "serve_ext_window": Metric("gauge", "Requests admitted at most."),
    "serve_ext_bundle_size": Metric(
        "histogram", "Requests in one bundle.", tuple(2**n for n in range(8))
    ),
    "serve_ext_list_size": Metric(
        "histogram", "Items in one list.", tuple(2**n for n in range(1, 11))
    ),
    "serve_ext_model_requests": Metric("counter", "Requests for a model, by whether they waited."),
    "serve_ext_model_loads": Metric("counter", "Loads of a model, by how they ended."),
    "serve_ext_model_wait_ms": Metric(
        "histogram", "A request's wait for a load.", (10, 30, 100, 300, 1000, 3000, 10000, 30000)
    ),
    "serve_ext_admission_requests": Metric(
        "counter", "Requests passed over, refused or served late.", is_of_a_replica=False
    ),
    "serve_ext_tenant_requests": Metric("counter", "Requests served for a tenant."),
    "serve_ext_tenant_seconds": Metric("counter", "The model's time that a tenant has had."),
    "serve_ext_tenant_refusals": Metric(
        "counter", "Requests of a tenant that were refused.", is_of_a_replica=False
    ),
    "serve_ext_ejected_replicas": Metric(
        "gauge", "Replicas that a router keeps away from.", is_of_a_replica=False
    ),
    "serve_ext_ejections": Metric("counter", "Replicas ejected.", is_of_a_replica=False),
    "serve_ext_retries": Metric("counter", "Requests sent again.", is_of_a_replica=False),
    "serve_ext_probe_deadline_s": Metric(
        "gauge", "The deadline of the latest probe.", is_of_a_replica=False
    ),
    "serve_ext_probe_latency_ms": Metric(
        "histogram",
        "Round trip of probes, late ones included.",
        (1, 2, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000),
        is_of_a_replica=False,
    ),
    "serve_ext_probe_timeouts": Metric(
        "counter", "Probes that missed their deadline.", is_of_a_replica=False
    ),
}
EXPORTING = "recording a metric"
Record = Callable[[float], object]


class Series(Recent):
    """One figure about one subject. It is listed for as long as its owner keeps it."""

    def __init__(self, name: str, tags: dict[str, str]) -> None:
        super().__init__()
        self.name, self.tags = name, tags
        self.total = 0.0
        self.last: float | None = None
        self.export: Record | None = None
        # Gives what is known only when it is asked for, or None if there is nothing to show.
        self.read: Callable[[], dict[str, Any] | None] | None = None

    def add(self, value: float = 1) -> None:
        count = self.count = self.count + 1
        self.mean += (value - self.mean) / (count if count < self._memory else self._memory)
        self.total, self.last = self.total + value, value
        if self.export:
            self.export(value)

    def set(self, value: float) -> None:
        """Record a gauge's value if it has changed, as a gauge keeps its last reading."""
        if value != self.last:
            self.add(value)


class Tally:
    """What this process has for one callee, and has not yet told it of.

    It rides on each request, and is emptied when one is sent. So a replica hears of the requests
    that were refused or still wait, with no message of their own.
    """

    def __init__(self) -> None:
        # All that were made, and those of them that failed in the router.
        self.requests = self.dropped = 0
        self.dropped_at = 0.0
        # The callee's replicas that are ejected now.
        self.ejected = 0
        # Items of lists for which no call has been made yet, and their integral over time.
        self.unsent = 0
        self._unsent_s = self._since = 0.0

    def drop(self, now: float) -> None:
        self.dropped, self.dropped_at = self.dropped + 1, now

    def add_unsent(self, items: int, now: float) -> None:
        self._unsent_s += self.unsent * (now - self._since)
        self.unsent, self._since = self.unsent + items, now

    def take(self, now: float) -> tuple[int, float, int, int]:
        """The requests offered, the lists' backlog, the replicas ejected, and those dropped."""
        self.add_unsent(0, now)
        told = self.requests, self._unsent_s, self.ejected, self.dropped
        self.requests, self._unsent_s, self.dropped = 0, 0.0, 0
        return told


class Stats:
    """The series of one process."""

    def __init__(self) -> None:
        # Makes the function that sends one series to a metrics system. That must never raise.
        self.exporter: Callable[[str, dict[str, str]], Record] | None = None
        # By a deployment's id, or by the id() of a batched function's settings.
        self.tallies: defaultdict[Hashable, Tally] = defaultdict(Tally)
        self._series: WeakSet[Series] = WeakSet()

    def series(self, name: str, **tags: str) -> Series:
        series = Series(name, tags)
        if self.exporter and name in METRICS:
            with _log.contained(EXPORTING):
                series.export = self.exporter(name, tags)
        self._series.add(series)
        return series

    def watch(self, name: str, read: Callable[[], dict[str, Any] | None], **tags: str) -> Series:
        series = self.series(name, **tags)
        series.read = read
        return series

    def snapshot(self) -> list[dict[str, Any]]:
        """A row of plain data for each series that has anything to show."""
        rows = []
        for each in self._series.copy():
            figures = {"count": each.count, "total": each.total, "mean": each.mean}
            if found := each.read() if each.read else each.count and figures:
                rows.append({"name": each.name, **each.tags, **found})
        return rows


class Family(dict[tuple[str, ...], Series]):
    """The series of one name that differ in some tags. Each is made when it is first needed."""

    def __init__(self, name: str, *varying: str, **tags: str) -> None:
        self._name, self._varying, self._tags = name, varying, tags

    def __missing__(self, values: tuple[str, ...]) -> Series:
        varying = dict(zip(self._varying, values, strict=True))
        series = self[values] = STATS.series(self._name, **self._tags, **varying)
        return series


STATS = Stats()


def tenant_tag(terms: Terms) -> str:
    """Only a tenant that has a weight is named in metrics, as any other name is outside input."""
    return terms.tenant if terms.weight else "other"


class AdmissionReport:
    """Counts the requests that one `WaitQueue` passes over, refuses and serves late."""

    def __init__(self, application: str, deployment: str, queue: str, clock: Callable[[], float]):
        tags = {"application": application, "deployment": deployment}
        self._counts = Family(
            "serve_ext_admission_requests", "priority", "outcome", queue=queue, **tags
        )
        self._refusals = Family("serve_ext_tenant_refusals", "tenant", **tags)
        self._usage, self._clock = Usage(), clock
        self._watch = STATS.watch("refused tenants", lambda: self._usage.describe(clock()), **tags)

    def __call__(self, outcome: Outcome, terms: Terms) -> None:
        """A request may be refused without having entered the queue."""
        self._counts[PRIORITIES[terms.priority], outcome].add()
        if outcome == "refused" and terms.tenant:
            self._usage.refused(terms.tenant, self._clock())
            self._refusals[tenant_tag(terms),].add()
