"""The two ways to put a server under load: an open loop and a closed loop.

The commands, the benchmarks and the tests all use these, and each measures what it needs.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any

# Sends the request with this number, which was due at this reading of the monotonic clock.
Send = Callable[[int, float], Coroutine[Any, Any, None]]
# Given how many requests have been sent, says whether to send another.
GoesOn = Callable[[int], bool]


def random_moments(count: int, seconds: float) -> list[float]:
    """Moments at which independent users might send, but the same ones in every run."""
    chance = random.Random(0)
    return sorted(chance.uniform(0, seconds) for _ in range(count))


async def open_loop(
    send: Send,
    moments: Iterable[float],
    goes_on: GoesOn = lambda _: True,
    patience_s: float | None = None,
) -> None:
    """Send a request at each moment, in seconds from now, whether or not the others have ended.

    Requests that are unanswered `patience_s` after the last moment are cancelled.
    """
    begin = time.monotonic()
    async with _awaited(patience_s) as tasks:
        for number, moment in enumerate(moments):
            await asyncio.sleep(begin + moment - time.monotonic())
            if not goes_on(number):
                break
            tasks.append(asyncio.create_task(send(number, begin + moment)))


async def closed_loop(
    send: Send, clients: int, goes_on: GoesOn, patience_s: float | None = None
) -> None:
    """Each client sends its next request as soon as its last one has been answered.

    Requests that are unanswered `patience_s` after the start are cancelled.
    """
    sent = 0

    async def client() -> None:
        nonlocal sent
        while goes_on(sent):
            sent += 1
            await send(sent - 1, time.monotonic())

    async with _awaited(patience_s) as tasks:
        tasks += [asyncio.create_task(client()) for _ in range(clients)]


@asynccontextmanager
async def _awaited(patience_s: float | None) -> AsyncIterator[list[asyncio.Task[None]]]:
    """Waits for the tasks that the block starts, and raises the first error among them."""
    tasks: list[asyncio.Task[None]] = []
    try:
        yield tasks
        if tasks:
            done, _ = await asyncio.wait(
                tasks, timeout=patience_s, return_when=asyncio.FIRST_EXCEPTION
            )
            for task in done:
                task.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
