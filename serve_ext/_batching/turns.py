"""Gives callers time to read their results before the handler runs again.

A result may be a view of a buffer, or an index into `self`, that the next batch overwrites. Ray's
queue takes some turns of the event loop to start that batch, and callers behind `gather` or
`wait_for` depend on them without knowing. So we take at least as many.
"""

import asyncio
from collections.abc import Callable

# From a batch's answers until its slot is free. Starting the next batch takes two more.
READING = 7
# Before each start, where batches run concurrently and so need not wait for a slot.
SPACING = 3


def after(turns: int, loop: asyncio.AbstractEventLoop, action: Callable[[], None]) -> None:
    if turns:
        loop.call_soon(after, turns - 1, loop, action)
    else:
        action()


async def reading() -> None:
    for _ in range(READING + 2):
        await asyncio.sleep(0)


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
