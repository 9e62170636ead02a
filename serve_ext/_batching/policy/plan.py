"""Which queued calls form the next batch, and when it goes."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate, chain, islice
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from serve_ext._batching.policy.measure import Measure, Measured
from serve_ext._batching.policy.mixing import by_model
from serve_ext._batching.policy.padding import similar_to_oldest
from serve_ext._batching.policy.wait import NO_REGROUP, Regroup

Reason = Literal["full", "length", "limit", "timeout", "quiet", "budget"]

# Grouping by length looks this many batches deep, which bounds its cost on a long queue.
LOOKAHEAD = 8


class Item(Measured, Protocol):
    """A waiting call, as the planner sees it."""

    queued_at: float
    length: float
    request_context: Any


T = TypeVar("T", bound=Item)


class Rules(NamedTuple):
    """The settings and learned values by which the next batch is planned."""

    ceiling: int
    wait_s: float
    # The size that counts as full: the ceiling, or a better one below it.
    size: int
    # Given the backlog, the size to take this time. It differs from `size` in a trial.
    size_to_take: Callable[[float], int]
    # From this time on, no further arrival is expected.
    quiet_at: float = math.inf
    regroup: Regroup = NO_REGROUP
    # Every request that the replica admits is here already.
    at_limit: bool = False
    # With a batch_size_fn, sizes are in its units. Otherwise they count items.
    measure: Measure | None = None
    # With a length_fn: a batch's fixed cost in units of length, given the mean length.
    overhead: Callable[[float], float] | None = None
    # Whether that is measured, and no longer a guess.
    knows_overhead: bool = False
    # To wait beyond this time would cost a call its budget.
    go_by: float = math.inf
    # Where model ids share batches: whether to fill this one with as few of them as possible.
    groups_models: bool | None = None


class Batch(Generic[T]):
    """The calls that are to run together, and the reason that they go now."""

    __slots__ = ("bucket", "cap", "items", "reason", "size", "was_grouped")

    def __init__(
        self, bucket: int, items: list[T], size: float, cap: int | None, reason: Reason
    ) -> None:
        # The index of the bucket that the items are in.
        self.bucket = bucket
        self.items = items
        self.size = size
        # The size that held this batch back, if one did.
        self.cap = cap
        self.reason = reason
        # None unless the two ways of mixing model ids would have chosen differently.
        self.was_grouped: bool | None = None


def next_batch(buckets: Iterable[Collection[T]], rules: Rules, now: float) -> Batch[T] | float:
    """The batch to run now, or else the time at which to ask again.

    A bucket holds calls that may share a batch, oldest first. Of the buckets that are ready, the
    one with the oldest call goes, and that call goes with it. So once its wait is over, a call is
    passed over by no more batches than there were calls ahead of it.
    """
    chosen: tuple[int, Collection[T], Reason] | None = None
    oldest = ask_at = math.inf
    for index, bucket in enumerate(buckets):
        queued_at = next(iter(bucket)).queued_at
        if queued_at >= oldest:
            continue
        if reason := _reason(bucket, queued_at, rules, now):
            chosen, oldest = (index, bucket, reason), queued_at
        else:
            due_at = min(queued_at + rules.wait_s, rules.quiet_at)
            ask_at = min(ask_at, rules.go_by, max(due_at, rules.regroup.held_until(queued_at)))
    return _take(*chosen, rules) if chosen else ask_at


def first_ready(lines: Iterable[tuple[int, Sequence[T], Rules]], now: float) -> Batch[T] | float:
    """As `next_batch`, for buckets and calls that are given in another order than by age."""
    ask_at = math.inf
    for index, calls, rules in lines:
        if isinstance(plan := next_batch([calls], rules, now), Batch):
            plan.bucket = index
            plan.items.sort(key=lambda call: call.queued_at)
            return plan
        ask_at = min(ask_at, plan)
    return ask_at


def would_fill_a_batch(buckets: Iterable[Collection[Item]], ceiling: int) -> bool:
    """Whether the calls would fill a batch if they could share one, as they do on stock."""
    sizes = (getattr(call, "size", 1) for bucket in buckets for call in bucket)
    return any(total >= ceiling for total in accumulate(sizes))


def _reason(bucket: Collection[T], queued_at: float, rules: Rules, now: float) -> Reason | None:
    if rules.measure.fills(bucket, rules.size) if rules.measure else len(bucket) >= rules.size:
        return "full"
    if rules.at_limit:
        return "limit"
    if now >= rules.regroup.held_until(queued_at):
        if now >= queued_at + rules.wait_s:
            return "timeout"
        if now >= rules.quiet_at:
            return "quiet"
    return "budget" if now >= rules.go_by else None


def _take(index: int, bucket: Collection[T], reason: Reason, rules: Rules) -> Batch[T]:
    measure = rules.measure
    cap = rules.size_to_take(measure.backlog(bucket, rules.ceiling) if measure else len(bucket))

    def longest_fit(items: Collection[T]) -> tuple[list[T], float]:
        if measure:
            return measure.longest_fit(items, cap)
        taken = list(islice(items, cap))
        return taken, len(taken)

    items, size = longest_fit(bucket)
    candidates: Collection[T] = bucket
    if rules.overhead:
        window = list(islice(bucket, (len(items) if measure else rules.ceiling) * LOOKAHEAD))
        lengths = [item.length for item in window]
        overhead, most = (
            rules.overhead(sum(lengths) / len(lengths)),
            len(window) if measure else cap,
        )
        group = similar_to_oldest(lengths, most, overhead, rules.knows_overhead)
        candidates = [window[index] for index in group]
        items, size = longest_fit(candidates)
        items.sort(key=lambda item: item.queued_at)
    was_grouped = None
    if rules.groups_models is not None and len(items) < len(bucket):
        parts = by_model(islice(bucket, len(items) * LOOKAHEAD))
        grouped, grouped_size = longest_fit(list(chain(*parts)))
        if len(by_model(grouped)) < len(by_model(items)) and (was_grouped := rules.groups_models):
            items, size = sorted(grouped, key=lambda item: item.queued_at), grouped_size
    held_back = size >= cap or len(items) < len(candidates)
    reason = "length" if reason == "full" and rules.overhead and not held_back else reason
    batch = Batch(index, items, size, cap if held_back else None, reason)
    batch.was_grouped = was_grouped
    return batch
