"""Chooses the replica for a request that names a model.

Each choice is priced in seconds. A replica that has the model costs the wait for one of its slots.
Any other costs a load, and the loads that the model which it displaces will cause. Routers read
the same reports and break ties by the same hash (rendezvous hashing: Thaler and Ravishankar, 1998),
so they agree without talking to each other.
"""

import math
import zlib
from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

from serve_ext._core.protocol import LOADING, READY
from serve_ext._models.view import Shelf, Shelves

# A displaced model is priced by the requests that it gets in the time of this many loads.
_HORIZON = 10
# A model is worth another copy while its replicas are busier than the first share of their slots.
# It keeps that copy while they would be busier than the second without it.
_CROWDED, _ROOMY = 0.8, 0.6


class Choice(NamedTuple):
    """Where a model's requests are to go."""

    # The replicas to wait for, the best first.
    shelves: list[Shelf]
    # They have to load the model, and whether that is to give it one more copy.
    is_cold: bool = False
    is_a_copy: bool = False


def choose(
    shelves: Shelves,
    model: str,
    avoided: Container[Hashable],
    queued: int,
    waited_s: float,
    now: float,
) -> Choice:
    """`queued` requests wait for the model, and the first has waited that long."""
    holders = [each for each in shelves.holding(model) if each.replica.key not in avoided]
    staying = among_holders(shelves, model, avoided, now)
    ready = [] if staying.is_cold else staying.shelves
    coming = [each for each in holders if each not in ready]
    others = (s for s in shelves if s not in holders and s.replica.key not in avoided)
    wait_s, excess = math.inf, 0.0
    if holders:
        wait_s = _wait_s(shelves, model, ready, coming, queued, waited_s, now)
        excess = 0.0 if coming else _excess(model, ready)
        if wait_s <= shelves.load_s and excess <= 0:
            idle = None if coming else _for_a_free_copy(shelves, model, ready, others)
            return Choice([idle], True, True) if idle else staying
    priced = [(_cost_s(shelves, each, excess, now), each) for each in others]
    if not priced:
        return staying
    least_s = min(cost_s for cost_s, _ in priced)
    if least_s >= wait_s:
        return staying
    # Costs that differ by less than routers' views do are a tie. A free place wins it, as a model
    # that has had few requests so far may yet be popular.
    tied = (each for cost_s, each in priced if cost_s <= least_s + shelves.load_s / 10)
    best = max(tied, key=lambda each: (each.free_places() >= 1, _weight(model, each)))
    return Choice([best], True, bool(ready))


def among_holders(shelves: Shelves, model: str, avoided: Container[Hashable], now: float) -> Choice:
    """The replicas that have the model, the emptiest first, or else those that are loading it."""
    holders = [each for each in shelves.holding(model) if each.replica.key not in avoided]
    ready = [each for each in holders if each.state_of(model) == READY]
    ready.sort(key=lambda each: (not each.replica.has_room(now), each.fullness))
    return Choice(ready) if ready else Choice(holders, is_cold=True)


def copies_on(shelves: Shelves, shelf: Shelf) -> dict[str, float]:
    """What each model there is worth that another replica has too. It cannot know that itself."""
    worths = {}
    for model, held in shelf.report.models.items():
        others = [s for s in shelves.holding(model) if s is not shelf]
        if others := [each for each in others if each.state_of(model) == READY]:
            spare = sum(max(0.0, _ROOMY * each.replica.admits - each.busy) for each in others)
            worths[model] = held.worth * max(0.0, 1 - spare / held.busy) if held.busy else 0.0
    return worths


def _for_a_free_copy(
    shelves: Shelves, model: str, ready: list[Shelf], others: Iterable[Shelf]
) -> Shelf | None:
    """An idle replica with a free place, if a load is quicker than sharing a busy replica.

    A free slot does not show that a request runs at once, as a replica's slots may share a device.
    """
    # A model that is used by one request at a time stays where it is, as it does on stock. Only
    # the replicas can tell, as a router still counts a request for a moment after its answer.
    if _users(model, ready) <= 1 or shelves.load_s >= shelves.use_s * ready[0].fullness:
        return None
    # Where places are unlimited, a copy would take memory for good.
    idle = (s for s in others if not s.replica.load and 1 <= s.free_places() < math.inf)
    return max(idle, key=lambda each: _weight(model, each), default=None)


def _wait_s(
    shelves: Shelves,
    model: str,
    ready: list[Shelf],
    coming: list[Shelf],
    queued: int,
    waited_s: float,
    now: float,
) -> float:
    """How long the last request waits if no other replica loads the model."""
    if ready and ready[0].replica.has_room(now) and queued <= ready[0].replica.spare:
        return 0.0
    slots = sum(each.replica.admits for each in (*ready, *coming))
    draining_s = queued * shelves.use_s / slots
    if ready:
        # If the estimate is wrong, the time already spent says so (as in the ski rental problem).
        return draining_s if coming else max(draining_s, waited_s)
    ahead_s = min(each.backlog_s(shelves.load_s, now) for each in coming) - shelves.load_s
    if ahead_s > 0 and all(each.state_of(model) != LOADING for each in coming):
        return draining_s + ahead_s
    # The model itself may hang its load, so it must not take every replica's loader.
    may_spread = ahead_s <= 0 and 2 * (len(coming) + 1) <= len(shelves.by_key)
    return draining_s if may_spread else 0.0


def _excess(model: str, ready: list[Shelf]) -> float:
    """How many of the model's requests at a time would be better served by another copy."""
    beyond = sum(each.busy - _CROWDED * each.replica.admits for each in ready)
    return min(beyond, _users(model, ready))


def _users(model: str, ready: list[Shelf]) -> float:
    """How many requests have lately been using the model at a time."""
    return sum(each.report.models[model].busy for each in ready)


def _cost_s(shelves: Shelves, shelf: Shelf, excess: float, now: float) -> float:
    replica, load_s, use_s = shelf.replica, shelves.load_s, shelves.use_s
    # The mean wait for one of several busy slots grows as in Sakasegawa's approximation (1977).
    slots, used = replica.admits, min(shelf.busy / replica.admits, 0.95)
    slot_s = use_s * math.pow(used, math.sqrt(2 * slots + 2) - 1) / (slots * (1 - used))
    if not (replica.has_room(now) and shelf.takes_a_cold_request()):
        slot_s = max(slot_s, use_s / 2)
    relieved = max(0.0, min(excess, _CROWDED * replica.admits - shelf.busy)) / (use_s or math.inf)
    net_worth = _displaced(shelves, shelf) - relieved
    return shelf.backlog_s(load_s, now) + slot_s + load_s * (1 + _HORIZON * load_s * net_worth)


def _displaced(shelves: Shelves, shelf: Shelf) -> float:
    """The worth of the model that a load there would unload."""
    if shelf.free_places() >= 1:
        return 0.0
    worths = {model: held.worth for model, held in shelf.report.models.items()}
    ranked = sorted((worths | copies_on(shelves, shelf)).values())
    return ranked[0] if ranked else 0.0


def _weight(model: str, shelf: Shelf) -> int:
    # CRC is linear, so it is run over the first result's digits to mix the two names.
    first = zlib.crc32(f"{model}/{shelf.replica.key}".encode(errors="replace"))
    return zlib.crc32(str(first).encode())
