"""What one router knows of one replica's free slots.

The router counts its own requests one by one, and infers other routers' from the totals that the
replica reports. Ray keeps a single number for both, so it subtracts a finished request twice
when a report has already left it out, and then sends more than fit.
"""

import math
from itertools import takewhile
from typing import NamedTuple

from serve_ext._core.protocol import LoadReport
from serve_ext._routing.probe_timeout import ProbeTimeout

_LEASE_S = 2.0
# After this long without a word, ask before sending: the replica may have frozen.
_TRUST_S = 10.0
# Other routers' load changes unseen, so a report of "full" is good for this long only.
_FRESH_S = 0.1
_HEADROOM = 1 / 16


class Stamp(NamedTuple):
    """How many messages had been sent, and how many requests had ended, when a message left."""

    order: int
    completed: int


class Siblings:
    """What one router knows that holds for all the deployment's replicas."""

    def __init__(self) -> None:
        # The window that a replica opens with, if they have one.
        self.first_window: int | None = None
        # Whether the requests that wait must leave a few slots to more urgent ones.
        self.keep_headroom = False


class OwnRequests:
    """The requests that one router has on one replica, kept as soft state.

    Ray does not always say when a request has ended. So one is believed to be running for the
    length of a lease only. After that it counts for as long as the replica's totals leave room for
    it. Each is known by a rising number, and by Ray's id, which several may share.
    """

    def __init__(self) -> None:
        self._ids: dict[int, str] = {}
        self._numbers: dict[str, list[int]] = {}
        # When each lease ends, the earliest first.
        self._leases: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, number: object) -> bool:
        return number in self._ids

    def add(self, number: int, request_id: str) -> None:
        self._ids[number] = request_id
        self._numbers.setdefault(request_id, []).append(number)

    def lease(self, number: int, now: float) -> None:
        if number in self._ids:
            self._leases[number] = now + _LEASE_S

    def unlease(self, number: int) -> None:
        self._leases.pop(number, None)

    def any_unleased(self, now: float) -> bool:
        while self._leases and self._leases[oldest := next(iter(self._leases))] <= now:
            del self._leases[oldest]
        return len(self._leases) < len(self._ids)

    def end(self, request_id: str) -> bool:
        """Stop counting a request. Returns False if no such request is counted."""
        numbers = self._numbers.get(request_id)
        if numbers:
            self.remove(next((each for each in numbers if each in self._leases), numbers[0]))
        return numbers is not None

    def reconcile(self, last_number: int, total: int, now: float) -> None:
        """The replica held `total` requests once those up to `last_number` had been sent."""
        if len(self._ids) > total and self.any_unleased(now):
            sent = list(takewhile(lambda number: number <= last_number, self._ids))
            unleased = [number for number in sent if number not in self._leases]
            for number in unleased[: max(0, len(sent) - total)]:
                self.remove(number)

    def remove(self, number: int) -> None:
        if (request_id := self._ids.pop(number, None)) is None:
            return
        self._leases.pop(number, None)
        self._numbers[request_id].remove(number)
        if not self._numbers[request_id]:
            del self._numbers[request_id]


class ReplicaView:
    """One router's estimate of one replica's load."""

    def __init__(self, limit: int, siblings: Siblings | None = None) -> None:
        # The limit in the config, and how much of it the replica is believed to admit now.
        self.limit = limit
        self.window: int | None = None
        self.is_growing = False
        self._siblings = siblings or Siblings()
        self.deadline = ProbeTimeout()
        self.own = OwnRequests()
        # The slots that our lists hold, beyond one each.
        self.extra_slots = 0
        self.others = 0
        # While we are on its waitlist, only the slots that the replica grants may be used.
        self.waitlisted = False
        self.granted = 0
        self.known_since = -math.inf
        self._messages = 0
        self._completed = 0
        self._newest_report = 0
        self._heard_at = -math.inf
        self._reported_at = -math.inf
        self._unanswered_since = math.inf

    @property
    def admits(self) -> int:
        return min(self.window or self._siblings.first_window or self.limit, self.limit)

    @property
    def load(self) -> int:
        return len(self.own) + self.extra_slots + self.others

    @property
    def full(self) -> bool:
        return self.waitlisted or self._unused() <= 0

    @property
    def spare(self) -> int:
        """How many slots this router may still take."""
        return self.granted if self.waitlisted else max(self.granted, self._unused())

    def _unused(self) -> int:
        admits = self.admits
        headroom = round(_HEADROOM * admits) if self._siblings.keep_headroom else 0
        return admits - headroom - self.load

    def known(self, now: float) -> bool:
        return now - self._heard_at <= _TRUST_S

    def fresh(self, now: float) -> bool:
        return now - self._reported_at <= _FRESH_S

    def has_room(self, now: float) -> bool:
        return self.granted > 0 or (not self.full and self.known(now))

    def frees_unseen(self, now: float) -> bool:
        """Whether a slot may come free with no completion of ours to tell us."""
        return self.waitlisted or self.others > 0 or self.is_growing or self.own.any_unleased(now)

    def needs_recount(self, now: float) -> bool:
        return now - self._reported_at > _LEASE_S and self.own.any_unleased(now)

    def unanswered_s(self, now: float) -> float:
        return now - self._unanswered_since

    def stamp(self) -> Stamp:
        self._messages += 1
        return Stamp(self._messages, self._completed)

    def asked(self, now: float) -> Stamp:
        self._unanswered_since = min(self._unanswered_since, now)
        return self.stamp()

    def assigned(self, request_id: str, now: float) -> Stamp:
        """A request is on its way to the replica, or a reservation for one."""
        self.granted = max(0, self.granted - 1)
        stamp = self.asked(now)
        self.own.add(stamp.order, request_id)
        self.own.lease(stamp.order, now)
        return stamp

    def hold_more(self, slots: int) -> None:
        """One of our lists takes so many more slots, or with a negative number gives some back."""
        self.extra_slots += slots
        if slots > 0:
            self.granted = max(0, self.granted - slots)
        else:
            self._completed -= slots

    def unassigned(self, stamp: Stamp) -> None:
        """Stop counting a request that was assigned to this replica, but never sent."""
        self.own.remove(stamp.order)
        self._unanswered_since = math.inf

    def completed(self, request_id: str, now: float) -> None:
        if not self.own.end(request_id):
            # We never counted it, or have written it off, so a total put it among the others.
            self.others = max(0, self.others - 1)
        self._completed += 1
        if self._heard_at > -math.inf:
            self._heard_at = now

    def acknowledged(
        self, stamp: Stamp, ongoing: int, window: int | None, is_growing: bool, now: float
    ) -> None:
        """Take the reply to a request. `window` is None if the replica has none."""
        if stamp.order >= self._newest_report:
            self.window, self.is_growing = window or self.limit, is_growing
        self._take_count(stamp, ongoing, now)

    def reported(self, stamp: Stamp, count: int, now: float) -> bool:
        """Take any other total, which includes the closed part of the limit."""
        free = self.limit - count
        if stamp.order >= self._newest_report and free > self.admits:
            self.window = free
        return self._take_count(stamp, self.admits - free, now)

    def _take_count(self, stamp: Stamp, count: int, now: float) -> bool:
        """Take in a count from the replica. Returns False if newer knowledge has overtaken it."""
        if not self.known(now):
            self.known_since = now
        self._heard_at = now
        self._unanswered_since = math.inf
        if stamp.order < self._newest_report:
            return False
        self._newest_report, self._reported_at = stamp.order, now
        self.own.reconcile(stamp.order, count, now)
        # Whatever we had in flight at any time since the stamp may be in the count.
        ours = len(self.own) + self.extra_slots + self._completed - stamp.completed
        self.others = max(0, count - ours)
        return True

    def probed(self, stamp: Stamp, report: LoadReport, now: float) -> bool:
        if not self.reported(stamp, report.ongoing, now):
            return False
        self.waitlisted = report.contended
        return True

    def waitlist_answered(self, stamp: Stamp, report: LoadReport, now: float) -> None:
        """Take an answer from the waitlist. It was written just now, not when we asked."""
        self.reported(Stamp(stamp.order, self._completed), report.ongoing, now)
        self.waitlisted, self.granted = report.contended, report.granted
        self._reported_at = now

    def refused(self, now: float) -> None:
        self.waitlisted, self.granted = True, 0
        self._newest_report, self._reported_at = self.stamp().order, now

    def unreachable(self, now: float) -> None:
        self.doubt()
        self.refused(now)

    def start_again(self, count: int | None, now: float) -> None:
        """Requests have come and gone uncounted. `count` is how many it holds, if that is known."""
        self.own, self.waitlisted = OwnRequests(), False
        self.doubt()
        if count is not None:
            self.reported(self.stamp(), count, now)

    def doubt(self) -> None:
        self._heard_at = self._reported_at = -math.inf
        self.granted = 0
