"""What a caller keeps about an item that it gathers, and about the list that it travels in."""

import asyncio
from collections.abc import Hashable
from contextvars import Context
from typing import Any, NamedTuple

from serve_ext._core.waiter import Waiter


class Destination(NamedTuple):
    """Items may share a list if they have the same destination."""

    method: str
    model: str
    session: str
    # The handle's other options.
    options: Hashable
    priority: int


class Item(Waiter):
    """One call of a handle that may travel in a list."""

    group: Destination
    # The replicas on which it has failed.
    avoids: frozenset[Hashable] = frozenset()

    def __init__(
        self,
        future: asyncio.Future[Any],
        handle: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: Context,
    ) -> None:
        # The future is of the caller's event loop, which need not be the router's.
        self.future, self.handle, self.context = future, handle, context
        self.args, self.kwargs = args, kwargs
        # The list that it is in, its index there, and how many attempts may have run.
        self.sent_in: ItemList | None = None
        self.index = self.runs = 0
        # The objects that its serialised result may refer to. None if that is not serialised.
        self.references: list[Any] | None = None


class ItemList:
    """One request that carries items. It is empty until it has been given a replica."""

    def __init__(self, number: int, first: Item) -> None:
        self.number, self.destination = number, first.group
        # The item that it was made for. It has that item's handle, request id and trace.
        self.first: Item | None = first
        # The items that are not yet answered, by index.
        self.items: dict[int, Item] = {}
        # How many items it left with, and how many of the replica's slots they took.
        self.count = self.slots = 0
        # How many of its items have a caller who still waits.
        self.wanted = 0

    def __reduce__(self) -> Any:
        """It stands in for its request's arguments until it is filled, and must not be sent."""
        raise RuntimeError("serve_ext was switched off while this list waited for a replica.")
