"""What a router keeps about a request, from its first attempt until its end."""

import asyncio
from collections.abc import Hashable
from typing import Any

from serve_ext._core.stats import Tally
from serve_ext._core.waiter import Waiter
from serve_ext._routing.items import ItemList
from serve_ext._routing.outliers import Watched
from serve_ext._routing.pool import Replica
from serve_ext._routing.replica_view import Stamp


class Routed(Waiter):
    """A request in the process that sends it."""

    # It resolves to the replica that the request has waited for.
    future: asyncio.Future[Any]
    # The counts that it takes along to its replica.
    tally: Tally | None = None

    # If it is a gatherer's: its list. While that has several items, also what the replica is told,
    # which is the list's number, its items and its slots.
    item_list: ItemList | None = None
    listed: tuple[int, int, int] | None = None

    # If its replica has to load its model: what the copies of other models there are worth.
    copies: dict[str, float] | None = None

    # Where the latest attempt went, and whether that replica has answered yes or no.
    replica: Replica | None = None
    stamp: Stamp | None = None
    is_acknowledged = False
    # The record that ejection keeps of the latest attempt.
    watched: Watched | None = None

    # How many attempts may have run, and the replicas on which they failed.
    runs = 0
    avoids: frozenset[Hashable] = frozenset()
    # An earlier attempt's replica may have taken part of the HTTP body.
    may_be_fetched = False
