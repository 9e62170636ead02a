"""Runs one queue's policy on an event loop: the router's, the batch queue's or a replica's."""

import asyncio
import math
from collections.abc import Callable, Collection, Hashable
from contextvars import Context
from typing import Generic, Literal

from serve_ext._admission.policy.backlog import Backlog
from serve_ext._admission.policy.drain_rate import DrainRate
from serve_ext._admission.policy.losses import Losses
from serve_ext._admission.policy.ticket import Outlook, T, Ticket
from serve_ext._log import contained

Outcome = Literal["passed_over", "refused", "late"]
# Counts one request of a priority.
Report = Callable[[Outcome, int], None]

# A request that finds a free slot has left by then. So it is tried, whatever the estimates say.
_TRIED_FOR_S = 0.02


class Triage(Generic[T]):
    """Orders one queue's requests, learns from how they end, and sheds those that ask for it."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        clock: Callable[[], float],
        report: Report,
        refuse: Callable[[T], None] | None = None,
    ) -> None:
        self.backlog: Backlog[T] = Backlog(lambda late: report("passed_over", late.terms.priority))
        self._loop = loop
        self._clock = clock
        self._report = report
        self._refuse = refuse
        self._losses = Losses()
        self._drain = DrainRate()
        self._checks: dict[Ticket[T], asyncio.TimerHandle] = {}
        # Until then, a request that was shed would still be waiting.
        self._shed_until = -math.inf

    def outlook(self) -> Outlook:
        now = self._clock()
        if self._losses.is_overloaded(now):
            return Outlook(now, True, self._losses.patience())
        return Outlook(now)

    def next(self, group: Hashable = None) -> Ticket[T] | None:
        return next(iter(self.backlog.upcoming(1, self.outlook(), group)), None)

    def join(self, ticket: Ticket[T], is_retry: bool = False, overtakes: int = 0) -> None:
        """`overtakes`: how many of the waiting requests it will not have to wait for."""
        backlog, terms = self.backlog, ticket.terms
        if not backlog:
            self._drain.backlog_began(self._clock())
        if terms.shed and terms.deadline < math.inf and self._refuse:
            ahead = (
                0 if is_retry else max(0, sum(backlog.waiting[: terms.priority + 1]) - overtakes)
            )
            self._check_in(_TRIED_FOR_S, ticket, self._losses.served + ahead)
        backlog.add(ticket, is_oldest=is_retry)

    def serve(self, tickets: Collection[Ticket[T]]) -> None:
        count = self.backlog.serve(tickets)
        self._losses.served += count
        self._drain.served(count, self._clock())
        for ticket in tickets:
            self._left(ticket)

    def leave(self, ticket: Ticket[T], was_cancelled: bool) -> None:
        """A request goes unserved. Nothing happens if it has left already."""
        if self.backlog.remove(ticket):
            if was_cancelled:
                self._lost(ticket, self._clock())
            self._left(ticket)

    def refuse(self, ticket: Ticket[T]) -> None:
        assert self._refuse is not None
        self.leave(ticket, was_cancelled=False)
        self._report("refused", ticket.terms.priority)
        self._refuse(ticket.item)

    def ended(self, ticket: Ticket[T], served_at: float, now: float, was_cancelled: bool) -> None:
        """The work for a request that was served is over."""
        if ticket.since < ticket.terms.deadline < now:
            self._report("late", ticket.terms.priority)
        # Cancelled work frees its slot, so a queue can lose everyone while nobody leaves it.
        if was_cancelled and self.backlog and served_at - ticket.since > now - served_at:
            self._lost(ticket, now)

    def _lost(self, ticket: Ticket[T], now: float) -> None:
        self._losses.lost(now - ticket.since, not ticket.is_near_its_deadline(now), now)

    def _left(self, ticket: Ticket[T]) -> None:
        if check := self._checks.pop(ticket, None):
            check.cancel()
        # A queue that is empty because it sheds has not caught up with its load.
        if not self.backlog and self._clock() >= self._shed_until:
            self._losses.forget()

    def _check_in(self, delay_s: float, ticket: Ticket[T], place: int) -> None:
        self._checks[ticket] = self._loop.call_later(
            delay_s, self._check, ticket, place, context=Context()
        )

    def _check(self, ticket: Ticket[T], place: int) -> None:
        """`place`: how many requests will have been served when its turn comes."""
        del self._checks[ticket]
        with contained("shedding a request"):
            outlook = self.outlook()
            now, last_chance = outlook.now, outlook.last_chance(ticket)
            ahead = min(place - self._losses.served, len(self.backlog) - 1)
            if now + self._drain.seconds_for(ahead) <= last_chance:
                self._check_in(max(last_chance - now, _TRIED_FOR_S), ticket, place)
            else:
                self._losses.lost(ticket.budget_s, False, now)
                self._shed_until = max(self._shed_until, ticket.terms.deadline)
                self.refuse(ticket)
