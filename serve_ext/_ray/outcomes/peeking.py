"""Learns an attempt's outcome for a retry, before its caller has seen anything."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayTaskError

from serve_ext._log import contained
from serve_ext._ray.bundles.result import BundledResult, value_of
from serve_ext._ray.outcomes.kinds import error_in, of_error, of_value
from serve_ext._ray.outcomes.observing import put_back
from serve_ext._routing.ejection import CANCELLED, SERVED, Outcome


async def first(result: Any, meta: Any, actor_id: Any) -> Outcome:
    """Waits for the result, or for a stream's first chunk. The caller can still read it."""
    # In a task of its own, or a handler's `CancelledError` would be taken for this one's.
    reading = asyncio.ensure_future((_peek if meta._by_reference else _read_ahead)(result, meta))
    try:
        await asyncio.wait([reading])
    except asyncio.CancelledError:
        reading.cancel()
        raise
    if reading.cancelled():
        return CANCELLED
    if isinstance(error := reading.exception(), StopAsyncIteration):
        return SERVED
    with contained("reading an attempt's outcome"):
        return of_error(error, meta, actor_id) if error else of_value(reading.result(), meta)
    return SERVED


async def _read_ahead(result: Any, meta: Any) -> Any:
    try:
        value = await (result.__anext__() if meta.is_streaming else result.get_async())
    except (Exception, asyncio.CancelledError) as error:
        # A unary call raises its error again, in the form that suits its reader.
        if meta.is_streaming:
            put_back(result, None, error)
        raise
    put_back(result, value, None)
    return value


async def _peek(result: Any, meta: Any) -> Any:
    """Wait for the first value without taking it, as the caller may yet ask for references.

    The value of a handle call is not opened.
    """
    is_proxied = meta.is_http_request or meta.is_grpc_request
    if isinstance(result, BundledResult):
        await (reply := result.reply).until(reply.is_readable)
        if reply.values:
            packed = reply.values[0]
            return await value_of(packed) if is_proxied else None
        if reply.successor:
            raise StopAsyncIteration
    elif meta.is_streaming:
        objects = result.to_object_ref_gen()
        upcoming, _ = objects.worker.core_worker.peek_object_ref_stream(objects.completed())
        try:
            return await upcoming
        except RayTaskError:
            raise
        except Exception:
            pass  # There is no chunk, and the end says why.
    elif is_proxied:
        return await result.get_async()
    elif hasattr(ray.ObjectRef, "_on_ready"):
        # The call itself ends later, if the next handler blocks the replica's loop.
        reference = await result.to_object_ref_async()
        await _told_by(reference._on_ready)
        raise error_in(reference) or StopAsyncIteration
    if isinstance(outcome := await _told_by(result.add_done_callback), BaseException):
        raise outcome
    if meta.is_streaming or isinstance(result, BundledResult):
        raise StopAsyncIteration
    raise error_in(await result.to_object_ref_async()) or StopAsyncIteration


async def _told_by(subscribe: Callable[[Callable[[Any], None]], object]) -> Any:
    loop, outcomes = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def ended(outcome: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(outcomes.put_nowait, outcome)

    subscribe(ended)
    return await outcomes.get()
