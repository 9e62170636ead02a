"""What a replica keeps about a request while it serves it."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal, Protocol

from serve_ext._core.request import current
from serve_ext._core.timeline import Timeline
from serve_ext._core.waiter import Waiter
from serve_ext._transport.receiver import Bundled

Phase = Literal["waiting", "started", "returned"]


class Admitted:
    """What a replica's window keeps about one request that it has let in."""

    # How long its handler has run on the event loop.
    loop_s = 0.0
    # A batch or another deployment has failed it, and that failure is weighed there.
    has_failed_elsewhere = False

    def __init__(self, held: int) -> None:
        # How many requests the replica held, with this one.
        self.held = held


class SlotsToTake(Protocol):
    """A replica's slots, as a list needs them."""

    def take(self, more: int) -> None:
        """Count so many more as held, or with a negative number, fewer."""


class Listed:
    """What a replica keeps about a request that is a list of items."""

    # Ray's event loop and the replica's slots, from when it is admitted.
    loop: asyncio.AbstractEventLoop | None = None
    replicas_slots: SlotsToTake | None = None
    # The slots that it holds now.
    held = 1
    has_ended = False
    # How many of its items have failed, and the latest error.
    failed = 0
    error: BaseException | None = None

    def __init__(self, number: int, count: int, slots: int) -> None:
        self.number, self.count, self.slots = number, count, slots


class Served(Waiter):
    """A request in the replica that serves it."""

    # Under HAProxy, it resolves when the request gets one of the replica's slots.
    future: asyncio.Future[bool]
    phase: Phase = "waiting"
    # What its router's tally said: see `Tally.take`.
    offered: tuple[int, float, int, int] | None = None
    # How long it had waited in the router, and what that process's clock read as it was sent.
    sent: tuple[float, float] | None = None
    # Only the requests that are timed for the doctor have a timeline.
    timeline: Timeline | None = None
    admitted: Admitted | None = None
    bundle: Bundled | None = None
    listed: Listed | None = None
    # Where there are tenants: its time in batches and downstream, and how long it has waited.
    work_s = waited_s = 0.0
    # Since when its slot's time counts as work. Waiting for a batch is not work, so that clears it.
    working_since: float | None = None
    # Under HAProxy, this makes its answer a refusal, once its wait for a slot has been cancelled.
    refuse: Callable[[], None] | None = None
    # Under HAProxy, the detector's record of it, if it has come to a replica that is ejected.
    watched: Any = None
    # What its router says that the copies of other models here are worth.
    copies: dict[str, float] | None = None

    @property
    def items(self) -> int:
        """How many requests it counts as."""
        return self.listed.count if self.listed else 1

    @property
    def slots(self) -> int:
        return self.listed.slots if self.listed else 1

    def cost_s(self, now: float) -> float:
        """What it has taken of the model's time. It is 0 if it left before its batch had run."""
        return self.work_s or (0.0 if self.working_since is None else now - self.working_since)

    def advance(self, phase: Phase) -> bool:
        """Two threads may race to start it and to give it back. Returns True to the winner."""
        return bool(vars(self).setdefault("phase", phase) == phase)


def being_served() -> Served | None:
    """The request that the running code works for, if that is one of a replica's."""
    request = current.get()
    return request if type(request) is Served else None
