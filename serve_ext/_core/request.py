"""The one record of a request, and the terms that are in force where code runs."""

import math
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from serve_ext._core.protocol import STOCK
from serve_ext._core.settings import AdmissionSettings

PRIORITIES = ("high", "normal", "low")
HIGH, NORMAL, LOW = range(len(PRIORITIES))
OUT_OF_TIME = "The request's budget ran out before it was answered."


class Terms(NamedTuple):
    """What a request asks for. Times are readings of this process's clock."""

    deadline: float = math.inf
    priority: int = NORMAL
    # Refuse the request once it is known to be too late.
    shed: bool = False
    # When this process must end the request. Other deadlines are enforced by whoever set them, as
    # only they know whether the work may outlive its caller.
    cutoff: float = math.inf
    # It is a retry, or a call that one has made.
    is_repeat: bool = False
    # Whom it is for, and that tenant's weight. The weight is 0 where none has been set.
    tenant: str = ""
    weight: float = 0

    def ending_by(self, cutoff: float) -> "Terms":
        return self._replace(deadline=min(self.deadline, cutoff), cutoff=min(self.cutoff, cutoff))

    def under(self, settings: AdmissionSettings, is_from_outside: bool, now: float) -> "Terms":
        """These terms, with the options of the deployment that the request has come to."""
        terms = self.ending_by(now + settings.timeout_s) if settings.timeout_s else self
        if is_from_outside and terms.priority != NORMAL and settings.priority_header != "any":
            may_stay = settings.priority_header == "lower" and terms.priority > NORMAL
            terms = terms if may_stay else terms._replace(priority=NORMAL)
        if weight := settings.tenant_weights.get(terms.tenant):
            terms = terms._replace(weight=weight)
        return terms._replace(shed=True) if settings.shed else terms

    def sent(self, now: float) -> tuple[Any, ...] | None:
        """These terms as plain data for another process, with the time that is left."""
        if self is NO_TERMS:
            return None
        return self.deadline - now, self.priority, self.shed, self.is_repeat, *self[-2:]

    @staticmethod
    def received(sent: tuple[Any, ...] | None, now: float) -> "Terms":
        if not sent:
            return NO_TERMS
        time_left_s, priority, shed, *rest = sent
        return Terms(now + time_left_s, priority, shed, math.inf, *rest)


NO_TERMS = Terms()


def loosest(members: Iterable[Terms]) -> Terms:
    """The terms of work that is done for several requests, and is of use while any of them is."""
    deadlines, priorities, sheds, _, repeats, tenants, weights = zip(*members, strict=True)
    terms = Terms(max(deadlines), min(priorities), all(sheds), is_repeat=all(repeats))
    return terms._replace(tenant=tenants[0], weight=weights[0]) if len({*tenants}) == 1 else terms


class Flow:
    """The calls that one `serve_ext.map` makes. A queue serves them in turn with others."""

    turn = -math.inf
    # Whether it has items that it has not yet made calls for.
    has_more = True


class Request:
    """What travels with a request from one process to the next.

    Each step extends this with its own state: `Routed` in a router, `Served` in a replica, and
    `Call` in a batch queue. A plain `Request` only puts its terms in force for some code.
    """

    terms = NO_TERMS
    # The name of the router that has sent it, and how many attempts that router has made.
    router = STOCK
    attempt = 0


class Asked(NamedTuple):
    """What the `serve_ext.request` and `serve_ext.map` calls around some code have asked for."""

    priority: int | None = None
    cutoff: float = math.inf
    flow: Flow | None = None
    tenant: str | None = None


# The request that is being served. Its terms are cleared when it ends, as tasks may outlive it.
current: ContextVar[Request | None] = ContextVar("serve_ext_request", default=None)
asked: ContextVar[Asked | None] = ContextVar("serve_ext_asked", default=None)


def terms_in_force() -> Terms:
    """The terms that a call gets if it is made here and now."""
    request, block = current.get(), asked.get()
    terms = request.terms if request else NO_TERMS
    if terms.cutoff < math.inf:
        # That ends the request itself, and its calls end with it.
        terms = terms._replace(cutoff=math.inf)
    if block and block.cutoff < math.inf:
        terms = terms.ending_by(block.cutoff)
    if block and block.priority is not None:
        terms = terms._replace(priority=block.priority)
    if block and block.tenant not in (None, terms.tenant):
        terms = terms._replace(tenant=block.tenant or "", weight=0)
    return terms


def enter(request: Request | None) -> None:
    """From here on, this context works for that request, and for nobody who ran in it before."""
    current.set(request)
    if asked.get():
        asked.set(None)


def with_terms(terms: Terms) -> Request | None:
    """A request that has nothing but these terms, or None if they ask for nothing."""
    if terms == NO_TERMS:
        return None
    request = Request()
    request.terms = terms
    return request
