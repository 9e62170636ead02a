"""What replicas measure, and the load that follows from it.

Load is counted in replicas: 1.0 is all that one replica could do at its best batch size.
"""

from collections.abc import Iterable
from typing import NamedTuple

from serve_ext._core.protocol import TOKEN

# A replica sends a sample to the controller as custom metrics: this and each field's name.
METRIC = f"{TOKEN}:"
SPAN = METRIC + "seconds"


class Sample(NamedTuple):
    """Sums over a span of time, so the samples of several spans or replicas can be added up."""

    # Requests that were made, whatever became of them, and those that a replica began.
    offered: float = 0
    begun: float = 0
    # Calls to batched functions: those that came, and those that left the queue.
    items: float = 0
    served: float = 0
    # The time of all requests in the replica.
    held_s: float = 0
    # The replica's time that those calls take in batches of the best size.
    batches_s: float = 0
    served_s: float = 0
    # The share of its slots that requests held outside batches, and the time with all slots taken.
    slots_s: float = 0
    full_s: float = 0
    # The integrals over time of the work that waited in batch queues, and of callers' unsent items.
    backlog_s2: float = 0
    unsent_s: float = 0
    # For each request that was offered, the replicas that its router had ejected.
    ejected: float = 0

    @property
    def work_s(self) -> float:
        """Whichever runs out first is the replica's limit."""
        return max(self.batches_s, self.served_s, self.slots_s)

    def times(self, factor: float) -> "Sample":
        return Sample(*(value * factor for value in self))


def total(samples: Iterable[Iterable[float]]) -> Sample:
    return Sample(*map(sum, zip(*samples, strict=True)))


class Load(NamedTuple):
    """A deployment's load, in replicas."""

    offered: float
    # In seconds of one replica.
    backlog_s: float
    # The requests that are in replicas or wait for one. Each can keep one replica busy at most.
    requests: float
    # The number of requests that the estimate rests on.
    evidence: float
    items_per_s: float
    # Of one replica, in items a second. None if nothing was served.
    capacity: float | None
    # Replicas that count as running, but that most requests are kept away from.
    ejected: int = 0


def load_of(sample: Sample, seconds: float, queued: float = 0) -> Load:
    """`sample` covers all replicas for that long, and `queued` requests wait in routers."""
    ongoing = sample.held_s / seconds
    # A request that outlasts the span is ongoing without having begun in it.
    requests = max(sample.begun, ongoing, 1)
    request_s, items = sample.work_s / requests, max(sample.items, sample.served) or sample.begun
    unserved = sample.offered - sample.begun
    # A long list brings all its work at once, but no second replica can help with it.
    admitted_s = min(sample.work_s, sample.held_s)
    # A replica that is full is used up, whatever it should be able to do.
    full_s = sample.full_s * min(1, 1 + unserved / requests)
    waiting = queued + sample.unsent_s / seconds
    return Load(
        offered=max(0.0, full_s, admitted_s + unserved * request_s) / seconds,
        backlog_s=waiting * request_s + sample.backlog_s2 / seconds,
        requests=ongoing + waiting,
        evidence=sample.offered,
        items_per_s=max(0.0, items * (1 + unserved / requests)) / seconds,
        capacity=items / max(sample.work_s, sample.full_s) if items > 0 < sample.work_s else None,
        ejected=round(sample.ejected / sample.offered) if sample.offered else 0,
    )
