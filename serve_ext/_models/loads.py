"""A load of a model, and the requests that hold models or wait for them."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class Load:
    """One model's way into a replica: its turn, a place for it, and the user's loader."""

    def __init__(self, model: str, copies: Mapping[str, float]) -> None:
        self.model = model
        # What its router says that this replica's copies of other models are worth.
        self.copies = copies
        self.waiters: dict[asyncio.Future[Any], Holder] = {}
        self.task: asyncio.Task[None] | None = None
        # When the loader was called, and the bytes that are kept for the model meanwhile.
        self.started_at: float | None = None
        self.bytes = 0.0


class Holder:
    """A request or a batch. The models that it has been given are in use until it ends."""

    def __init__(self, on_behalf_of: Sequence["Holder"] = ()) -> None:
        """A batch works `on_behalf_of` its callers, who wait while it does."""
        self.on_behalf_of = on_behalf_of
        # What it waits for. None stands for a model that is about to be unloaded.
        self.waits: list[Load | None] = []
        # For each model that it has been given: what lets go of that.
        self.releases: list[Callable[[], None]] = []
        self.has_ended = False

    def is_blocked(self) -> bool:
        """Whether it cannot go on until some model has been unloaded."""
        return any(load is None or load.started_at is None for load in self.waits)

    def end(self) -> None:
        self.has_ended = True
        while self.releases:
            self.releases.pop()()
