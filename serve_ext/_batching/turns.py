"""Gives callers time to read their results before the handler runs again.

A result may be a view of a buffer, or an index into `self`, that the next batch overwrites. Ray's
queue takes some turns of the event loop to start that batch, and callers behind `gather` or
`wait_for` depend on them without knowing. So we take at least as many, counted from when the
last caller has been let go on.
"""

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any

# Gives something to wait for while callers have their results, but may not go on yet.
LateCallers = Callable[[], Awaitable[object] | None]

# From a batch's answers until its slot is free. Starting the next batch takes two more.
READING = 7
# Before each start, where batches run concurrently and so need not wait for a slot.
SPACING = 3


def after(turns: int, loop: asyncio.AbstractEventLoop, action: Callable[[], None]) -> None:
    if turns:
        loop.call_soon(after, turns - 1, loop, action)
    else:
        action()


async def reading(late_callers: LateCallers = lambda: None) -> None:
    while True:
        for _ in range(READING + 2):
            await asyncio.sleep(0)
        if not (late := late_callers()):
            return
        await late


@types.coroutine
def behind(late_callers: LateCallers, stream: Awaitable[Any]) -> Generator[Any, Any, Any]:
    """Runs a streaming handler, which goes on from an `await` only once its callers have."""
    steps, thrown = stream if isinstance(stream, Generator) else stream.__await__(), None
    try:
        while True:
            awaited = steps.send(None) if thrown is None else steps.throw(thrown)
            thrown = None
            try:
                yield awaited
            except BaseException as error:
                thrown = error
            try:
                while thrown is None and (late := late_callers()):
                    yield from late.__await__()
            except BaseException as error:
                thrown = error
    except StopIteration as end:
        return end.value


class Spacer:
    """Lets one start through at a time, each a few turns after it was asked for."""

    def __init__(self, loop: asyncio.AbstractEventLoop, on_ready: Callable[[], None]) -> None:
        self._loop = loop
        self._on_ready = on_ready
        self._is_counting = self._is_ready = False

    def lets_through(self) -> bool:
        if self._is_ready:
            self._is_ready = False
            return True
        if not self._is_counting:
            self._is_counting = True
            after(SPACING, self._loop, self._counted)
        return False

    def _counted(self) -> None:
        self._is_counting, self._is_ready = False, True
        self._on_ready()
