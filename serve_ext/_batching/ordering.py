"""Applies budgets and priorities to one batch queue. It rests until a call has any, or leaves."""

import asyncio
import math
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile

from serve_ext._admission.policy.terms import NO_TERMS, OUT_OF_TIME
from serve_ext._admission.policy.ticket import Outlook, Ticket
from serve_ext._admission.triage import Report, Triage
from serve_ext._batching.bucket import Bucket
from serve_ext._batching.call import Call, fail
from serve_ext._batching.function import BatchedFunction
from serve_ext._batching.policy.fairness import Rotation, flow_of
from serve_ext._batching.policy.plan import LOOKAHEAD, Batch, Rules, first_ready


class Ordering:
    """Shows the planner each bucket's calls in the order in which they should be served."""

    def __init__(
        self, function: BatchedFunction, loop: asyncio.AbstractEventLoop, report: Report
    ) -> None:
        self.is_needed = False
        self._function = function
        self._loop = loop
        self._triage: Triage[Call] = Triage(loop, function.clock, report, self._refuse)
        # By the id of the call.
        self._tickets: dict[int, Ticket[Call]] = {}

    @property
    def is_on(self) -> bool:
        """If so, every waiting call has a ticket."""
        return bool(self._tickets)

    def enroll(self, buckets: Collection[Bucket], has_lists: bool) -> None:
        # A single call does not wait for the lists' calls, so shedding must not count them.
        waiting = (call for bucket in buckets for call in bucket.calls.values())
        listed = sum(id(c) in self._tickets for c in waiting if flow_of(c)) if has_lists else 0
        for bucket in buckets:
            newest = reversed(bucket.calls.values())
            new = list(takewhile(lambda call: id(call) not in self._tickets, newest))
            for call in reversed(new):
                ticket = self._tickets[id(call)] = self._ticket(call, bucket)
                is_listed = bool(flow_of(call))
                self._triage.join(ticket, overtakes=0 if is_listed else listed)
                listed += is_listed
                if ticket.terms.cutoff < math.inf:
                    self._time(call, ticket.terms.cutoff)
        self.is_needed = bool(self._tickets)

    def plan(
        self, buckets: Sequence[Bucket], rules: Rules, now: float, rotation: Rotation | None
    ) -> Batch[Call] | float:
        """There is a `rotation` while lists wait."""
        backlog, outlook = self._triage.backlog, self._triage.outlook()
        depth = rules.ceiling * (
            LOOKAHEAD if rules.overhead or rules.groups_models is not None else 1
        )
        lines = [
            self._in_turn(bucket, rotation, outlook)[:depth]
            if rotation
            else backlog.upcoming(depth, outlook, bucket.key)
            for bucket in buckets
        ]
        sizes = self._function.tuner.sizes
        # A call that was refused stays in its bucket for one more turn of the loop.
        firsts = {at: line[0] for at, line in enumerate(lines) if line}
        ranked = zip(firsts.items(), backlog.ranks([*firsts.values()], outlook), strict=True)
        ranks = {
            at: (rank, (rotation or Rotation()).place(first.item)) for (at, first), rank in ranked
        }

        def line_of(index: int) -> tuple[int, list[Call], Rules]:
            calls = [ticket.item for ticket in lines[index]]
            # The wait still runs from the oldest call, whichever goes first.
            head_start_s = calls[0].queued_at - next(iter(buckets[index].calls.values())).queued_at
            run_s = sizes.cost(min(len(calls), rules.size)) if sizes.observations else 0.0
            go_by = min(ticket.start_by(run_s) for ticket in lines[index])
            return index, calls, rules._replace(wait_s=rules.wait_s - head_start_s, go_by=go_by)

        return first_ready(map(line_of, sorted(ranks, key=ranks.__getitem__)), now)

    def started(self, calls: Iterable[Call]) -> None:
        """A call that a thread has claimed may have left since."""
        tickets = (self._tickets.pop(id(call), None) for call in calls)
        self._triage.serve([ticket for ticket in tickets if ticket])

    def left(self, call: Call) -> None:
        if ticket := self._tickets.pop(id(call), None):
            self._triage.leave(ticket, _has_given_up(call))
        # More may follow.
        self.is_needed = True

    def ended(self, calls: Iterable[Call], started_at: float, now: float) -> None:
        for call in calls:
            if (has_given_up := _has_given_up(call)) or hasattr(call, "terms"):
                self._triage.ended(self._ticket(call), started_at, now, has_given_up)

    def _in_turn(self, bucket: Bucket, rotation: Rotation, outlook: Outlook) -> list[Ticket[Call]]:
        """Each priority keeps its places, and its calls that are in time share them fairly."""
        line = self._triage.backlog.upcoming(len(bucket.calls), outlook, bucket.key)
        places: dict[int, list[int]] = {}
        for place, ticket in enumerate(line):
            if not outlook.is_late(ticket):
                places.setdefault(ticket.terms.priority, []).append(place)
        for own in places.values():
            for place, call in zip(own, rotation.in_turn(line[at].item for at in own), strict=True):
                line[place] = self._tickets[id(call)]
        return line

    def _ticket(self, call: Call, bucket: Bucket | None = None) -> Ticket[Call]:
        terms, service = getattr(call, "terms", NO_TERMS), self._function.service
        return Ticket(call, terms, call.queued_at, service, bucket and bucket.key)

    def _time(self, call: Call, cutoff: float) -> None:
        left_s = cutoff - self._function.clock()
        timer = self._loop.call_later(left_s, _fail, call, TimeoutError(OUT_OF_TIME))
        call.future.add_done_callback(lambda _: timer.cancel())

    def _refuse(self, call: Call) -> None:
        _fail(call, self._function.host.refusal(len(self._tickets)))


def _fail(call: Call, error: Exception) -> None:
    # A stream that was dropped unread has lost its future.
    if hasattr(call, "future"):
        fail(call.future, error)


def _has_given_up(call: Call) -> bool:
    if not (hasattr(call, "future") and call.future.done()):
        return False
    return call.future.cancelled() or isinstance(call.future.exception(), TimeoutError)
