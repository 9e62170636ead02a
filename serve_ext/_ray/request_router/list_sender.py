"""Sends one router's lists through Ray's own routing, and reads their answers.

Everything here runs on the router's event loop, unless it says otherwise.
"""

import asyncio
import dataclasses
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from functools import partial
from itertools import compress
from typing import Any

from ray.exceptions import RayTaskError
from ray.serve import context
from ray.serve.exceptions import BackPressureError

from serve_ext import _clock
from serve_ext._core import protocol
from serve_ext._core.cost import CostModel
from serve_ext._core.request import NO_TERMS, Terms, current, enter, loosest
from serve_ext._core.settings import AdmissionSettings
from serve_ext._core.stats import STATS
from serve_ext._log import contained
from serve_ext._ray.bundles import codec
from serve_ext._ray.lists.packing import Chunk, Packer, Parcel
from serve_ext._ray.metadata import routed
from serve_ext._ray.names import COUNTS_ON_HANDLES, async_task_id, default_impl
from serve_ext._ray.outcomes.kinds import of_error
from serve_ext._ray.request_router.intakes import Intakes
from serve_ext._ray.request_router.news import ReplicaNews, sending
from serve_ext._ray.request_router.placement import Placement
from serve_ext._ray.request_router.retries import Retries, too_many_losses
from serve_ext._ray.timeouts import DISPLACED, SHED, backpressure
from serve_ext._replica.served import Served
from serve_ext._routing.ejection import SERVED, Outcome
from serve_ext._routing.gatherer import Gatherer
from serve_ext._routing.items import Item, ItemList
from serve_ext._routing.pool import Replica
from serve_ext._routing.routed import Routed

# In place of an item's result: its caller is to make an ordinary call.
UNSENT: Any = object()


class _Trip:
    """The request of one list, and what it holds at its replica."""

    def __init__(self, sent: ItemList) -> None:
        self.sent = sent
        self.task: asyncio.Task[None] | None = None
        self.meta: Any = None
        self.replica: Replica | None = None
        # The slots that it is counted for, beyond the one that Ray counts.
        self.extra_slots = 0
        self.dropped: list[int] = []
        # It is the replica's failure only if no item succeeds.
        self.outcome: Outcome | None = None


class ListSender:
    """The `Carrier` of one router's gatherer."""

    def __init__(
        self, owner: Any, news: ReplicaNews, placement: Placement, retries: Retries
    ) -> None:
        """`owner` is Ray's `AsyncioRouter`."""
        self.loop: asyncio.AbstractEventLoop = owner._event_loop
        self._owner, self._manager = owner, owner._metrics_manager
        self._news, self._pool, self._placement, self._retries = news, news.pool, placement, retries
        self._gatherer = Gatherer(self.loop, self, placement.report)
        self._gatherer.waiting.price = placement.prices
        self._tally = STATS.tallies[self._manager._deployment_id]
        self.intakes = Intakes(news.pool, self._manager._deployment_id.name, self._hand_back)
        self._trips: dict[ItemList, _Trip] = {}
        # The deployment's options for admission, if they give an item any terms.
        self.admission: AdmissionSettings | None = None
        # From when it has first handed items back, each caller asks whether it takes theirs.
        self._is_closed = self.is_in_doubt = False
        # What has been added to Ray's count of queued requests.
        self._queued = 0

    def add(self, items: list[Item]) -> None:
        if self._is_closed:
            _tell(items, _resolve, [UNSENT] * len(items))
            return
        self._tally.requests += len(items)
        for item in (each for each in items if each.terms.tenant):
            self._placement.charge(item.terms.tenant, partial(_caller_of, item))
        self._gatherer.add(items)

    def cost_of(self, method: str) -> CostModel:
        """How long the method's lists take. Any thread may ask."""
        return self._placement.costs("", method)

    def withdraw(self, item: Item) -> None:
        self._gatherer.withdraw(item)

    def is_busy(self) -> bool:
        return bool(self._trips or self._gatherer.waiting.size)

    def close(self) -> None:
        """The lists that have left are still answered."""
        self._is_closed = True
        self._hand_back(None)

    def _hand_back(self, method: str | None) -> None:
        items, self.is_in_doubt = self._gatherer.take_waiting(method), True
        self._tally.requests -= min(self._tally.requests, len(items))
        _tell(items, _resolve, [UNSENT] * len(items))

    # The `Carrier` of the gatherer.

    def replicas(self) -> int:
        return len(self._pool.replicas)

    def room_to_wait(self) -> float:
        """An item for which a slot is free does not count, as it is only being gathered."""
        if (most := self._manager._deployment_config.max_queued_requests) == -1:
            return math.inf
        free = sum(replica.spare for replica in self._pool.replicas.values())
        return float(most + free - self._manager.num_queued_requests)

    def send(self, sent: ItemList) -> None:
        assert sent.first
        trip = self._trips[sent] = _Trip(sent)
        # The task has the first item's trace, whichever items it comes to carry.
        trip.task = sent.first.context.run(self.loop.create_task, self._travel(trip, sent.first))
        trip.task.add_done_callback(lambda _: self._ended(trip), context=Context())

    def cancel(self, sent: ItemList) -> None:
        if (trip := self._trips.get(sent)) and trip.task:
            trip.task.cancel()

    def drop(self, sent: ItemList, index: int) -> None:
        def tell() -> None:
            indexes, trip.dropped = trip.dropped, []
            with contained("cancelling items"):
                if trip.replica and indexes:
                    trip.replica.link.tell(protocol.DROP, sent.number, indexes)

        if not (trip := self._trips[sent]).dropped:
            self.loop.call_soon(tell, context=Context())
        trip.dropped.append(index)

    def fail(self, item: Item, error: BaseException) -> None:
        self._tally.drop(_clock.now())
        _tell([item], _fail, [error])

    def refuse(self, item: Item, why: str) -> None:
        config, waiting = self._manager._deployment_config, self._manager.num_queued_requests
        error = backpressure(config, waiting, DISPLACED if why == "displaced" else SHED)
        if why == "full":
            if self._placement.report:
                self._placement.report("refused", item.terms)
            most, answer = config.max_queued_requests, config.backpressure_config
            error = BackPressureError(most, most, answer.status_code, answer.retry_after_s)
        self.fail(item, error)

    def waiting_changed(self, items: int, queued: int) -> None:
        # Ray's autoscaler and its check of `max_queued_requests` both read this count.
        self._manager.num_queued_requests += queued - self._queued
        self._placement.waiting_items, self._queued = items, queued

    # A list's way.

    async def _travel(self, trip: _Trip, first: Item) -> None:
        sent, result = trip.sent, None
        meta = trip.meta = _metadata_for(first)
        request = routed(meta)
        request.item_list, request.tally, request.avoids = sent, self._tally, first.avoids
        request.terms = Terms(priority=first.terms.priority)
        request.since, request.cost = first.since, first.cost
        del first
        try:
            # Ray calls `before_choosing` and `fill` on the way.
            result = await self._owner.assign_request(meta, sent)
            if meta.is_streaming:
                async for chunk in _chunks_of(result):
                    self._answer(trip, Chunk(*chunk))
                if sent.items:
                    raise RuntimeError("The replica ended a list without answering this item.")
            else:
                value = await result.get_async()
                trip.outcome = SERVED
                _tell(self._gatherer.settle(sent, [0]), _resolve, [value])
        except BaseException as error:
            if result is not None:
                result.cancel()
            if items := self._gatherer.settle(sent, list(sent.items)):
                self._failed(trip, items, [error] * len(items))
            elif isinstance(error, Exception):
                self._gatherer.ended(sent, error)

    def before_choosing(self, request: Routed) -> None:
        """If a replica has refused the list, or was lost on the way, its items wait again."""
        assert request.item_list
        sent, attempts = request.item_list, self._retries.attempts
        if not sent.items:
            return
        self._hold(self._trips[sent], 0)
        request.listed, request.terms = None, Terms(priority=request.terms.priority)
        items = self._gatherer.settle(sent, list(sent.items))
        if request.is_acknowledged:
            for item in items:
                item.runs -= 1
        elif attempts > 1 and request.replica:
            self._retries.allow(request, request.replica, Outcome("lost"))
            spent = [item for item in items if item.runs >= attempts]
            _tell(spent, _fail, [too_many_losses(item.runs) for item in spent])
            items = [item for item in items if item.runs < attempts]
        self._gatherer.unfill(sent, items)

    async def fill(self, request: Routed, pending: Any) -> None:
        """The list has been given a replica. It now takes the items that it will carry."""
        sent, replica, meta = request.item_list, request.replica, pending.metadata
        assert sent
        trip, intake, packer = self._trips[sent], None, Packer()
        try:
            if replica and not self._is_closed and self._gatherer.waiting_for(sent) > 1:
                intake = await self.intakes.of(replica, meta.call_method)
            # Items do not wait for a load in the replica's slots, apart from the first.
            slots = 1 + (replica.spare if replica and request.copies is None else 0)
            packed = self._gatherer.fill(
                sent, slots, intake, lambda item: packer.pack_arguments(item.args, item.kwargs)
            )
            if not (items := list(sent.items.values())):
                raise asyncio.CancelledError
        except BaseException:
            self._placement.unassign(request)
            raise
        trip.replica, request.since = replica, items[0].since
        self._retries.note_request()
        if any(item.terms is not NO_TERMS for item in items):
            request.terms = loosest(item.terms for item in items)
        meta.is_streaming = len(items) > 1
        if len(items) == 1:
            pending.args, pending.kwargs = list(items[0].args), items[0].kwargs
            return
        pending.args, pending.kwargs = [tuple(_parcel(items, packed, packer))], {}
        request.listed = sent.number, sent.count, sent.slots
        self._hold(trip, sent.slots - 1)
        # We read the stream to its end, so Ray will report that.
        sending.set((request, True))

    def _answer(self, trip: _Trip, chunk: Chunk) -> None:
        sent, settle = trip.sent, self._gatherer.settle
        answered, failed = settle(sent, chunk.results), settle(sent, chunk.errors)
        settle(sent, chunk.dropped)
        self._hold(trip, protocol.slots_held(sent.slots, sent.count, len(sent.items)) - 1)
        if answered:
            trip.outcome = SERVED
            # The references must outlive the chunk, until each caller has opened its result.
            _tell(answered, _resolve_packed(chunk.references), chunk.results.values())
        if failed:
            is_by_actor = trip.meta._by_reference
            self._failed(trip, failed, [_error(e, is_by_actor) for e in chunk.errors.values()])
        self._gatherer.advance(sent)

    def _failed(self, trip: _Trip, items: list[Item], errors: list[BaseException]) -> None:
        """Each item goes to another replica if `retry.attempts` allows, or else gets its error."""
        again: list[Item] = []
        with contained("deciding on a retry"):
            if replica := trip.replica:
                outcome = of_error(errors[0], trip.meta, replica.link.actor_id)
                trip.outcome = trip.outcome or outcome
                allowed = [item for item in items if self._retries.may_repeat(item)]
                if allowed and self._retries.allow(routed(trip.meta), replica, outcome):
                    again = allowed
                for item in again:
                    item.avoids |= {replica.key}
                    item.terms = item.terms._replace(is_repeat=True)
        repeated = set(again)
        ended = [pair for pair in zip(items, errors, strict=True) if pair[0] not in repeated]
        _tell([item for item, _ in ended], _fail, [error for _, error in ended])
        if self._is_closed:
            _tell(again, _resolve, [UNSENT] * len(again))
        else:
            self._gatherer.put_back(again)

    def _ended(self, trip: _Trip) -> None:
        del self._trips[trip.sent]
        self._hold(trip, 0)
        if trip.outcome and (watched := routed(trip.meta).watched):
            self._news.ejector.hear(watched, trip.outcome)
        self._gatherer.ended(trip.sent, None)

    def _hold(self, trip: _Trip, extra_slots: int) -> None:
        """Count the list for so many more slots than one, in our router and in Ray's autoscaler."""
        more, trip.extra_slots = extra_slots - trip.extra_slots, extra_slots
        if more and (replica := trip.replica):
            replica.hold_more(more)
            self._pool.reindex(replica)
            if COUNTS_ON_HANDLES:
                with self._manager._queries_lock:
                    self._manager.num_requests_sent_to_replicas[replica.key] += more


def _metadata_for(first: Item) -> Any:
    """From here on, this task works for no one request, so that none can cancel it."""
    served = context._get_serve_request_context()
    context._serve_request_context.set(
        dataclasses.replace(served, _internal_request_id="", cancel_on_parent_request_cancel=False)
    )
    async_task_id.set(None)
    enter(None)
    return default_impl.get_request_metadata(first.handle.init_options, first.handle.handle_options)


def _caller_of(item: Item) -> Served | None:
    request = item.context.get(current)
    return request if type(request) is Served else None


def _parcel(items: list[Item], packed: list[Any], packer: Packer) -> Parcel:
    now, terms, flows = _clock.now(), [], []
    if any(item.terms is not NO_TERMS for item in items):
        terms = [item.terms.sent(now) for item in items]
    if any(item.flow for item in items):
        flows = [id(item.flow) if item.flow else None for item in items]
    return Parcel(packed, terms, flows, packer.references)


async def _chunks_of(result: Any) -> Any:
    with suppress(StopAsyncIteration):
        while True:
            yield await result.__anext__()


def _error(packed: bytes, is_by_actor: bool) -> BaseException:
    """The error as an ordinary call would raise it. Only an actor call wraps it."""
    error = codec.unpack_error(packed)
    if isinstance(error, RayTaskError) and not is_by_actor:
        return error.cause  # type: ignore[no-any-return]
    return codec.raisable(error)


# Outcomes cross to their callers' event loops, in one step for each loop.

Settle = Callable[[Item, Any], None]


def _tell(items: list[Item], settle: Settle, outcomes: Iterable[Any]) -> None:
    def settle_all(items: list[Item], outcomes: list[Any]) -> None:
        for item, outcome in zip(items, outcomes, strict=True):
            if not item.future.done():
                settle(item, outcome)

    loops, outcomes = [item.future.get_loop() for item in items], list(outcomes)
    for loop in set(loops):
        is_its = [each is loop for each in loops]
        its = list(compress(items, is_its)), list(compress(outcomes, is_its))
        if loop is asyncio._get_running_loop():
            settle_all(*its)
        else:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(settle_all, *its, context=Context())


def _resolve(item: Item, value: Any) -> None:
    item.future.set_result(value)


def _resolve_packed(references: list[Any]) -> Settle:
    def resolve(item: Item, packed: Any) -> None:
        item.references = references
        item.future.set_result(packed)

    return resolve


def _fail(item: Item, error: BaseException) -> None:
    if isinstance(error, asyncio.CancelledError):
        item.future.cancel()
    elif isinstance(error, StopIteration):
        item.future.set_exception(RuntimeError("The call ended with StopIteration."))
    else:
        item.future.set_exception(error)
