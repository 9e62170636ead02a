"""Calls a function for each item of a list, with only a window of them in flight."""

import asyncio
import copy
from collections import deque
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, Protocol

from serve_ext import _clock
from serve_ext._core.request import Asked, Flow, asked
from serve_ext._core.stats import Tally

_END = object()
# The lists in progress, by the identity of what they call.
_open: dict[Hashable, set[Flow]] = {}


class Callee(Protocol):
    """What one list's items are sent to."""

    # Lists whose callees have the same identity share one window.
    identity: Hashable
    # Whether several calls can get the very same exception object.
    shares_errors: bool
    # Counts the items that wait to be sent.
    tally: Tally

    def room(self, in_flight: int, lists: int) -> int:
        """How many more calls the list may make now."""

    def call(self, item: Any, on_room: Callable[[], None]) -> Coroutine[Any, Any, Any]:
        """`on_room` is for room that comes free before the call ends."""

    def count(self, items: int) -> None:
        """Hears of the list's items, as early as they are known."""


async def map_items(
    callee: Callee, items: Iterator[Any], expected: int, return_exceptions: bool
) -> list[Any]:
    results: list[Any] = []
    running: dict[asyncio.Task[Any], int] = {}
    ended: deque[asyncio.Task[Any]] = deque()
    changed, flow, context = asyncio.Event(), Flow(), copy_context()
    context.run(asked.set, (asked.get() or Asked())._replace(flow=flow))

    def on_end(task: asyncio.Task[Any]) -> None:
        ended.append(task)
        changed.set()

    def send(count: int) -> None:
        for _ in range(count):
            if (item := next(items, _END)) is _END:
                flow.has_more = False
                return
            task = context.run(asyncio.create_task, callee.call(item, changed.set))
            task.add_done_callback(on_end)
            running[task] = len(results)
            results.append(None)
            if len(results) <= expected:
                callee.tally.add_unsent(-1, _clock.now())
        flow.has_more &= len(results) != expected

    callee.count(expected)
    callee.tally.add_unsent(expected, _clock.now())
    with _opened(callee.identity, flow) as lists:
        try:
            while True:
                send(callee.room(len(running), len(lists)))
                if not running:
                    return results
                await changed.wait()
                changed.clear()
                while ended:
                    index = running.pop(task := ended.popleft())
                    error = task.exception()
                    if error is not None and not return_exceptions:
                        raise _noted(_own_copy(error) if callee.shares_errors else error, index)
                    results[index] = task.result() if error is None else error
        finally:
            callee.count(max(0, len(results) - expected))
            callee.tally.add_unsent(min(0, len(results) - expected), _clock.now())
            flow.has_more = False
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)


@contextmanager
def _opened(identity: Hashable, flow: Flow) -> Iterator[set[Flow]]:
    lists = _open.setdefault(identity, set())
    lists.add(flow)
    try:
        yield lists
    finally:
        lists.remove(flow)
        if not lists:
            _open.pop(identity, None)


def _own_copy(error: BaseException) -> BaseException:
    """A failed batch gives its callers one exception, and our note must not reach the others."""
    with suppress(Exception):
        own = copy.copy(error)
        own.args, own.__cause__, own.__context__ = error.args, error.__cause__, error.__context__
        own.__suppress_context__ = error.__suppress_context__
        return own.with_traceback(error.__traceback__)
    return error


def _noted(error: BaseException, index: int) -> BaseException:
    # As `add_note`, which Python 3.10 lacks.
    note = f"serve_ext.map: raised for the item at index {index}."
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
    return error
