"""Stands in for the two functions that make a task for each message of an HTTP response.

They are `MessageQueue.fetch_messages_from_queue` in the replica, and
`ProxyResponseGenerator._get_next_streaming_result` in the proxy.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from serve_ext import _activation
from serve_ext._futures import resolve
from serve_ext._ray import features
from serve_ext._ray.bundles.result import BundledResult
from serve_ext._ray.stand_ins import logs
from serve_ext._ray.stand_ins.assignment import is_ours
from serve_ext._ray.this_replica import here


def from_the_handler(wrapped: Any, queue: Any, args: Any, kwargs: Any) -> Any:
    is_usual = features.REPLICA_MESSAGES in here.profile.features and len(args) == 1 and not kwargs
    return _messages(queue, *args) if is_usual else wrapped(*args, **kwargs)


async def _messages(queue: Any, handler: asyncio.Future[Any]) -> AsyncIterator[list[Any]]:
    handler.add_done_callback(lambda _: queue._new_message_event.set())
    try:
        is_over = False
        while not is_over:
            await queue.wait_for_message()
            is_over = handler.done()
            if messages := queue.get_messages_nowait():
                yield messages
        if error := handler.exception():
            raise error from None
    finally:
        handler.cancel()


def from_the_replica(wrapped: Any, reader: Any, args: Any, kwargs: Any) -> Any:
    async def next_messages() -> Any:
        response = reader._response
        if response._replica_result is None:
            if _activation.is_on(features.LOG_LINES):
                logs.gather_while(is_ours.get)
            assigned = response._replica_result_future
            await _until(reader, assigned.done, lambda woken: _wake_when_done(assigned, woken))
            if not (assigned.cancelled() or assigned.exception()):
                response._replica_result = assigned.result()
            has_waited = True
        else:
            has_waited = False
        if isinstance(result := response._replica_result, BundledResult):
            reply = result.reply
            if not has_waited and (reply.values or not reply.is_readable()):
                await _until(reader, reply.is_readable, reply.wake_when_readable)
            if result.is_at_hand():
                return await response.__anext__()
        return await wrapped(*args, **kwargs)

    return next_messages() if is_ours.get() else wrapped(*args, **kwargs)


async def _until(
    reader: Any, is_ready: Callable[[], bool], subscribe: Callable[[asyncio.Future[None]], None]
) -> None:
    """It always lets the loop turn, or a quick stream would keep a disconnect from being seen."""
    loop, gone, timer = asyncio.get_running_loop(), reader._disconnected_task, None
    woken: asyncio.Future[None] = loop.create_future()

    def wake(_: object = None) -> None:
        resolve(woken, None)

    subscribe(woken)
    if is_ready():
        loop.call_soon(wake)
    if gone:
        gone.add_done_callback(wake)
    if (timeout_s := reader._timeout_s) is not None and timeout_s >= 0:
        timer = loop.call_later(reader._start_time_s + timeout_s - time.time(), wake)
    try:
        await woken
    finally:
        if gone:
            gone.remove_done_callback(wake)
        if timer:
            timer.cancel()
    has_left = gone and gone.done()
    is_late = timer and time.time() > reader._start_time_s + timeout_s
    if has_left or is_late or not is_ready():
        reader._response.cancel()
        raise asyncio.CancelledError if has_left else TimeoutError


def _wake_when_done(assigned: Any, woken: asyncio.Future[None]) -> None:
    def wake() -> None:
        resolve(woken, None)

    assigned.add_done_callback(lambda _: woken.get_loop().call_soon_threadsafe(wake))
