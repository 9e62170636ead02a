"""What a queue keeps about a request that waits in it."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

from serve_ext._core.accounts import Account
from serve_ext._core.cost import CostModel
from serve_ext._core.request import Flow, Request

# A line's priority, whether its requests have been passed over, and the list that they are of.
Lane = tuple[int, bool, Flow | None]


class Waiter(Request):
    """A request that can wait in a `WaitQueue`: in a router, at a replica or for a batch.

    Every field has its default on the class, so a request pays only for those that it sets.
    """

    # When it came to the queue, and when it left the queue to be served.
    since = 0.0
    started_at = math.inf
    # How long work of its kind takes.
    cost: CostModel
    # Requests of one group may be served together.
    group: Hashable = None
    flow: Flow | None = None
    # The line that it is in. It is None while the request does not wait.
    line: "Line[Any] | None" = None
    # Its position: the round in which it is due, and how many requests came before it.
    turn = 0.0
    number = 0
    # Its tenant's standing, in a queue that has met tenants.
    account: Account | None = None


W = TypeVar("W", bound=Waiter)
position = attrgetter("turn", "number")


class Line(OrderedDict[W, None]):
    """Requests of one group that are served first come, first served."""

    lane: Lane

    def in_order(self) -> Iterator[W]:
        return iter(self)

    def least_urgent(self) -> W:
        return next(reversed(self))

    def put_first(self, request: W) -> None:
        self.move_to_end(request, last=False)
