"""Step 2 of a call's way: which waiting calls form the next batch, and when it goes.

A group's calls may share a batch. The group whose first call is next in the `WaitQueue` goes once
it is full or its wait is over, and that call goes with it. A group further back goes sooner only
if it is full or a budget demands it, and a heap finds such a group. So no step walks all groups.
"""

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, count
from operator import attrgetter

from serve_ext._batching.call import Batch, Call, Reason
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.mixing import by_model
from serve_ext._batching.padding import similar_to_oldest
from serve_ext._batching.tuner import LOOKAHEAD, Limits
from serve_ext._core.overload import start_by
from serve_ext._core.request import Flow
from serve_ext._core.wait_queue import WaitQueue

# Calls that stock would have run by now, mixed, wait for this share of a run at most.
_BRIEF_SHARE = 0.05
_by_age, _owner = attrgetter("number"), attrgetter("owner")


class Planner:
    """Plans the batches of one queue."""

    def __init__(self, function: BatchedFunction, waiting: WaitQueue[Call]) -> None:
        self._function, self._tuner, self._waiting = function, function.tuner, waiting
        # How many calls of each admitted request wait, and the lists that have sent any.
        self._owners: Counter[Hashable] = Counter()
        self._flows: set[Flow] = set()
        # Groups that have changed, and a heap of (when one must go, its position, the group).
        self._changed: dict[Hashable, None] = {}
        self._urgent: list[tuple[float, tuple[int, int], int, Hashable]] = []
        self._entries = count()
        self._listed_for: dict[Hashable, float] = {}

    def joined(self, calls: Sequence[Call]) -> None:
        """Take note of these calls, which have been added to the queue."""
        self._owners.update(filter(None, map(_owner, calls)))
        if self._waiting.in_maps:
            self._flows.update(call.flow for call in calls if call.flow)
        if len(self._waiting.groups) > 1:
            self._changed.update(dict.fromkeys(call.group for call in calls))
        else:
            self._changed.update(dict.fromkeys(self._waiting.groups))

    def left(self, calls: Sequence[Call]) -> None:
        """Forget these calls, which are all of one group, as they have left the queue."""
        owners = self._owners
        for call in calls if owners else ():
            if call.owner is not None and (own := owners.pop(call.owner)) > 1:
                owners[call.owner] = own - 1
        if calls and len(self._waiting.groups) > 1:
            self._changed[calls[0].group] = None
        if self._flows:
            self._flows = {flow for flow in self._flows if flow.has_more}

    def plan(
        self,
        ceiling: int,
        wait_s: float,
        limits: Limits,
        running: list[Batch],
        now: float,
        most: float = math.inf,
    ) -> Batch | float:
        """The batch to run now, of no more than `most`, or else the time at which to ask again."""
        tuner, groups = self._tuner, self._waiting.groups
        tuner.prepare(ceiling, wait_s, limits, now)
        if len(groups) == 1:
            candidates: Iterable[Hashable] = groups
            self._changed = dict.fromkeys(groups)
            if self._urgent:
                self._urgent, self._listed_for = [], {}
        else:
            candidates = self._candidates(now)
            if tuner.last_run_s is not None and self._would_fill_a_batch(ceiling):
                wait_s = min(wait_s, _BRIEF_SHARE * tuner.last_run_s)
        ask_at = math.inf
        for group in candidates:
            calls = self._upcoming(group)
            is_whole = tuner.keeps_whole(calls)
            size = ceiling if is_whole else tuner.full_size()
            reason: Reason = "full"
            if self._is_full(calls, size):
                due_at = now
            elif self._is_at_the_limit(limits.limit, running):
                due_at, reason = now, "limit"
            else:
                due_at, reason = self._due(group, calls, size, wait_s, now)
            if due_at <= now:
                return self._form(calls, reason, size, is_whole, most)
            ask_at = min(ask_at, due_at)
        return min(ask_at, self._urgent[0][0]) if self._urgent else ask_at

    # When a group goes.

    def _upcoming(self, group: Hashable) -> list[Call]:
        tuner = self._tuner
        depth = tuner.ceiling * tuner.lookahead
        # With a batch_size_fn, any number of calls may fit.
        depth = self._waiting.size if self._function.measure else depth + 1
        return self._waiting.upcoming(depth, group)

    def _is_full(self, calls: list[Call], size: int) -> bool:
        measure = self._function.measure
        return measure.fills(calls, size) if measure else len(calls) >= size

    def _due(
        self, group: Hashable, calls: list[Call], size: int, wait_s: float, now: float
    ) -> tuple[float, Reason]:
        """The wait runs from the oldest call, whichever goes first."""
        oldest = self._waiting.oldest(group)
        due_at = timeout_at = oldest + wait_s
        if linger := self._tuner.linger:
            due_at = linger.due_at(oldest, wait_s, self._tuner.tunable.shorter_wait, now)
        if due_at > now and (go_by := self._go_by(calls, size)) < due_at:
            return go_by, "budget"
        return due_at, "timeout" if now >= timeout_at else "quiet"

    def _go_by(self, calls: list[Call], size: int) -> float:
        """The latest time at which these calls can start without one missing its budget."""
        if not self._function.has_met_terms:
            return math.inf
        run_s = self._tuner.cost.seconds(self._tuner.padded(min(len(calls), size)))
        return min(start_by(call, run_s) for call in calls)

    def _is_at_the_limit(self, limit: float, running: list[Batch]) -> bool:
        """Whether every request that the replica admits is here already."""
        if len(self._owners) + sum([batch.requests for batch in running]) < limit:
            return False
        if any(flow.has_more for flow in self._flows):
            return False
        live = {call.owner for batch in running for call in batch.calls if not call.future.done()}
        only_running = sum(each is not None and each not in self._owners for each in live)
        return len(self._owners) + only_running >= limit

    def _would_fill_a_batch(self, ceiling: int) -> bool:
        """Whether the waiting calls would fill a batch if they could all share one, as on stock."""
        if not self._function.measure:
            return self._waiting.size >= ceiling
        return any(total >= ceiling for total in accumulate(call.size for call in self._waiting))

    # Which of many groups to look at.

    def _candidates(self, now: float) -> Iterator[Hashable]:
        """The best first. Usually that one is ready, and the others are never looked for."""
        groups = self._waiting.groups
        if max(len(self._changed), len(self._urgent)) > 2 * len(groups):
            self._urgent, self._listed_for, self._changed = [], {}, dict.fromkeys(groups)
        for leader in self._waiting.leaders():
            yield leader.group
            if (urgent := self._most_urgent(now)) and urgent[0] <= leader.terms.priority:
                yield urgent[1]

    def _most_urgent(self, now: float) -> tuple[int, Hashable] | None:
        """A group that is full or must go now for a budget, with its priority."""
        heap, listed_for = self._urgent, self._listed_for
        for group in self._changed:
            self._list(group)
        self._changed.clear()
        while heap and heap[0][0] <= now:
            due_at, (priority, _), _, group = heap[0]
            if listed_for.get(group) == due_at:
                if self._urgency(group)[0] <= now:
                    return priority, group
                del listed_for[group]
            heapq.heappop(heap)
            self._list(group)
        return None

    def _list(self, group: Hashable) -> None:
        due_at, position = self._urgency(group)
        if due_at < self._listed_for.get(group, math.inf):
            self._listed_for[group] = due_at
            heapq.heappush(self._urgent, (due_at, position, next(self._entries), group))

    def _urgency(self, group: Hashable) -> tuple[float, tuple[int, int]]:
        if not (calls := self._upcoming(group)):
            return math.inf, (0, 0)
        size, position = self._tuner.full_size(), (calls[0].terms.priority, calls[0].number)
        return -math.inf if self._is_full(calls, size) else self._go_by(calls, size), position

    # Which of a group's calls go.

    def _form(
        self, calls: list[Call], reason: Reason, full_size: int, is_whole: bool, most: float
    ) -> Batch:
        tuner, measure = self._tuner, self._function.measure
        backlog = measure.backlog(calls, tuner.ceiling) if measure else len(calls)
        cap, instead_of = tuner.size_to_take(backlog, is_whole)
        if most < cap:
            cap, instead_of = int(most), None

        def longest_fit(these: list[Call]) -> tuple[list[Call], float]:
            if measure:
                return measure.longest_fit(these, cap)
            return these[:cap], min(len(these), cap)

        (taken, size), candidates, was_grouped = longest_fit(calls), calls, None
        if tuner.knows_lengths:
            window = calls[: (len(taken) if measure else tuner.ceiling) * LOOKAHEAD]
            candidates = self._of_similar_length(window, len(window) if measure else cap)
            taken, size = longest_fit(candidates)
        if tuner.has_models and len(taken) < len(calls):
            few, its_size = longest_fit(list(chain(*by_model(calls[: len(taken) * LOOKAHEAD]))))
            is_fewer = len(by_model(few)) < len(by_model(taken))
            if is_fewer and (was_grouped := tuner.mixing.groups_next()):
                taken, size = few, its_size
        if tuner.fixed and (count := tuner.first_part(len(taken))) < len(taken):
            chosen = set(taken)
            taken, size, instead_of = [c for c in calls if c in chosen][:count], count, None
        if size < cap and len(taken) == len(candidates):
            instead_of = None
            reason = "length" if reason == "full" and tuner.knows_lengths else reason
        taken.sort(key=_by_age)
        batch = Batch(taken, size, reason, full_size, instead_of, was_grouped)
        batch.requests = len(set(map(_owner, taken)) - {None})
        return batch

    def _of_similar_length(self, calls: list[Call], most: int) -> list[Call]:
        padding, lengths = self._tuner.cost.padding, [call.length for call in calls]
        # An endless overhead asks for full batches, still of the nearest lengths.
        is_free = self._tuner.tunable.size
        overhead = padding.overhead(sum(lengths) / len(lengths)) if is_free else math.inf
        chosen = similar_to_oldest(lengths, most, overhead, is_free and padding.is_known)
        return [calls[index] for index in chosen]
