"""What a request asks for: an answer by some time, and a place among the others."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from serve_ext._options import AdmissionOptions

PRIORITIES = ("high", "normal", "low")
HIGH, NORMAL, LOW = range(len(PRIORITIES))
PRIORITY_HEADER = "x-request-priority"
OUT_OF_TIME = "The request's budget ran out before it was answered."


class Terms(NamedTuple):
    """Times are readings of this process's clock."""

    deadline: float = math.inf
    priority: int = NORMAL
    # Refuse the request once it is known to be too late.
    shed: bool = False
    # When this process must end the request. Other deadlines are enforced by whoever set them, as
    # only they know whether the work may outlive its caller.
    cutoff: float = math.inf

    def within(self, timeout_s: float | None, now: float, enforced: bool = False) -> "Terms":
        if timeout_s is None:
            return self
        end = now + timeout_s
        cutoff = min(self.cutoff, end) if enforced else self.cutoff
        return self._replace(deadline=min(self.deadline, end), cutoff=cutoff)


NO_TERMS = Terms()


def loosest(members: Iterable[Terms]) -> Terms:
    """The terms of work that is done for several requests, and is of use while any of them is."""
    deadlines, priorities, sheds, _ = zip(*members, strict=True)
    return Terms(max(deadlines), min(priorities), all(sheds))


def priority_named(text: str | None) -> int:
    name = (text or "").strip().lower()
    return PRIORITIES.index(name) if name in PRIORITIES else NORMAL


def on_arrival(
    stated: Terms, options: AdmissionOptions, is_from_outside: bool, now: float
) -> Terms:
    """A request's terms under the options of the deployment that it has come to."""
    if stated == NO_TERMS and not (options.timeout_s or options.shed):
        return stated
    terms = stated.within(options.timeout_s, now, enforced=True)
    if is_from_outside and options.priority_header != "any":
        lowest = max(terms.priority, NORMAL)
        terms = terms._replace(priority=lowest if options.priority_header == "lower" else NORMAL)
    return terms._replace(shed=True) if options.shed else terms


def to_wire(terms: Terms, now: float) -> tuple[float, int, bool]:
    """FROZEN: other releases read this. Fields may be added at the end."""
    return terms.deadline - now, terms.priority, terms.shed


def from_wire(sent: tuple[Any, ...], now: float) -> Terms:
    time_left_s, priority, shed, *_ = sent
    return Terms(now + time_left_s, min(max(priority, HIGH), LOW), shed)
