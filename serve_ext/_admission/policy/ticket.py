"""A waiting request, and the judgement of whether it can still finish in time."""

import math
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

from serve_ext._admission.policy.losses import Patience
from serve_ext._admission.policy.service_time import ServiceTime
from serve_ext._admission.policy.terms import Terms

T = TypeVar("T")

# This share of a budget is left for what no queue sees, such as the answer's way back.
_MARGIN = 0.2
# A request that still waits this long after its deadline has outlived the caller who set it.
_LAPSE_S = 1.0


class Ticket(Generic[T]):
    """One request's place in a queue."""

    __slots__ = ("group", "item", "service", "since", "terms")

    def __init__(
        self, item: T, terms: Terms, since: float, service: ServiceTime, group: Hashable = None
    ) -> None:
        self.item = item
        self.terms = terms
        self.since = since
        self.service = service
        # Requests of one group are served together.
        self.group = group

    @property
    def budget_s(self) -> float:
        return max(0.0, self.terms.deadline - self.since)

    def is_near_its_deadline(self, now: float) -> bool:
        return now - self.since >= (1 - _MARGIN) * self.budget_s

    def start_by(self, run_s: float = 0.0) -> float:
        """The last moment at which it can safely start. With no history, it waits half its time."""
        if not self.service.is_known:
            return self.since + self.budget_s / 2
        return self.since + (1 - _MARGIN) * self.budget_s - max(run_s, self.service.most_s)


class Outlook(NamedTuple):
    """A queue's state at one moment.

    A request has the benefit of the doubt until requests keep being lost. From then on, those that
    would only just make it would all fail together, so each must have time to spare.
    """

    now: float
    is_overloaded: bool = False
    patience: Patience = Patience()

    def is_late(self, ticket: Ticket[T]) -> bool:
        if self.last_chance(ticket) < self.now < ticket.terms.deadline + _LAPSE_S:
            return True
        waited_s, (usual_s, outlasted_s) = self.now - ticket.since, self.patience
        return (1 - _MARGIN) * usual_s - ticket.service.most_s < waited_s < outlasted_s

    def last_chance(self, ticket: Ticket[T]) -> float:
        if ticket.terms.deadline == math.inf:
            return math.inf
        if self.is_overloaded and ticket.service.is_known:
            return ticket.start_by()
        return ticket.terms.deadline - ticket.service.least_s

    def is_hopeless(self, ticket: Ticket[T]) -> bool:
        return self.now > ticket.terms.deadline - ticket.service.least_s
