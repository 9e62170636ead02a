"""The one record of a request, and the terms that are in force where code runs."""

import math
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from serve_ext._core.protocol import STOCK

if TYPE_CHECKING:
    from asyncio import Future

    from serve_ext._core.cost import CostModel
    from serve_ext._core.settings import AdmissionSettings
    from serve_ext._core.stats import Tally
    from serve_ext._core.timeline import Timeline
    from serve_ext._core.wait_queue import Line
    from serve_ext._routing.outliers import Watched
    from serve_ext._routing.pool import Replica
    from serve_ext._routing.replica_view import Stamp
    from serve_ext._transport.receiver import Bundled

PRIORITIES = ("high", "normal", "low")
HIGH, NORMAL, LOW = range(len(PRIORITIES))
OUT_OF_TIME = "The request's budget ran out before it was answered."

Phase = Literal["waiting", "started", "returned"]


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

    def ending_by(self, cutoff: float) -> "Terms":
        return self._replace(deadline=min(self.deadline, cutoff), cutoff=min(self.cutoff, cutoff))

    def under(self, settings: "AdmissionSettings", is_from_outside: bool, now: float) -> "Terms":
        """With the options of the deployment that the request has come to."""
        terms = self.ending_by(now + settings.timeout_s) if settings.timeout_s else self
        if is_from_outside and terms.priority != NORMAL and settings.priority_header != "any":
            may_stay = settings.priority_header == "lower" and terms.priority > NORMAL
            terms = terms if may_stay else terms._replace(priority=NORMAL)
        return terms._replace(shed=True) if settings.shed else terms


NO_TERMS = Terms()


def loosest(members: Iterable[Terms]) -> Terms:
    """The terms of work that is done for several requests, and is of use while any of them is."""
    deadlines, priorities, sheds, _, repeats = zip(*members, strict=True)
    return Terms(max(deadlines), min(priorities), all(sheds), is_repeat=all(repeats))


class Flow:
    """The calls that one `serve_ext.map` makes. A queue serves them in turn with others."""

    turn = -math.inf
    # Whether it has items that it has not yet made calls for.
    has_more = True


class Admission:
    """What a replica's window keeps about one request that it has let in."""

    # How long its handler has run on the event loop.
    loop_s = 0.0
    # A batch or another deployment has failed it, and that failure is weighed there.
    has_failed_elsewhere = False

    def __init__(self, held: int) -> None:
        # How many requests the replica held, with this one.
        self.held = held


class Request:
    """One request in one process, or one call of a batched function.

    Every field has its default on the class, so a request pays only for those that it sets.
    """

    terms = NO_TERMS
    # When it came to this process's queue, and when it left that to be served.
    since = 0.0
    started_at = math.inf
    phase: Phase = "waiting"

    # While it waits in a `WaitQueue`. Requests of one group may be served together.
    future: "Future[Any]"
    cost: "CostModel"
    group: Hashable = None
    flow: Flow | None = None
    line: "Line[Any] | None" = None
    # Its place: in which round it is due, and how many came before it.
    turn = 0.0
    number = 0

    # In a router. The first three travel with it.
    router = STOCK
    attempt = 0
    tally: "Tally | None" = None
    # Where the latest attempt went.
    replica: "Replica | None" = None
    stamp: "Stamp | None" = None
    # An earlier attempt's replica may have taken part of the HTTP body.
    may_be_fetched = False
    watched: "Watched | None" = None
    # The attempts that may have run, whether the latest was acknowledged, and where they failed.
    runs = 0
    is_acknowledged = False
    avoids: frozenset[Hashable] = frozenset()

    # In a replica. What the router's tally said: see `Tally.take`.
    offered: tuple[int, float, int, int] | None = None
    # How long it had waited in the router, and what that process's clock read as it was sent.
    sent: tuple[float, float] | None = None
    timeline: "Timeline | None" = None
    admission: Admission | None = None
    bundle: "Bundled | None" = None
    # Copies a result before the next batch can overwrite it.
    keep: Callable[[Any], Any] | None = None

    def advance(self, phase: Phase) -> bool:
        """Two threads may race to start it and to give it back. True for the one that wins."""
        return bool(vars(self).setdefault("phase", phase) == phase)


class Asked(NamedTuple):
    """What the `serve_ext.request` and `serve_ext.map` calls around some code have asked for."""

    priority: int | None = None
    cutoff: float = math.inf
    flow: Flow | None = None


# The request that is being served. Its terms are cleared when it ends, as tasks may outlive it.
current: ContextVar[Request | None] = ContextVar("serve_ext_request", default=None)
asked: ContextVar[Asked | None] = ContextVar("serve_ext_asked", default=None)


def terms_in_force() -> Terms:
    """Those of a call that is made here and now."""
    request, block = current.get(), asked.get()
    terms = request.terms if request else NO_TERMS
    if terms.cutoff < math.inf:
        # That ends the request itself, and its calls end with it.
        terms = terms._replace(cutoff=math.inf)
    if block and block.cutoff < math.inf:
        terms = terms.ending_by(block.cutoff)
    if block and block.priority is not None:
        terms = terms._replace(priority=block.priority)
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
