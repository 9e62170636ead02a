"""Serves a list in a replica. Ray admits it as one streaming request, and we answer that."""

import asyncio
import logging
import math
import random
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from contextvars import Context
from typing import Any
from weakref import WeakValueDictionary

from ray.serve import context

from serve_ext import _clock
from serve_ext._batching.call import Call
from serve_ext._batching.feed import Answers, Feed
from serve_ext._core import protocol
from serve_ext._core.protocol import Intake
from serve_ext._core.request import Flow, Terms
from serve_ext._deploy import discovery
from serve_ext._log import contained
from serve_ext._ray import batching, features
from serve_ext._ray.bundles import codec
from serve_ext._ray.lists.packing import Chunk, Packer, Parcel, unpack_arguments
from serve_ext._ray.names import get_trace_context
from serve_ext._ray.this_replica import here
from serve_ext._replica.served import Listed, Served
from serve_ext._routing.gatherer import MOST_BYTES, MOST_ITEMS

# By the name of its router and its number: each list that is being served, with its event loop.
_feeds: dict[tuple[str, int], tuple[Feed, asyncio.AbstractEventLoop]] = {}
# By the same names and their own numbers: the maps that have items here.
_flows: WeakValueDictionary[tuple[str, int], Flow] = WeakValueDictionary()
# A whole list of results of this size still fits in one message.
_SMALL_BYTES = MOST_BYTES // MOST_ITEMS // 2


# A router's messages, on Ray's event loop.


def hear(verb: str, router: str, *details: Any) -> Any:
    if verb == protocol.OFFER_LISTS:
        return _intake(*details)
    number, indexes = details
    if found := _feeds.get((router, number)):
        found[1].call_soon_threadsafe(found[0].drop, indexes, context=Context())
    return None


def _intake(method_name: str) -> tuple[int, ...] | str:
    """How this method takes lists, or else the end of a sentence that says why it takes none."""
    if not (here.slots and {features.LISTS, features.BATCH_QUEUE} <= here.profile.features):
        return "its replicas run without the batch queue or the lists of serve_ext"
    try:
        method = _method(method_name)
    except Exception:
        return "it has no such method"
    if not (holder := discovery.holder_of(method)) or discovery.streams(holder):
        return "it is not a batched function that returns its results"
    if not discovery.is_a_batch_wrapper(getattr(method, "__func__", method)):
        return "another decorator is above its batch decorator, and must see each call"
    busy, per_slot = batching.calls_to_keep_busy(holder), 1
    if here.window:
        # Under a limit that is ours, a map gets as many calls in as it would from inside the
        # replica, and leaves half of the slots to other callers.
        per_slot = math.ceil(2 * busy / here.profile.config.max_ongoing_requests)
    concurrency = discovery.shape_of(holder).concurrent
    return tuple(Intake(batching.calls_in_a_batch(holder), concurrency, busy, per_slot))


def _method(name: str) -> Any:
    return here.ray_replica._user_callable_wrapper.get_user_method_info(name).callable


# A list's slots, also on Ray's event loop.


@contextmanager
def holding_slots(listed: Listed) -> Iterator[None]:
    """Ray has given the list one slot. It takes the others, until its items are answered."""
    with contained("counting a list's items"):
        listed.loop, listed.replicas_slots = asyncio.get_running_loop(), here.slots
        here.list_sizes().add(listed.count)
        if here.gauge:
            here.gauge.meter.count_more(listed.count - 1)
        if here.window and listed.count > listed.slots:
            here.window.note_list(listed.count / listed.slots)
        _hold(listed, listed.slots)
    try:
        yield
    finally:
        listed.has_ended = True
        _hold(listed, 1)


def _hold(listed: Listed, slots: int) -> None:
    with contained("counting a list's items"):
        more = (1 if listed.has_ended else slots) - listed.held
        if more and listed.replicas_slots:
            listed.held += more
            listed.replicas_slots.take(more)
            if here.gauge:
                here.gauge.meter.hold_more(more, _clock.now())


# Its items, on the event loop of the user's code.


async def serve(request: Served, meta: Any, parcel: Any, send: Callable[[Any], None] | None) -> Any:
    """Takes the place of Ray's call of a generator. Without `send`, it returns the generator."""
    chunks = _chunks(request, meta, Parcel(*parcel))
    if send is None:
        return chunks
    async with aclosing(chunks):
        async for chunk in chunks:
            send(chunk)
    return None


async def _chunks(request: Served, meta: Any, parcel: Parcel) -> Any:
    listed, method = request.listed, _method(meta.call_method)
    queue = batching.queue_here(discovery.holder_of(method))
    if not (listed and listed.loop and queue):
        raise RuntimeError("serve_ext was switched off in this replica while a list was sent.")
    packer, sizes = Packer(), {}

    def pack(result: Any) -> Any:
        before, packed = packer.size, packer.pack(result)
        if packer.size - before > _SMALL_BYTES:
            sizes[id(packed)] = packer.size - before
        return packed

    feed, name = Feed(queue, listed.count, pack), (request.router, listed.number)
    _feeds[name] = feed, queue.loop
    try:
        calls = _calls(request, feed, parcel, getattr(method, "__self__", None))
        timed = _time_one_of(calls, request)
        feed.submit(calls)
        while feed.unanswered:
            answers = await feed.next_answers()
            if request.timeline and (timed in answers.results or timed in answers.errors):
                request.timeline.end(_clock.now())
            if feed.unanswered:
                slots = protocol.slots_held(listed.slots, listed.count, feed.unanswered)
                listed.loop.call_soon_threadsafe(_hold, listed, slots, context=Context())
            elif listed.slots > 1:
                listed.loop.call_soon_threadsafe(_hold, listed, 1, context=Context())
            references, packer.references = packer.references, []
            for chunk in _in_chunks(answers, _packed_errors(answers, listed), sizes):
                yield tuple(chunk._replace(references=references))
    finally:
        del _feeds[name]
        feed.close()


def _calls(request: Served, feed: Feed, parcel: Parcel, instance: Any) -> dict[int, Call]:
    served, trace = context._get_serve_request_context(), get_trace_context()
    model, future_for, calls = served.multiplexed_model_id, feed.future_for, {}
    for index, packed in enumerate(parcel.arguments):
        try:
            arguments = unpack_arguments(packed)
        except Exception as error:
            feed.failed(index, error)
            continue
        # Each item is its own owner, as it would have been a request of its own.
        future = future_for(index)
        calls[index] = Call(future, instance, arguments, model, id(future), served, trace)
    if parcel.terms and "admission" in here.profile.features:
        now = _clock.now()
        for index, call in calls.items():
            call.terms = Terms.received(parcel.terms[index], now)
    for index, number in enumerate(parcel.flows):
        if number is not None and index in calls:
            calls[index].flow = _flow(request.router, number)
    return calls


def _flow(router: str, number: int) -> Flow:
    if (flow := _flows.get((router, number))) is None:
        flow = _flows[router, number] = Flow()
        # Its further items are in the router, and so cannot join a batch that waits.
        flow.has_more = False
    return flow


def _time_one_of(calls: dict[int, Call], request: Served) -> int | None:
    """One item, drawn at random, stands for them all in the doctor's times."""
    if not (request.timeline and calls):
        return None
    index = random.choice(list(calls))
    calls[index].timeline = request.timeline
    return index


def _packed_errors(answers: Answers, listed: Listed) -> dict[int, bytes]:
    """Each error is logged and serialised once, however many items have it."""
    packed: dict[int, bytes] = {}
    for error in answers.errors.values():
        if id(error) not in packed:
            logging.getLogger("ray.serve").error("Request failed.", exc_info=error)
            packed[id(error)], listed.error = codec.pack_error(error), error
    listed.failed += len(answers.errors)
    return {index: packed[id(error)] for index, error in answers.errors.items()}


def _in_chunks(answers: Answers, errors: dict[int, bytes], sizes: dict[int, int]) -> list[Chunk]:
    """A batch's outcomes are one chunk, unless its results are too large for one message."""
    if not sizes:
        return [Chunk(answers.results, errors, answers.dropped, [])]
    chunks, size = [Chunk({}, errors, answers.dropped, [])], 0
    for index, packed in answers.results.items():
        size += (its_size := sizes.get(id(packed), 0))
        if size > MOST_BYTES and chunks[-1].results:
            chunks.append(Chunk({}, {}, [], []))
            size = its_size
        chunks[-1].results[index] = packed
    sizes.clear()
    return chunks
