"""The event loop of the user's code, in a replica that admits more requests than stock Ray would.

Code that blocks the loop, or that takes one of its few threads, serves one request after another
however many are admitted. So that time is measured, and the window counts it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from contextvars import Context
from functools import partial
from typing import Any

from anyio.to_thread import current_default_thread_limiter

from serve_ext import _clock
from serve_ext._core.timeline import REPLICA
from serve_ext._replica.served import Admitted, Served
from serve_ext._replica.traffic import spending
from serve_ext._steps import timed

# Handlers stop starting once a turn of the loop has lasted this long. Batches, health checks and a
# shutdown then get their turn, as they do between stock Ray's few requests.
_SLICE_S = 0.05


class HandlerLoop:
    """Starts and times the handlers of admitted requests. It is made and used on their loop."""

    def __init__(self) -> None:
        # The time for which all the threads together have been in use, as if they were one.
        self.threads_s = 0.0
        self._loop, self._threads = asyncio.get_running_loop(), current_default_thread_limiter()
        self._share_in_use = self._counted_at = 0.0
        self._turn_began_at: float | None = None

    async def call(self, request: Served, admitted: Admitted, start: Callable[[], Any]) -> Any:
        await self._begin(request)
        return await self._timed(admitted, start())

    async def relay(self, request: Served, admitted: Admitted, chunks: Any) -> AsyncIterator[Any]:
        async with aclosing(chunks):
            await self._begin(request)
            while True:
                try:
                    chunk = await self._timed(admitted, anext(chunks))
                except StopAsyncIteration:
                    return
                yield chunk

    async def _begin(self, request: Served) -> None:
        while self._turn_began_at is not None and _clock.now() - self._turn_began_at > _SLICE_S:
            with spending(REPLICA):
                await asyncio.sleep(0)
        if self._turn_began_at is None:
            self._turn_began_at = _clock.now()
            self._loop.call_soon(self._end_turn, context=Context())
        # A replica that is shutting down may have given it back to its router meanwhile.
        if not request.advance("started"):
            raise asyncio.CancelledError

    def _end_turn(self) -> None:
        self._turn_began_at = None

    def _timed(self, admitted: Admitted, work: Awaitable[Any]) -> Awaitable[Any]:
        return timed(work, _clock.now, partial(self._count_step, admitted))

    def _count_step(self, admitted: Admitted, began_at: float, now: float) -> None:
        admitted.loop_s += now - began_at
        # A thread is taken and given back only within some handler's step.
        self.threads_s += self._share_in_use * (now - self._counted_at)
        self._share_in_use = self._threads.borrowed_tokens / self._threads.total_tokens
        self._counted_at = now
