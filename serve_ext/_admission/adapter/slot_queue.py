"""Orders the requests that wait inside a replica for a slot, as all of HAProxy's do."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any

from serve_ext._admission import scope
from serve_ext._admission.policy.service_time import ServiceTime
from serve_ext._admission.policy.ticket import Ticket
from serve_ext._admission.triage import Report, Triage
from serve_ext.extension import contained

_DOING = "ordering a replica's requests"
Waiter = asyncio.Future[bool]


class SlotQueue:
    """Stands in for the waiters of Ray's semaphore, which wakes the first that it is shown.

    It sheds nothing, as Ray would answer an error raised here with status 500.
    """

    def __init__(self, report: Report) -> None:
        self._triage: Triage[Waiter] = Triage(asyncio.get_running_loop(), scope.clock, report)
        self._service = ServiceTime()
        self._waiters: dict[Waiter, Ticket[Waiter]] = {}

    def __len__(self) -> int:
        return len(self._waiters)

    def __iter__(self) -> Iterator[Waiter]:
        best = None
        with contained(_DOING):
            while (best := self._triage.next()) and best.item.done():
                self._settle(best)
        if best:
            yield best.item
        yield from self._waiters

    def append(self, waiter: Waiter) -> None:
        ticket = self._waiters[waiter] = Ticket(waiter, scope.terms(), scope.clock(), self._service)
        with contained(_DOING):
            self._triage.join(ticket)

    def remove(self, waiter: Waiter) -> None:
        """The request's own task calls this when it wakes."""
        ticket = self._waiters.pop(waiter)
        with contained(_DOING):
            self._settle(ticket)
            if waiter.done() and not waiter.cancelled() and (task := asyncio.current_task()):
                task.add_done_callback(partial(self._ended, ticket, scope.clock()))

    def _settle(self, ticket: Ticket[Waiter]) -> None:
        if ticket.item.done() and not ticket.item.cancelled():
            self._triage.serve([ticket])
        else:
            self._triage.leave(ticket, was_cancelled=True)

    def _ended(self, ticket: Ticket[Waiter], admitted_at: float, task: asyncio.Task[Any]) -> None:
        with contained(_DOING):
            now = scope.clock()
            self._service.observe(now - admitted_at, completed=not task.cancelled())
            self._triage.ended(ticket, admitted_at, now, task.cancelled())
